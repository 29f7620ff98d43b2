"""Runs one model over one period of the true readings. Nothing here writes to the audit log."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from datetime import date, datetime, time

import numpy as np

from carpool_core.common.arrays import FloatArray, IntArray, find_rows
from carpool_core.common.atomic_io import read_file
from carpool_core.common.time import DAY, to_datetime, to_seconds
from carpool_core.forecasting.metrics import ErrorSums, compute_error_sums, find_test_origins
from carpool_core.timeseries.table import ReadingTable
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_core.worker.host.trainer import LocalTrainer
from carpool_datasite.authorization import authorize
from carpool_datasite.data.model_runtime import ModelRuntime
from carpool_datasite.data.snapshot import DataAccess
from carpool_datasite.home import SiteHome
from carpool_datasite.inference.input_window import load_since, select_steps_before
from carpool_datasite.models.registry import load_spec
from carpool_datasite.study_store import SiteStudyStore

_MIN_PERIOD_STEPS = 48  # lengthens the period of a model whose steps are hours or days
_MIN_ORIGINS = 12
_MIN_SAMPLED_ORIGINS = 48
_MAX_COVERAGE_SENSORS = 200  # an interval costs about five forecasts


@dataclass(frozen=True)
class Period:
    """The times [start, end) in epoch seconds, in a dataset whose time zone is `timezone`."""

    start: int
    end: int
    timezone: str | None

    def to_datetimes(self) -> dict[str, datetime]:
        """Return `start` and `end` by name."""
        return {"start": to_datetime(self.start, self.timezone), "end": to_datetime(self.end, self.timezone)}

    def starting_at(self, earliest: int) -> Period:
        """Return the part from `earliest` on, which may be empty."""
        return replace(self, start=min(max(self.start, earliest), self.end))


@dataclass(frozen=True)
class SampleScore:
    """A model's errors from a sample of origins."""

    sums: ErrorSums
    coverage: float | None  # the fraction of targets inside the prediction interval, if it was requested
    is_representative: bool  # the origins span a day, so they include every time of day that has readings


def authorize_covered_read(site: SiteHome, store: SiteStudyStore) -> DataAccess:
    """Check the grant and the policy for a read that an earlier log entry covers."""
    with authorize(site, store, "forecast") as authorization:
        return DataAccess.authorize(authorization)


def find_recent_period(access: DataAccess, day_count: int) -> Period:
    """Return the last `day_count` local days that have allowed readings, up to the end of the latest one."""
    scope, store = access.scope, access.site.store
    time_range = store.get_time_range(scope.dataset)
    timezone = time_range.dataset.timezone
    first_day, last_day = scope.first_day or date.min, scope.last_day or date.max
    days = [row.day for row in store.get_coverage(scope.dataset) if row.reading_count]
    if not (days := [day for day in days if first_day <= day <= last_day]) or time_range.end is None:
        return Period(0, 0, timezone)
    day_count = max(day_count, _MIN_PERIOD_STEPS * access.study.spec.data.interval // DAY)
    start = to_seconds(datetime.combine(days[-day_count:][0], time.min), timezone)
    end = to_seconds(datetime.combine(days[-1], time.max), timezone) + 1
    # A fleet's latest interval still receives points.
    return Period(start, min(end, time_range.end + time_range.dataset.interval * (not time_range.is_fleet)), timezone)


def get_training_end(site: SiteHome, store: SiteStudyStore, timezone: str | None) -> int:
    """Return the time from which neither the model nor any that it started from was trained or selected."""
    spec = load_spec(store)
    end = to_seconds(spec.data.test_from, timezone)
    while spec.start_from and site.has_study(spec.start_from):
        spec = load_spec(site.get_study_store(spec.start_from))
        end = max(end, to_seconds(spec.data.test_from, timezone))
    return end


@asynccontextmanager
async def open_period_runtime(
    store: SiteStudyStore, access: DataAccess, period: Period, fork_server: ForkServerClient
) -> AsyncIterator[ModelRuntime]:
    """Yield a runtime with the readings of `period`, and those before it that the model's inputs need."""
    data, scope = access.study.spec.data, access.scope
    last_day = min(to_datetime(period.end - 1, period.timezone).date(), scope.last_day or date.max)
    tables = await load_since(
        replace(access, scope=scope.replace(last_day=last_day)),
        access.site.store.get_time_range(scope.dataset),
        period.start - data.horizon * data.interval,
    )
    table, series = (select_steps_before(table, period.end) for table in tables)
    runtime = await ModelRuntime.from_snapshot(store, access, table, series, fork_server)
    try:
        yield runtime
    finally:
        await runtime.trainer.close()


async def score_sample(
    runtime: ModelRuntime,
    period: Period,
    window_count: int,
    *,
    targets: ReadingTable | None = None,
    with_interval: bool = False,
) -> SampleScore:
    """Score about `window_count` (origin, sensor) windows, sampled from `targets` (default: the runtime's readings).

    `targets` must have the runtime's sensors, step and unit. The same `targets` give the same sample.
    """
    series, interval = runtime.series if targets is None else targets, runtime.task.interval
    origins = find_test_origins(series.times, period.start, 1, interval)
    is_representative = len(origins) >= _MIN_ORIGINS and bool(origins[-1] - origins[0] + interval >= DAY)
    origins = _sample_origins(origins, max(_MIN_SAMPLED_ORIGINS, window_count // len(series.sensor_ids)))
    model, coverage = read_file(runtime.study_store.model_path), None
    with runtime.use_trainer() as trainer:
        forecasts = await trainer.forecast(model, origins)
        if with_interval:
            covered_count, target_count = await count_covered_targets(
                trainer, model, series, origins, period.start, forecasts
            )
            coverage = covered_count / target_count if target_count else None
    sums = await asyncio.to_thread(compute_error_sums, series, origins, forecasts, period.start, period.end)
    return SampleScore(sums, coverage, is_representative)


def sample_coverage_sensors(series: ReadingTable, start: int) -> IntArray:
    """Return the ascending columns on which coverage is measured: all, or a sample with readings from `start`."""
    if len(series.sensor_ids) <= _MAX_COVERAGE_SENSORS:
        return np.arange(len(series.sensor_ids))
    columns = np.flatnonzero(~np.isnan(series.values[np.searchsorted(series.times, start) :]).all(axis=0))
    return np.sort(np.random.default_rng(0).permutation(columns)[:_MAX_COVERAGE_SENSORS])


async def count_covered_targets(
    trainer: LocalTrainer,
    model: bytes,
    series: ReadingTable,
    origins: IntArray,
    start: int,
    forecasts: FloatArray | None = None,
) -> tuple[int, int]:
    """Return `count_covered` for the intervals of `model` from `origins`, on the sampled readings from `start`.

    `forecasts` may give those of `model` from `origins` for every sensor, which are then not computed again.
    """
    sensors = sample_coverage_sensors(series, start)
    values = await trainer.forecast(model, origins, sensors=sensors) if forecasts is None else forecasts[:, sensors]
    low, high = await trainer.compute_interval(model, origins, values, sensors)
    times = origins[:, None] + series.interval * np.arange(1, low.shape[2] + 1)
    rows, is_scored = find_rows(series.times, times)
    is_scored &= times >= start
    low, high = (bound.transpose(0, 2, 1)[is_scored] for bound in (low, high))
    return count_covered(series.values[np.ix_(rows[is_scored], sensors)], low, high)


def count_covered(targets: FloatArray, low: FloatArray, high: FloatArray) -> tuple[int, int]:
    """Return the number of `targets` within [low, high], and the number that are not NaN."""
    return int(np.sum((low <= targets) & (targets <= high))), int(np.sum(~np.isnan(targets)))


def _sample_origins(origins: IntArray, origin_count: int) -> IntArray:
    """Return one random origin from each of `origin_count` equal parts; a fixed stride could align with the day."""
    if len(origins) <= origin_count:
        return origins
    bounds = np.arange(origin_count + 1) * len(origins) // origin_count
    return origins[np.random.default_rng(0).integers(bounds[:-1], bounds[1:])]
