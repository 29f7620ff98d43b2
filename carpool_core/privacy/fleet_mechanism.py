"""The mechanism for fleets: bounded contributions, a noisy count and speed sum for each cell, and a threshold."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import h3
import numpy as np
from numpy.typing import NDArray

from carpool_core.common.arrays import DoubleArray, IntArray
from carpool_core.common.time import HOUR
from carpool_core.privacy.accounting import calibrate_scale, get_release_cost
from carpool_core.privacy.discrete_gaussian import UNIFORM_BITS, compute_weights, derive_nonces, sample_noise
from carpool_core.privacy.parameters import PrivacyParameters
from carpool_core.timeseries.storage.released_days import RELEASED_DTYPE, ReleasedCells, Visits

MAX_CONTRIBUTIONS = 4  # (slot, cell) pairs for each vehicle and hour
# Speeds are clipped to [0, 2 * CENTER_KMH] and summed as differences from the center, which halves the sensitivity.
CENTER_KMH = 60
_COUNT_RHO_FRACTION = 2 / 3  # the count gets more than the sum, because its noise sets the threshold


class FleetCalibration(NamedTuple):
    """The noise scales, and the lowest noisy count at which a cell is released."""

    count_scale: float
    sum_scale: float
    threshold: int


@lru_cache(maxsize=8)
def calibrate_fleet(parameters: PrivacyParameters) -> FleetCalibration:
    """Return the calibration for one vehicle's hour. `parameters.epsilon` must be finite."""
    rho, threshold_delta = get_release_cost(parameters, is_fleet=True)
    count_scale = calibrate_scale(MAX_CONTRIBUTIONS, rho * _COUNT_RHO_FRACTION)
    sum_scale = calibrate_scale(MAX_CONTRIBUTIONS * CENTER_KMH**2, rho * (1 - _COUNT_RHO_FRACTION))
    # A vehicle alone in a cell has count 1. It may appear with probability threshold_delta / MAX_CONTRIBUTIONS.
    weights, max_tail = compute_weights(count_scale), threshold_delta / MAX_CONTRIBUTIONS * 2**UNIFORM_BITS
    rare_value_count = sum(tail <= max_tail for tail in accumulate(reversed(weights)))
    return FleetCalibration(count_scale, sum_scale, 1 + (len(weights) // 2 - rare_value_count + 1))


def release_day(visits: Visits, day_start: int, parameters: PrivacyParameters, key: bytes) -> ReleasedCells:
    """Return the cells, one H3 level coarser than those of `visits`, whose noisy count reaches the threshold."""
    if not visits:
        return np.empty(0, RELEASED_DTYPE)
    calibration = calibrate_fleet(parameters)
    times, cells, speeds = select_contributions(visits, day_start)
    times, rows = np.unique(times, return_inverse=True)
    cells, columns = np.unique(cells, return_inverse=True)
    counts, sums = np.zeros((2, len(times), len(cells)))
    np.add.at(counts, (rows, columns), 1)
    np.add.at(sums, (rows, columns), np.rint(speeds.clip(0, 2 * CENTER_KMH)) - CENTER_KMH)

    visited_mask = counts > 0
    counts += sample_noise(key, calibration.count_scale, times, derive_nonces([f"count {cell}" for cell in cells]))
    sums += sample_noise(key, calibration.sum_scale, times, derive_nonces([f"sum {cell}" for cell in cells]))
    rows, columns = np.nonzero(visited_mask & (counts >= calibration.threshold))
    released = np.empty(len(rows), RELEASED_DTYPE)
    released["time"], released["cell"] = times[rows], cells[columns]
    released["count"], released["speed_sum"] = counts[rows, columns], sums[rows, columns]
    return released


def select_contributions(visits: Visits, day_start: int) -> tuple[IntArray, IntArray, DoubleArray]:
    """Return the slot, coarse cell and mean speed of at most MAX_CONTRIBUTIONS for each vehicle and hour.

    The choice depends on that vehicle's hour alone: each slot's cell with the most points comes first.
    """
    vehicles, times, cells, point_counts, speed_sums = zip(*visits, strict=True)
    parents = {cell: h3.str_to_int(h3.cell_to_parent(cell)) for cell in set(cells)}
    keys = np.array([vehicles, times, [parents[cell] for cell in cells]], np.int64)
    (vehicle, time, parent), groups = np.unique(keys, axis=1, return_inverse=True)
    point_count = np.bincount(groups, point_counts)
    rank_in_slot = _rank_in_groups((vehicle, time), (-point_count, parent))
    rank_in_hour = _rank_in_groups((vehicle, (time - day_start) // HOUR), (rank_in_slot, -point_count, time))
    mask = rank_in_hour < MAX_CONTRIBUTIONS
    return time[mask], parent[mask], (np.bincount(groups, speed_sums) / point_count)[mask]


def estimate_speeds(released: ReleasedCells) -> DoubleArray:
    """Return each released cell's mean speed in km/h, computed from its noisy count and sum."""
    return np.asarray(CENTER_KMH + released["speed_sum"] / released["count"])


def _rank_in_groups(group_keys: Sequence[IntArray], sort_keys: Sequence[NDArray[np.number]]) -> IntArray:
    """Return each row's 0-based rank by `sort_keys` among the rows with equal `group_keys`."""
    order = np.lexsort([*group_keys, *sort_keys][::-1])
    is_first = np.r_[True, np.diff(np.array(group_keys)[:, order]).any(axis=0)]
    indices, ranks = np.arange(len(order)), np.empty(len(order), np.int64)
    ranks[order] = indices - np.maximum.accumulate(indices * is_first)
    return ranks
