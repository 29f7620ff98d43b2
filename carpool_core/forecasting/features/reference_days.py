"""The inputs that depend on a window's origin but not on its sensor: reference days, clock and calendar."""

import numpy as np

from carpool_core.common.arrays import BoolArray, IntArray
from carpool_core.common.time import DAY, get_weekday
from carpool_core.forecasting.features.options import RECENT_STEPS, REFERENCE_DAYS, FeatureOptions
from carpool_core.forecasting.features.time_index import TimeIndex
from carpool_core.forecasting.features.windows import WindowBatch
from carpool_core.forecasting.holiday_calendar import SUNDAY_TYPE, get_calendar_day_type
from carpool_core.forecasting.suspect import DETECTION_DELAY
from carpool_core.forecasting.training.tensors import Arrays

OTHER_TYPE_WEIGHT = np.float32(1e-3)
"""The weight of a day of another type in a seasonal mean. It counts only where no day has the same type."""

_SATURDAY, _SUNDAY = 5, 6
_MAX_CACHE_BYTES = 1 << 24


def swap_day_types(day_types: IntArray) -> IntArray:
    """Return the Sunday type for each working day, and the working type for every other day."""
    return np.where(day_types == 0, SUNDAY_TYPE, 0)


class OriginFeatures:
    """Computes the features of origins, and keeps them in a direct-mapped cache of bounded size."""

    def __init__(self, time_index: TimeIndex, interval: int, horizon: int, options: FeatureOptions) -> None:
        self._time_index, self._interval, self._horizon, self._options = time_index, interval, horizon, options
        zero = np.zeros(1, np.int64)
        example = self._compute_features(zero, zero, np.zeros(1, bool))
        slot_count = min(time_index.length, _MAX_CACHE_BYTES // sum(array.nbytes for array in example.values()))
        self._keys = np.full(slot_count, np.iinfo(np.int64).min)
        self._cache = {name: np.empty((slot_count, *array.shape[1:]), array.dtype) for name, array in example.items()}

    def get_features(self, windows: WindowBatch, is_swapped: BoolArray) -> Arrays:
        """Return the features of each window. Where `is_swapped`, its own days get the types of `swap_day_types`."""
        slots = self._time_index.get_indices(windows.origins) % len(self._keys)
        features = {name: array.take(slots, axis=0) for name, array in self._cache.items()}
        if len(misses := np.flatnonzero((self._keys[slots] != windows.origins) | is_swapped)):
            keys = 2 * windows.origins[misses] + is_swapped[misses]
            _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
            rows = misses[first]
            computed = self._compute_features(windows.origins[rows], windows.local_times[rows], is_swapped[rows])
            storable = np.flatnonzero(~is_swapped[rows])
            stored_slots, unique_positions = np.unique(slots[rows[storable]], return_index=True)
            stored = storable[unique_positions]
            self._keys[stored_slots] = windows.origins[rows[stored]]
            for name, array in computed.items():
                features[name][misses], self._cache[name][stored_slots] = array[inverse], array[stored]
        return features

    def _compute_features(self, origins: IntArray, local_times: IntArray, is_swapped: BoolArray) -> Arrays:
        time_index, holidays = self._time_index, self._options.holidays
        reference_times, days_back, exists = time_index.find_reference_days(origins, local_times, REFERENCE_DAYS)
        reference_ends = reference_times + self._horizon * self._interval
        reference_local_times = local_times[:, None] - days_back * DAY
        is_holiday = np.isin(local_times[:, None] // DAY + [0, -1, 1], holidays) & ~is_swapped[:, None]
        is_reference_holiday = np.isin(reference_local_times // DAY, holidays)
        reference_weekdays = np.where(is_reference_holiday, _SUNDAY, get_weekday(reference_local_times))
        weekdays = np.where(np.isin(local_times // DAY, holidays), _SUNDAY, get_weekday(local_times))
        swapped_weekdays = np.where(weekdays < 5, _SUNDAY, origins // self._interval % 5)
        weekdays = np.where(is_swapped, swapped_weekdays, weekdays)

        is_same_type = self._match_day_types(local_times, days_back, is_swapped)
        traits = [
            is_same_type[:, :, -self._horizon :].mean(axis=2, dtype=np.float32),
            reference_weekdays == weekdays[:, None],
            np.where(days_back > 0, 1 / np.maximum(days_back, 1), 0),
            np.minimum(np.abs(days_back) / REFERENCE_DAYS, 2),
        ]
        if self._options.version > 1:
            traits += [
                reference_weekdays == _SUNDAY,
                is_reference_holiday & is_holiday[:, :1],
                reference_weekdays == _SATURDAY,
            ]
        angle = (local_times % DAY * (2 * np.pi / DAY)).astype(np.float32)[:, None] * np.float32([1, 2, 3, 6])
        return {
            "index": time_index.get_indices(origins),
            "reference_indices": np.where(exists, time_index.get_indices(reference_times), time_index.empty_index),
            "exists": exists,
            "is_settled": (reference_ends <= origins[:, None] - DETECTION_DELAY) | (days_back < 0),
            "is_same_type": is_same_type,
            "traits": np.stack(traits, axis=1, dtype=np.float32) * exists[:, None],
            "clock": np.hstack([np.sin(angle), np.cos(angle)]),
            "weekday": weekdays[:, None] == np.arange(7),
            "holiday": is_holiday,
            "weekday_holiday": is_holiday[:, :1] & (get_weekday(local_times[:, None]) < _SATURDAY),
        }

    def _match_day_types(self, local_times: IntArray, days_back: IntArray, is_swapped: BoolArray) -> BoolArray:
        """Return [origin, day, step]: whether a step and its reference have one day type.

        Version 1 has a single step, the origin.
        """
        steps = np.arange(1 - RECENT_STEPS, self._horizon + 1) if self._options.version > 1 else np.zeros(1, np.int64)
        step_days = (local_times[:, None] + steps * self._interval) // DAY
        day_offsets = step_days - step_days[:, :1]
        own_days = step_days[:, :1] + np.arange(day_offsets.max() + 1)
        own_types = get_calendar_day_type(own_days * DAY, self._options.holidays)
        own_types = np.where(is_swapped[:, None], swap_day_types(own_types), own_types)
        reference_days = own_days[:, :, None] - days_back[:, None]
        matches = get_calendar_day_type(reference_days * DAY, self._options.holidays) == own_types[:, :, None]
        is_same_type: BoolArray = matches[np.arange(len(matches))[:, None], day_offsets].transpose(0, 2, 1)
        return is_same_type
