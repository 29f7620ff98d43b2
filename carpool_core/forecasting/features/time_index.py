"""Maps timestamps to array indices in a table that has gaps."""

import numpy as np

from carpool_core.common.arrays import BoolArray, IntArray
from carpool_core.common.time import DAY


class TimeIndex:
    """Assigns rows to indices by timestamp and pads the gaps, so that a window is a contiguous slice.

    Gaps longer than a window are shortened, so `length` depends on the row count and not on the time span.
    """

    def __init__(
        self, times: IntArray, local_times: IntArray, interval: int, lookback: int, horizon: int, lookahead_until: int
    ) -> None:
        """Index windows of `lookback` past and `horizon` future steps. `times` must not be empty."""
        self._times = times
        self._utc_offsets = local_times - times
        self._local_times = np.maximum.accumulate(local_times)
        self._days = np.unique(local_times // DAY)
        self._interval, self._lookback, self._horizon = interval, lookback, horizon
        self._lookahead_until = lookahead_until
        padding = lookback + horizon + 1
        strides = np.minimum(np.diff(times) // interval, padding + 1)
        self.row_indices: IntArray = padding + np.concat([[0], np.cumsum(strides)])
        """The index of each row in the padded array."""
        self.length = int(self.row_indices[-1]) + padding + 1
        self.empty_index = lookback
        """An origin index whose whole window is padding."""

    def get_indices(self, times: IntArray) -> IntArray:
        """Return the origin index of each of `times`, or `empty_index` if its window has no rows."""
        rows = np.searchsorted(self._times, times - self._lookback * self._interval)
        clamped_rows = np.minimum(rows, len(self._times) - 1)
        steps_to_row = (self._times[clamped_rows] - times) // self._interval
        is_empty = (rows > clamped_rows) | (steps_to_row > self._horizon)
        return np.where(is_empty, self.empty_index, self.row_indices[clamped_rows] - steps_to_row)

    def find_reference_days(
        self, times: IntArray, local_times: IntArray, day_count: int
    ) -> tuple[IntArray, IntArray, BoolArray]:
        """Return three [time, day_count] arrays: the same local time on other days, days back, and validity.

        The reference days are the latest earlier days with readings. If those are too few, later days are
        added, so that inputs early in training resemble those at inference. A later day's window must end
        before `lookahead_until` and must not overlap the origin's targets.
        """
        origin_day = local_times[:, None] // DAY
        min_days_back = -(-self._horizon * self._interval // DAY)
        window_seconds = (self._lookback + self._horizon) * self._interval
        earlier_count = np.searchsorted(self._days, origin_day - min_days_back, side="right")
        later_start = np.searchsorted(self._days, origin_day + window_seconds // DAY + 1)
        ranks = np.arange(day_count)
        day_indices = np.where(ranks < earlier_count, earlier_count - 1 - ranks, later_start + ranks - earlier_count)
        days_back = origin_day - self._days[np.minimum(day_indices, len(self._days) - 1)]

        reference_local_times = local_times[:, None] - days_back * DAY
        rows = np.maximum(np.searchsorted(self._local_times, reference_local_times, side="right") - 1, 0)
        offsets = reference_local_times - self._utc_offsets[rows] - times[:, None]
        steps = np.rint(offsets / self._interval).astype(np.int64)
        reference_times = times[:, None] + steps * self._interval
        is_past = steps <= -self._horizon
        window_ends = reference_times + self._horizon * self._interval
        is_lookahead = (steps * self._interval > window_seconds) & (window_ends < self._lookahead_until)
        return reference_times, days_back, (day_indices < len(self._days)) & (is_past | is_lookahead)
