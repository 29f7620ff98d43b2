import json
import shutil
import subprocess
import sys
from dataclasses import asdict
from itertools import product
from pathlib import Path

import pytest

from carpool_core.secure_aggregation import messages
from carpool_core.transport.messages import Message
from tests.faults.__main__ import UNSHARE_COMMAND
from tests.faults.fault_cases import list_all_faults, list_quick_faults
from tests.faults.party_process import Phase, trigger_fault

MESSAGE_TYPES = {cls.__name__: cls for cls in Message._types_by_kind.values()}  # party_process imports all of them


def test_full_campaign_has_at_least_200_kill_faults_that_cover_every_protocol_message():
    kill_faults = [fault for fault in list_all_faults(0) if fault.kind.startswith("kill")]
    assert len(kill_faults) >= 200
    protocol_messages = {name for name, cls in MESSAGE_TYPES.items() if cls.__module__ == messages.__name__}
    assert protocol_messages
    assert {(fault.message, fault.phase) for fault in kill_faults} >= set(product(protocol_messages, Phase))


def test_every_fault_triggers_on_an_existing_message_class_and_phase(tmp_path):
    trigger_path = tmp_path / "trigger"
    for fault in list_all_faults(0):
        assert fault.message in MESSAGE_TYPES, f"no message class for: {fault}"
        assert fault.phase in Phase, f"no phase for: {fault}"
        trigger_path.write_text(json.dumps(asdict(fault) | {"action": None}))
        message = MESSAGE_TYPES[fault.message].model_construct(round=fault.round or 0)
        for phase in sorted(Phase, key=lambda phase: phase == fault.phase):  # the matching phase is last
            trigger_fault(trigger_path, message, phase)
            assert trigger_path.exists() == (phase != fault.phase), f"{phase=} for: {fault}"


def test_quick_campaign_survives_every_fault_kind():
    if not shutil.which("unshare") or subprocess.run([*UNSHARE_COMMAND, "true"]).returncode:
        pytest.skip("this user cannot create namespaces")
    command = [sys.executable, "-m", "tests.faults", "--quick", "--jobs", "2"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)

    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.split()[-3:] == ["all", *[str(len(list_quick_faults(0)))] * 2]
