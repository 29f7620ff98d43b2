from types import SimpleNamespace

import numpy as np
import pytest

from carpool_core.forecasting.training import tensors
from carpool_core.forecasting.training.global_state import GlobalModelState
from carpool_datasite.protocol.validation_tracker import ValidationTracker, load_best_candidate


@pytest.fixture
def store(tmp_path):
    return SimpleNamespace(best_state_path=tmp_path / "best.safetensors")


def build_state(weight):
    return GlobalModelState.from_weights(tensors.write_arrays({"bias": np.array([weight], np.float32)}))


def record_errors(tracker, errors, trial=0, first_weight=0):
    """Record each error for a new state, whose weight counts up; return `is_diverged` after each."""
    verdicts = []
    for weight, error in enumerate(errors, first_weight):
        tracker.record_error(trial, build_state(weight), f"local {weight}".encode(), error)
        verdicts.append(tracker.is_diverged(trial))
    return verdicts


def load_best_weight(store):
    return tensors.read_weights(load_best_candidate(store).weights)["bias"].item()


@pytest.mark.parametrize(
    ("errors", "first_diverged_index"),
    [
        ([10, 16, 16, 16], 3),
        ([40, 10, 16, 1e9, np.inf], 4),
        ([10, 15, 15, 15, 15], None),
        ([10, 16, 16, 14, 16, 16], None),
        ([0, 1.2, 1.2, 1.2], None),  # constant readings
        ([0, 2, 2, 2], 3),
    ],
)
def test_divergence_needs_three_consecutive_errors_above_ratio(store, errors, first_diverged_index):
    verdicts = record_errors(ValidationTracker(store), errors)
    assert verdicts == [index == first_diverged_index for index in range(len(errors))]


def test_retried_round_counts_once(store):
    tracker = ValidationTracker(store)
    record_errors(tracker, [10])
    assert [record_errors(tracker, [99], first_weight=1) for _ in range(4)] == [[False]] * 4
    assert record_errors(tracker, [99, 99], first_weight=2) == [False, True]


def test_state_with_lowest_error_is_saved_with_its_local_parameters(store):
    assert load_best_candidate(store) is None
    record_errors(ValidationTracker(store), [12, 10, 11, 10, 500])
    assert (load_best_weight(store), load_best_candidate(store).local_state) == (1, b"local 1")


def test_initial_state_is_saved_without_local_parameters(store):
    ValidationTracker(store).record_error(0, build_state(5), None, 10)
    assert (load_best_weight(store), load_best_candidate(store).local_state) == (5, None)


def test_best_error_survives_a_restart(store):
    record_errors(ValidationTracker(store), [12, 10])
    assert record_errors(ValidationTracker(store), [16, 16, 16], first_weight=2) == [False, False, True]
    assert load_best_weight(store) == 1


def test_each_tuning_trial_counts_alone_and_saves_nothing(store):
    tracker = ValidationTracker(store)
    assert record_errors(tracker, [2, 9, 9, 9], trial=1)[-1]
    assert not tracker.is_diverged(2)
    assert not any(record_errors(tracker, [9, 9, 9, 9], trial=2))
    assert load_best_candidate(store) is None
    assert not any(record_errors(tracker, [30, 20, 20, 20]))
    assert load_best_weight(store) == 1


@pytest.mark.parametrize("size", [0, 20])
def test_file_truncated_by_a_power_failure_is_replaced(store, size):
    record_errors(ValidationTracker(store), [10])
    store.best_state_path.write_bytes(store.best_state_path.read_bytes()[:size])
    assert load_best_candidate(store) is None
    record_errors(ValidationTracker(store), [12], first_weight=7)
    assert load_best_weight(store) == 7
