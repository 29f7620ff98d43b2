"""Readings in memory: one row per time, one column per sensor."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from carpool_core.common.arrays import BoolArray, DoubleArray, FloatArray, IntArray
from carpool_core.errors import CarpoolError

Measure = Literal["flow", "speed"]

KMH_PER_UNIT = {"km/h": 1.0, "mph": 1.609344}
KMH_PER_MPS = 3.6
UNITS: dict[Measure, tuple[str, ...]] = {"flow": ("vehicles",), "speed": (*KMH_PER_UNIT, "")}


@dataclass(frozen=True, eq=False)
class ReadingTable:
    """Readings of one measure on a regular grid with a step of `interval` seconds."""

    # Sorted epoch seconds, multiples of `interval` apart. Times without any reading are omitted.
    times: IntArray
    # [time, sensor], NaN where missing.
    values: FloatArray
    sensor_ids: tuple[str, ...]
    # [sensor, 2]: latitude and longitude, NaN where unknown.
    positions: DoubleArray
    interval: int
    # With an IANA zone, `times` are UTC. With None, they are local times as written in the source.
    timezone: str | None
    measure: Measure
    # "vehicles", "km/h", "mph", or "" for a speed with no stated unit.
    unit: str

    def __post_init__(self) -> None:
        if self.values.shape != (shape := (len(self.times), len(self.sensor_ids))):
            raise ValueError(f"values has shape {self.values.shape}, expected (time, sensor) = {shape}")
        if self.interval <= 0 or np.any(np.diff(self.times) <= 0):
            raise ValueError(f"times must be strictly increasing, and interval={self.interval} must be positive")

    @property
    def reading_count(self) -> int:
        """Number of values that are not NaN."""
        return int(self.values.size - np.count_nonzero(np.isnan(self.values)))

    def select_sensors(self, sensor_indices: Sequence[int] | NDArray[np.integer]) -> ReadingTable:
        """Return a table of the columns `sensor_indices`, in that order, without empty rows."""
        indices = np.asarray(sensor_indices, dtype=np.intp)
        sensor_ids = tuple(self.sensor_ids[index] for index in indices)
        table = replace(self, values=self.values[:, indices], sensor_ids=sensor_ids, positions=self.positions[indices])
        return table.drop_empty_rows()

    def drop_empty_rows(self) -> ReadingTable:
        """Return a table without the rows in which every value is NaN."""
        row_mask = ~np.isnan(self.values).all(axis=1)
        return self if row_mask.all() else replace(self, times=self.times[row_mask], values=self.values[row_mask])

    def resample_and_convert(self, interval: int, unit: str) -> ReadingTable:
        """Return the table at `interval` seconds in `unit`; raise CarpoolError if that is impossible.

        Flow is summed, and is NaN if any subinterval is missing. Speed is averaged.
        """
        return self._convert_unit(unit)._resample_rows(interval)

    def _convert_unit(self, unit: str) -> ReadingTable:
        if unit == self.unit:
            return self
        if self.unit in KMH_PER_UNIT and unit in KMH_PER_UNIT:
            factor = np.float32(KMH_PER_UNIT[self.unit] / KMH_PER_UNIT[unit])
            return replace(self, values=self.values * factor, unit=unit)
        if not self.unit and unit in KMH_PER_UNIT:
            raise CarpoolError(
                f"These speeds have no stated unit, so they cannot be given in {unit}",
                "Add the data again with --unit km/h or --unit mph",
            )
        raise CarpoolError(
            f"{self.measure.capitalize()} in {self.unit or 'an unstated unit'} "
            f"cannot be given in {unit or 'an unstated unit'}",
            "Use a study whose measure and unit suit this dataset",
        )

    def _resample_rows(self, interval: int) -> ReadingTable:
        if interval == self.interval:
            return self
        if interval <= 0 or interval % self.interval:
            raise CarpoolError(
                f"Readings every {format_interval(self.interval)} "
                f"cannot be turned into readings every {format_interval(interval)}",
                f"Use an interval that is a multiple of {format_interval(self.interval)}",
            )
        if not len(self.times):
            return replace(self, interval=interval)
        phase = self.times[0] % self.interval
        times, starts = np.unique(self.times - (self.times - phase) % interval, return_index=True)
        observed_mask = ~np.isnan(self.values)
        counts = np.add.reduceat(observed_mask, starts, axis=0, dtype=np.int32)
        sums = np.add.reduceat(np.where(observed_mask, self.values, 0), starts, axis=0, dtype=np.float64)
        if self.measure == "flow":
            values = np.where(counts == interval // self.interval, sums, np.nan)
        else:
            values = np.where(counts > 0, sums / np.maximum(counts, 1), np.nan)
        return replace(self, times=times, values=values.astype(np.float32), interval=interval).drop_empty_rows()


class TimeGrid(NamedTuple):
    """The valid start times of readings: `phase` seconds after each multiple of `interval`."""

    interval: int
    phase: int

    def snap_times(self, times: IntArray) -> IntArray:
        """Return `times` rounded to the nearest grid time."""
        return (times - self.phase + self.interval // 2) // self.interval * self.interval + self.phase

    def is_aligned(self, times: IntArray) -> BoolArray:
        """Return a mask of the `times` that are within the clock-drift tolerance of a grid time."""
        tolerance = 60 if self.interval >= 900 else min(30, self.interval // 5)
        return np.asarray(np.abs(self.snap_times(times) - times) <= tolerance)


def get_max_valid_value(measure: Measure, unit: str, interval: int) -> float:
    """Return the largest valid reading. The flow limit allows for a sensor that totals a whole district."""
    if measure == "speed":
        return 250 / KMH_PER_UNIT.get(unit, 1)
    return 100_000 * max(1, interval / 3600)


def format_interval(seconds: int) -> str:
    """Return `seconds` as "15 min", or as "90 s" if it is not a whole number of minutes."""
    return f"{seconds // 60} min" if seconds % 60 == 0 else f"{seconds} s"
