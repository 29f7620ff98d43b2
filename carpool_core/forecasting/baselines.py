"""Persistence and seasonal-mean baselines. Both return [origin, sensor, step] without NaN."""

import numpy as np

from carpool_core.common.arrays import FloatArray, IntArray, compute_nanmean, forward_fill
from carpool_core.common.time import DAY, DAY_TYPE_COUNT, to_local_seconds
from carpool_core.forecasting.holiday_calendar import find_holidays, get_calendar_day_type
from carpool_core.timeseries.table import ReadingTable


def forecast_persistence(table: ReadingTable, origins: IntArray, horizon: int, fit_until: int) -> FloatArray:
    """Repeat each sensor's latest reading or, if it has none yet, the site's mean before `fit_until`."""
    rows = np.searchsorted(table.times, origins, side="right") - 1
    latest = np.full((len(origins), len(table.sensor_ids)), np.nan, np.float32)
    for sensor, readings in enumerate(table.values.T):
        latest[rows >= 0, sensor] = forward_fill(readings)[rows[rows >= 0]]
    if np.isnan(latest).any():
        fit_values = table.values[: np.searchsorted(table.times, fit_until)]
        latest[np.isnan(latest)] = _compute_site_mean(compute_nanmean(fit_values, 0))
    return np.repeat(latest[:, :, None], horizon, axis=2)


def forecast_seasonal_mean(
    table: ReadingTable, origins: IntArray, horizon: int, fit_until: int, holidays: str | None = None
) -> FloatArray:
    """Return each sensor's mean before `fit_until` for the target's time of day and day type.

    The fallbacks, in order, are its mean for that time on any day, its overall mean, and the site's mean.
    A holiday of the calendar `holidays` counts as a Sunday.
    """
    fit_values = table.values[: np.searchsorted(table.times, fit_until)]
    fit_times = to_local_seconds(table.times[: len(fit_values)], table.timezone)
    target_times = to_local_seconds(origins[:, None] + table.interval * np.arange(1, horizon + 1), table.timezone)
    groups, inverse = np.unique(_get_seasonal_group(target_times, table.interval, holidays), return_inverse=True)
    fit_groups = _get_seasonal_group(fit_times, table.interval, holidays)

    sensor_means = compute_nanmean(fit_values, 0)
    seasonal_means = _compute_group_means(fit_values, fit_groups, groups)
    time_of_day_means = _compute_group_means(fit_values, fit_groups // DAY_TYPE_COUNT, groups // DAY_TYPE_COUNT)
    for fallback in (time_of_day_means, sensor_means, _compute_site_mean(sensor_means)):
        seasonal_means = np.where(np.isnan(seasonal_means), fallback, seasonal_means)
    return seasonal_means[inverse].transpose(0, 2, 1)


def _get_seasonal_group(local_times: IntArray, interval: int, holidays: str | None) -> IntArray:
    day_types = get_calendar_day_type(local_times, find_holidays(holidays, local_times))
    return local_times % DAY // interval * DAY_TYPE_COUNT + day_types


def _compute_group_means(values: FloatArray, labels: IntArray, groups: IntArray) -> FloatArray:
    """Return [group, sensor]: the mean of the rows of `values` whose label equals each of `groups`."""
    order = np.argsort(labels, kind="stable")
    starts, ends = np.searchsorted(labels[order], np.stack([groups, groups + 1]))
    means = np.empty((len(groups), values.shape[1]), np.float32)
    for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
        means[row] = compute_nanmean(values[order[start:end]], 0)
    return means


def _compute_site_mean(sensor_means: FloatArray) -> FloatArray:
    return np.nan_to_num(compute_nanmean(sensor_means, 0))
