"""Scales the prediction interval by the model's latest errors, so that its coverage holds as traffic changes.

The errors come from forecasts at anchors, which are origins one horizon apart, so each reading has one error. A
score is an error divided by the calibrated bound on its side: 80% of the validation scores are at most 1.
"""

from collections.abc import Awaitable, Callable

import numpy as np

from carpool_core.common.arrays import FloatArray, IntArray, find_rows
from carpool_core.common.time import DAY, HOUR
from carpool_core.forecasting.intervals import COVERAGE, compute_error_bounds
from carpool_core.timeseries.table import ReadingTable

type Predict = Callable[[IntArray, IntArray], Awaitable[FloatArray]]  # origins and sensors to [window, step]

_RECENT_READINGS = 12
_TYPICAL_SCORE = 0.62  # the mean score of Gaussian errors
_PRIOR_READINGS = 12
_MAX_SCORE = 8
_CALIBRATION_HOURS = 96
_MAX_CALIBRATION_ANCHORS = 512
_MAX_CALIBRATION_SENSORS = 24
_MIN_CALIBRATION_SCORES = 100
_SITE_FACTOR_RANGE = (0.5, 4)


class IntervalScaler:
    """Computes width factors for one model. `table` must lack the readings that are suspect at their own time."""

    def __init__(self, table: ReadingTable, quantiles: FloatArray, predict: Predict) -> None:
        self._table, self._quantiles, self._predict = table, quantiles, predict
        self._offsets = table.interval * np.arange(1, len(quantiles) + 1)
        self._stride = int(self._offsets[-1])

    async def compute_factors(self, origins: IntArray) -> FloatArray:
        """Return [origin, sensor]: the sensor's factor times the site's, from readings up to the origin only.

        The sensor's factor follows its latest scores. The site's is set once a day, to the value that would have
        given `COVERAGE` over the last few days.
        """
        sensors = np.arange(len(self._table.sensor_ids))
        if not (self._quantiles.size and self._table.values.size and len(origins)):
            return np.ones((len(origins), len(sensors)), np.float32)
        days, day_indices = np.unique(origins // DAY, return_inverse=True)
        site_factors = await self._compute_site_factors(days * DAY)
        return (await self._score_origins(origins, sensors))[0] * site_factors[day_indices, None]

    async def _compute_site_factors(self, day_starts: IntArray) -> FloatArray:
        sensor_count = len(self._table.sensor_ids)
        sensors = np.linspace(0, sensor_count - 1, min(sensor_count, _MAX_CALIBRATION_SENSORS)).astype(np.int64)
        anchors = np.unique(self._round_to_anchor(self._table.times))
        anchor_count = int(np.clip(_CALIBRATION_HOURS * HOUR // self._stride, 4, _MAX_CALIBRATION_ANCHORS))
        ends = np.searchsorted(anchors, day_starts - self._stride, side="right")
        spans = [anchors[max(end - anchor_count, 0) : end] for end in ends]
        factors = np.ones(len(spans), np.float32)
        if len(origins := np.unique(np.concat(spans))):
            sensor_factors, scores = await self._score_origins(origins, sensors)
            for index, span in enumerate(spans):
                rows = np.searchsorted(origins, span)
                ratios = scores[rows] / sensor_factors[rows, :, None]
                if len(ratios := ratios[~np.isnan(ratios)]) >= _MIN_CALIBRATION_SCORES:
                    factors[index] = np.clip(np.quantile(ratios, COVERAGE), *_SITE_FACTOR_RANGE)
        return factors

    async def _score_origins(self, origins: IntArray, sensors: IntArray) -> tuple[FloatArray, FloatArray]:
        """Return the sensors' factors [origin, sensor], and the scores [origin, sensor, step] of its latest anchor."""
        recent_times = origins[:, None] - self._table.interval * np.arange(_RECENT_READINGS)
        recent_anchors = self._round_to_anchor(recent_times - self._table.interval)
        own_anchors = self._round_to_anchor(origins)
        anchors = np.union1d(recent_anchors, own_anchors)
        scores = await self._score_anchors(anchors, sensors)
        steps = (recent_times - recent_anchors) // self._table.interval - 1
        recent = np.minimum(scores[np.searchsorted(anchors, recent_anchors), :, steps], _MAX_SCORE)
        totals, counts = np.nansum(recent, axis=1), np.count_nonzero(~np.isnan(recent), axis=1)
        factors = (totals / _TYPICAL_SCORE + _PRIOR_READINGS) / (counts + _PRIOR_READINGS)
        return factors.astype(np.float32), scores[np.searchsorted(anchors, own_anchors)]

    async def _score_anchors(self, anchors: IntArray, sensors: IntArray) -> FloatArray:
        """Return [anchor, sensor, step], with NaN where there is no reading."""
        rows, has_row = find_rows(self._table.times, anchors[:, None] + self._offsets)
        targets = np.where(has_row[:, None], self._table.values[rows[:, None], sensors[:, None]], np.float32("nan"))
        anchor_indices, sensor_indices = windows = np.nonzero(~np.isnan(targets).all(axis=2))
        forecasts = await self._predict(anchors[anchor_indices], sensors[sensor_indices])
        errors, (low, high) = targets[windows] - forecasts, compute_error_bounds(self._quantiles, forecasts)
        targets[windows] = np.abs(errors) / np.maximum(np.where(errors > 0, high, -low), 1e-3)
        return targets

    def _round_to_anchor(self, times: IntArray) -> IntArray:
        phase = int(self._table.times[0]) % self._table.interval
        return times - (times - phase) % self._stride
