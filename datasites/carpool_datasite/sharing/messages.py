"""The messages of forecast sharing. Their validation sets the limits on what a partner can send.

A share is one period of sharing with one partner. The owner offers it, the partner answers with a nonce, and the
owner sends one update for that nonce. So a mailbox never accumulates updates, and a replayed one is rejected.
"""

from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from carpool_core.common.arrays import BoolArray, FloatArray, IntArray
from carpool_core.common.serialization import FrozenModel
from carpool_core.common.time import DAY, get_timezone
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.table import UNITS
from carpool_core.transport.messages import Message

MAX_DATASETS = 4
MAX_SENSORS = 5_000  # of one dataset
MAX_GRID_SIZE = 60_000  # sensors times steps
MAX_STEPS = 288
MAX_UPDATE_BYTES = 8_000_000
COPY_LIFETIME_SECONDS = DAY  # bounds the life of a copy whose withdrawal never arrives
_MAX_CONTROL_BYTES = 200
_MAX_VALUE = 1e9
_MIN_TIME, _MAX_TIME = -2_209_000_000, 7_259_000_000  # the years 1900 and 2200

type RandomId = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
type _Time = Annotated[int, Field(ge=_MIN_TIME, le=_MAX_TIME)]
type _Coverage = tuple[Annotated[float, Field(ge=0, le=1)], Annotated[int, Field(ge=0, lt=2**63)]] | None


class ForecastGrid(FrozenModel):
    """Forecasts of every shared sensor for `step_count` steps from `start`. Arrays are little-endian."""

    start: _Time
    step_count: int = Field(ge=1, le=MAX_STEPS)
    values: bytes  # float32 [sensor, step, (value, low, high)]
    model_mask: bytes  # uint8 [sensor, step]; 0 for the seasonal fallback
    reading_times: bytes  # int64 [sensor]: the latest reading used

    def get_values(self) -> FloatArray:
        """Return `values` as an array."""
        return np.frombuffer(self.values, "<f4").reshape(-1, self.step_count, 3)

    def get_model_mask(self) -> BoolArray:
        """Return `model_mask` as an array."""
        return np.frombuffer(self.model_mask, np.uint8).reshape(-1, self.step_count).astype(bool)

    def get_reading_times(self) -> IntArray:
        """Return `reading_times` as an array."""
        return np.frombuffer(self.reading_times, "<i8")

    @model_validator(mode="after")
    def _validate_arrays(self) -> Self:
        times, values = self.get_reading_times(), self.get_values()
        size = len(times) * self.step_count
        if size > MAX_GRID_SIZE or (values.size, len(self.model_mask)) != (3 * size, size):
            raise ValueError(f"the arrays differ in length, or have more than {MAX_GRID_SIZE} forecasts")
        if not (np.abs(values) <= _MAX_VALUE).all() or not ((times >= _MIN_TIME) & (times <= _MAX_TIME)).all():
            raise ValueError("a value or a time is out of range")
        return self


class SharedDataset(FrozenModel):
    """The shared forecasts of one dataset. It names neither the dataset, the study nor any sensor."""

    measure: Literal["flow", "speed"]
    unit: str
    interval: int = Field(ge=1, le=7 * DAY)  # seconds
    timezone: Annotated[str, Field(pattern=r"^[A-Za-z0-9_+/-]{1,64}$")] | None
    model_coverage: _Coverage  # CoverageRate's share and checked
    usual_coverage: _Coverage
    positions: bytes  # float64 [sensor, (latitude, longitude)], sorted
    current: ForecastGrid  # as of the time of the update
    latest: ForecastGrid | None  # as of the latest reading; None if equal to `current`

    def get_positions(self) -> FloatArray:
        """Return `positions` as an array."""
        return np.frombuffer(self.positions, "<f8").reshape(-1, 2)

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        positions = self.get_positions()
        if not 1 <= len(positions) <= MAX_SENSORS or not (np.abs(positions) <= (90, 180)).all():
            raise ValueError(f"positions must hold 1 to {MAX_SENSORS} pairs of latitude and longitude")
        if any(grid and len(grid.get_reading_times()) != len(positions) for grid in (self.current, self.latest)):
            raise ValueError("a grid and positions differ in their number of sensors")
        if self.unit not in UNITS[self.measure]:
            raise ValueError(f"unit is not one of {UNITS[self.measure]}")
        try:
            if self.timezone:
                get_timezone(self.timezone)
        except CarpoolError:
            raise ValueError("timezone is unknown") from None
        return self


type SharedDatasets = Annotated[tuple[SharedDataset, ...], Field(min_length=1, max_length=MAX_DATASETS)]


class ShareOffer(Message, kind=60, max_bytes=_MAX_CONTROL_BYTES):
    """Owner to partner: the owner needs a ForecastsRequest for `share`."""

    logs_head: ClassVar[bool] = False
    share: RandomId


class ForecastsRequest(Message, kind=61, max_bytes=_MAX_CONTROL_BYTES):
    """Partner to owner: one update of `share` with `nonce` will be accepted."""

    logs_head: ClassVar[bool] = False
    share: RandomId
    nonce: RandomId
    stored_nonce: RandomId | None  # of the update that the partner holds


class ForecastsUpdate(Message, kind=62, max_bytes=MAX_UPDATE_BYTES):
    """Owner to partner: forecasts that replace the partner's copy."""

    logs_head: ClassVar[bool] = False
    share: RandomId
    nonce: RandomId
    made_at: _Time
    datasets: SharedDatasets


class ShareWithdrawal(Message, kind=63, max_bytes=_MAX_CONTROL_BYTES):
    """Owner to partner: delete the copy of `share`, and accept no pending update of it."""

    logs_head: ClassVar[bool] = False
    share: RandomId
