"""Enforces a worker's CPU, memory and time limits from the client process, which study code cannot alter."""

from dataclasses import dataclass

import psutil

from carpool_core.worker.errors import WorkerError

POLL_INTERVAL_SECONDS = 0.25
SLEEP_GRACE_SECONDS = 10.0
MAX_SLOWDOWN_FACTOR = 256  # under CPU contention, a call may take this multiple of its CPU limit


@dataclass(frozen=True)
class WorkerLimits:
    """The resource limits of one worker."""

    cpu_seconds: float  # per call
    memory_mb: int  # in addition to the memory inherited from the fork server


class ResourceMonitor:
    """Monitors one worker. Elapsed time is summed over polls, so a stalled client causes no timeout."""

    def __init__(self, pid: int, limits: WorkerLimits) -> None:
        self._process, self._limits = psutil.Process(pid), limits
        self._max_memory_bytes = self._get_memory_bytes() + limits.memory_mb * 2**20
        self.start_call()

    def start_call(self) -> None:
        """Reset the CPU and time limits. The CPU limit applies until the next call, even after a response."""
        self._max_cpu_seconds = self._get_cpu_seconds() + self._limits.cpu_seconds
        self._sleep_seconds = self._elapsed_seconds = 0.0

    def check_usage(self) -> float:
        """Return the remaining CPU seconds. Raise WorkerError if the CPU or memory limit is exceeded."""
        # RLIMIT_AS alone would let code unmap inherited libraries and allocate that space.
        if self._get_memory_bytes() > self._max_memory_bytes:
            raise WorkerError("memory", f"The worker exceeded memory_mb={self._limits.memory_mb}")
        remaining_cpu = self._max_cpu_seconds - self._get_cpu_seconds()
        if remaining_cpu < 0:
            raise WorkerError("cpu", f"The call exceeded cpu_seconds={self._limits.cpu_seconds:g}")
        return remaining_cpu

    def check_timeout(self, seconds: float, *, had_io: bool) -> None:
        """Add `seconds` to the call's elapsed time, and raise WorkerError if the call has timed out.

        Time spent waiting for a CPU or transferring data (`had_io`) does not count as sleep.
        """
        self._elapsed_seconds += seconds
        if not had_io and self._process.status() == psutil.STATUS_SLEEPING:
            self._sleep_seconds += seconds
        timeout = SLEEP_GRACE_SECONDS + self._limits.cpu_seconds
        max_elapsed_seconds = timeout + MAX_SLOWDOWN_FACTOR * self._limits.cpu_seconds
        if self._sleep_seconds > timeout or self._elapsed_seconds > max_elapsed_seconds:
            raise WorkerError("cpu", f"The call timed out after {self._elapsed_seconds:.0f} seconds")

    def _get_cpu_seconds(self) -> float:
        times = self._process.cpu_times()
        return float(times.user + times.system)

    def _get_memory_bytes(self) -> int:
        memory = self._process.memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))  # only Linux reports file-backed pages
