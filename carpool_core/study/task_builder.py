"""Converts a study spec to a forecasting task."""

from carpool_core.common.time import to_seconds
from carpool_core.forecasting.holiday_calendar import resolve_holidays
from carpool_core.forecasting.task import ForecastTask
from carpool_core.study.spec import StudySpec


def build_task(spec: StudySpec, timezone: str | None) -> ForecastTask:
    """Return the task of `spec`, with its split dates and default holidays taken from the site's `timezone`."""
    data = spec.data
    validation_from, test_from = to_seconds(data.validation_from, timezone), to_seconds(data.test_from, timezone)
    # A study with version 1 inputs has no default calendar.
    holidays = resolve_holidays(data.holidays, timezone if spec.training.features_version > 1 else None)
    return ForecastTask(
        data.horizon,
        data.interval,
        data.measure,
        validation_from,
        test_from,
        spec.training,
        spec.seed,
        holidays=holidays,
    )
