"""Detection of sensors that are the sum of others, such as a site's total beside its directions."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from carpool_core.common.arrays import DoubleArray, IntArray
from carpool_core.timeseries.importers.inference import keywords

_MAX_PART_COUNT = 8
_SAMPLED_ROW_COUNT = 32


def find_total_sensors(values: DoubleArray, sensor_ids: list[str]) -> dict[int, list[int]]:
    """Return the columns of [time, sensor] flows that are totals, each with the columns that it sums.

    The parts of a total are next to it, in the file or in the order of the ids, or are all the other sensors.
    """
    totals: dict[int, list[int]] = {}
    sample = np.nan_to_num(values[:: max(1, len(values) // _SAMPLED_ROW_COUNT) | 1])
    by_name = np.array(sorted(range(len(sensor_ids)), key=lambda column: keywords.split_words(sensor_ids[column])))
    orders = [np.arange(len(sensor_ids))] + ([by_name] if (np.diff(by_name) < 0).any() else [])

    def iterate_groups() -> Iterator[IntArray]:
        for size in range(3, min(_MAX_PART_COUNT + 1, len(sensor_ids)) + 1):
            for order in orders:
                windows = sliding_window_view(sample[:, order], size, axis=1)
                yield from (order[start : start + size] for start in np.flatnonzero(_is_half_of_sum(windows)))
        others = np.setdiff1d(by_name, list(totals))
        if len(others) > 2 and _is_half_of_sum(sample[:, None, others])[0]:
            yield others

    for group in iterate_groups():
        total = int(group[sample[:, group].sum(axis=0).argmax()])
        parts = [int(column) for column in group if column != total]
        if total not in totals and _is_total(values, sensor_ids, total, parts):
            totals[total] = parts
    return totals


def _is_half_of_sum(windows: DoubleArray) -> np.ndarray:
    """Return, for each window of [row, window, sensor], whether its maximum mostly equals the sum of the rest."""
    highest = windows.max(axis=2)
    is_match = (highest > 0) & (np.abs(windows.sum(axis=2) - 2 * highest) < 1e-6)
    return np.asarray(is_match.sum(axis=0) > 0.7 * (highest > 0).sum(axis=0))


def _is_total(values: DoubleArray, sensor_ids: list[str], total: int, parts: list[int]) -> bool:
    total_values, part_values = values[:, total], values[:, parts]
    has_total = total_values > 0
    rows = has_total & ~np.isnan(part_values).any(axis=1)
    if (
        rows.sum() < max(2, has_total.sum() / 2)
        or (np.abs(part_values.sum(axis=1) - total_values)[rows] > 1e-6).mean() > 0.02
    ):
        return False
    words = keywords.split_words(sensor_ids[total])
    is_prefix = all(keywords.split_words(sensor_ids[part])[: len(words)] == words for part in parts)
    if is_prefix or keywords.has_keyword(sensor_ids[total], keywords.TOTAL | keywords.BOTH):
        return True
    # Without a telling name, the sum must not be a coincidence of few, small or proportional values.
    shares = part_values[rows] / total_values[rows, None]
    is_shared = np.count_nonzero(shares, axis=1) > 1
    return bool(len(np.unique(total_values[rows][is_shared])) >= 12 and np.abs(np.diff(shares, axis=0)).mean() > 0.01)
