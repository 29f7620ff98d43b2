"""Calibrates the 80% prediction interval from the quantiles of held-out errors."""

import numpy as np

from carpool_core.common.arrays import FloatArray

COVERAGE = 0.8

_QUANTILES = ((1 - COVERAGE) / 2, (1 + COVERAGE) / 2)
_MAX_BINS = 12
_MIN_BIN_SIZE = 100
_MIN_ERROR_COUNT = 10


def calibrate_quantiles(forecasts: FloatArray, targets: FloatArray) -> FloatArray:
    """Return [step, bin, (forecast, low error, high error)] from [window, step]. `targets` may hold NaN.

    Errors depend on the forecast value: high flows and congestion are the least predictable. Forecasts are
    therefore sorted into equal-sized bins, each with its own quantiles. With fewer than `_MIN_ERROR_COUNT`
    errors the table has no bins.
    """
    observed = ~np.isnan(targets)
    if observed.sum() < _MIN_ERROR_COUNT:
        return np.empty((targets.shape[1], 0, 3), np.float32)
    bin_count = int(np.clip(observed.sum(axis=0).min() // _MIN_BIN_SIZE, 1, _MAX_BINS))
    table = np.empty((targets.shape[1], bin_count, 3), np.float32)
    for step, step_observed in enumerate(observed.T):
        selection = (step_observed, step) if step_observed.sum() >= _MIN_ERROR_COUNT else observed
        level, error = forecasts[selection], targets[selection] - forecasts[selection]
        for bin_index, indices in enumerate(np.array_split(np.argsort(level, kind="stable"), bin_count)):
            table[step, bin_index] = level[indices].mean(), *np.quantile(error[indices], _QUANTILES)
    return table


def compute_error_bounds(table: FloatArray, forecasts: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the (low, high) error quantiles of `forecasts[..., step]`, where low <= 0 <= high."""
    if not table.shape[1]:
        return -forecasts, forecasts
    low, high = np.empty_like(forecasts), np.empty_like(forecasts)
    for step in range(forecasts.shape[-1]):
        levels, low_errors, high_errors = table[step].T
        low[..., step] = np.minimum(np.interp(forecasts[..., step], levels, low_errors), 0)
        high[..., step] = np.maximum(np.interp(forecasts[..., step], levels, high_errors), 0)
    return low, high


def compute_bounds(
    table: FloatArray, forecasts: FloatArray, factors: FloatArray | float = 1
) -> tuple[FloatArray, FloatArray]:
    """Return the (low, high) bounds of `forecasts[..., step]`, with the width multiplied by `factors`.

    Without bins, they are `(0, 2 * forecasts)`.
    """
    low, high = compute_error_bounds(table, forecasts)
    return np.maximum(forecasts + factors * low, 0), forecasts + factors * high
