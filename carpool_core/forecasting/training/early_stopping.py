"""Convergence and regression tests on the history of validation errors.

Each cohort has different sensors, so the error varies between rounds independently of the model. Both tests
allow for that noise, so that a cohort with low errors is not mistaken for the best model.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

from carpool_core.forecasting.training.config import TrainingConfig

_MIN_IMPROVEMENT = 0.0005
_MIN_REGRESSION = 0.005
_MIN_NOISE_MARGIN = 0.01


def has_converged(history: Sequence[float], config: TrainingConfig) -> bool:
    """Return whether the last `patience` rounds show no improvement, after allowing for noise."""
    if len(history) < 2 * config.patience:
        return False
    previous, recent = history[-2 * config.patience : -config.patience], history[-config.patience :]
    if min(recent) < min(history[: -config.patience]) * (1 - _MIN_IMPROVEMENT):
        return False
    noise_margin = 12 * _estimate_noise([*previous, *recent]) * math.sqrt(2 / config.patience)
    if noise_margin < _MIN_NOISE_MARGIN * fmean(previous):
        noise_margin = 0
    return fmean(recent) - noise_margin >= fmean(previous) * (1 - _MIN_IMPROVEMENT)


def has_regressed(history: Sequence[float]) -> bool:
    """Return whether the latest error exceeds the minimum by more than the noise margin."""
    if not history:
        return False
    min_error = min(history)
    # A diverging run is noisy too, so the noise margin is capped at `min_error`.
    return history[-1] > min_error * (1 + _MIN_REGRESSION) + min(10 * _estimate_noise(history), min_error)


def _estimate_noise(history: Sequence[float]) -> float:
    """Return the mean size of direction reversals: about 0.5 sigma for noise, 0 for a U-shaped curve."""
    deltas = [later - earlier for earlier, later in pairwise(history)]
    reversals = sorted(min(abs(first), abs(second)) for first, second in pairwise(deltas) if first * second < 0)
    return math.fsum(reversals[:-1]) / len(history)
