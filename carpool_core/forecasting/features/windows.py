"""Samples the windows of a time period. A window is one sensor at one forecast origin."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from carpool_core.common.arrays import FloatArray, IntArray, find_rows
from carpool_core.timeseries.table import ReadingTable

_VALUE_BATCH_SIZE = 1 << 22


@dataclass(frozen=True, eq=False)
class WindowBatch:
    """Parallel arrays with the origin (epoch seconds) and the sensor index of each window."""

    origins: IntArray
    local_times: IntArray
    """The origins in local time."""
    sensors: IntArray

    def __len__(self) -> int:
        return len(self.origins)

    def __getitem__(self, index: slice | IntArray) -> Self:
        return type(self)(self.origins[index], self.local_times[index], self.sensors[index])


class WindowSampler:
    """Samples windows whose origin is a row of `table` and that have a target in [`start`, `end`)."""

    def __init__(self, table: ReadingTable, local_times: IntArray, horizon: int, start: int | None, end: int) -> None:
        self._table = table
        self._target_offsets = table.interval * np.arange(1, horizon + 1)
        self._start, self._end = np.iinfo(np.int64).min if start is None else start, end
        first_row = 0 if start is None else np.searchsorted(table.times, start - self._target_offsets[-1])
        rows = slice(first_row, np.searchsorted(table.times, end))
        self._origins, self._local_times = table.times[rows], local_times[rows]

        observed = ~np.isnan(table.values[rows])
        self.reading_count = int(np.count_nonzero(observed[self._origins >= self._start]))
        """The number of readings in the period."""
        self._has_target = np.zeros(observed.shape, bool)
        self.target_count = 0
        """The number of errors that `compute_error_sums` would count in the period."""
        for offset in self._target_offsets:
            target_rows, has_row = find_rows(self._origins, self._origins + offset)
            has_row &= self._origins + offset >= self._start
            scored = observed[target_rows] & has_row[:, None]
            self._has_target |= scored
            self.target_count += int(np.count_nonzero(scored))
        self._row_offsets = np.concat([[0], np.cumsum(self._has_target.sum(axis=1))])

    def __len__(self) -> int:
        return int(self._row_offsets[-1])

    def sample_random(self, count: int, rng: np.random.Generator) -> WindowBatch:
        """Return `count` windows, sampled uniformly with replacement."""
        return self._get_windows(rng.integers(max(len(self), 1), size=count))

    def sample_stratified(self, max_count: int) -> WindowBatch:
        """Return all windows or, above `max_count`, a deterministic sample stratified over the period."""
        count = min(max_count, len(self))
        edges = np.arange(count + 1) * len(self) // max(count, 1)
        # Random within each stratum, because a fixed stride could always select the same sensor.
        return self._get_windows(np.random.default_rng(0).integers(edges[:-1], edges[1:]))

    def get_targets(self, windows: WindowBatch) -> FloatArray:
        """Return the target readings as [window, step], with NaN where missing or outside the period."""
        target_times = windows.origins[:, None] + self._target_offsets
        rows, has_row = find_rows(self._table.times, target_times)
        has_row &= (target_times >= self._start) & (target_times < self._end)
        return np.where(has_row, self._table.values[rows, windows.sensors[:, None]], np.float32("nan"))

    def _get_windows(self, window_indices: IntArray) -> WindowBatch:
        rows = np.searchsorted(self._row_offsets, window_indices, side="right") - 1
        ranks = window_indices - self._row_offsets[rows]
        sensors = np.empty_like(rows)
        batch_size = max(1, _VALUE_BATCH_SIZE // max(1, len(self._table.sensor_ids)))
        for start in range(0, len(rows), batch_size):
            batch = slice(start, start + batch_size)
            cumulative_counts = self._has_target[rows[batch]].cumsum(axis=1, dtype=np.int32)
            sensors[batch] = (cumulative_counts > ranks[batch, None]).argmax(axis=1)
        return WindowBatch(self._origins[rows], self._local_times[rows], sensors)
