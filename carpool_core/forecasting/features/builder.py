"""Builds the input arrays of model.py. Any change to an existing one requires a new `FEATURES_VERSION`.

Windows are sliced on demand from precomputed arrays. Only the neighbor selection is fitted: seasonal means
and scales come from the days before each origin.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from carpool_core.common.arrays import BoolArray, FloatArray, IntArray, compute_nanmean
from carpool_core.common.time import DAY, HOUR
from carpool_core.forecasting.features import scaling
from carpool_core.forecasting.features.neighbors import find_correlated_sensors
from carpool_core.forecasting.features.options import RECENT_STEPS, REFERENCE_DAYS, FeatureOptions
from carpool_core.forecasting.features.reference_days import OTHER_TYPE_WEIGHT, OriginFeatures
from carpool_core.forecasting.features.site_arrays import Residuals, SiteArrays, slice_windows
from carpool_core.forecasting.features.time_index import TimeIndex
from carpool_core.forecasting.features.windows import WindowBatch
from carpool_core.forecasting.holiday_calendar import get_calendar_day_type
from carpool_core.forecasting.training.tensors import Arrays
from carpool_core.timeseries.table import Measure

__all__ = ["RECENT_STEPS", "REFERENCE_DAYS", "FeatureBuilder", "get_input_shapes"]

_DRIFT_SPANS = (3 * HOUR, 8 * HOUR, DAY)
_MAX_CORRELATION_ROWS = 8_192
_SWAP_RATES = np.array([0.01, 0, 0.15])  # by day type
_RECENCY_WEIGHTS = np.linspace(0.2, 1, RECENT_STEPS, dtype=np.float32) ** 2


class FeatureBuilder:
    """Builds model inputs from the readings of one site."""

    def __init__(
        self,
        times: IntArray,
        local_times: IntArray,
        values: FloatArray,
        interval: int,
        measure: Measure,
        horizon: int,
        lookahead_until: int | None,
        options: FeatureOptions | None = None,
    ) -> None:
        """Index `values[time, sensor]`. Inputs use no reading after their origin, except that origins before
        `lookahead_until` may use later days that also precede it.
        """
        if not len(times):
            times = local_times = np.zeros(1, np.int64)
            values = np.full((1, values.shape[1]), np.nan, np.float32)
        lookahead_until = int(times[0]) if lookahead_until is None else lookahead_until
        options = options or FeatureOptions()
        self._measure, self._horizon, self._version, self._holidays = (
            measure,
            horizon,
            options.version,
            options.holidays,
        )
        # Gaps are padded to the longest span, so spans shrink at intervals below 300 s to bound memory.
        self._drift_steps = np.array([max(1, span // max(interval, 300)) for span in _DRIFT_SPANS])
        lookback = max(RECENT_STEPS, int(self._drift_steps.max()))
        time_index = TimeIndex(times, local_times, interval, lookback, horizon, lookahead_until)
        self._fit_indices = time_index.row_indices[times < lookahead_until]
        self._arrays = SiteArrays((times, local_times, values), time_index, measure, options)
        self._origin_features = OriginFeatures(time_index, interval, horizon, options)

    def select_neighbors(self) -> IntArray:
        """Return [sensor, NEIGHBOR_COUNT] indices, by correlation of residuals before `lookahead_until`."""
        indices = self._fit_indices[:: len(self._fit_indices) // _MAX_CORRELATION_ROWS + 1]
        cumsum = self._arrays.residuals.cumsum
        return find_correlated_sensors(cumsum[:-2, indices] - cumsum[:-2, indices - 3])

    def sample_swaps(self, windows: WindowBatch, rng: np.random.Generator) -> BoolArray:
        """Return the training `windows` that get a wrong calendar, from which a model learns to notice unusual days."""
        rates = _SWAP_RATES[get_calendar_day_type(windows.local_times, self._holidays)] * (self._version > 1)
        return rng.random(len(windows)) < rates

    def build_inputs(self, windows: WindowBatch, neighbors: IntArray, is_swapped: BoolArray | None = None) -> Arrays:
        """Return every model input, with windows on the first axis. See docs/forecasting.md for each.

        A window with `is_swapped` gets the inputs of a wrong calendar: a working day for a Sunday, or the reverse.
        """
        return next(self.iter_inputs(windows, [neighbors], is_swapped))

    def iter_inputs(
        self, windows: WindowBatch, neighbor_tables: Sequence[IntArray], is_swapped: BoolArray | None = None
    ) -> Iterator[Arrays]:
        """Yield `build_inputs` for each of `neighbor_tables`. Inputs that depend on none are built once and copied."""
        is_swapped = np.zeros(len(windows), bool) if is_swapped is None else is_swapped
        origin = self._origin_features.get_features(windows, is_swapped)
        own = self._build_own_inputs(windows, origin)
        holiday_names = ("holiday", "weekday_holiday") if self._version > 1 else ()
        calendar = {name: origin[name] for name in ("clock", "weekday", *holiday_names)}
        for number, neighbors in enumerate(neighbor_tables, 1):
            related = self._build_related_inputs(windows, origin["index"], neighbors, is_swapped, own["centre"])
            inputs, needs_copy = own | related | calendar, number < len(neighbor_tables)
            inputs = {name: array.astype(np.float32, copy=needs_copy) for name, array in inputs.items()}
            yield inputs | {"sensor": windows.sensors.copy()}

    def _build_related_inputs(
        self, windows: WindowBatch, indices: IntArray, neighbors: IntArray, is_swapped: BoolArray, center: FloatArray
    ) -> Arrays:
        """Return the inputs that come from the site's other sensors."""
        arrays = self._arrays
        site_rows = np.full_like(windows.sensors, arrays.site_row)
        rows = np.column_stack([windows.sensors, site_rows, neighbors[windows.sensors] % arrays.row_count])
        related = self._build_residual_inputs(arrays.residuals, rows, indices)
        if is_swapped.any():
            swapped = self._build_residual_inputs(arrays.swapped_residuals, rows[is_swapped], indices[is_swapped])
            for name, array in swapped.items():
                related[name][is_swapped] = array
        values = slice_windows(arrays.values, rows[:, 2:], indices[:, None])
        level = values.mean(axis=2, keepdims=True) if self._measure == "flow" else center[:, None]
        values = scaling.clip_inputs((values - level) / scaling.estimate_scale(level, self._measure))
        values[np.isnan(values)] = 0
        return {"site": related.pop("site"), "neighbours": values} | related

    def _build_own_inputs(self, windows: WindowBatch, origin: Arrays) -> Arrays:
        """Return the inputs that come from the sensor's own readings."""
        arrays, sensors = self._arrays, windows.sensors
        recent = slice_windows(arrays.values, sensors, origin["index"])
        observed = ~np.isnan(recent)
        day_rows = np.where(origin["is_settled"], arrays.settled_rows[sensors, None], sensors[:, None])
        # As [day, window, step], each operation between the days and their mean is one long contiguous loop.
        days = slice_windows(arrays.values, day_rows.T, origin["reference_indices"].T, RECENT_STEPS + self._horizon)
        days_missing = np.isnan(days)
        days[days_missing] = 0
        days_observed = (~days_missing).astype(np.float32)

        weights = _swap_leading_axes(origin["is_same_type"]).astype(np.float32)
        weights = np.clip(weights, OTHER_TYPE_WEIGHT, 1, out=weights) * days_observed
        if self._version > 1:
            seasonal, support = scaling.compute_robust_mean(days, weights, self._measure)
        else:
            seasonal, support = scaling.compute_weighted_mean(days, weights)
        if not support.all():
            fallback = compute_nanmean(recent, 1)
            fallback = np.where(np.isnan(fallback), arrays.get_default_levels(windows.origins, sensors), fallback)
            seasonal = np.where(support > 0, seasonal, fallback[:, None])

        filled = np.where(observed, recent, seasonal[:, :RECENT_STEPS])
        level = (filled.mean(axis=1, keepdims=True) + seasonal.mean(axis=1, keepdims=True)) / 2
        scale = scaling.estimate_scale(level, self._measure)
        center = level if self._measure == "flow" else np.full_like(level, 55)
        residual = scaling.clip_inputs((filled - seasonal[:, :RECENT_STEPS]) / scale)
        days -= seasonal
        days *= days_observed
        days *= np.repeat(1 / scale, days.shape[2], axis=1)
        np.clip(days, -scaling.MAX_INPUT, scaling.MAX_INPUT, out=days)
        inputs = {
            "centre": center,
            "scale": scale,
            "level": np.log1p(np.maximum(level, 0)) - 4,
            "recent": (seasonal[:, :RECENT_STEPS] - center) / scale + residual,
            "seen": observed,
            "usual": (seasonal - center) / scale,
            "support": 1 / np.sqrt(1 + support.mean(axis=1, keepdims=True)),
            "days": _swap_leading_axes(days),
            "day_traits": _build_day_traits(days, days_observed, residual, observed, origin),
        }
        if self._version > 1:
            inputs["step_scale"] = scaling.estimate_scale(seasonal, self._measure) / scale
        return inputs

    def _build_residual_inputs(self, residuals: Residuals, rows: IntArray, indices: IntArray) -> Arrays:
        """Return the inputs that come from the residuals of `rows`: the sensor, the site, then the neighbors."""
        flat_indices = rows * residuals.cumsum.shape[1] + indices[:, None]
        sums = residuals.cumsum.take(flat_indices[:, :, None] - np.concat([[0], self._drift_steps]))
        return {
            "site": slice_windows(residuals.values, rows[:, 1], indices),
            "neighbour_departures": slice_windows(residuals.values, rows[:, 2:], indices[:, None]),
            "drift": (sums[:, :, :1] - sums[:, :, 1:]) / self._drift_steps.astype(np.float32),
        }


def _swap_leading_axes[T: np.generic](array: NDArray[T]) -> NDArray[T]:
    """Return a contiguous copy of `array[i, j, k]` as [j, i, k]. Rows move as opaque elements, which is faster."""
    rows = array.view(f"V{array.shape[2] * array.itemsize}")
    return np.ascontiguousarray(rows.swapaxes(0, 1)).view(array.dtype)


def _build_day_traits(
    days: FloatArray, days_observed: FloatArray, residual: FloatArray, observed: BoolArray, origin: Arrays
) -> FloatArray:
    """Return [window, trait, day] for `days[day, window, step]`."""
    step_weights = (observed * _RECENCY_WEIGHTS)[:, :, None]
    step_weights /= step_weights.sum(axis=1, keepdims=True) + 1e-6
    day_count, window_count, step_count = days.shape
    differences = days - np.hstack([residual, np.zeros((window_count, step_count - RECENT_STEPS), np.float32)])
    differences = np.abs(differences, out=differences)[:, :, :RECENT_STEPS].swapaxes(0, 1)
    fractions = days_observed.reshape(-1, step_count) @ np.full(step_count, 1 / step_count, np.float32)
    measured = [
        fractions.reshape(day_count, window_count).T,
        np.sqrt((differences @ step_weights)[:, :, 0]),
        differences[:, :, -1] * observed[:, -1:],
    ]
    fraction, distance, last_distance = (trait[:, None] * origin["exists"][:, None] for trait in measured)
    calendar_traits = origin["traits"]
    return np.concat([fraction, calendar_traits[:, :4], distance, last_distance, calendar_traits[:, 4:]], axis=1)


def get_input_shapes(interval: int, measure: Measure, horizon: int, version: int = 1) -> dict[str, tuple[int, ...]]:
    """Return the shape of each input of `features_version` `version` for one window, without the batch axis."""
    zero, values = np.zeros(1, np.int64), np.zeros((1, 1), np.float32)
    builder = FeatureBuilder(zero, zero, values, interval, measure, horizon, None, FeatureOptions(version))
    example = builder.build_inputs(WindowBatch(zero, zero, zero), builder.select_neighbors())
    return {name: array.shape[1:] for name, array in example.items()}
