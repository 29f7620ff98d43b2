"""Serve simulated sites, one process per core, until the parent process closes stdin."""

import asyncio
import gc
import json
import logging
import os
import signal
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from importlib import import_module
from pathlib import Path
from traceback import print_exc
from typing import NoReturn

import uvloop

from carpool_core.common.allocator import tune_allocator
from carpool_core.common.atomic_io import disable_fsync, is_fsync_enabled
from carpool_core.common.task_group import run_in_background
from carpool_core.errors import CarpoolError
from carpool_core.worker.host.fork_server_client import ForkServerClient

_STOP_TIMEOUT_SECONDS = 10
_MAX_CONCURRENT_BUILDS = 2  # per process; each has a worker, and more would only take memory
_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


@asynccontextmanager
async def start_site_processes(fork_server: ForkServerClient) -> AsyncIterator[Callable[[Sequence[Path]], None]]:
    """Begin the imports now, and yield a function to call once with the homes to serve until the block exits.

    All sites share `fork_server`, so torch is imported once. They inherit the caller's `disable_fsync`.
    Raise CarpoolError if a process exits early.
    """
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", __name__, str(fork_server.fileno())),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        pass_fds=[fork_server.fileno()],
        process_group=0,  # only the parent receives Ctrl-C, and then stops these processes cleanly
        env=os.environ | _SINGLE_THREAD_ENVIRONMENT,
    )

    def serve_homes(homes: Sequence[Path]) -> None:
        assert process.stdin
        process.stdin.write(json.dumps([list(map(str, homes)), is_fsync_enabled()]).encode() + b"\n")

    try:
        async with run_in_background(_raise_on_exit(process)):
            yield serve_homes
    finally:
        await _stop_process(process)


async def _raise_on_exit(process: asyncio.subprocess.Process) -> None:
    assert process.stdout
    cause, remedy = [(await process.stdout.readline()).decode().strip() for _ in range(2)]
    raise CarpoolError(cause or "A process that serves the sites ended", remedy or "Check that memory did not run out")


async def _stop_process(process: asyncio.subprocess.Process) -> None:
    assert process.stdin
    process.stdin.close()
    try:
        await asyncio.wait_for(process.wait(), _STOP_TIMEOUT_SECONDS)
    except TimeoutError:
        os.killpg(process.pid, signal.SIGKILL)
        await process.wait()


def _fork_per_core(fork_server_fd: int) -> NoReturn:
    """Fork after the imports, so that their time and memory are spent once."""
    gc.disable()
    for module in ("carpool_datasite.message_router", "carpool_core.syft_adapter.loader"):
        import_module(module)
    gc.freeze()
    gc.enable()
    tune_allocator()
    if not (line := sys.stdin.readline()):  # the parent failed before it had created the homes
        os._exit(0)
    homes, needs_fsync = json.loads(line)
    process_count = min(os.process_cpu_count() or 1, len(homes))
    for index in range(process_count):
        if os.fork() == 0:
            with nullcontext() if needs_fsync else disable_fsync():
                _run_child(fork_server_fd, [Path(home) for home in homes[index::process_count]])
    os.wait()
    _report_error("", "")
    for _ in range(process_count - 1):
        os.wait()
    os._exit(0)


def _run_child(fork_server_fd: int, homes: Sequence[Path]) -> NoReturn:
    try:
        uvloop.run(_serve_until_eof(fork_server_fd, homes))
    except CarpoolError as error:
        _report_error(error.cause, error.remedy)
    except OSError as error:
        _report_error(f"A site cannot use its files ({error})", "Check the disk's free space")
    except BaseException:
        print_exc()
    finally:
        os._exit(0)


async def _serve_until_eof(fork_server_fd: int, homes: Sequence[Path]) -> None:
    from carpool.simulation.forecast_files import save_forecast_batch
    from carpool_datasite.home import SiteHome
    from carpool_datasite.message_router import serve_studies
    from carpool_datasite.models.builder import BuildHooks

    fork_server, eof_event = ForkServerClient.attach(fork_server_fd), asyncio.Event()
    asyncio.get_running_loop().add_reader(sys.stdin, eof_event.set)
    hooks = BuildHooks(asyncio.Semaphore(_MAX_CONCURRENT_BUILDS), save_forecast_batch)
    try:
        services = (serve_studies(SiteHome(home), fork_server, build_hooks=hooks) for home in homes)
        async with run_in_background(*services):
            await eof_event.wait()
            asyncio.get_running_loop().remove_reader(sys.stdin)
    finally:
        await fork_server.close()


def _report_error(cause: str, remedy: str) -> None:
    """Write the two lines that `_raise_on_exit` reads in the parent."""
    with suppress(BrokenPipeError):
        os.write(1, f"{cause}\n{remedy}\n".encode())


if __name__ == "__main__":
    logging.basicConfig(level=logging.ERROR)
    _fork_per_core(int(sys.argv[1]))
