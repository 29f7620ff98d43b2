"""Fixed-point encoding of real vectors into BFV slots, scaled so that a cohort's sum cannot overflow."""

from dataclasses import dataclass
from operator import lshift

import numpy as np
from numpy.typing import NDArray

from carpool_core.common.arrays import DoubleArray
from carpool_core.secure_aggregation.hazmat.bfv import MAX_COHORT_SIZE, PRIME, SLOTS_PER_BLOCK, Slots, reduce_mod_prime
from carpool_core.secure_aggregation.hazmat.homomorphic_mac import MAC_SLOTS

type Reals = NDArray[np.floating]

_VALUE_BITS = 19  # two values per slot
_BASE = 1 << _VALUE_BITS
SUM_LIMIT = PRIME // 2 // (_BASE + 1)

_DIGIT_BITS = 10
_DIGIT_COUNT = 9
_FRACTION_BITS = 20
_DIGIT_SHIFTS = range(0, _DIGIT_BITS * _DIGIT_COUNT, _DIGIT_BITS)
_DIGIT_WEIGHTS = 2.0 ** (_DIGIT_BITS * np.arange(_DIGIT_COUNT) - _FRACTION_BITS)
STATISTIC_LIMIT = 2.0 ** (_DIGIT_BITS * _DIGIT_COUNT - _FRACTION_BITS - 1)
STATISTIC_STEP = 2.0**-_FRACTION_BITS
_FULL_SCALE = SUM_LIMIT - MAX_COHORT_SIZE  # reserves one rounding unit per site


@dataclass(frozen=True)
class VectorEncoding:
    """Layout of a sum: `value_count` averaged values within ±`bound`, then `statistic_count` plain sums."""

    value_count: int = 0
    bound: float = 1.0
    statistic_count: int = 0

    @property
    def slot_count(self) -> int:
        """The number of slots, including the MAC, rounded up to whole blocks."""
        used_count = (self.value_count + self.statistic_count * _DIGIT_COUNT + 1) // 2 + MAC_SLOTS
        return used_count + -used_count % SLOTS_PER_BLOCK

    @property
    def rounding_step(self) -> float:
        """The quantization step.

        Each survivor adds an error of at most half a step, times cohort weight over survivor weight.
        """
        return self.bound / _FULL_SCALE

    def encode(self, values: Reals, weight_fraction: float, statistics: Reals) -> Slots:
        """Return all slots but the MAC's. `weight_fraction` is the site's part of the cohort weight.

        Raise ValueError for a wrong shape, or an element that is NaN or out of range.
        """
        if values.shape != (self.value_count,) or statistics.shape != (self.statistic_count,):
            raise ValueError(f"{values.shape=} or {statistics.shape=} does not fit {self}")
        if not (_compute_max_norm(values) <= self.bound and _compute_max_norm(statistics) < STATISTIC_LIMIT):
            raise ValueError(f"an element is NaN or out of bounds for bound={self.bound} and {STATISTIC_LIMIT=}")
        integers = np.zeros(2 * (self.slot_count - MAC_SLOTS), np.int64)
        scaled = np.multiply(values, weight_fraction / self.rounding_step, dtype=np.float64)
        integers[: self.value_count] = np.rint(scaled, out=scaled)
        integers[self.value_count :][: self.statistic_count * _DIGIT_COUNT] = _split_digits(statistics)
        packed = integers[1::2] * _BASE
        packed += integers[0::2]
        return reduce_mod_prime(packed)

    def decode(self, slots: Slots, weight_fraction: float) -> tuple[DoubleArray, DoubleArray]:
        """Return the weighted average and the summed statistics.

        `weight_fraction` is the survivors' part of the cohort weight.
        """
        # Offset both packed values to be non-negative, so that a shift and a bit mask separate them.
        shifted = reduce_mod_prime(slots.view(np.int64) + SUM_LIMIT * (_BASE + 1)).view(np.int64)
        integers = np.empty(2 * len(slots), np.int64)
        np.bitwise_and(shifted, _BASE - 1, out=integers[0::2])
        np.right_shift(shifted, _VALUE_BITS, out=integers[1::2])
        integers -= SUM_LIMIT
        digits = integers[self.value_count :][: self.statistic_count * _DIGIT_COUNT].reshape(-1, _DIGIT_COUNT)
        # Python integers are exact, so every CPU computes the same statistics.
        exact = [sum(map(lshift, row, _DIGIT_SHIFTS, strict=True)) for row in digits.tolist()]
        statistics = np.array([float(statistic) * STATISTIC_STEP for statistic in exact])
        return integers[: self.value_count] * (self.rounding_step / weight_fraction), statistics

    def clip_update(self, values: Reals) -> tuple[Reals, bool]:
        """Return `values` scaled uniformly to lie within ±`bound`, and whether scaling was needed."""
        if (norm := _compute_max_norm(values)) <= self.bound:
            return values, False
        return np.clip(values.astype(np.float64) * (self.bound / norm), -self.bound, self.bound), True


def _compute_max_norm(values: Reals) -> float:
    return float(np.abs(values).max(initial=0))


def _split_digits(statistics: Reals) -> DoubleArray:
    """Split each statistic into signed digits that sum without carries; one value has too little range."""
    rounded = np.rint(np.abs(statistics.astype(np.float64)) / STATISTIC_STEP) * STATISTIC_STEP
    digits = np.floor(rounded[:, None] / _DIGIT_WEIGHTS) % (1 << _DIGIT_BITS) * np.sign(statistics)[:, None]
    return digits.ravel()
