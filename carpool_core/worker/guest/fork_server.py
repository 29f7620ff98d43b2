"""The fork server: imports an executor module once, then forks one worker per request.

A request is one byte with three descriptors: the worker's channel, an output pipe and a control socket. The
server reads none of them, so no worker inherits another's data. When the client closes the control socket,
the server kills that worker and writes back its exit status.
"""

import contextlib
import gc
import importlib
import os
import selectors
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any

from carpool_core.common.allocator import tune_allocator
from carpool_core.worker import sandbox
from carpool_core.worker.guest.main import run_worker


def serve_fork_requests(module: str, request_socket: socket.socket) -> None:
    """Preload `module`, then fork and kill workers on request until `request_socket` reaches EOF."""
    create_executor = _preload_executor(module)
    parent_pid = os.getpid()
    with selectors.PollSelector() as selector:
        selector.register(request_socket, selectors.EVENT_READ)
        while True:
            for key, _ in selector.select():
                if key.fileobj is not request_socket:
                    selector.unregister(key.fd)
                    _kill_worker(key.data, control_fd=key.fd)
                    continue
                request, descriptors, _, _ = socket.recv_fds(request_socket, 1, 3)
                if not request:
                    return
                channel_fd, output_fd, control_fd = descriptors
                try:
                    worker_pid = os.fork()
                except OSError as error:
                    with contextlib.suppress(OSError):
                        os.write(output_fd, f"fork() failed in the fork server: {error}".encode())
                    os.close(control_fd)
                else:
                    if worker_pid == 0:
                        run_worker(create_executor, parent_pid, channel_fd, output_fd)
                    selector.register(control_fd, selectors.EVENT_READ, worker_pid)
                os.close(channel_fd)
                os.close(output_fd)


def _preload_executor(module: str) -> Callable[[], Any]:
    gc.disable()  # imports create almost no garbage, and collection takes a fifth of their time
    sandbox.available()  # preloads the Landlock and seccomp libraries for the workers
    try:
        executor_module = importlib.import_module(module)
        executor_module.warm_up()
        create_executor: Callable[[], Any] = executor_module.ModelExecutor
    except Exception as error:
        cause = error

        def create_executor() -> Any:
            raise RuntimeError(f"{module} could not be imported") from cause

    tune_allocator()
    gc.freeze()  # otherwise collection in each worker would trigger copy-on-write of every page
    gc.enable()
    return create_executor


def _kill_worker(worker_pid: int, control_fd: int) -> None:
    os.kill(worker_pid, signal.SIGKILL)
    exit_status = os.waitstatus_to_exitcode(os.waitpid(worker_pid, 0)[1])
    with contextlib.suppress(OSError):
        os.write(control_fd, str(exit_status).encode())
    os.close(control_fd)


if __name__ == "__main__":
    try:
        serve_fork_requests(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)  # the server's process group: itself and its workers
