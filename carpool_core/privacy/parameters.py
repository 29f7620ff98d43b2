"""The `[privacy]` section of a policy."""

import math
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, StrictInt, model_validator

from carpool_core.common.serialization import FrozenModel

# These bounds keep the sampler's table small, and its rounding within `accounting.SAMPLER_DELTA_FRACTION`.
MIN_EPSILON, MAX_EPSILON = 0.1, 100


def _check_epsilon(epsilon: float) -> float:
    if not (MIN_EPSILON <= epsilon <= MAX_EPSILON or epsilon == math.inf):
        raise ValueError(f"{epsilon:g} is out of range: use {MIN_EPSILON} to {MAX_EPSILON}, or inf for no limit")
    return epsilon


def encode_epsilon(epsilon: float) -> float | str:
    """Return `epsilon` as a JSON value. JSON has no infinity, so that becomes the string "inf"."""
    return "inf" if epsilon == math.inf else epsilon


type Epsilon = Annotated[
    float,
    Field(strict=True),
    BeforeValidator(lambda value: math.inf if value == "inf" else value),
    AfterValidator(_check_epsilon),
    PlainSerializer(encode_epsilon, when_used="json"),
]


class PrivacyParameters(FrozenModel):
    """The guarantee for one trip. `epsilon = inf` turns the noise and the cap off."""

    epsilon: Epsilon = 4.0  # for one release of a day's readings
    delta: float = Field(1e-6, ge=1e-12, le=1e-3, strict=True)
    total_epsilon: Epsilon = 8.0  # cap on all releases of one day
    max_readings_per_trip: StrictInt = Field(16, ge=1, le=256)
    speed_sensitivity_kmh: float = Field(0.5, ge=0.1, le=10, strict=True)

    @model_validator(mode="after")
    def _validate_cap(self) -> Self:
        if self.adds_noise and self.total_epsilon < self.epsilon:
            raise ValueError(
                f"total_epsilon = {self.total_epsilon:g} is below epsilon = {self.epsilon:g}, so no day could be "
                f"released: set total_epsilon to at least {self.epsilon:g}, or lower epsilon"
            )
        return self

    @property
    def adds_noise(self) -> bool:
        """Whether `epsilon` is finite."""
        return self.epsilon != math.inf
