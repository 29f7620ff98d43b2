"""The outcome of building a site's model for one study."""

from functools import cached_property
from typing import Literal

import numpy as np

from carpool_core.common.serialization import FrozenModel
from carpool_core.forecasting.metrics import MODEL_LABELS, ErrorMetrics, ErrorSums
from carpool_datasite.study_store import SiteStudyStore


class SiteResults(FrozenModel):
    """Exact test errors on the true readings, or why the build failed (results.json)."""

    version: Literal[1] = 1
    source: str | None = None  # as in FinalModel
    error_sums: dict[str, tuple[float, ...]] = {}  # `ErrorSums.to_vector` by model; "local" is the local baseline
    failure: str | None = None

    def get_error_sums(self, model: str) -> ErrorSums:
        """Return the test error sums of `model`; raise KeyError if it was not scored."""
        return ErrorSums.from_vector(np.array(self.error_sums[model]))

    @cached_property
    def test(self) -> dict[str, ErrorMetrics]:
        """The test errors by model, in the order of MODEL_LABELS."""
        models = (model for model in MODEL_LABELS if model in self.error_sums)
        return {model: ErrorMetrics.from_sums(self.get_error_sums(model)) for model in models}


def load_results(store: SiteStudyStore) -> SiteResults:
    """Return the saved results, which are empty until the build has ended."""
    return SiteResults.load_optional(store.results_path) or SiteResults()


def load_test_errors(store: SiteStudyStore) -> dict[str, ErrorMetrics]:
    """Return the site's test errors by model; empty until its model is built."""
    return load_results(store).test or store.load_progress().test


def load_test_mae(store: SiteStudyStore) -> float | None:
    """Return the test MAE of the site's model, or None if it has none."""
    return metrics.mae if (metrics := load_test_errors(store).get("federated")) else None


def is_model_missing(store: SiteStudyStore) -> bool:
    """Return whether the study has a final state, and no model has been built from it."""
    return not store.model_path.exists() and store.load_progress().finalized_state is not None


def is_model_pending(store: SiteStudyStore) -> bool:
    """Return whether the model is missing, and its build has not failed."""
    return is_model_missing(store) and load_results(store).failure is None
