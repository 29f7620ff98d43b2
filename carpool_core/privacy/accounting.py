"""Accounting in zero-concentrated differential privacy (zCDP), and calibration of the noise."""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

from carpool_core.privacy.parameters import PrivacyParameters
from carpool_core.timeseries.table import KMH_PER_UNIT, Measure

SPEED_STEPS_PER_KMH = 10
# Fractions of `delta` reserved for the sampler's finite table, and for the threshold of one release of a fleet.
SAMPLER_DELTA_FRACTION = 1e-4
THRESHOLD_DELTA_FRACTION = 0.1


class ReleaseCost(NamedTuple):
    """A release is `rho`-zCDP except with probability `threshold_delta`. `rho` is inf without noise."""

    rho: float
    threshold_delta: float = 0.0


def get_release_cost(parameters: PrivacyParameters, *, is_fleet: bool = False) -> ReleaseCost:
    """Return the largest cost that keeps one release within `epsilon` and `delta`."""
    if not parameters.adds_noise:
        return ReleaseCost(math.inf)
    threshold_delta = parameters.delta * THRESHOLD_DELTA_FRACTION if is_fleet else 0.0
    rho = convert_epsilon_to_rho(parameters.epsilon, _get_conversion_delta(parameters.delta, threshold_delta))
    return ReleaseCost(rho, threshold_delta)


def compose_epsilon(costs: Iterable[ReleaseCost], delta: float) -> float:
    """Return the epsilon at `delta` of all `costs` together; inf if their thresholds use up `delta`."""
    costs = list(costs)
    conversion_delta = _get_conversion_delta(delta, math.fsum(cost.threshold_delta for cost in costs))
    return convert_rho_to_epsilon(math.fsum(cost.rho for cost in costs), conversion_delta)


@lru_cache(maxsize=1024)
def convert_rho_to_epsilon(rho: float, delta: float) -> float:
    """Return an epsilon such that `rho`-zCDP implies (epsilon, `delta`)-DP, minimized over the Renyi order."""
    if rho == 0:
        return 0.0
    if rho == math.inf or delta <= 0:
        return math.inf
    # Every order above 1 gives a valid bound. The best one is the root of the bound's derivative.
    order = _bisect(lambda order: rho * (order - 1) ** 2 + math.log(order * delta) < 0, 1 + 1e-9, 1 + 1 / delta)
    return max(0.0, order * rho + math.log1p(-1 / order) - math.log(order * delta) / (order - 1))


@lru_cache(maxsize=64)
def convert_epsilon_to_rho(epsilon: float, delta: float) -> float:
    """Return the largest rho that `convert_rho_to_epsilon` maps to at most `epsilon`."""
    rho = _bisect(lambda rho: convert_rho_to_epsilon(rho, delta) <= epsilon, 0.0, epsilon)
    # Rounded down, so that a platform's last bit changes neither the noise nor a comparison with the cap.
    return float(f"{rho * (1 - 1e-6):.7g}")


def calibrate_scale(squared_sensitivity: float, rho: float) -> float:
    """Return the discrete Gaussian scale that is `rho`-zCDP for a query with that squared L2 sensitivity."""
    return math.sqrt(squared_sensitivity / (2 * rho))


def get_steps_per_unit(measure: Measure, unit: str) -> float:
    """Return the number of integer steps in one `unit`. An unstated unit gets the noise of km/h, which covers mph."""
    return SPEED_STEPS_PER_KMH * KMH_PER_UNIT.get(unit, 1.0) if measure == "speed" else 1.0


def get_noise_scale(parameters: PrivacyParameters, measure: Measure) -> float:
    """Return the noise scale of one reading of a fixed sensor, in integer steps; 0 without noise."""
    step_count = math.ceil(parameters.speed_sensitivity_kmh * SPEED_STEPS_PER_KMH) if measure == "speed" else 1
    return calibrate_scale(parameters.max_readings_per_trip * step_count**2, get_release_cost(parameters).rho)


def get_noise_std(parameters: PrivacyParameters, measure: Measure, unit: str, readings_per_step: int = 1) -> float:
    """Return the standard deviation in `unit` of a fixed sensor's noise; 0 without noise.

    `readings_per_step` noisy readings are summed (flow) or averaged (speed) into one value.
    """
    std = get_noise_scale(parameters, measure) / get_steps_per_unit(measure, unit)
    return std * math.sqrt(readings_per_step if measure == "flow" else 1 / readings_per_step)


def _get_conversion_delta(delta: float, threshold_delta: float) -> float:
    return delta * (1 - SAMPLER_DELTA_FRACTION) - threshold_delta


def _bisect(predicate: Callable[[float], bool], low: float, high: float) -> float:
    """Return the largest value in [low, high] that satisfies `predicate`, which must be true up to one point."""
    while low < (middle := (low + high) / 2) < high:
        low, high = (middle, high) if predicate(middle) else (low, middle)
    return low
