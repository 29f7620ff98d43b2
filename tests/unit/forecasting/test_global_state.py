import json
import os
import struct
import subprocess
import sys

import numpy as np
import pydantic
import pytest
from safetensors.numpy import load, save

from carpool_core.errors import CarpoolError
from carpool_core.forecasting.training.config import PAPER_TRAINING_CONFIG, TrainingConfig
from carpool_core.forecasting.training.early_stopping import has_converged, has_regressed
from carpool_core.forecasting.training.global_state import GlobalModelState

INITIAL_WEIGHTS = save({"b": np.zeros((1, 2), np.float32), "a": np.zeros((), np.float32)})


def build_state(errors, config=PAPER_TRAINING_CONFIG):
    """Return the state after one round per error. Without momentum, each weight equals the round count."""
    state = GlobalModelState.from_weights(INITIAL_WEIGHTS)
    for error in errors:
        state = state.apply_update(np.ones(3), error, config)
    return state


def test_update_without_momentum_is_added_in_tensor_name_order():
    weights = load(
        GlobalModelState.from_weights(INITIAL_WEIGHTS)
        .apply_update(np.array([1.0, 2, 3]), None, PAPER_TRAINING_CONFIG)
        .serialize_final_weights()
    )
    assert (weights["a"].tolist(), weights["b"].tolist()) == (1, [[2, 3]])


def test_salt_is_stored_and_changes_the_digest_but_not_the_released_weights():
    states = [build_state([]).apply_update(np.ones(3), 1, TrainingConfig(), salt) for salt in (b"", b"a", b"b")]
    assert len({state.digest for state in states}) == 3
    assert [GlobalModelState.from_bytes(state.to_bytes()).digest for state in states] == [s.digest for s in states]
    assert len({state.serialize_final_weights() for state in states}) == 1


def test_update_uses_nesterov_momentum():
    assert build_state([None, None], TrainingConfig(outer_momentum=0.5)).weights.tolist() == [1.5 + 1.75] * 3


def test_deserialized_state_updates_identically():
    state = build_state([3.0, 2.0, 2.5], TrainingConfig())
    copy = GlobalModelState.from_bytes(state.to_bytes())
    assert (copy.round_count, copy.parameter_count, copy.history) == (3, 3, (3.0, 2.0, 2.5))
    assert (
        copy.apply_update(np.ones(3), 4, TrainingConfig()).digest
        == state.apply_update(np.ones(3), 4, TrainingConfig()).digest
    )


@pytest.mark.parametrize("name", ["weights/a", "momentum", "best", "history", "steps"])
def test_digest_covers_every_array(name):
    state = build_state([3.0, 2.0])
    arrays = load(state.to_bytes())
    arrays[name] = np.asarray(arrays[name] + 1)
    assert GlobalModelState.from_bytes(save(arrays)).digest != state.digest


@pytest.mark.parametrize(
    ("errors", "expected_round"),
    [
        ([5], 1),
        ([5, 4, 3], 3),
        ([None, None], 2),
        ([5, 3, 3.001], 3),
        ([5, 3, 3.2], 1),
        ([5, 4, 3, 3.5, 4, 4.5], 2),
        ([3, 2, 4, 8, 16, 1e6], 1),
        ([3, 2, 90, 20, 400, 50, 300, 30, 200, 60], 1),
    ],
)
def test_final_weights_are_latest_unless_error_regressed(errors, expected_round):
    assert load(build_state(errors).serialize_final_weights())["a"] == expected_round


def test_update_is_bitwise_identical_across_cpu_features():
    script = """
import numpy as np
from safetensors.numpy import save
from carpool_core.forecasting.training.config import TrainingConfig
from carpool_core.forecasting.training.global_state import GlobalModelState
rng = np.random.default_rng(0)
state = GlobalModelState.from_weights(save({"w": rng.random(10_001, np.float32)}))
for _ in range(20):
    state = state.apply_update(rng.random(10_001) - 0.5, rng.random(), TrainingConfig())
print(state.digest.hex())
"""
    simd_features = " ".join(np.show_config("dicts")["SIMD Extensions"].get("found", []))
    digests = {
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | cpu_environment)
        for cpu_environment in ({}, {"NPY_DISABLE_CPU_FEATURES": simd_features, "ATEN_CPU_CAPABILITY": "default"})
    }
    assert len(digests) == 1


def build_safetensors(dtype, shape, size):
    header = json.dumps({"w": {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(size)


@pytest.mark.parametrize(
    "weights",
    [
        b"",
        b"not safetensors at all",
        INITIAL_WEIGHTS[:-1],
        save({}),
        save({"w": np.array([np.nan], np.float32)}),
        save({"w": np.zeros(2, np.int32)}),
        build_safetensors("BF16", [2], 4),
        build_safetensors("F8_E4M3", [2], 2),
        build_safetensors("F32", [1] * 100, 4),
        build_safetensors("F32", [2**63, 0], 0),
    ],
)
def test_invalid_weights_are_rejected(weights):
    with pytest.raises(CarpoolError):
        GlobalModelState.from_weights(weights)
    with pytest.raises(CarpoolError):
        GlobalModelState.from_bytes(weights)


def test_newer_state_and_feature_versions_are_rejected():
    with pytest.raises(CarpoolError, match="newer"):
        GlobalModelState.from_bytes(save(load(build_state([]).to_bytes()) | {"version": np.array(3)}))
    with pytest.raises(pydantic.ValidationError, match="newer"):
        TrainingConfig(features_version=3)


def test_convergence_requires_flat_or_rising_error():
    config = TrainingConfig(patience=3)
    assert not has_converged([], config)
    assert not has_converged([9, 8, 7, 6, 5, 4, 3], config)
    assert not has_converged([9, 5, 5, 5], config)
    assert has_converged([9, 5, 5, 5, 5, 5, 5], config)
    assert has_converged([9, 5, 4, 5, 6, 7, 8], config)
    assert has_converged([9, 5, 5.004, 5.001, 5.003, 5, 5.002, 5.001], config)
    assert has_converged([0] * 6, config)


@pytest.mark.parametrize("seed", range(20))
def test_cohort_noise_triggers_neither_early_stopping_nor_rollback(seed):
    errors = (np.linspace(3.0, 2.6, 60) * np.random.default_rng(seed).normal(1, 0.08, 60)).tolist()
    assert not any(has_converged(errors[:round_count], TrainingConfig()) for round_count in range(61))
    assert not has_regressed(errors)
