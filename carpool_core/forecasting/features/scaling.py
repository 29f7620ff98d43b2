"""The scale that normalizes model inputs, and a mean that resists outliers."""

import numpy as np

from carpool_core.common.arrays import FloatArray
from carpool_core.timeseries.table import Measure

MAX_INPUT = 12

_OUTLIER_SCALES = 2  # a reading this many scales from the plain mean has half the weight


def estimate_scale(level: FloatArray, measure: Measure) -> FloatArray:
    """Return the typical deviation at `level`: constant for speed, above Poisson noise for flow."""
    if measure == "speed":
        return np.full_like(level, 10)
    level = np.maximum(level, 0)
    return 1 + np.sqrt(level) + level / 8


def clip_inputs(values: FloatArray) -> FloatArray:
    """Return `values` clipped to ±`MAX_INPUT`."""
    return np.clip(values, -MAX_INPUT, MAX_INPUT)


def compute_weighted_mean(values: FloatArray, weights: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the mean of finite `values[day, i, j]` over days, or 0 without weight, and the sum of `weights`."""
    total_weight = weights.sum(axis=0)
    return np.einsum("dij,dij->ij", weights, values) / np.maximum(total_weight, 1e-20), total_weight


def compute_robust_mean(values: FloatArray, weights: FloatArray, measure: Measure) -> tuple[FloatArray, FloatArray]:
    """Return `compute_weighted_mean`, with the mean taken again under Cauchy weights that discount outliers."""
    mean, total_weight = compute_weighted_mean(values, weights)
    divisors = values - mean
    divisors *= divisors
    divisors += np.square(_OUTLIER_SCALES * estimate_scale(mean, measure))
    return compute_weighted_mean(values, np.divide(weights, divisors, out=divisors))[0], total_weight
