"""The query of a training round."""

from typing import Literal, NamedTuple

from carpool_core.forecasting.training.config import TrainingConfig
from carpool_core.queries.base import Query
from carpool_core.secure_aggregation.encoding import VectorEncoding
from carpool_core.study.spec import StudySpec
from carpool_core.transport.messages import UInt63


class TrainingStatistics(NamedTuple):
    """The values that are summed beside the updates, in their encoded order."""

    absolute_error: float
    error_count: float
    clipped_count: float  # sites whose update exceeded the bound
    contributor_count: float  # sites that have validation readings

    @property
    def validation_error(self) -> float | None:
        """The pooled mean absolute error, or None if no valid one was measured."""
        return self.absolute_error / self.error_count if self.error_count > 0 and self.absolute_error >= 0 else None


class TrainingQuery(Query, release_category="errors"):
    """The weighted average of model updates, with the validation error of the state before the update."""

    kind: Literal["train"] = "train"
    draw_index: UInt63  # which of the CohortPlan's cohorts trains
    has_validation: bool  # a site uploads its validation error once per state, so a retry has none
    tuned: dict[Literal["cohort_size", "local_steps", "batch_size", "learning_rate"], int | float] = {}
    trial: UInt63 = 0  # the number of the tuning trial, from 1

    @property
    def cohort_size(self) -> int | None:
        """The tuned cohort size, if there is one."""
        return int(self.tuned["cohort_size"]) if "cohort_size" in self.tuned else None

    def build_training_config(self, spec: StudySpec) -> TrainingConfig:
        """Return `spec.training` with the `tuned` values. Raise ValueError if `spec.ranges` forbids them."""
        bounds = spec.ranges.bounds if spec.ranges else {}
        for name, value in self.tuned.items():
            if name not in bounds or not bounds[name][0] <= value <= bounds[name][1]:
                raise ValueError(f"{name} = {value} is outside the approved ranges")
        if self.trial > (trial_count := spec.ranges.trials if spec.ranges else 0):
            raise ValueError(f"this study has {trial_count} tuning trials")
        if not (self.tuned or self.trial):
            return spec.training
        trial_overrides = {"rounds": spec.ranges.trial_rounds} if self.trial and spec.ranges else {}
        tuned = {name: value for name, value in self.tuned.items() if name != "cohort_size"}
        return TrainingConfig.model_validate(dict(spec.training) | tuned | trial_overrides)

    def get_encoding(self, spec: StudySpec, parameter_count: int) -> VectorEncoding:
        """Return the encoding of `parameter_count` averaged values and the summed TrainingStatistics."""
        return VectorEncoding(parameter_count, spec.training.update_bound, len(TrainingStatistics._fields))
