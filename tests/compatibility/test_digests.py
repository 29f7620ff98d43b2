"""Known answers, computed by commit f8bf01a, for the digests by which stored files are named and verified."""

import numpy as np

from carpool_core.forecasting.training import tensors
from carpool_core.forecasting.training.config import TrainingConfig
from carpool_core.forecasting.training.global_state import GlobalModelState
from carpool_core.study.bundle import compute_study_digest


def test_study_digest_is_unchanged():
    assert (
        compute_study_digest("1" * 64, "2" * 64, "3" * 64)
        == "d73f33847af294d2ad97479dcd9eb2252b580ffab30922f12b6d4407ab9c8e7d"
    )


def test_digest_of_state_without_salt_is_unchanged():
    initial = GlobalModelState.from_weights(tensors.write_arrays({"bias": np.array([0.5, -1], np.float32)}))
    state = initial.apply_update(np.array([0.25, 2.0]), 3.5, TrainingConfig())
    expected = "77ee8ed88a555aadaadddb8cbf0e5c8ee33774ac4ed6c775347649a7e87e6d6d"
    assert state.digest.hex() == GlobalModelState.from_bytes(state.to_bytes()).digest.hex() == expected
