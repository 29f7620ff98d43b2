"""Follows a site's own validation error, which no other member can falsify."""

from contextlib import suppress

import numpy as np

from carpool_core.common.atomic_io import read_file, write_atomic
from carpool_core.errors import CarpoolError
from carpool_core.forecasting.training import tensors
from carpool_core.forecasting.training.global_state import GlobalModelState
from carpool_core.worker.host.final_model import Candidate
from carpool_datasite.study_store import SiteStudyStore

DIVERGENCE_RATIO = 1.5
DIVERGENCE_ROUNDS = 3
_MIN_REFERENCE_ERROR = 1.0  # on constant readings the best error is 0, which any trained model exceeds


class ValidationTracker:
    """Saves the shared state with the lowest error, and detects divergence. Each tuning trial counts alone."""

    def __init__(self, store: SiteStudyStore) -> None:
        self._store = store
        self._trial: int | None = None
        self._best_error, self._last_state, self._regressed_count = np.inf, b"", 0

    def record_error(self, trial: int, state: GlobalModelState, local_state: bytes | None, error: float) -> None:
        """Record the `error` of `state` with `local_state`. `trial` is 0 outside tuning."""
        if trial != self._trial:
            saved = None if trial else _load_best(self._store)
            self._trial, self._best_error, self._regressed_count = trial, saved[0] if saved else np.inf, 0
        elif state.digest == self._last_state:
            return  # a retried round
        self._last_state = state.digest
        has_regressed = error > DIVERGENCE_RATIO * max(self._best_error, _MIN_REFERENCE_ERROR)
        self._regressed_count = self._regressed_count + 1 if has_regressed else 0
        if error < self._best_error:
            self._best_error = error
            if not trial:
                arrays = tensors.add_prefix("weights", tensors.unflatten_weights(state.weights, state.shapes))
                arrays |= {"error": np.array(error), "local": np.frombuffer(local_state or b"", np.uint8)}
                content = tensors.write_arrays(arrays | {"version": np.array(1, np.int64)})
                write_atomic(self._store.best_state_path, content, durable=False)

    def is_diverged(self, trial: int) -> bool:
        """Return whether the error has stayed above DIVERGENCE_RATIO times its best for DIVERGENCE_ROUNDS rounds."""
        return trial == self._trial and self._regressed_count >= DIVERGENCE_ROUNDS


def load_best_candidate(store: SiteStudyStore) -> Candidate | None:
    """Return the shared state with this site's lowest validation error, or None if none is saved."""
    return saved[1] if (saved := _load_best(store)) else None


def _load_best(store: SiteStudyStore) -> tuple[float, Candidate] | None:
    with suppress(CarpoolError):  # absent, or lost in a power failure: the file is not synced
        arrays = tensors.read_versioned_arrays(read_file(store.best_state_path), "The best state", "", 1)
        weights = tensors.write_arrays(tensors.select_prefix("weights", arrays))
        return arrays["error"].item(), Candidate("best", weights, arrays["local"].tobytes() or None)
    return None
