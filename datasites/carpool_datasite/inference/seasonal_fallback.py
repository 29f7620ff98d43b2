"""Seasonal mean by time of day and day type, used for times beyond the model's horizon."""

from dataclasses import replace

import numpy as np

from carpool_core.common.arrays import FloatArray, IntArray
from carpool_core.common.time import DAY
from carpool_core.forecasting import baselines
from carpool_core.forecasting.features.builder import REFERENCE_DAYS
from carpool_core.forecasting.intervals import calibrate_quantiles, compute_bounds
from carpool_core.forecasting.suspect import find_suspect_readings
from carpool_core.timeseries.table import ReadingTable

_HOLDOUT_DAYS = 7
_MAX_CALIBRATION_SAMPLES = 100_000


class SeasonalFallback:
    """Seasonal mean of the last four weeks, with an interval calibrated on the last week's errors."""

    def __init__(self, series: ReadingTable, holidays: str | None = None) -> None:
        """Fit to `series` without its suspect readings. A holiday of the calendar `holidays` counts as a Sunday."""
        self._holidays = holidays
        days = np.unique(series.times // DAY)
        first_row = np.searchsorted(series.times, days[-REFERENCE_DAYS - 1 :][0] * DAY)
        values = np.where(find_suspect_readings(series)[first_row:], np.float32("nan"), series.values[first_row:])
        # A sensor that reads zero throughout keeps its zeros, or it would get the site's mean.
        is_empty = np.isnan(values).all(axis=0)
        values[:, is_empty] = series.values[first_row:, is_empty]
        self._series = series = replace(series, times=series.times[first_row:], values=values)
        row_count = len(series.times)
        split = max(1, row_count * 3 // 4, row_count - _HOLDOUT_DAYS * DAY // series.interval)
        predictions, targets = self._compute_seasonal_mean(split, series.times[split:]), series.values[split:]
        indices = np.flatnonzero(~np.isnan(targets) & ~np.isnan(series.values[:split]).all(axis=0))
        sample = np.random.default_rng(0).choice(indices, min(len(indices), _MAX_CALIBRATION_SAMPLES), replace=False)
        self._quantiles = calibrate_quantiles(predictions.ravel()[sample, None], targets.ravel()[sample, None])

    def predict(self, times: IntArray) -> FloatArray:
        """Return an array of shape [(value, low, high), time, sensor]."""
        values = self._compute_seasonal_mean(len(self._series.times), times)[..., None]
        return np.stack([values, *compute_bounds(self._quantiles, values)])[..., 0]

    def _compute_seasonal_mean(self, row_count: int, times: IntArray) -> FloatArray:
        until = int(self._series.times[row_count - 1]) + 1
        origins = times - self._series.interval
        return baselines.forecast_seasonal_mean(self._series, origins, 1, until, self._holidays)[:, :, 0]
