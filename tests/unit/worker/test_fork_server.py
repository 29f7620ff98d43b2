"""Worker calls, and the lifecycle of the worker and fork server processes."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from carpool_core.worker.errors import WorkerError
from carpool_core.worker.host import resource_monitor
from carpool_core.worker.host.fork_server_client import ForkServerClient, WorkerLimits
from tests.unit.worker.process_helpers import is_alive

LIMITS = WorkerLimits(cpu_seconds=30, memory_mb=300)
EXECUTOR_MODULE = "tests.unit.worker.probe_executor"
PROJECT_ROOT = Path(__file__).parents[3]
BUSY_LOOP_SOURCE = "import time\ndeadline = time.process_time() + seconds\nwhile time.process_time() < deadline: pass"

CLIENT_SCRIPT = f"""
import asyncio, sys
from carpool_core.worker.host.fork_server_client import ForkServerClient, WorkerLimits

async def main():
    if sys.argv[1:]:
        fork_server = ForkServerClient.attach(int(sys.argv[1]))
    else:
        fork_server = await ForkServerClient.start({EXECUTOR_MODULE!r})
    worker = await fork_server.spawn(WorkerLimits(100, 100))
    call = asyncio.create_task(worker.call("run", dict(source="while True: pass"), dict(), max_bytes=0))
    await asyncio.sleep(0.1)
    print(worker.pid, flush=True)
    await call

asyncio.run(main())
"""


@pytest.fixture
async def fork_server():
    """A new fork server. The test is canceled after 120 s."""
    fork_server = await ForkServerClient.start(EXECUTOR_MODULE)
    timer = asyncio.get_running_loop().call_later(120, lambda: [task.cancel() for task in asyncio.all_tasks()])
    yield fork_server
    timer.cancel()
    await fork_server.close()


def wait_for_exit(process):
    """Return whether `process` exits within 20 s, and kill it if it does not."""
    deadline = time.monotonic() + 20
    with contextlib.suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                process.kill()
                return False
            time.sleep(0.01)
    return True


async def test_settings_and_arrays_round_trip(fork_server):
    worker = await fork_server.spawn(LIMITS)
    settings = {"text": "é", "bytes": b"\0", "nested": {"list": [1, 2.5, None, True]}}
    arrays = {
        "large": np.arange(10_000_000, dtype=np.float32),
        "strided": np.arange(24).reshape(2, 3, 4).T[::2],
        "empty": np.zeros((0, 3)),
        "scalar": np.array(np.nan, dtype=np.float16),
        "mask": np.array([True, False]),
    }
    byte_count = sum(array.nbytes for array in arrays.values())
    echoed_settings, echoed_arrays = await worker.call("echo", settings, arrays, max_bytes=byte_count)
    assert echoed_settings == settings | {"calls": 1}
    for name, array in arrays.items():
        np.testing.assert_array_equal(echoed_arrays[name], array, strict=True)
        assert echoed_arrays[name].flags.writeable


async def test_calls_are_serialized_and_worker_state_is_isolated(fork_server):
    first, second = await asyncio.gather(fork_server.spawn(LIMITS), fork_server.spawn(LIMITS))
    calls = [first.call("echo", {}, {"a": np.full(100_000, index)}, max_bytes=10**6) for index in range(5)]
    assert [(settings["calls"], arrays["a"][-1]) for settings, arrays in await asyncio.gather(*calls)] == [
        (index + 1, index) for index in range(5)
    ]
    with pytest.raises(WorkerError, match="raised an error"):
        await first.call("run", {"source": "raise SystemExit"}, {}, max_bytes=0)
    assert (await first.call("echo", {}, {}, max_bytes=0))[0] == {"calls": 6}
    assert (await second.call("echo", {}, {}, max_bytes=0))[0] == {"calls": 1}


async def test_cpu_limit_applies_per_call(fork_server):
    worker = await fork_server.spawn(WorkerLimits(0.25, 100))
    for _ in range(4):
        await worker.call("run", {"source": BUSY_LOOP_SOURCE, "seconds": 0.1}, {}, max_bytes=0)
    with pytest.raises(WorkerError, match="out of time"):
        await worker.call("run", {"source": BUSY_LOOP_SOURCE, "seconds": 0.3}, {}, max_bytes=0)
    assert not is_alive(worker)


@pytest.mark.skipif(sys.platform != "linux", reason="pins processes to a core")
async def test_cpu_contention_does_not_exceed_limits(fork_server, monkeypatch):
    monkeypatch.setattr(resource_monitor, "SLEEP_GRACE_SECONDS", 0.3)
    workers = await asyncio.gather(*(fork_server.spawn(WorkerLimits(0.15, 100)) for _ in range(64)))
    for worker in workers:
        os.sched_setaffinity(worker.pid, [min(os.sched_getaffinity(0))])
    await asyncio.gather(
        *(worker.call("run", {"source": BUSY_LOOP_SOURCE, "seconds": 0.03}, {}, max_bytes=0) for worker in workers)
    )
    assert all(is_alive(worker) for worker in workers)


@pytest.mark.skipif(sys.platform != "linux", reason="macOS does not limit address space")
async def test_oversized_request_raises_memory_error(fork_server):
    worker = await fork_server.spawn(WorkerLimits(5, 20))
    with pytest.raises(WorkerError, match="out of memory"):
        await worker.call("echo", {}, {"a": np.zeros(10**7)}, max_bytes=0)


@pytest.mark.parametrize("action", ["cancel", "close"])
async def test_running_call_can_be_canceled_or_closed(fork_server, action):
    worker = await fork_server.spawn(LIMITS)
    process = psutil.Process(worker.pid)
    call = asyncio.create_task(worker.call("run", {"source": "while True: pass"}, {}, max_bytes=0))
    queued = asyncio.create_task(worker.call("echo", {}, {}, max_bytes=0))
    await asyncio.sleep(0.05)
    call.cancel() if action == "cancel" else await worker.close()
    with pytest.raises(asyncio.CancelledError if action == "cancel" else WorkerError):
        await call
    with pytest.raises(WorkerError):
        await queued
    assert not is_alive(worker)
    assert wait_for_exit(process)


async def test_workers_leak_no_descriptors_or_processes(fork_server):
    first = await fork_server.spawn(LIMITS)
    server_process = psutil.Process(first.pid).parent()
    initial_fd_counts = psutil.Process().num_fds(), server_process.num_fds()
    for _ in range(10):
        await (await fork_server.spawn(LIMITS)).close()
    await first.close()
    assert psutil.Process().num_fds() < initial_fd_counts[0]
    assert server_process.num_fds() <= initial_fd_counts[1]
    assert server_process.children() == []
    assert os.getpgid(server_process.pid) != os.getpgrp()  # so Ctrl-C does not signal it
    await fork_server.close()
    assert not server_process.is_running()
    with pytest.raises(WorkerError):
        await fork_server.spawn(LIMITS)


async def test_killed_fork_server_is_restarted_once(fork_server):
    worker = await fork_server.spawn(LIMITS)
    process = psutil.Process(worker.pid)
    process.parent().kill()
    workers = await asyncio.gather(*(fork_server.spawn(LIMITS) for _ in range(4)))
    assert len({psutil.Process(worker.pid).ppid() for worker in workers}) == 1
    assert wait_for_exit(process)
    assert not is_alive(worker)
    with pytest.raises(WorkerError, match="stopped"):
        await worker.call("echo", {}, {}, max_bytes=0)


async def test_attached_client_shares_fork_server_and_its_worker_exits_with_it(fork_server):
    local_worker = await fork_server.spawn(LIMITS)
    command = [sys.executable, "-c", CLIENT_SCRIPT, str(fork_server.fileno())]
    with subprocess.Popen(command, pass_fds=[fork_server.fileno()], stdout=subprocess.PIPE, cwd=PROJECT_ROOT) as client:
        client_worker = psutil.Process(int(client.stdout.readline()))
        is_same_server = client_worker.ppid() == psutil.Process(local_worker.pid).ppid()
        client.kill()
    assert wait_for_exit(client_worker)
    assert is_same_server
    assert is_alive(local_worker)


def test_worker_and_fork_server_exit_when_client_is_killed():
    with subprocess.Popen([sys.executable, "-c", CLIENT_SCRIPT], stdout=subprocess.PIPE, cwd=PROJECT_ROOT) as client:
        worker = psutil.Process(int(client.stdout.readline()))
        server_process = worker.parent()
        client.send_signal(signal.SIGKILL)
    assert [wait_for_exit(worker), wait_for_exit(server_process)] == [True, True]


async def test_executor_import_failure_is_reported_in_detail():
    fork_server = await ForkServerClient.start("no_such_module")
    with pytest.raises(WorkerError) as error_info:
        await fork_server.spawn(LIMITS)
    await fork_server.close()
    assert "No module named 'no_such_module'" in error_info.value.detail
