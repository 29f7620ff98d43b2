"""Axis ranges and tick labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
from numpy.typing import NDArray

from carpool_core.common.arrays import DoubleArray
from carpool_core.common.time import DAY, to_datetime, to_seconds

type Numbers = Sequence[float | None] | NDArray[np.number]

_MAX_TICKS = 5  # keeps the labels legible on a phone
_TIME_STEPS_SECONDS = [60 * minutes for minutes in (1, 5, 15, 30, 60, 120, 180, 360, 720)]


@dataclass(frozen=True)
class Axis:
    """A range from `low` to `high`; `ticks` maps each tick value to its label."""

    low: float
    high: float
    ticks: dict[float, str]

    def normalize(self, values: Numbers) -> DoubleArray:
        """Map `values` linearly so that `low` is 0 and `high` is 1; an empty range maps to 0.5."""
        array = np.asarray(values, np.float64)
        return (array - self.low) / (self.high - self.low) if self.high > self.low else array * 0 + 0.5

    @property
    def tick_positions(self) -> list[tuple[float, str]]:
        """The normalized position and the label of each tick."""
        return list(zip(self.normalize(list(self.ticks)).tolist(), self.ticks.values(), strict=True))


def round_step(min_step: float) -> float:
    """Return the smallest of 1, 2 or 5 times a power of ten that is at least `min_step`."""
    power = 10.0 ** math.floor(math.log10(min_step))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= min_step * (1 - 1e-9))


def build_value_axis(low: float, high: float) -> Axis:
    """Return an axis that covers `low` to `high`, extended to round tick values."""
    if high - low <= 1e-6 * max(abs(high), 1):
        high = low + max(abs(low) / 10, 1)
    step = round_step((high - low) / _MAX_TICKS)
    decimal_places = max(0, -math.floor(math.log10(step)))
    values = [step * tick for tick in range(math.floor(low / step), math.ceil(high / step) + 1)]
    in_thousands = step >= 1000 and values[-1] >= 100_000
    labels = {tick: f"{tick / 1000:,.0f}k" if in_thousands else f"{tick:,.{decimal_places}f}" for tick in values}
    return Axis(values[0], values[-1], labels)


def build_count_axis(first: int, last: int, label_scale: float = 1) -> Axis:
    """Return an axis with integer ticks, such as rounds, each labeled as its value times `label_scale`."""
    step = max(1, round(round_step(max(last - first, 1) / (_MAX_TICKS + 1))))
    ticks = range(math.ceil(first / step) * step, last + 1, step)
    return Axis(first, last, {value: f"{value * label_scale:,g}" for value in ticks})


def build_time_axis(start: int, end: int, timezone: str | None) -> Axis:
    """Return an axis from `start` to `end` (epoch seconds), with ticks at round local times."""
    min_step = (end - start) / _MAX_TICKS
    step = next((step for step in _TIME_STEPS_SECONDS if step >= min_step), math.ceil(min_step / DAY) * DAY)
    midnight = to_datetime(start, timezone).replace(hour=0, minute=0, second=0, tzinfo=None)
    ticks: dict[float, str] = {}
    for index in range((end - start + DAY) // step + 2):
        local_time = midnight + timedelta(seconds=index * step)
        if start <= (time := to_seconds(local_time, timezone)) <= end:
            date = f"{local_time:%b %Y}" if end - start > 365 * DAY else f"{local_time.day} {local_time:%b}"
            ticks[time] = f"{local_time:%H:%M}" if local_time.hour or local_time.minute else date
    return Axis(start, end, ticks)
