"""Test-period error metrics, as stored in results and shown in reports."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from carpool_core.common.arrays import DoubleArray, FloatArray, IntArray, find_rows
from carpool_core.common.serialization import FrozenModel
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.table import ReadingTable

# The MAPE excludes lower targets: an error of one vehicle against a count of one is 100%.
MIN_MAPE_TARGET = {"flow": 10.0, "speed": 1.0}
_VALUE_BATCH_SIZE = 1 << 20


def compute_split_times(times: IntArray) -> tuple[int, int]:
    """Return (validation_from, test_from), at 70% and 80% of the distinct `times`.

    Raise CarpoolError if `times` is empty.
    """
    sorted_times = np.unique(times)
    if not len(sorted_times):
        raise CarpoolError("There are no readings to split into periods", "Add readings first")
    return int(sorted_times[len(sorted_times) * 7 // 10]), int(sorted_times[len(sorted_times) * 8 // 10])


def find_test_origins(times: IntArray, test_from: int, horizon: int, interval: int) -> IntArray:
    """Return the `times` that are 1 to `horizon` steps before a timestamp at or after `test_from`."""
    test_times = times[times >= test_from]
    is_origin = np.zeros(len(times), bool)
    for step in range(1, horizon + 1):
        rows, has_row = find_rows(times, test_times - step * interval)
        is_origin[rows[has_row]] = True
    return times[is_origin]


@dataclass(frozen=True, eq=False)
class ErrorSums:
    """Error sums per forecast step. Adding two pools them exactly, unlike averaging their means."""

    count: DoubleArray
    absolute: DoubleArray
    squared: DoubleArray
    percentage: DoubleArray
    percentage_count: DoubleArray

    @classmethod
    def create_empty(cls, horizon: int) -> Self:
        """Return the additive identity for `horizon` steps."""
        return cls(*np.zeros((5, horizon)))

    @classmethod
    def from_vector(cls, vector: DoubleArray) -> Self:
        """Parse the output of `to_vector`."""
        return cls(*np.array(vector, np.float64).reshape(5, -1))

    def to_vector(self) -> DoubleArray:
        """Concatenate the five fields into `5 * horizon` non-negative values."""
        return np.concat([self.count, self.absolute, self.squared, self.percentage, self.percentage_count])

    def __add__(self, other: Self) -> Self:
        return self.from_vector(self.to_vector() + other.to_vector())

    @property
    def mae(self) -> float | None:
        """The mean absolute error over all steps, or None without targets."""
        return _divide_or_none(self.absolute.sum(), self.count.sum())

    @property
    def rmse(self) -> float | None:
        """The root mean square error over all steps, or None without targets."""
        mean = _divide_or_none(self.squared.sum(), self.count.sum())
        return None if mean is None else float(np.sqrt(mean))

    @property
    def mape(self) -> float | None:
        """The mean absolute error in percent, or None if no target reaches `MIN_MAPE_TARGET`."""
        return _divide_or_none(self.percentage.sum(), self.percentage_count.sum())

    @property
    def mae_by_step(self) -> list[float | None]:
        """The mean absolute error of each step, or None for a step without targets."""
        return [_divide_or_none(total, count) for total, count in zip(self.absolute, self.count, strict=True)]


def compute_error_sums(
    table: ReadingTable, origins: IntArray, forecasts: FloatArray, start: int, end: int | None
) -> ErrorSums:
    """Sum the errors of `forecasts[origin, sensor, step]` against the readings in [`start`, `end`)."""
    if forecasts.shape[:-1] != (shape := (len(origins), len(table.sensor_ids))):
        raise ValueError(f"forecasts has shape {forecasts.shape}, expected (origin, sensor) = {shape}")
    sums = np.zeros((5, forecasts.shape[2]))
    batch_size = max(1, _VALUE_BATCH_SIZE // max(1, len(table.sensor_ids)))
    for step in range(forecasts.shape[2]):
        target_times = origins + (step + 1) * table.interval
        rows, has_row = find_rows(table.times, target_times)
        scored_indices = np.flatnonzero(has_row & (target_times >= start) & (end is None or target_times < end))
        for offset in range(0, len(scored_indices), batch_size):
            batch = scored_indices[offset : offset + batch_size]
            targets = table.values[rows[batch]].astype(np.float64)
            observed = ~np.isnan(targets)
            targets = targets[observed]
            error = np.abs(forecasts[batch, :, step][observed] - targets)
            in_mape = targets >= MIN_MAPE_TARGET[table.measure]
            percent = 100 * error[in_mape] / targets[in_mape]
            sums[:, step] += len(error), error.sum(), np.square(error).sum(), percent.sum(), len(percent)
    return ErrorSums(*sums)


def compute_mae(forecasts: FloatArray, targets: FloatArray) -> float:
    """Return the mean absolute error over the `targets` that are not NaN, or 0 without any."""
    errors = np.abs(forecasts.astype(np.float64) - targets)[~np.isnan(targets)]
    return float(errors.mean()) if errors.size else 0.0


def _divide_or_none(total: float, count: float) -> float | None:
    return float(total / count) if count else None


MODEL_LABELS = {
    "federated": "federated model",
    "local": "each site alone",
    "pooled": "pooled data",
    "persistence": "last value",
    "seasonal": "usual value",
}


class ErrorMetrics(FrozenModel):
    """MAE and RMSE in the unit of the data, and MAPE in percent. Each is None without targets."""

    mae: float | None
    rmse: float | None
    mape: float | None
    mae_by_step: tuple[float | None, ...]
    scored: int  # number of (reading, forecast step) pairs

    @classmethod
    def from_sums(cls, sums: ErrorSums) -> Self:
        """Divide pooled error sums by their counts."""
        by_step, scored_count = tuple(sums.mae_by_step), round(sums.count.sum())
        return cls(mae=sums.mae, rmse=sums.rmse, mape=sums.mape, mae_by_step=by_step, scored=scored_count)
