"""The query that pools descriptive statistics of the sites' readings."""

from typing import Literal, NamedTuple

import numpy as np
from pydantic import Field

from carpool_core.common.arrays import DoubleArray
from carpool_core.common.serialization import FrozenModel
from carpool_core.common.time import DAY, HOUR, to_local_seconds
from carpool_core.queries.base import Query
from carpool_core.queries.rounding import round_count, round_ratio
from carpool_core.secure_aggregation.encoding import VectorEncoding
from carpool_core.study.spec import StudySpec
from carpool_core.timeseries.table import ReadingTable

MIN_READINGS = 500
# Applied to each step, so that no difference between two studies' periods or rosters isolates one sensor.
MIN_SENSORS_PER_STEP = 3
_MIN_READINGS_PER_BIN = 10
_HOUR_COUNT, _BIN_COUNT = 24, 14
# Lower bin edges by unit. They are fixed, because chosen edges would allow a binary search for one reading.
BIN_EDGES = {
    "vehicles": (0, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10_000),
    "km/h": tuple(range(0, 140, 10)),
    "mph": tuple(range(0, 84, 6)),
    "": tuple(range(0, 140, 10)),
}


class HistogramBin(FrozenModel):
    """The share of readings in [`low`, `high`). The first bin includes values that noise made negative."""

    low: int
    high: int | None
    share: float


class PooledStatistics(FrozenModel):
    """The released result of a statistics study. The field names are `--json` keys."""

    sites: int
    sensors: int
    coverage: float  # the fraction of sensor steps that have a reading
    unit: str
    histogram: tuple[HistogramBin, ...]
    daily_profile: tuple[float | None, ...]  # the mean reading by local hour; None where too few sites have one


class _Totals(NamedTuple):
    """The parts of the summed vector, in their encoded order."""

    scalars: DoubleArray  # sites, sensors, readings, sensor steps
    bin_counts: DoubleArray
    hourly_sums: DoubleArray
    hourly_counts: DoubleArray
    hourly_site_counts: DoubleArray


_OFFSETS = np.cumsum([4, _BIN_COUNT, _HOUR_COUNT, _HOUR_COUNT, _HOUR_COUNT])


class StatisticsQuery(Query, release_category="statistics"):
    """Sensor count, coverage, histogram and mean daily profile."""

    kind: Literal["statistics"] = "statistics"
    min_site_count: int = Field(ge=3, le=256)  # for an hour's mean to be released

    def get_encoding(self, spec: StudySpec, parameter_count: int) -> VectorEncoding:
        """Return an encoding of summed statistics only. Neither argument is used."""
        return VectorEncoding(statistic_count=int(_OFFSETS[-1]))

    def release_statistics(self, statistics: DoubleArray) -> tuple[float | None, ...]:
        """Return the site count, then the rounded sensor count, coverage, bin shares and hourly means."""
        totals = _Totals(*np.split(statistics, _OFFSETS[:-1]))
        site_count, sensor_count, reading_count, step_count = totals.scalars.tolist()
        shares = totals.bin_counts / max(totals.bin_counts.sum(), 1)
        means = totals.hourly_sums / np.maximum(totals.hourly_counts, 1)
        is_released = np.rint(totals.hourly_site_counts) >= self.min_site_count
        return (
            round(site_count),
            round_count(sensor_count),
            round_ratio(reading_count / max(step_count, 1)),
            *map(round_ratio, shares),
            *(round_ratio(mean) if is_released[hour] else None for hour, mean in enumerate(means)),
        )

    def decode_statistics(self, unit: str, released: tuple[float | None, ...]) -> PooledStatistics | None:
        """Invert `release_statistics` for readings in `unit`. Return None if nothing was released."""
        if len(released) != 3 + _BIN_COUNT + _HOUR_COUNT:
            return None
        site_count, sensor_count, coverage, *shares = (value or 0 for value in released[:-_HOUR_COUNT])
        bins = zip(BIN_EDGES[unit], (*BIN_EDGES[unit][1:], None), shares, strict=True)
        return PooledStatistics(
            sites=round(site_count),
            sensors=round(sensor_count),
            coverage=coverage,
            unit=unit,
            histogram=tuple(HistogramBin(low=low, high=high, share=share) for low, high, share in bins),
            daily_profile=released[-_HOUR_COUNT:],
        )


def count_usable_readings(table: ReadingTable, period: tuple[int, int]) -> int:
    """Return how many readings in `period` (epoch seconds) enter the statistics; 0 if under MIN_READINGS."""
    counts = np.count_nonzero(~np.isnan(table.values[slice(*np.searchsorted(table.times, period))]), axis=1)
    return total if (total := int(counts[counts >= MIN_SENSORS_PER_STEP].sum())) >= MIN_READINGS else 0


def encode_site_statistics(table: ReadingTable, period: tuple[int, int], weight: float) -> DoubleArray:
    """Return one site's input for `period`, or zeros. `weight` scales all but the site and sensor counts.

    Figures are rounded here too, because members see the exact total and could subtract two studies' totals.
    """
    if not count_usable_readings(table, period):
        return np.zeros(_OFFSETS[-1])
    rows = slice(*np.searchsorted(table.times, period))
    values, is_present = table.values[rows], ~np.isnan(table.values[rows])
    row_counts, sensor_count = np.count_nonzero(is_present, axis=1), int(is_present.any(axis=0).sum())
    step_count = sensor_count * -(-(period[1] - period[0]) // table.interval)
    coverage, rounded_steps = round_ratio(row_counts.sum() / step_count), round_count(step_count) * weight

    is_usable = row_counts >= MIN_SENSORS_PER_STEP
    is_present &= is_usable[:, None]
    hours = to_local_seconds(table.times[rows], table.timezone) % DAY // HOUR
    counts = np.bincount(hours, row_counts * is_usable, _HOUR_COUNT)
    sums = np.bincount(hours, values.sum(axis=1, dtype=np.float64, where=is_present), _HOUR_COUNT)
    means, counts = np.vectorize(round_ratio)(sums / np.maximum(counts, 1)), _round_bin_counts(counts)
    bin_counts, _ = np.histogram(values[is_present], [-np.inf, *BIN_EDGES[table.unit][1:], np.inf])
    totals = _Totals(
        scalars=np.array([1, round_count(sensor_count), coverage * rounded_steps, rounded_steps], np.float64),
        bin_counts=_round_bin_counts(bin_counts.astype(np.float64)) * weight,
        hourly_sums=means * counts * weight,
        hourly_counts=counts * weight,
        hourly_site_counts=np.sign(counts),
    )
    return np.concatenate(totals)


def _round_bin_counts(counts: DoubleArray) -> DoubleArray:
    """Round to tens and two significant digits, and zero the bins with under _MIN_READINGS_PER_BIN."""
    return np.array([round_count(round(count, -1)) * (count >= _MIN_READINGS_PER_BIN) for count in counts], np.float64)
