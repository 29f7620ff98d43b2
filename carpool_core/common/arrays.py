"""Array type aliases and NaN-aware array functions."""

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.float32]
type DoubleArray = NDArray[np.float64]
type IntArray = NDArray[np.int64]
type BoolArray = NDArray[np.bool_]


def find_rows(times: IntArray, query_times: IntArray) -> tuple[IntArray, BoolArray]:
    """Return the row of each of `query_times` in sorted `times`, and a mask of which rows are valid."""
    if not len(times):
        return np.zeros(query_times.shape, np.int64), np.zeros(query_times.shape, bool)
    rows = np.minimum(np.searchsorted(times, query_times), len(times) - 1)
    return rows, times[rows] == query_times


def compute_nanmean(values: FloatArray, axis: int) -> FloatArray:
    """Return the mean without NaN, or NaN where all values are. Unlike `np.nanmean`, it never warns."""
    observed = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        mean: FloatArray = np.where(observed, values, 0).sum(axis) / observed.sum(axis, dtype=np.float32)
    return mean


def forward_fill(values: FloatArray) -> FloatArray:
    """Replace each NaN with the last preceding value along the first axis, if there is one."""
    rows = np.arange(len(values), dtype=np.int32).reshape(-1, *[1] * (values.ndim - 1))
    last_observed_rows = np.maximum.accumulate(np.where(np.isnan(values), 0, rows), axis=0)
    return np.take_along_axis(values, last_observed_rows, axis=0)
