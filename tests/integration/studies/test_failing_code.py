"""Approved code that fails at one site is stopped, its owner sees the error, and the study continues."""

import socket
import subprocess
import sys

import pytest

from carpool_core.secure_aggregation.messages import MaskedInputResponse
from carpool_core.study.messages import ReadinessRequest
from carpool_core.transport.messages import Refusal
from carpool_core.worker import sandbox
from carpool_datasite.models.results import load_results
from tests.support.federation import SMALL_MODEL, FederationFixture, edit_policy
from tests.support.relay_interceptor import RelayInterceptor

pytestmark = pytest.mark.skipif(not sandbox.available(), reason="needs Landlock and seccomp")

FAULT_CASES = {
    "reads the keys": ("print(open({keys!r}).read())", "PermissionError"),
    "opens a socket": ("import socket; socket.create_connection(('127.0.0.1', {port}))", "PermissionError"),
    "starts a process": ("import os; os.fork()", "PermissionError"),
    "signals a process": ("import os; os.kill({other_pid}, 9)", "PermissionError"),
    "writes a file": ("open({target!r}, 'w').write('x')", "PermissionError"),
    "loops": ("while True: pass", "ran out of time"),
    "fills memory": ("tensors = [torch.ones(2**26) for _ in range(64)]", "ran out of memory"),
    "prints and raises readings": ("print(next(batches)); raise ValueError('saw', next(batches))", "ValueError"),
    "returns NaN": ("model.bias.data.fill_(float('nan'))", "NaN"),
    "returns the wrong shape": ("model.bias.data = torch.zeros(99); return", "wrong form"),
}


def build_faulty_model(statement):
    """Return a model that runs `statement` only at sites with three sensors, so the others can finish."""
    code = SMALL_MODEL.replace("    return torch.nn", "    global SENSORS\n    SENSORS = sensors\n    return torch.nn")
    return code.replace("    optimizer = ", f"    if SENSORS == 3:\n        {statement}\n    optimizer = ")


async def test_faulty_model_is_contained_and_study_continues(tmp_path, fork_server_fd):
    federation = FederationFixture.build(tmp_path, fork_server_fd, site_count=5)
    alder, birch, cedar, _, elm = federation.sites
    edit_policy(birch, "cpu_seconds = 60", "cpu_seconds = 2")
    edit_policy(birch, "memory_mb = 4096", "memory_mb = 512")
    interceptor, single_round = RelayInterceptor(federation), {"rounds": 1}
    other_process = subprocess.Popen([sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE)
    with other_process, socket.create_server(("127.0.0.1", 0)) as listener:
        targets = {
            "keys": str(birch.root / "keys.json"),
            "target": str(tmp_path / "written"),
            "port": listener.getsockname()[1],
            "other_pid": other_process.pid,
        }
        async with federation.with_connector(interceptor.connect).serve() as federation:
            for fault_name, (statement, expected_error) in FAULT_CASES.items():
                code = build_faulty_model(statement.format(**targets))
                store = await federation.submit_and_approve(
                    approvers=[alder, birch, cedar, elm],
                    code=code,
                    training=single_round,
                    selection={"strategy": "all", "min_cohort_size": 3},
                )
                assert (await federation.run_study(store)).rounds[0].survivors == 3, fault_name
                site_store = birch.get_study_store(store.digest)
                assert expected_error in load_results(site_store).failure + site_store.worker_output_path.read_text(), (
                    fault_name
                )

            assert not interceptor.filter_packets(MaskedInputResponse, "birch")
            refusals = [
                packet.message
                for packet in interceptor.filter_packets(Refusal, "birch")
                if packet.message.request_kind != ReadinessRequest.kind
            ]
            assert [refusal.code for refusal in refusals] == ["WORKER"] * len(FAULT_CASES)
            run_state = await federation.run_study(await federation.submit_and_approve(training=single_round))
            assert run_state.rounds[0].survivors == 5

        assert not (tmp_path / "written").exists()
        assert other_process.poll() is None
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
