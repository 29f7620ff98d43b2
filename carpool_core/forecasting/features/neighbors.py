"""Selects the most correlated sensors of the same site as each sensor's neighbors."""

import numpy as np

from carpool_core.common.arrays import FloatArray, IntArray

NEIGHBOR_COUNT = 8
NO_SENSOR = -1
_SENSOR_BATCH_SIZE = 512


def find_correlated_sensors(residuals: FloatArray) -> IntArray:
    """Return [sensor, NEIGHBOR_COUNT] indices, by descending correlation of `residuals[sensor, time]`.

    Rows with too few positively correlated sensors are padded with `NO_SENSOR`.
    """
    normalized = residuals / (np.linalg.norm(residuals, axis=1, keepdims=True) + 1e-6)
    neighbors = np.full((len(normalized), NEIGHBOR_COUNT), NO_SENSOR, np.int64)
    for start in range(0, len(normalized), _SENSOR_BATCH_SIZE):
        batch = slice(start, start + _SENSOR_BATCH_SIZE)
        similarity = normalized[batch] @ normalized.T
        np.fill_diagonal(similarity[:, batch], 0)
        top_indices = np.argsort(-similarity, axis=1, kind="stable")[:, :NEIGHBOR_COUNT]
        is_correlated = np.take_along_axis(similarity, top_indices, axis=1) > 0
        neighbors[batch, : top_indices.shape[1]] = np.where(is_correlated, top_indices, NO_SENSOR)
    return neighbors
