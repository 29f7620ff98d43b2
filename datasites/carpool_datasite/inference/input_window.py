"""Loading of a forecast's input window: about a month of readings, none after `as_of`."""

from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta
from typing import Self

import numpy as np

from carpool_core.common.time import DAY, to_datetime, to_local_seconds, to_seconds
from carpool_core.errors import CarpoolError
from carpool_core.forecasting.features.builder import RECENT_STEPS, REFERENCE_DAYS
from carpool_core.study.spec import DataConfig
from carpool_core.timeseries.storage.datasets import DatasetTimeRange
from carpool_core.timeseries.table import ReadingTable
from carpool_datasite.authorization import authorize
from carpool_datasite.data.snapshot import DataAccess
from carpool_datasite.home import SiteHome
from carpool_datasite.inference.request import ForecastRequest
from carpool_datasite.study_store import SiteStudyStore

type Tables = tuple[ReadingTable, ReadingTable]  # the same readings with true sensor ids and with pseudonyms


@dataclass(frozen=True)
class ForecastTimes:
    """A request's times in epoch seconds. The `*_step` fields are on the study's time grid."""

    as_of: int
    current_step: int  # the step that contains `as_of`
    last_step: int  # the last step that the forecast may use
    target_step: int | None
    has_future_readings: bool  # some readings are later than the current time

    @classmethod
    def from_request(cls, request: ForecastRequest, data_config: DataConfig, time_range: DatasetTimeRange) -> Self:
        """Resolve the times of `request`; raise CarpoolError if `at` is before `as_of`."""
        dataset, interval = time_range.dataset, data_config.interval

        def round_to_step(time: int) -> int:
            return time - (time - dataset.phase) % interval

        # Readings without a time zone are in local time; assume that of this machine.
        as_of = to_seconds(datetime.now(UTC) if dataset.timezone else datetime.now(), dataset.timezone)
        target_step = None if request.at is None else round_to_step(to_seconds(request.at, dataset.timezone))
        has_future_readings = time_range.end is not None and time_range.end > as_of + interval
        if request.as_of == "latest" and not time_range.is_fleet:
            as_of = max(as_of, time_range.end or 0)
        elif isinstance(request.as_of, datetime):
            as_of = to_seconds(request.as_of, dataset.timezone)
            if target_step is not None and target_step + interval <= as_of:
                raise CarpoolError("The time to forecast is before --as-of", "Give a later --at")
        # A step is usable once its last subinterval starts; for a fleet, only once the step has ended.
        last_step = round_to_step(as_of - interval + (0 if time_range.is_fleet else dataset.interval))
        if target_step is not None and target_step <= last_step:
            as_of = last_step = target_step - interval
        if time_range.end is not None:
            last_step = min(last_step, round_to_step(time_range.end))
        return cls(as_of, round_to_step(as_of), last_step, target_step, has_future_readings and request.as_of is None)


def authorize_read(site: SiteHome, study_store: SiteStudyStore) -> DataAccess:
    """Check the grant and the policy for a forecast, and log the read."""
    with authorize(site, study_store, "forecast") as authorization:
        return DataAccess.authorize_and_log(authorization)


async def load_since(access: DataAccess, time_range: DatasetTimeRange, origin: int) -> Tables:
    """Load all readings needed by forecasts from `origin` onward."""
    scope = access.scope
    with suppress(CarpoolError):  # no readings up to `origin`, so there are none to skip
        window, _ = await load_window(access, time_range, origin)
        first_day = to_datetime(window.times[0], window.timezone).date()
        scope = scope.replace(first_day=max(first_day, scope.first_day or date.min))
    return await replace(access, scope=scope).load()


async def load_window(
    access: DataAccess, time_range: DatasetTimeRange, last_step: int, cached: ReadingTable | None = None
) -> Tables:
    """Load the days that the model's inputs need up to `last_step`, counting only days with readings.

    `cached` is the unchanged prefix of an earlier window, which is not loaded again. Raise CarpoolError
    if the policy allows no reading up to `last_step`.
    """
    data, scope, timezone = access.study.spec.data, access.scope, time_range.dataset.timezone
    input_seconds = 2 * data.horizon * data.interval + max(DAY, RECENT_STEPS * data.interval)
    required_days = span_days = REFERENCE_DAYS + 1 + -(-input_seconds // DAY)
    last_day = min(to_datetime(last_step + data.interval - 1, timezone).date(), scope.last_day or date.max)
    earliest_day = last_day if time_range.start is None else to_datetime(time_range.start, timezone).date()
    earliest_day = max(earliest_day, scope.first_day or date.min)
    # Reusing `cached` saves work only if it ends within `span_days` of `last_day`.
    resume_day = to_datetime(cached.times[-1], timezone).date() if cached and len(cached.times) else date.min
    if not earliest_day <= resume_day <= last_day or (last_day - resume_day).days > span_days:
        cached = None
    while True:
        first_day = resume_day if cached else last_day - timedelta(days=min(span_days, (last_day - earliest_day).days))
        table, series = await replace(access, scope=scope.replace(first_day=first_day, last_day=last_day)).load()
        if cached and cached.sensor_ids != table.sensor_ids:
            cached = None
            continue
        table = _append_new_rows(cached, table) if cached else table
        days = to_local_seconds(table.times[table.times <= last_step], timezone) // DAY
        unique_days = np.unique(days)
        if cached or len(unique_days) >= required_days or first_day <= earliest_day:
            break
        span_days *= 2
    if not len(days):
        raise CarpoolError(
            f"There is no reading up to {to_datetime(last_step, timezone):%Y-%m-%d %H:%M} that the policy lets this "
            "study use",
            "Check the time against `carpool site datasets` and `carpool site policy`",
        )
    rows = slice(int(np.argmax(days >= unique_days[-required_days:][0])), len(days))
    table = replace(table, times=table.times[rows], values=table.values[rows])
    return table, replace(table, sensor_ids=series.sensor_ids)


def select_steps_before(table: ReadingTable, end: int) -> ReadingTable:
    """Return the rows whose interval ends at or before `end`."""
    row_count = np.searchsorted(table.times, end - table.interval, side="right")
    return replace(table, times=table.times[:row_count], values=table.values[:row_count])


def _append_new_rows(cached: ReadingTable, loaded: ReadingTable) -> ReadingTable:
    rows = slice(np.searchsorted(loaded.times, cached.times[-1], side="right"), None)
    times, values = np.concat([cached.times, loaded.times[rows]]), np.concat([cached.values, loaded.values[rows]])
    return replace(loaded, times=times, values=values)
