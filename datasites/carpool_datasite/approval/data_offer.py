"""The readings that a policy offers to a study, and whether they are enough for it."""

from dataclasses import dataclass
from datetime import date, datetime, time

import numpy as np

from carpool_core.common.text import format_count
from carpool_core.common.time import DAY, to_datetime, to_seconds
from carpool_core.errors import CarpoolError
from carpool_core.forecasting.features.windows import WindowSampler
from carpool_core.forecasting.holiday_calendar import NO_HOLIDAYS, check_holiday_calendar
from carpool_core.queries.statistics import MIN_READINGS, MIN_SENSORS_PER_STEP, count_usable_readings
from carpool_core.study.task_builder import build_task
from carpool_core.timeseries.storage.datasets import Dataset
from carpool_core.timeseries.table import ReadingTable
from carpool_core.transport.messages import RequestRefusedError
from carpool_datasite.authorization import Authorization
from carpool_datasite.data.shared_runtime import MIN_TRAINING_WINDOWS
from carpool_datasite.data.snapshot import DataAccess, SnapshotKey
from carpool_datasite.privacy.spending import preview_spending


@dataclass(frozen=True)
class DataOffer:
    """The sensors and days of a dataset that a policy offers. `problem` says why the study cannot use them."""

    problem: str | None
    measure: str = ""
    stored_sensor_count: int = 0
    sensor_count: int = 0
    days: tuple[date, date] | None = None  # the first and the last
    timezone: str | None = None


def get_data_offer(authorization: Authorization) -> DataOffer:
    """Return what the policy offers for the authorization's study and use. It reads no readings."""
    site, data = authorization.site, authorization.study.spec.data
    key = SnapshotKey.from_authorization(authorization)
    if key.dataset not in site.store.get_schemas():
        return DataOffer(f"this site has no dataset called {key.dataset}")
    stored = site.store.get_time_range(key.dataset)
    dataset, sensors = stored.dataset, site.store.get_sensor_ids(key.dataset)
    if stored.start is None or stored.end is None:
        return DataOffer(f"the dataset {key.dataset} has no readings")
    offered_count = len(authorization.policy.original.data.filter_allowed_sensors(sensors))

    min_seconds, max_seconds = stored.start - 2 * DAY, stored.end + 2 * DAY  # a study's date can overflow a datetime

    def get_day(seconds: int) -> date:
        return to_datetime(min(max(seconds, min_seconds), max_seconds), dataset.timezone).date()

    first_day = max(get_day(stored.start), key.first_day or date.min)
    last_day = min(get_day(stored.end), key.last_day or date.max)
    last_training_day = get_day(to_seconds(data.validation_from, dataset.timezone) - 1)
    first_used_day = max(first_day, get_day(to_seconds(data.start, dataset.timezone))) if data.start else first_day
    problem: str | None
    if dataset.measure != data.measure:
        problem = f"the dataset {key.dataset} holds {dataset.measure}, and the study needs {data.measure}"
    elif not offered_count:
        problem = f"data.sensors and data.except_sensors leave no sensor of {key.dataset}"
    elif first_day > last_day:
        problem = f"data.first_day, data.last_day and data.keep_days leave no reading of {key.dataset}"
    elif first_used_day > last_day:
        problem = "no offered reading is in the study's period"
    elif authorization.policy_context.use != "forecast" and first_used_day > last_training_day:
        problem = "no offered reading is in the study's training period"
    else:
        problem = _find_conversion_problem(dataset, data.interval, data.unit)
    days = (first_day, last_day) if first_day <= last_day else None
    return DataOffer(problem, dataset.measure, len(sensors), offered_count, days, dataset.timezone)


def find_training_problem(authorization: Authorization) -> str | None:
    """Load the offered readings as the site does, and return why it could not train on them, or None.

    Call it only if the policy allows the dataset and `get_data_offer` finds no problem. It charges nothing.
    """
    spec = authorization.study.spec
    plan = preview_spending(authorization.site, spec, authorization.policy.original).plan
    try:
        table, _ = DataAccess.authorize(authorization).load_blocking()
        if spec.data.holidays not in (None, NO_HOLIDAYS):
            check_holiday_calendar(spec.data.holidays)
    except RequestRefusedError as refusal:
        return refusal.detail
    except CarpoolError as error:
        return error.cause
    task = build_task(spec, table.timezone)
    if plan and plan.days_over_cap:
        first_day = min(plan.releases, default=date.max)
        if to_seconds(datetime.combine(first_day, time()), table.timezone) >= task.validation_from:
            return "privacy.total_epsilon leaves no day of the study's training period"
    if not spec.has_model:
        if count_usable_readings(table, (0, task.test_from)):
            return None
        return f"a site contributes only with {MIN_READINGS} readings in steps with {MIN_SENSORS_PER_STEP} sensors"
    window_count = len(WindowSampler(table, table.times, task.horizon, None, task.validation_from))
    if window_count < MIN_TRAINING_WINDOWS:
        windows = format_count(window_count, "training window")
        return f"the offered readings give {windows}, and a site contributes only with {MIN_TRAINING_WINDOWS}"
    return None


def _find_conversion_problem(dataset: Dataset, interval: int, unit: str) -> str | None:
    times, values, positions = np.empty(0, np.int64), np.empty((0, 0), np.float32), np.empty((0, 2))
    table = ReadingTable(times, values, (), positions, dataset.interval, None, dataset.measure, dataset.unit)
    try:
        table.resample_and_convert(interval, unit)
    except CarpoolError as error:
        return error.cause[0].lower() + error.cause[1:]
    return None
