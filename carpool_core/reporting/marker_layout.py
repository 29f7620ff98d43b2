"""Moves overlapping map markers to the nearest free positions."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import product

import numpy as np
from numpy.typing import NDArray

from carpool_core.common.arrays import BoolArray, DoubleArray

_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))
_PIXELS_PER_DISTANCE = 8
_SPIRAL_CHUNK_SIZE = 512


def separate_points(points: DoubleArray, min_distance: float, frame_size: tuple[float, float]) -> DoubleArray:
    """Return `points` [point, (x, y)] at least `min_distance` apart, inside a frame from (0, 0) to `frame_size`.

    A point moves only if it is too close to an earlier one. It stays if the frame has no free position.
    """
    placed_by_cell: defaultdict[tuple[int, int], list[complex]] = defaultdict(list)
    # One iterator per cell, so that coincident points do not test the same positions again.
    candidates_by_cell: dict[tuple[int, int], Iterator[complex]] = {}
    raster = _OccupancyRaster(min_distance, frame_size)

    def get_cell(point: complex) -> tuple[int, int]:
        return int(point.real // min_distance), int(point.imag // min_distance)

    def is_free(point: complex) -> bool:
        column, row = get_cell(point)
        cells = product((column, column - 1, column + 1), (row, row - 1, row + 1))
        return all(abs(point - other) >= min_distance for cell in cells for other in placed_by_cell.get(cell, ()))

    def add_point(point: complex) -> None:
        placed_by_cell[get_cell(point)].append(point)
        raster.add_point(point)

    positions, overlapping_indices = [complex(x, y) for x, y in points.tolist()], []
    for index, point in enumerate(positions):
        if is_free(point):
            add_point(point)
        else:
            overlapping_indices.append(index)
    for index in overlapping_indices:
        point = positions[index]
        candidates = candidates_by_cell.setdefault(get_cell(point), raster.iter_candidates(point))
        positions[index] = point = next(filter(is_free, candidates), point)
        add_point(point)
    return np.array([(point.real, point.imag) for point in positions]).reshape(-1, 2)


class _OccupancyRaster:
    """Pixels that lie wholly within `min_distance` of a placed point. It rules out most candidates in bulk."""

    def __init__(self, min_distance: float, frame_size: tuple[float, float]) -> None:
        self._min_distance, self._frame_size = min_distance, frame_size
        self._pixel_size = min_distance / _PIXELS_PER_DISTANCE
        max_offsets = np.abs(np.arange(-_PIXELS_PER_DISTANCE, _PIXELS_PER_DISTANCE + 1)) + 1
        self._disk: BoolArray = np.hypot(max_offsets[:, None], max_offsets) < _PIXELS_PER_DISTANCE
        # It is padded by the disk's radius, so the disk of pixel (x, y) begins at index (x, y).
        self._is_occupied = np.zeros([int(side / self._pixel_size) + len(self._disk) for side in frame_size], bool)

    def add_point(self, point: complex) -> None:
        """Mark the pixels around `point`, if it is inside the frame."""
        if 0 <= point.real <= self._frame_size[0] and 0 <= point.imag <= self._frame_size[1]:
            x, y = int(point.real / self._pixel_size), int(point.imag / self._pixel_size)
            self._is_occupied[x : x + len(self._disk), y : y + len(self._disk)] |= self._disk

    def iter_candidates(self, center: complex) -> Iterator[complex]:
        """Yield evenly spread positions inside the frame that may be free, by increasing distance from `center`."""
        (width, height), margin, step = self._frame_size, self._min_distance / 2, 0.45 * self._min_distance
        for start in range(1, int((math.hypot(width, height) / step) ** 2), _SPIRAL_CHUNK_SIZE):
            points = center + step * _compute_unit_spiral(start)
            points = points[
                (abs(points.real - width / 2) <= width / 2 - margin)
                & (abs(points.imag - height / 2) <= height / 2 - margin)
            ]
            x, y = ((part / self._pixel_size).astype(int) + _PIXELS_PER_DISTANCE for part in (points.real, points.imag))
            yield from points[~self._is_occupied[x, y]].tolist()


@cache
def _compute_unit_spiral(start: int) -> NDArray[np.complex128]:
    """Return _SPIRAL_CHUNK_SIZE points of a sunflower spiral, from index `start`."""
    indices = np.arange(start, start + _SPIRAL_CHUNK_SIZE)
    return np.asarray(np.sqrt(indices) * np.exp(1j * _GOLDEN_ANGLE * indices))
