"""Empirical coverage of the 80% prediction interval on a site's test readings, cached per model."""

import asyncio
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated

import numpy as np
from pydantic import Field

from carpool_core.common.arrays import IntArray
from carpool_core.common.atomic_io import read_file
from carpool_core.common.serialization import Digest
from carpool_core.common.time import DAY, to_seconds
from carpool_core.forecasting.metrics import find_test_origins
from carpool_core.study.bundle import compute_sha256
from carpool_core.timeseries.table import ReadingTable
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_datasite.data.model_runtime import ModelRuntime
from carpool_datasite.home import SiteHome
from carpool_datasite.inference.input_window import load_since
from carpool_datasite.inference.response import CoverageRate, IntervalCoverage
from carpool_datasite.inference.seasonal_fallback import SeasonalFallback
from carpool_datasite.models.scoring import (
    authorize_covered_read,
    count_covered,
    count_covered_targets,
    sample_coverage_sensors,
)
from carpool_datasite.study_store import SiteStudyStore

_TARGET_WINDOW_COUNT = 30_000
_MIN_ORIGINS = 50
_WEEK = 7 * DAY


class _CachedCoverage(IntervalCoverage):
    model_digest: Annotated[Digest, Field(alias="of_model")]


async def get_coverage(site: SiteHome, store: SiteStudyStore, fork_server: ForkServerClient) -> IntervalCoverage:
    """Return the saved coverage, measuring and saving it first if it is missing or stale. Nothing is logged."""
    model, today = read_file(store.model_path), datetime.now(UTC).date()
    digest, cached = compute_sha256(model), _CachedCoverage.load_optional(store.coverage_path)
    # If there were no test readings, measure again once per day: some may have been added.
    if not (cached and cached.model_digest == digest and (cached.model or cached.measured_on == today)):
        model_rate, fallback_rate = await _measure_coverage(site, store, fork_server, model)
        cached = _CachedCoverage(measured_on=today, model=model_rate, usual=fallback_rate, model_digest=digest)
        cached.save(store.coverage_path)
    return IntervalCoverage(measured_on=cached.measured_on, model=cached.model, usual=cached.usual)


async def _measure_coverage(
    site: SiteHome, store: SiteStudyStore, fork_server: ForkServerClient, model: bytes
) -> tuple[CoverageRate | None, CoverageRate | None]:
    access = await asyncio.to_thread(authorize_covered_read, site, store)
    data, time_range = access.study.spec.data, site.store.get_time_range(access.scope.dataset)
    first_origin = to_seconds(data.test_from, time_range.dataset.timezone) - data.horizon * data.interval
    table, series = await load_since(access, time_range, first_origin)
    runtime = await ModelRuntime.from_snapshot(store, access, table, series, fork_server)
    try:
        task = runtime.task
        if data.end:
            series = _truncate_series(series, to_seconds(data.end, series.timezone))
        origins = find_test_origins(series.times, task.test_from, task.horizon, task.interval)
        origin_count = min(len(origins), max(_MIN_ORIGINS, _TARGET_WINDOW_COUNT // len(series.sensor_ids)))
        origins = np.sort(np.random.default_rng(0).choice(origins, origin_count, replace=False))
        with runtime.use_trainer() as trainer:
            model_counts = await count_covered_targets(trainer, model, series, origins, task.test_from)
    finally:
        await runtime.trainer.close()
    fallback_rate = await asyncio.to_thread(_measure_fallback_coverage, series, task.test_from, task.holidays)
    return _compute_rate([model_counts]), fallback_rate


def _measure_fallback_coverage(series: ReadingTable, test_from: int, holidays: str | None) -> CoverageRate | None:
    """Measure the fallback on each week of the test period, fitted on the readings before that week."""
    series = series.select_sensors(sample_coverage_sensors(series, test_from))
    weeks: IntArray = (series.times - test_from) // _WEEK
    counts = []
    for week in np.unique(weeks[weeks >= 0]).tolist():
        if len((history := _truncate_series(series, test_from + week * _WEEK)).times):
            _, low, high = SeasonalFallback(history, holidays).predict(series.times[weeks == week])
            counts.append(count_covered(series.values[weeks == week], low, high))
    return _compute_rate(counts)


def _truncate_series(series: ReadingTable, end: int) -> ReadingTable:
    row_count = np.searchsorted(series.times, end)
    return replace(series, times=series.times[:row_count], values=series.values[:row_count])


def _compute_rate(counts: list[tuple[int, int]]) -> CoverageRate | None:
    total = sum(count for _, count in counts)
    return CoverageRate(share=round(sum(count for count, _ in counts) / total, 3), checked=total) if total else None
