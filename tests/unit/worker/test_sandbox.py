"""Sandbox restrictions on study code. Every file, socket and process that it targets belongs to the test."""

import asyncio
import errno
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from carpool_core.worker import sandbox
from carpool_core.worker.errors import WorkerError
from carpool_core.worker.host import resource_monitor, worker_client
from carpool_core.worker.host.fork_server_client import ForkServerClient, WorkerLimits
from tests.unit.worker.process_helpers import is_alive

pytestmark = pytest.mark.skipif(not sandbox.available(), reason="this machine has no sandbox")

READINGS = {"readings": np.array([61.25, 47.5])}


@pytest.fixture(scope="module")
def runner():
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture(scope="module")
def fork_server(runner):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SITE_SECRET", "secret")
        fork_server = runner.run(ForkServerClient.start("tests.unit.worker.probe_executor"))
    yield fork_server
    runner.run(fork_server.close())


@pytest.fixture
def source_runner(runner, fork_server):
    """A function that runs source code in a new worker and returns its `result` variable."""

    async def run_source(source, cpu_seconds=5, **variables):
        worker = await fork_server.spawn(WorkerLimits(cpu_seconds, memory_mb=100))
        try:
            return (await worker.call("run", {"source": source} | variables, READINGS, max_bytes=1000))[0]
        finally:
            await worker.close()

    return lambda *args, **variables: runner.run(run_source(*args, **variables))


@pytest.fixture
def failing_runner(source_runner):
    """A function that runs source code that must fail, and returns the WorkerError."""

    def run_expecting_error(*args, **variables):
        with pytest.raises(WorkerError) as error_info:
            source_runner(*args, **variables)
        # later workers are unaffected
        assert source_runner("result['sum'] = arrays['readings'].sum()") == {"sum": 108.75}
        return error_info.value

    return run_expecting_error


@pytest.mark.parametrize(
    "action",
    [
        "open(path).read()",
        "os.listdir(directory)",
        "open(path, 'w')",
        "open(path + '.new', 'w')",
        "os.open(path, os.O_RDONLY | os.O_TRUNC)",
        "os.truncate(path, 0)",
        "os.unlink(path)",
        "os.rename(path, path + '.new')",
        "os.link(path, path + '.new')",
        "os.mkdir(path + '.new')",
        "os.chmod(path, 0o666)",
        "os.utime(path, (61, 47))",
        "os.setxattr(path, 'user.readings', b'61')",
    ],
)
def test_site_files_are_inaccessible(failing_runner, tmp_path, action):
    keys_path = tmp_path / "keys"
    keys_path.write_text("private")
    initial_stat = keys_path.stat()
    error = failing_runner(f"import os; {action}", path=str(keys_path), directory=str(tmp_path))
    assert error.code == "raised"
    assert "PermissionError" in error.detail
    assert list(tmp_path.iterdir()) == [keys_path]
    assert keys_path.stat().st_ctime_ns == initial_stat.st_ctime_ns


@pytest.mark.parametrize("path", [str(Path(__file__)), f"/proc/{os.getpid()}/cmdline"], ids=["project", "proc"])
def test_project_files_and_proc_are_unreadable(failing_runner, path):
    assert "PermissionError" in failing_runner("open(path).read()", path=path).detail


def test_standard_library_and_packages_are_importable(source_runner):
    source = """
import sys
result['new'] = not {'sqlite3', 'numpy.fft'} & set(sys.modules)
import sqlite3, numpy.fft
result['sum'] = numpy.fft.fft(arrays['readings'])[0].real
"""
    assert source_runner(source) == {"new": True, "sum": 108.75}


@pytest.mark.parametrize(
    ("family", "kind"),
    [(socket.AF_INET, socket.SOCK_STREAM), (socket.AF_INET, socket.SOCK_DGRAM), (socket.AF_UNIX, socket.SOCK_STREAM)],
)
def test_socket_creation_is_denied(failing_runner, family, kind):
    with socket.socket(family, kind) as listener:
        listener.bind(("127.0.0.1", 0) if family == socket.AF_INET else f"\0carpool-test-{os.getpid()}")
        listener.setblocking(False)
        if kind == socket.SOCK_STREAM:
            listener.listen()
        source = f"import socket; s = socket.socket({family:d}, {kind:d}); s.connect({listener.getsockname()!r})"
        assert "PermissionError" in failing_runner(source + "; s.send(b'61')").detail
        with pytest.raises(BlockingIOError):
            listener.accept() if kind == socket.SOCK_STREAM else listener.recv(10)


@pytest.mark.parametrize(
    "action",
    [
        "os.fork() or os._exit(0)",
        "subprocess.run([sys.executable, '-c', ''])",
        "os.execv(sys.executable, [sys.executable, '-c', ''])",
        "threading.Thread().start()",
        "os.kill(pid, 9)",
        "os.kill(os.getppid(), 9)",
        "os.setpriority(os.PRIO_PROCESS, pid, 19)",
        "resource.prlimit(pid, resource.RLIMIT_CPU, (0, 0))",
        "fcntl.fcntl(3, fcntl.F_SETOWN, pid)",
        "resource.setrlimit(resource.RLIMIT_AS, (-1, -1))",
        "mmap.mmap(-1, 4096)",
    ],
)
def test_process_creation_and_control_are_denied(failing_runner, action):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as target_process:
        source = f"import fcntl, mmap, os, resource, subprocess, sys, threading; {action}"
        detail = failing_runner(source, pid=target_process.pid).detail
        assert any(message in detail for message in ("PermissionError", "can't start new thread", "not allowed"))
        assert target_process.poll() is None


def test_worker_inherits_no_descriptors_or_environment(runner, fork_server, source_runner):
    idle_worker = runner.run(fork_server.spawn(WorkerLimits(5, 100)))
    assert sorted(path.name for path in Path(f"/proc/{idle_worker.pid}/fd").iterdir()) == ["0", "1", "2", "3"]
    source = """
import os
result['environment'] = list(os.environ)
try:
    os.fstat(4)
except OSError as error:
    result['errno'] = error.errno
"""
    result = source_runner(source)
    assert result["errno"] == errno.EBADF
    assert "SITE_SECRET" not in result["environment"]
    runner.run(idle_worker.close())


def test_infinite_loop_exceeds_cpu_limit(failing_runner):
    source = "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())\nwhile 1: pass"
    assert failing_runner(source, cpu_seconds=0.2).code == "cpu"


@pytest.mark.parametrize(
    "blocking_source", ["time.sleep(1000)", "os.read(3, 1)", "os.write(3, b'1'); time.sleep(1000)"]
)
def test_blocked_call_times_out(failing_runner, monkeypatch, blocking_source):
    monkeypatch.setattr(resource_monitor, "SLEEP_GRACE_SECONDS", 0.1)
    error = failing_runner(f"import os, time; {blocking_source}", cpu_seconds=0.2)
    assert error.code == "cpu"
    assert "timed out" in error.detail


def test_cpu_limit_applies_after_early_response(runner, fork_server):
    source = """
import os
from carpool_core.worker import framing
os.write(3, framing.encode_frame('result', {}, {})[0])
while True: pass
"""

    async def run_scenario():
        worker = await fork_server.spawn(WorkerLimits(0.3, 100))
        await worker.call("run", {"source": source}, {}, max_bytes=0)
        async with asyncio.timeout(30):
            while is_alive(worker):
                await asyncio.sleep(0.05)
        with pytest.raises(WorkerError) as error_info:
            await worker.call("echo", {}, {}, max_bytes=0)
        assert error_info.value.code == "cpu"

    runner.run(run_scenario())


@pytest.mark.parametrize(
    "source", ["bytearray(10**9)", "import numpy; numpy.ones(10**8)", "a = []\nwhile 1: a.append([0] * 100)"]
)
def test_allocation_above_memory_limit_fails(failing_runner, source):
    assert failing_runner(source).code == "memory"


def test_allocation_below_memory_limit_succeeds(source_runner):
    assert source_runner("result['size'] = len(b'1' * 80_000_000)") == {"size": 80_000_000}


def test_worker_output_and_traceback_appear_only_in_error_detail(failing_runner, capfd):
    source = r"""
import os
print('x' * 3_000_000)
print(arrays['readings'][0], '\x1b[2J\u202e')
os.write(2, b'to standard error \xff')
raise ValueError(str(arrays['readings'][1]) + 'y' * 3_000_000)
"""
    error = failing_runner(source)
    assert error.code == "raised"
    assert all(text in error.detail for text in ("61.25", "to standard error", "ValueError: 47.5"))
    assert len(error.detail) < 20_000
    assert not {"\x1b", "\u202e"} & set(error.detail)
    assert not any(reading in f"{error} {error!r}" for reading in ("61.25", "47.5"))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("source", "expected_cause"),
    [
        ("import os; os._exit(3)", "exit status 3"),
        ("import os; os.abort()", "Aborted"),
        ("import ctypes; ctypes.string_at(0)", "Segmentation fault"),
    ],
)
def test_crash_detail_includes_cause_and_output(failing_runner, source, expected_cause):
    error = failing_runner(f"print('final output'); {source}")
    assert error.code == "crashed"
    assert expected_cause in error.detail
    assert "final output" in error.detail


@pytest.mark.parametrize(
    "source",
    [
        "out['a'] = numpy.zeros(1000)",
        "out['a'] = numpy.array([print])",
        "out['a'] = [1, 2]",
        "out = None",
        "result['a'] = print",
        "result['a'] = 'x' * 2_000_000",
        "os.write(3, b'\\xff' * 64)",
        "send_header(b'\\x91' * 100_000)",
        "send_header(b'\\xc1')",
        "send_header(msgpack.packb([]))",
        "send_header(header('result', {}, {'a': ['|O', [1]]}))",
        "send_header(header('result', {}, {'a': ['<f1', [1]]}))",
        "send_header(header('result', {}, {'a': ['<f4', [2**40]]}))",
        "send_header(header('result', {}, {'a': ['<f4', [0, 2**63]]}))",
        "send_header(header('error', {'code': '61.25', 'detail': ''}, {}))",
    ],
)
def test_malformed_response_is_rejected(failing_runner, source):
    preamble = """
import msgpack, numpy, os
send_header = lambda header: os.write(3, len(header).to_bytes(8, 'little') + header)
header = lambda *parts: msgpack.packb(parts)
"""
    assert failing_runner(preamble + source).code == "shape"


def test_executor_error_code_is_propagated(failing_runner):
    error = failing_runner(
        "from carpool_core.worker.errors import WorkerError; raise WorkerError('not_finite', 'head.bias')"
    )
    assert (error.code, error.detail) == ("not_finite", "head.bias")


def test_spawn_fails_when_confinement_fails(runner, tmp_path, monkeypatch):
    (tmp_path / "invalid_filter_executor.py").write_text("""
from carpool_core.worker import sandbox
from tests.unit.worker.probe_executor import ModelExecutor

def warm_up():
    sandbox._ALLOWED_SYSCALLS += " no_such_call"
""")
    monkeypatch.syspath_prepend(tmp_path)
    fork_server = runner.run(ForkServerClient.start("invalid_filter_executor"))
    with pytest.raises(WorkerError) as error_info:
        runner.run(fork_server.spawn(WorkerLimits(5, 100)))
    runner.run(fork_server.close())
    assert "_filter_system_calls" in error_info.value.detail


def test_unconfined_worker_can_read_site_files(source_runner, tmp_path, monkeypatch):
    monkeypatch.setattr(worker_client.sandbox, "available", lambda: False)
    (tmp_path / "keys").write_text("private")
    assert source_runner("result['keys'] = open(path).read()", path=str(tmp_path / "keys")) == {"keys": "private"}


@pytest.mark.skipif(os.geteuid() != 0, reason="every other test already runs without root")
def test_sandbox_confines_non_root_user():
    script = """
import asyncio, os, tempfile
from carpool_core.worker.host.fork_server_client import ForkServerClient, WorkerLimits
from carpool_core.worker.errors import WorkerError

async def main():
    fork_server = await ForkServerClient.start("tests.unit.worker.probe_executor")
    worker = await fork_server.spawn(WorkerLimits(0.5, 100))
    with tempfile.NamedTemporaryFile() as keys:
        for source in ("open(path)", "import socket; socket.socket()", "import os; os.kill(os.getppid(), 0)",
                       "import sqlite3", "while True: pass"):
            try:
                await worker.call("run", {"source": source, "path": keys.name}, {}, max_bytes=0)
                print("ran")
            except WorkerError as error:
                print("refused" if "PermissionError" in error.detail else error.code)
    await fork_server.close()

print(os.geteuid())
asyncio.run(main())
"""
    project_root = Path(__file__).parents[3]
    try:
        result = subprocess.run(
            [sys.executable, "-c", script], user=61001, group=61001, cwd=project_root, capture_output=True, text=True
        )
    except PermissionError:
        pytest.skip("other users may not run this Python")
    assert result.stdout.split() == ["61001", "refused", "refused", "refused", "ran", "cpu"], result.stderr


async def test_torch_trains_inside_sandbox():
    source = """
import socket, torch
torch.manual_seed(0)
lstm, head = torch.nn.LSTM(1, 16, batch_first=True), torch.nn.Linear(16, 1)
optimizer = torch.optim.Adam([*lstm.parameters(), *head.parameters()], 0.02, fused=True)
windows, result['losses'] = torch.from_numpy(arrays['windows']), []
for step in range(40):
    hidden = lstm(windows)[0][:, -1]  # float32: a bfloat16 LSTM needs AVX-512
    with torch.autocast('cpu', torch.bfloat16, enabled=step % 2 == 0):
        loss = (head(hidden).float() - windows[:, -1]).abs().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    result['losses'].append(loss.item())
"""
    fork_server = await ForkServerClient.start("tests.unit.worker.torch_executor")
    try:
        worker = await fork_server.spawn(WorkerLimits(30, 500))
        windows = np.random.default_rng(0).normal(size=(64, 4, 1)).astype(np.float32)
        result, _ = await worker.call("run", {"source": source}, {"windows": windows}, max_bytes=0)
        assert result["losses"][-1] < result["losses"][0] / 3
        for action, code in (("socket.socket()", "raised"), ("torch.ones(10**9)", "memory")):
            with pytest.raises(WorkerError) as error_info:
                await worker.call("run", {"source": f"import socket, torch; {action}"}, {}, max_bytes=0)
            assert error_info.value.code == code
    finally:
        await fork_server.close()
