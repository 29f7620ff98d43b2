"""Finds readings that a sensor's own history rules out: spikes, stuck values and runs of zeros.

Low values are never suspect by themselves, so jams, closures of under a day and empty night roads are kept.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from carpool_core.common.arrays import BoolArray, FloatArray, IntArray, find_rows
from carpool_core.common.time import DAY, HOUR, to_datetime
from carpool_core.timeseries.table import ReadingTable

type SuspectKind = Literal["spike", "stuck", "zeros"]

DETECTION_DELAY = DAY
"""Whether a reading is suspect depends on no reading that is more than this many seconds later."""

_HISTORY_DAYS = 28
_MAX_FIRST_DAY_OFFSET = 6 * HOUR
_FIRST_WEEK_MARGIN = np.float32(2)  # the days so far may all be a weekend
_SENSOR_BATCH_SIZE = 256
_ZERO_NOISE_MARGIN = 4.5  # standard deviations of the noise
_MIN_ACTIVE_PEAK = 5  # with a lower daily peak, a day of zeros is plausible
_MIN_RUN_LENGTH = 8
_MIN_STUCK_SECONDS = 5 * HOUR  # some detectors repeat a default value through the quietest hours of a night
_STUCK_LENGTH_FACTOR = 3
_MAX_WEEKLY_CLOSURE = 4 * DAY
_KIND_LABELS = {"spike": "too high", "stuck": "stuck at one value", "zeros": "zero"}


@dataclass(frozen=True)
class SuspectPeriod:
    """Consecutive suspect readings of one sensor. `start` and `end` are the times of the first and the last."""

    sensor_id: str
    kind: SuspectKind
    start: int
    end: int
    reading_count: int


def find_suspect_readings(table: ReadingTable, noise_std: float = 0) -> BoolArray:
    """Return a [time, sensor] mask of the suspect readings. `noise_std` is that of any noise added to `table`."""
    return find_suspect_masks(table, noise_std)[1]


def find_suspect_masks(table: ReadingTable, noise_std: float = 0) -> tuple[BoolArray, BoolArray]:
    """Return two [time, sensor] masks: what is suspect at its own time, and what is `DETECTION_DELAY` later.

    The second contains the first, and adds the start of each run and the spikes of a sensor's first day.
    """
    immediate, delayed = np.zeros(table.values.shape, bool), np.zeros(table.values.shape, bool)
    if not len(table.times):
        return immediate, delayed
    days, day_starts, day_indices = np.unique(table.times // DAY, return_index=True, return_inverse=True)
    zero_limit = _ZERO_NOISE_MARGIN * noise_std
    for start in range(0, len(table.sensor_ids), _SENSOR_BATCH_SIZE):
        batch = slice(start, start + _SENSOR_BATCH_SIZE)
        values = table.values[:, batch]
        peaks = np.fmax.reduceat(values, day_starts)
        history = np.where(peaks > zero_limit, peaks, np.float32("nan"))
        # A sensor's first day may hold only a few night hours, whose peak says nothing about a whole day.
        first_rows = np.argmax(~np.isnan(values), axis=0)
        partial = np.flatnonzero(table.times[first_rows] % DAY > _MAX_FIRST_DAY_OFFSET)
        history[day_indices[first_rows[partial]], partial] = np.nan
        active_peaks = _estimate_peaks(days, history)
        immediate[:, batch] = values > _get_spike_limit(active_peaks, table, zero_limit)[day_indices]
        # A sensor's first day has no history, so its readings are compared with the rest of that day.
        for day, column in np.argwhere(np.isnan(active_peaks) & (peaks > zero_limit)):
            day_rows = slice(day_starts[day], np.searchsorted(day_indices, day, side="right"))
            if (
                len(readings := np.sort(values[day_rows, column][values[day_rows, column] > zero_limit]))
                >= _MIN_RUN_LENGTH
            ):
                limit = _get_spike_limit(2 * readings[-3:-2], table, zero_limit)
                delayed[day_rows, start + column] = values[day_rows, column] > limit
        for sensor, typical_peaks in enumerate(_compute_trailing_median(peaks).T, start):
            rows = np.flatnonzero(~np.isnan(readings := np.ascontiguousarray(table.values[:, sensor])))
            series = _SensorSeries(table.times[rows], readings[rows], day_indices[rows], table.interval, zero_limit)
            for first, detected, end in series.find_suspect_runs(typical_peaks):
                known_from = np.searchsorted(series.times, series.times[detected] - DETECTION_DELAY)
                immediate[rows[detected:end], sensor] = delayed[rows[max(first, known_from) : end], sensor] = True
    return immediate, delayed | immediate


@dataclass(frozen=True, eq=False)
class _SensorSeries:
    """One sensor's readings, without the missing ones. A reading up to `zero_limit` counts as zero."""

    times: IntArray
    values: FloatArray
    day_indices: IntArray
    interval: int
    zero_limit: float

    def find_suspect_runs(self, typical_peaks: FloatArray) -> list[tuple[int, int, int]]:
        """Return the (first, detection, end) indices of each run of equal values that earlier days rule out."""
        values = np.where(self.values > self.zero_limit, self.values, 0)
        edges = np.flatnonzero(np.concat([[True], values[1:] != values[:-1], [True]]))
        starts, lengths = edges[:-1], np.diff(edges)
        min_stuck_length = max(_MIN_RUN_LENGTH, _MIN_STUCK_SECONDS // self.interval)
        if lengths.max() < min_stuck_length:
            return []
        is_zero, start_days = values[starts] == 0, self.day_indices[starts]
        longest = np.full((len(typical_peaks), 1), np.nan, np.float32)
        np.fmax.at(longest[:, 0], start_days[~is_zero], lengths[~is_zero])
        stuck_lengths = np.maximum(_STUCK_LENGTH_FACTOR * _compute_trailing_median(longest)[:, 0], min_stuck_length)
        is_stuck = ~is_zero & (lengths >= stuck_lengths[start_days])
        runs = [
            (first, first + int(stuck_lengths[self.day_indices[first]]) - 1, first + length)
            for first, length in zip(starts[is_stuck], lengths[is_stuck], strict=True)
        ]
        is_long_zero = is_zero & (lengths >= max(_MIN_RUN_LENGTH, DAY // 2 // self.interval))
        return runs + self._find_outages(starts[is_long_zero], edges[1:][is_long_zero], typical_peaks)

    def _find_outages(self, starts: IntArray, ends: IntArray, typical_peaks: FloatArray) -> list[tuple[int, int, int]]:
        """Return the runs of zeros that last a day, at a sensor that is usually active and not closed every week."""
        outages, closures = [], list[tuple[int, int]]()
        for first, end in zip(starts.tolist(), ends.tolist(), strict=True):
            start_time, end_time = int(self.times[first]), int(self.times[end - 1])
            peak = typical_peaks[self.day_indices[first]]
            peak = self.values[:first].max(initial=0) if np.isnan(peak) else peak
            # With noise, a sensor that reads zero from its first reading cannot be told from a quiet road.
            is_ruled_out = peak >= _MIN_ACTIVE_PEAK + 2 * self.zero_limit or not (first or self.zero_limit)
            is_weekly = any(since <= start_time + DAY // 2 - 7 * DAY <= until for since, until in closures[-14:])
            detection_time = start_time + (_MAX_WEEKLY_CLOSURE if is_weekly else DAY) - self.interval
            min_length = max(_MIN_RUN_LENGTH, DAY // 2 // self.interval)
            detected = max(int(np.searchsorted(self.times, detection_time)), first + min_length - 1)
            if is_ruled_out and detected < end:
                outages.append((first, detected, end))
            if DAY - self.interval <= end_time - start_time < _MAX_WEEKLY_CLOSURE:
                closures.append((start_time, end_time))
        return outages


def _get_spike_limit(peaks: FloatArray, table: ReadingTable, noise_margin: float) -> FloatArray:
    """Return the highest plausible reading of a sensor whose typical daily maximum is `peaks`."""
    return (1.5 * peaks + 20 if table.measure == "speed" else 3 * peaks + 50) + np.float32(noise_margin)


def _estimate_peaks(days: IntArray, peaks: FloatArray) -> FloatArray:
    """Return [day, sensor]: the peak to expect from the `peaks` of earlier `days`, or NaN without any."""
    has_peak = ~np.isnan(peaks)
    is_first_week = np.cumsum(has_peak, axis=0) - has_peak < 7
    expected = _compute_trailing_median(peaks) * np.where(is_first_week, _FIRST_WEEK_MARGIN, np.float32(1))
    # A road can be several times as busy on one day of every week.
    rows, has_row = find_rows(days, days - np.array([[7], [14]]))
    weekly = np.fmin(*np.where(has_row[:, :, None], peaks[rows], np.float32("nan")))
    estimate: FloatArray = np.fmax(expected, weekly)
    return estimate


def _compute_trailing_median(daily: FloatArray) -> FloatArray:
    """Return [day, sensor]: the upper median of the previous `_HISTORY_DAYS` rows, or NaN if all are NaN."""
    padded = np.concat([np.full((_HISTORY_DAYS, daily.shape[1]), np.nan, np.float32), daily[:-1]])
    history = np.sort(sliding_window_view(padded, _HISTORY_DAYS, axis=0))
    middle = np.count_nonzero(~np.isnan(history), axis=2, keepdims=True) // 2
    return np.take_along_axis(history, middle, axis=2)[:, :, 0]


def summarize_suspect_readings(table: ReadingTable, mask: BoolArray) -> list[SuspectPeriod]:
    """Return the periods of `mask`, with the most readings first. Missing readings do not split a period."""
    periods = []
    for sensor in np.flatnonzero(mask.any(axis=0)):
        rows = np.flatnonzero(~np.isnan(table.values[:, sensor]))
        for first, end in np.flatnonzero(np.diff(mask[rows, sensor], prepend=False, append=False)).reshape(-1, 2):
            values, (start_time, end_time) = table.values[rows[first:end], sensor], table.times[rows[[first, end - 1]]]
            is_stuck = len(values) >= _MIN_RUN_LENGTH and values.min() == values.max()
            kind: SuspectKind = "zeros" if not np.median(values) else "stuck" if is_stuck else "spike"
            periods.append(SuspectPeriod(table.sensor_ids[sensor], kind, int(start_time), int(end_time), len(values)))
    return sorted(periods, key=lambda period: -period.reading_count)


def describe_suspect_readings(table: ReadingTable, mask: BoolArray, max_periods: int = 5) -> list[str]:
    """Return lines for an owner: the total, then the `max_periods` longest periods. Return [] if `mask` is empty."""
    if not (periods := summarize_suspect_readings(table, mask)):
        return []
    count = int(mask.sum())
    total = "1 reading is suspect. It stays" if count == 1 else f"{count:,} readings are suspect. They stay"
    lines = [f"{total} stored and scored, but training and forecasts ignore {'it' if count == 1 else 'them'}"]
    for period in periods[:max_periods]:
        start, end = (f"{to_datetime(time, table.timezone):%Y-%m-%d %H:%M}" for time in (period.start, period.end))
        span = f"at {start}" if period.reading_count == 1 else f"from {start} to {end}"
        lines.append(f"Sensor {period.sensor_id} is {_KIND_LABELS[period.kind]} {span}")
    if len(periods) > max_periods:
        lines.append(f"Suspect periods not listed: {len(periods) - max_periods:,}")
    return lines
