"""A site's readings and residuals as padded [sensor, time] arrays, from which windows are sliced."""

from functools import cached_property

import numpy as np

from carpool_core.common.arrays import BoolArray, FloatArray, IntArray, compute_nanmean, find_rows, forward_fill
from carpool_core.common.time import DAY
from carpool_core.forecasting.features.options import RECENT_STEPS, REFERENCE_DAYS, FeatureOptions
from carpool_core.forecasting.features.reference_days import OTHER_TYPE_WEIGHT, swap_day_types
from carpool_core.forecasting.features.scaling import clip_inputs, estimate_scale
from carpool_core.forecasting.features.time_index import TimeIndex
from carpool_core.forecasting.holiday_calendar import get_calendar_day_type
from carpool_core.timeseries.table import Measure

_ROW_BATCH_SIZE = 64


class Residuals:
    """Clipped residuals as [row, time index], 0 where missing, and their cumulative sums."""

    def __init__(self, values: FloatArray) -> None:
        self.values = values
        self.cumsum: FloatArray = np.cumsum(values, axis=1)


class SiteArrays:
    """One row per sensor, then `site_row` for the site-wide mean, then an empty row. Suspect readings are missing."""

    def __init__(
        self,
        readings: tuple[IntArray, IntArray, FloatArray],
        time_index: TimeIndex,
        measure: Measure,
        options: FeatureOptions,
    ) -> None:
        """Index `readings`: times, local times and values[time, sensor], with at least one time."""
        self._times, self._local_times, values = readings
        self._time_index, self._measure, self._options = time_index, measure, options
        self.site_row = sensor_count = values.shape[1]
        self.row_count = sensor_count + 2

        suspect_rows, suspect_sensors = np.divmod(options.immediate_suspects, max(sensor_count, 1))
        delayed_rows, delayed_sensors = np.divmod(options.delayed_suspects, max(sensor_count, 1))
        copied_sensors = np.unique(delayed_sensors)
        self.settled_rows: IntArray = np.arange(sensor_count)
        """Each sensor's row in `values` that also lacks the delayed suspects. Such copies follow the empty row."""
        self.settled_rows[copied_sensors] = self.row_count + np.arange(len(copied_sensors))
        self.values = np.full((self.row_count + len(copied_sensors), time_index.length), np.nan, np.float32)
        self.values[:sensor_count, time_index.row_indices] = values.T
        self.values[suspect_sensors, time_index.row_indices[suspect_rows]] = np.nan
        self.values[self.row_count :] = self.values[copied_sensors]
        self.values[self.settled_rows[delayed_sensors], time_index.row_indices[delayed_rows]] = np.nan

        is_zero = values[suspect_rows, suspect_sensors] == 0
        self._first_outage_times = np.full(sensor_count, np.iinfo(np.int64).max)
        np.minimum.at(self._first_outage_times, suspect_sensors[is_zero], self._times[suspect_rows[is_zero]])
        site_mean = compute_nanmean(self.values[:sensor_count], 0)[time_index.row_indices]
        self._site_mean = np.nan_to_num(forward_fill(np.concat([[np.float32("nan")], site_mean])))

    @cached_property
    def residuals(self) -> Residuals:
        """The residuals from the seasonal mean."""
        return Residuals(self._compute_residuals(is_swapped=False))

    @cached_property
    def swapped_residuals(self) -> Residuals:
        """The residuals from the seasonal mean of the day type that `swap_day_types` gives."""
        return Residuals(self._compute_residuals(is_swapped=True))

    def get_default_levels(self, origins: IntArray, sensors: IntArray) -> FloatArray:
        """Return a level for sensors without usable readings: 0 if all were zero, else the site's latest mean."""
        site_mean = self._site_mean[np.searchsorted(self._times, origins, side="right")]
        return np.where(origins >= self._first_outage_times[sensors], np.float32(0), site_mean)

    def _compute_residuals(self, *, is_swapped: bool) -> FloatArray:
        row_indices = self._time_index.row_indices
        settled = self.values.T[np.ix_(row_indices, self.settled_rows)]
        # The mean of square roots is close to the median of counts, and an outlier moves it far less.
        uses_roots = self._options.version > 1 and self._measure == "flow"
        if uses_roots:
            np.sqrt(np.maximum(settled, 0, out=settled), out=settled)
        residuals = np.zeros((self.row_count, self._time_index.length), np.float32)
        # Rows with the same time of day share their reference rows, so they are batched together.
        time_of_day_order = np.argsort(self._local_times % DAY, kind="stable")
        for rows in np.array_split(time_of_day_order, -(-len(row_indices) // _ROW_BATCH_SIZE)):
            seasonal = self._compute_seasonal_mean(rows, settled, is_swapped).T ** (2 if uses_roots else 1)
            indices = row_indices[rows]
            deviations = self.values[: self.site_row, indices] - seasonal
            batch = clip_inputs(deviations / estimate_scale(seasonal, self._measure))
            residuals[: self.site_row, indices] = np.nan_to_num(batch)
            residuals[self.site_row, indices] = np.nan_to_num(compute_nanmean(batch, 0))
        return residuals

    def _compute_seasonal_mean(self, own_rows: IntArray, values: FloatArray, is_swapped: bool) -> FloatArray:
        """Return [row, sensor]: the mean over reference days of the same day type, else of any type."""
        times, local_times, holidays = self._times[own_rows], self._local_times[own_rows], self._options.holidays
        reference_times, days_back, exists = self._time_index.find_reference_days(times, local_times, REFERENCE_DAYS)
        rows, has_row = find_rows(self._times, reference_times)
        own_types = get_calendar_day_type(local_times, holidays)[:, None]
        reference_types = get_calendar_day_type(local_times[:, None] - days_back * DAY, holidays)
        is_same_type: BoolArray = reference_types == (swap_day_types(own_types) if is_swapped else own_types)
        source_rows, inverse = np.unique(rows, return_inverse=True)
        day_weights = np.zeros((len(times), len(source_rows)), np.float32)
        weights = np.where(is_same_type, np.float32(1), OTHER_TYPE_WEIGHT) * (has_row & exists)
        np.add.at(day_weights, (np.arange(len(times))[:, None], inverse), weights)
        days = values[source_rows]
        missing = np.isnan(days)
        days[missing] = 0
        with np.errstate(invalid="ignore"):
            seasonal: FloatArray = (day_weights @ days) / (day_weights @ (~missing).astype(np.float32))
        return seasonal


def slice_windows(array: FloatArray, rows: IntArray, indices: IntArray, length: int = RECENT_STEPS) -> FloatArray:
    """Return slices of `length` values in which each of `indices` is at offset `RECENT_STEPS - 1`."""
    starts = rows * array.shape[1] + indices - (RECENT_STEPS - 1)
    # With each slice as one opaque element, numpy copies twice as fast as from a `sliding_window_view`.
    slices = np.ndarray(array.size - length + 1, f"V{length * array.itemsize}", array, strides=(array.itemsize,))
    return np.ascontiguousarray(slices[starts])[..., None].view(array.dtype)
