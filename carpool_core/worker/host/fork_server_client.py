"""Starts sandboxed workers in milliseconds, by forking a server process that has preloaded torch."""

import asyncio
import contextlib
import errno
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Self

from carpool_core.worker.errors import WorkerError
from carpool_core.worker.host.resource_monitor import WorkerLimits
from carpool_core.worker.host.worker_client import WorkerClient

__all__ = ["ForkServerClient", "WorkerLimits"]

_SERVER_MODULE = "carpool_core.worker.guest.fork_server"
_THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
# Study code can read the environment, so only library paths and CPU dispatch settings are inherited.
_INHERITED_VARIABLES = ("LD_LIBRARY_PATH", "ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA")
_SEND_BUFFER_BYTES = 2**20


class ForkServerClient:
    """Requests workers. The fork server and its workers exit once no process holds `fileno()` open."""

    def __init__(self, request_socket: socket.socket, server: _ForkServerProcess | None) -> None:
        self._request_socket = request_socket
        self._request_socket.setblocking(False)
        self._server = server
        self._workers: set[WorkerClient] = set()
        # Gets all that later workers print. Only for mock data, since the output can hold readings.
        self.on_output: Callable[[bytes], None] | None = None
        self._closed = False

    @classmethod
    async def start(cls, module: str) -> Self:
        """Start a fork server and return without waiting for it to import `module` and call `warm_up()`."""
        server = _ForkServerProcess(module)
        return cls(server.request_socket, server)

    @classmethod
    def attach(cls, descriptor: int) -> Self:
        """Return a client of another process's fork server. `descriptor` is its inherited `fileno()`."""
        os.set_inheritable(descriptor, False)
        return cls(socket.socket(fileno=descriptor), None)

    def fileno(self) -> int:
        """Return the descriptor of the request socket, for a child process to pass to `attach`."""
        return self._request_socket.fileno()

    async def spawn(self, limits: WorkerLimits) -> WorkerClient:
        """Return a worker with one instance of the module's `ModelExecutor`, or raise WorkerError.

        If this client started the fork server and it has exited, restart it once.
        """
        request_socket = self._request_socket
        try:
            return await self._fork_worker(limits)
        except WorkerError:
            if self._closed or not self._server:
                raise
            if self._request_socket is request_socket:  # otherwise a concurrent spawn has already restarted the server
                if not await self._server.has_exited() and self._request_socket is request_socket:
                    raise
                self._restart_server(request_socket)
        return await self._fork_worker(limits)

    async def close(self) -> None:
        """Kill this client's workers and, if it started the fork server, that server for all clients."""
        if self._closed:
            return
        self._closed = True
        self._request_socket.close()
        try:
            await asyncio.gather(*(worker.close() for worker in self._workers))
        finally:
            if self._server:
                self._server.kill()

    def _restart_server(self, request_socket: socket.socket) -> None:
        if self._server and self._request_socket is request_socket and not self._closed:
            self._server.kill()
            self._server = _ForkServerProcess(self._server.module)
            self._request_socket = self._server.request_socket
            self._request_socket.setblocking(False)

    async def _fork_worker(self, limits: WorkerLimits) -> WorkerClient:
        channel, peer_channel = socket.socketpair()
        for connection in (channel, peer_channel):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        control_socket, peer_control_socket = socket.socketpair()
        output_fd, peer_output_fd = os.pipe()
        worker = WorkerClient(channel, output_fd, control_socket, self.on_output)
        self._workers = {worker, *(client for client in self._workers if not client.closed)}
        try:
            with peer_channel, peer_control_socket, os.fdopen(peer_output_fd, "wb"):
                await self._send_fork_request([peer_channel.fileno(), peer_output_fd, peer_control_socket.fileno()])
            await worker.start(limits)
        except BaseException:
            await worker.close()
            raise
        return worker

    async def _send_fork_request(self, descriptors: list[int]) -> None:
        while True:
            try:
                socket.send_fds(self._request_socket, [b"w"], descriptors)
                return
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.ETOOMANYREFS):
                    raise WorkerError("crashed", "The fork server has exited") from None
                await asyncio.sleep(0.05)  # hundreds of requests are queued while the server preloads


class _ForkServerProcess:
    """The fork server subprocess, in its own session and with a minimal environment."""

    def __init__(self, module: str) -> None:
        self.module = module
        self.request_socket, peer_socket = socket.socketpair()
        environment = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
        environment |= dict.fromkeys(_THREAD_COUNT_VARIABLES, "1") | {
            "CUDA_VISIBLE_DEVICES": "",
            "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
            "PYTHONUTF8": "1",
            "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",  # workers use the CPU, so skip the scan for accelerator plugins
        }
        with peer_socket:
            self._process = subprocess.Popen(
                [sys.executable, "-Psu", "-m", _SERVER_MODULE, module, str(peer_socket.fileno())],
                pass_fds=[peer_socket.fileno()],
                env=environment,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    async def has_exited(self) -> bool:
        """Return whether the socket is at EOF. The server never writes, so it is otherwise unreadable."""
        await asyncio.sleep(0.1)  # an exiting process closes its descriptors one at a time
        try:
            return self.request_socket.recv(1) == b""
        except BlockingIOError:
            return False
        except OSError:
            return True

    def kill(self) -> None:
        """Kill the server's process group, including its workers, and reap the server."""
        self.request_socket.close()
        # The server is reaped only below, so its process group id cannot have been reused.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
