"""What model inputs depend on besides the readings."""

from dataclasses import dataclass, field

import numpy as np

from carpool_core.common.arrays import IntArray

RECENT_STEPS = 12
REFERENCE_DAYS = 28


def _create_empty_indices() -> IntArray:
    return np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class FeatureOptions:
    """The input version, the holidays, and the suspect readings as indices into the flattened [time, sensor] array."""

    version: int = 1
    holidays: IntArray = field(default_factory=_create_empty_indices)
    """Days since 1970, in local time. Empty for version 1."""
    immediate_suspects: IntArray = field(default_factory=_create_empty_indices)
    delayed_suspects: IntArray = field(default_factory=_create_empty_indices)
    """The further readings that are known to be suspect only `DETECTION_DELAY` after their time."""
