"""Partitions a table's sensors among simulated sites."""

from dataclasses import dataclass

import numpy as np

from carpool_core.common.arrays import DoubleArray, IntArray
from carpool_core.errors import CarpoolError
from carpool_core.forecasting.kmeans import compute_squared_distances, run_lloyd, to_cartesian
from carpool_core.secure_aggregation.epoch import MAX_ROSTER_SIZE, MIN_COHORT_SIZE
from carpool_core.timeseries.table import ReadingTable

_RESTART_COUNT = 10
_MAX_COORDINATE = 2**28  # squared distances stay within int64


@dataclass(frozen=True)
class SensorPartition:
    """An assignment of sensors to sites; `description` tells the user how it was made."""

    sensors_by_site: dict[str, list[int]]  # column indices of the table
    description: str


def check_site_count(site_count: int) -> None:
    """Raise CarpoolError unless secure aggregation supports `site_count` sites."""
    if not MIN_COHORT_SIZE <= site_count <= MAX_ROSTER_SIZE:
        raise CarpoolError(
            f"A study needs from {MIN_COHORT_SIZE} to {MAX_ROSTER_SIZE:,} sites, not {site_count}"
            + (": with two, each could work out the other's update" if site_count < MIN_COHORT_SIZE else ""),
            "Change --sites",
        )


def partition_by_position(table: ReadingTable, site_count: int, seed: int) -> SensorPartition:
    """Partition by K-means on position, or in column order if there are too few distinct positions.

    Sensors that remain unassigned go to the smallest sites. Raise CarpoolError if fewer than `site_count`
    sensors have readings.
    """
    has_readings = ~np.isnan(table.values).all(axis=0)
    if site_count > (count := has_readings.sum()):
        raise CarpoolError(
            f"There are more sites ({site_count}) than sensors with readings ({count})",
            f"Lower --sites to {count} or fewer" if count >= MIN_COHORT_SIZE else "Use a table with at least 3 sensors",
        )
    located = np.flatnonzero(has_readings & np.isfinite(table.positions).all(axis=1))
    if len(np.unique(table.positions[located], axis=0)) >= site_count:
        labels = _cluster_positions(table.positions[located], site_count, seed)
        groups = [located[labels == label].tolist() for label in range(site_count)]
        description = "by K-means on position"
    else:
        groups = [columns.tolist() for columns in np.array_split(np.flatnonzero(has_readings), site_count)]
        description = "in the table's order, as too few have distinct positions"

    unassigned = sorted(set(range(len(table.sensor_ids))).difference(*groups))
    for sensor in unassigned:
        min(groups, key=len).append(sensor)
    if unassigned:
        description += f"; the {len(unassigned)} with no position or no readings went to the smallest sites"
    groups.sort(key=lambda group: (-len(group), min(group)))
    names = [f"site-{number:0{len(str(site_count))}}" for number in range(1, site_count + 1)]
    return SensorPartition(dict(zip(names, map(sorted, groups), strict=True)), description)


def _cluster_positions(positions: DoubleArray, cluster_count: int, seed: int) -> IntArray:
    """Return the labels of the best K-means restart. No cluster is empty, given enough distinct `positions`."""
    offsets = to_cartesian(positions) - to_cartesian(positions[:1])
    points = np.rint(offsets * (_MAX_COORDINATE / np.abs(offsets).max())).astype(np.int64)
    rng = np.random.RandomState(seed)  # unlike Generator, its stream is the same in every NumPy release
    results = [run_lloyd(points, _sample_centroids(points, cluster_count, rng)) for _ in range(_RESTART_COUNT)]
    labels = min(results, key=lambda result: result.inertia).labels
    for empty_label in range(labels.max() + 1, cluster_count):
        labels[np.argmax(labels == np.bincount(labels).argmax())] = empty_label
    return labels


def _sample_centroids(points: IntArray, count: int, rng: np.random.RandomState) -> IntArray:
    """Return `count` of `points` by greedy k-means++: each is the best of several weighted draws."""
    draw_count, chosen = 1, []
    weights, distances = np.ones(len(points)), np.full(len(points), np.inf)
    for _ in range(count):
        cumulative = weights.cumsum()
        draws = np.searchsorted(cumulative, rng.random_sample(draw_count) * cumulative[-1])
        outcomes = np.minimum(distances, compute_squared_distances(points[draws], points))
        best = outcomes.sum(axis=1).argmin()
        chosen.append(draws[best])
        weights = distances = outcomes[best]
        draw_count = 2 + int(np.log(count))
    return points[chosen]
