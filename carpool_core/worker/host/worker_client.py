"""Client of one worker process. Every response is treated as untrusted."""

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Callable
from typing import Literal

import psutil
from pydantic import BaseModel

from carpool_core.common.text import escape_control_characters
from carpool_core.worker import framing, sandbox
from carpool_core.worker.errors import WorkerError
from carpool_core.worker.framing import Arrays, Settings
from carpool_core.worker.host.resource_monitor import POLL_INTERVAL_SECONDS, ResourceMonitor, WorkerLimits

MAX_HEADER_BYTES = 2**20
MAX_OUTPUT_BYTES = 8_000  # a crash dump alone can take 4,000
_MAX_DETAIL_LENGTH = 10_000
_SEND_CHUNK_BYTES = 2**20


class _ErrorResponse(BaseModel):
    """The settings of a response frame of kind `error`."""

    code: Literal["raised", "memory", "shape", "not_finite"]
    detail: str


class WorkerClient:
    """Calls one worker and enforces its limits. Created by `ForkServerClient.spawn`.

    The worker survives a failed call only if it reported the error itself, with a code other than `memory`.
    """

    def __init__(
        self,
        channel: socket.socket,
        output_fd: int,
        control_socket: socket.socket,
        on_output: Callable[[bytes], None] | None = None,
    ) -> None:
        self._loop, self._on_output = asyncio.get_running_loop(), on_output
        self._channel, self._output_fd, self._control_socket = channel, output_fd, control_socket
        os.set_blocking(output_fd, False)
        channel.setblocking(False)
        control_socket.setblocking(False)
        self._loop.add_reader(output_fd, self._read_output)
        self._output_tail = b""
        self._call_lock = asyncio.Lock()
        self._monitor: ResourceMonitor | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._had_io = False
        self._limit_error: WorkerError | None = None
        self._shutdown_task: asyncio.Task[None] | None = None
        self._exit_status: int | None = None

    @property
    def closed(self) -> bool:
        """Whether shutdown has completed."""
        return self._shutdown_task is not None and self._shutdown_task.done()

    async def start(self, limits: WorkerLimits) -> None:
        """Send `limits` and wait for confinement. The client decides on sandboxing, so both sides agree."""
        settings = {"memory_mb": limits.memory_mb, "confined": sandbox.available()}
        response, _ = await self.call("start", settings, {}, max_bytes=0)
        self.pid: int = response["pid"]  # trustworthy, because no study code has run yet
        try:
            self._monitor = ResourceMonitor(self.pid, limits)
        except psutil.Error as error:
            await self.close()
            raise WorkerError("crashed", f"The worker cannot be monitored: {error}") from None

    async def call(self, method: str, settings: Settings, arrays: Arrays, *, max_bytes: int) -> tuple[Settings, Arrays]:
        """Call `method` of the executor, after any pending calls. Raise WorkerError if it fails.

        The response may hold `max_bytes` of arrays and a header of `MAX_HEADER_BYTES`.
        """
        request = framing.encode_frame(method, settings, arrays)
        try:
            async with self._call_lock:
                return await self._exchange_frames(request, max_bytes)
        except WorkerError as error:
            if self._shutdown_task or error.code == "memory":
                await self.close()
            raise self._add_diagnostics(error) from None

    async def close(self) -> None:
        """Kill the worker and release its descriptors. Idempotent, and shielded from cancellation."""
        await asyncio.shield(self._start_shutdown())

    async def _exchange_frames(self, request: list[memoryview], max_bytes: int) -> tuple[Settings, Arrays]:
        if self._shutdown_task:
            raise WorkerError("crashed", "")
        try:
            if self._monitor:
                self._read_output()
                self._output_tail = b""
                self._monitor.start_call()
                self._schedule_poll(POLL_INTERVAL_SECONDS)
            await self._send_frame(request)
            kind, settings, arrays = await self._receive_frame(max_bytes)
            if self._monitor:
                self._monitor.check_usage()
            error_response = None if kind == "result" else _ErrorResponse.model_validate(settings)
        except BaseException as error:
            self._start_shutdown()  # the channel may hold a partial frame
            if isinstance(error, OSError | EOFError | psutil.Error):
                raise WorkerError("crashed", "") from None
            if isinstance(error, ValueError | TypeError):
                raise WorkerError("shape", f"The response is malformed: {error}") from None
            raise
        if error_response:
            raise WorkerError(error_response.code, error_response.detail)
        return settings, arrays

    async def _send_frame(self, buffers: list[memoryview]) -> None:
        is_small = sum(map(len, buffers)) <= _SEND_CHUNK_BYTES  # a single write wakes the worker only once
        for buffer in [memoryview(b"".join(buffers))] if is_small else buffers:
            for start in range(0, len(buffer), _SEND_CHUNK_BYTES):
                await self._loop.sock_sendall(self._channel, buffer[start : start + _SEND_CHUNK_BYTES])
                self._had_io = True

    async def _receive_frame(self, max_bytes: int) -> tuple[str, Settings, Arrays]:
        await self._receive_into(memoryview(prefix := bytearray(framing.LENGTH_PREFIX.size)))
        (length,) = framing.LENGTH_PREFIX.unpack(prefix)
        if length > MAX_HEADER_BYTES:
            raise ValueError(f"header length={length:,} exceeds MAX_HEADER_BYTES={MAX_HEADER_BYTES:,}")
        await self._receive_into(memoryview(header := bytearray(length)))
        kind, settings, arrays = framing.decode_header(header, max_bytes)
        for array in arrays.values():
            await self._receive_into(framing.to_byte_view(array))
        return kind, settings, arrays

    async def _receive_into(self, buffer: memoryview) -> None:
        while buffer:
            if not (byte_count := await self._loop.sock_recv_into(self._channel, buffer)):
                raise EOFError
            buffer = buffer[byte_count:]
            self._had_io = True

    def _schedule_poll(self, delay: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(delay, self._poll_limits, delay)

    def _poll_limits(self, delay: float) -> None:
        assert self._monitor
        try:
            remaining_cpu = self._monitor.check_usage()
            if self._call_lock.locked():
                self._monitor.check_timeout(delay, had_io=self._had_io)
        except WorkerError as error:
            self._limit_error = error
            self._start_shutdown()
        except psutil.Error:
            self._start_shutdown()
        else:
            self._had_io = False
            idle_delay = max(POLL_INTERVAL_SECONDS, min(remaining_cpu, 5.0))
            self._schedule_poll(POLL_INTERVAL_SECONDS if self._call_lock.locked() else idle_delay)

    def _read_output(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if chunk := os.read(self._output_fd, 2**20):
                self._output_tail = (self._output_tail + chunk)[-MAX_OUTPUT_BYTES:]
                if self._on_output:
                    self._on_output(chunk)
            else:
                self._loop.remove_reader(self._output_fd)

    def _start_shutdown(self) -> asyncio.Task[None]:
        """Signal the fork server to kill the worker, and wake any call that is waiting for it."""
        if not self._shutdown_task:
            if self._timer:
                self._timer.cancel()
            for connection, mode in ((self._control_socket, socket.SHUT_WR), (self._channel, socket.SHUT_RDWR)):
                with contextlib.suppress(OSError):
                    connection.shutdown(mode)
            self._shutdown_task = self._loop.create_task(self._release_resources())
        return self._shutdown_task

    async def _release_resources(self) -> None:
        try:
            # An unstarted worker holds no study code, and the fork server may still be preloading.
            async with asyncio.timeout(None if self._monitor else 1):
                self._exit_status = int(await self._loop.sock_recv(self._control_socket, 16))
        except OSError, ValueError:
            pass  # the fork server has exited, which kills its workers
        finally:
            self._read_output()
            self._loop.remove_reader(self._output_fd)
            os.close(self._output_fd)
            self._control_socket.close()
            self._output_fd = -1
        async with self._call_lock:
            self._channel.close()

    def _add_diagnostics(self, error: WorkerError) -> WorkerError:
        if error.code == "crashed":
            error = self._limit_error or _build_exit_error(self._exit_status)
        if self._output_fd >= 0:
            self._read_output()
        detail = error.detail[:_MAX_DETAIL_LENGTH].rstrip()
        if self._output_tail:
            detail += f"\nEnd of the worker's output:\n{self._output_tail.decode(errors='replace')}"
        # Escape control characters, because the detail is printed to the owner's terminal.
        return WorkerError(error.code, escape_control_characters(detail, allowed="\n"))


def _build_exit_error(exit_status: int | None) -> WorkerError:
    if exit_status is None:
        return WorkerError("crashed", "The fork server has exited")
    if exit_status == framing.OUT_OF_MEMORY_STATUS:
        return WorkerError("memory", "The worker had too little memory left for the call")
    cause = signal.strsignal(-exit_status) if exit_status < 0 else f"exit status {exit_status}"
    return WorkerError("crashed", f"The worker exited: {cause}")
