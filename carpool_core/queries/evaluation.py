"""The query that pools the test errors."""

from collections.abc import Mapping, Sequence
from itertools import batched
from typing import Literal

import numpy as np

from carpool_core.common.arrays import DoubleArray
from carpool_core.forecasting.metrics import ErrorMetrics, ErrorSums
from carpool_core.queries.base import Query
from carpool_core.queries.rounding import round_count, round_ratio
from carpool_core.secure_aggregation.encoding import VectorEncoding
from carpool_core.study.spec import StudySpec

EVALUATED_MODELS = ("federated", "persistence", "seasonal")


class EvaluationQuery(Query, release_category="errors"):
    """Test error sums for each of EVALUATED_MODELS, then whether the site has test readings."""

    kind: Literal["score"] = "score"

    def get_encoding(self, spec: StudySpec, parameter_count: int) -> VectorEncoding:
        """Return an encoding of summed statistics only. `parameter_count` is unused."""
        sums = dict.fromkeys(EVALUATED_MODELS, ErrorSums.create_empty(spec.data.horizon))
        return VectorEncoding(statistic_count=len(self.encode_errors(sums, 1)))

    def encode_errors(self, sums: Mapping[str, ErrorSums], weight: float) -> DoubleArray:
        """Return one site's statistics: its error `sums`, rounded and scaled by `weight`.

        They are rounded here too, because members see the exact total and could subtract two studies' totals.
        """
        weighted = [_round_sums(sums[model]).to_vector() * weight for model in EVALUATED_MODELS]
        return np.concatenate([*weighted, [sums["federated"].count.any()]])

    def release_statistics(self, statistics: DoubleArray) -> tuple[float | None, ...]:
        """Return, for each model in turn, the rounded count, MAE, RMSE, MAPE and MAE of each step."""
        released: list[float | None] = []
        for sums in map(ErrorSums.from_vector, np.abs(statistics[:-1]).reshape(len(EVALUATED_MODELS), -1)):
            ratios = sums.mae, sums.rmse, sums.mape, *sums.mae_by_step
            released += round_count(sums.count.sum()), *(ratio and round_ratio(ratio) for ratio in ratios)
        return tuple(released)

    def decode_errors(self, spec: StudySpec, released: Sequence[float | None]) -> dict[str, ErrorMetrics]:
        """Return each model's metrics from the result of `release_statistics`; empty if nothing was released."""
        if len(released) != len(EVALUATED_MODELS) * (size := 4 + spec.data.horizon):
            return {}
        rows = zip(EVALUATED_MODELS, batched(released, size, strict=True), strict=True)
        return {
            model: ErrorMetrics(scored=round(count or 0), mae=mae, rmse=rmse, mape=mape, mae_by_step=tuple(by_step))
            for model, (count, mae, rmse, mape, *by_step) in rows
        }

    def count_contributors(self, statistics: DoubleArray) -> int:
        """Return the number of sites with test readings, from the summed `statistics`."""
        return round(float(statistics[-1]))


def _round_sums(sums: ErrorSums) -> ErrorSums:
    """Return `sums` with each count passed through `round_count`, and each mean through `round_ratio`."""
    counts = np.array([sums.count] * 3 + [sums.percentage_count] * 2)
    means = sums.to_vector().reshape(counts.shape) / np.maximum(counts, 1)
    return ErrorSums.from_vector(np.vectorize(round_ratio)(means) * np.vectorize(round_count)(counts))
