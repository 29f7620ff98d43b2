"""Starting, measuring and terminating the processes of a benchmark."""

import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import psutil

_POLL_INTERVAL_SECONDS = 0.1


class ProcessUsage(NamedTuple):
    """Resource usage of one process at the time of sampling."""

    name: str  # the name passed to `start`, plus "/child" for each generation below that process
    pss_bytes: int
    cpu_seconds: float  # including terminated children


class ProcessManager:
    """Runs named subprocesses. On exit, kills every descendant of the current process."""

    def __init__(self, log_directory: Path, timeout: float = 600) -> None:
        log_directory.mkdir(parents=True, exist_ok=True)
        self._log_directory, self._deadline = log_directory, time.monotonic() + timeout
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that SIGTERM also runs __exit__
        return self

    def __exit__(self, *_: object) -> None:
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for child in self._processes.values():
            child.wait()
        psutil.wait_procs(descendants, timeout=2)

    def start(self, name: str, *command: object, env: Mapping[str, str] | None = None, cwd: Path | None = None) -> None:
        """Start `command`, with stdout and stderr redirected to `name`.log."""
        with (self._log_directory / f"{name}.log").open("wb") as log:
            self._processes[name] = subprocess.Popen(
                list(map(str, command)), stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env, cwd=cwd
            )

    def read_output(self, name: str) -> str:
        """Return the output that the process `name` has written so far."""
        return (self._log_directory / f"{name}.log").read_text(errors="replace")

    def wait_for_exit(self, name: str) -> None:
        """Wait until the process `name` exits with status 0."""
        self.wait_until(lambda: self._processes[name].poll() == 0, f"{name} to finish")

    def wait_until[T](self, condition: Callable[[], T], description: str) -> T:
        """Return the first truthy `condition()`; raise SystemExit on timeout or if any process fails."""
        while not (result := condition()):
            failed = [name for name, process in self._processes.items() if process.poll()]
            if failed or time.monotonic() > self._deadline:
                log_tails = [f"--- {name}\n{self.read_output(name)[-1500:]}" for name in failed or self._processes]
                reason = f"{', '.join(failed)} failed" if failed else "Timed out"
                raise SystemExit("\n".join([*log_tails, f"{reason} while waiting for {description}"]))
            time.sleep(_POLL_INTERVAL_SECONDS)
        return result

    def measure_usage(self) -> list[ProcessUsage]:
        """Return the usage of every descendant. Reading PSS is slow, so do not call this while timing."""
        names = {process.pid: name for name, process in self._processes.items()}
        usages = []
        for process in psutil.Process().children(recursive=True):  # a parent comes before its children
            with suppress(psutil.NoSuchProcess):
                name = names.setdefault(process.pid, f"{names.get(process.ppid(), '')}/child")
                usages.append(ProcessUsage(name, process.memory_full_info().pss, sum(process.cpu_times()[:4])))
        return usages
