"""K-means over sites. A site is one point: its snapped centroid and its coarse mean daily profile.

Every party clusters the same points and must get the same labels, so clustering uses only integer arithmetic.
"""

import hashlib
import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from carpool_core.common.arrays import DoubleArray, IntArray, compute_nanmean
from carpool_core.common.time import DAY, to_local_seconds
from carpool_core.timeseries.table import ReadingTable

EARTH_RADIUS_KM = 6371.0
PROFILE_BINS = 8
MAX_AUTO_CLUSTERS = 8
_RESTART_COUNT = 3
_MAX_ITERATIONS = 30
_MAX_PROFILE_SCALE = 100_000  # meters per percent; keeps squared distances within int64


def to_cartesian(positions: DoubleArray) -> DoubleArray:
    """Convert (latitude, longitude) in degrees to Earth-centered (x, y, z) in kilometers."""
    latitude, longitude = np.radians(positions).T
    axes = [np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)]
    return EARTH_RADIUS_KM * np.stack(axes, axis=-1)


def to_lat_lon(points: DoubleArray) -> DoubleArray:
    """Convert the first three coordinates of `points` to (latitude, longitude) in degrees."""
    x, y, z = points[..., :3].T
    coordinates: DoubleArray = np.degrees(np.stack([np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)], axis=-1))
    return coordinates


def to_meters(latitude: float, longitude: float) -> IntArray:
    """Return a position as Earth-centered (x, y, z) in whole meters."""
    meters: IntArray = np.rint(1000 * to_cartesian(np.array([latitude, longitude]))).astype(np.int64)
    return meters


def snap_centroid(positions: DoubleArray, grid_km: float) -> IntArray | None:
    """Return `to_meters` of the center of the grid cell that holds the centroid; None without any position."""
    known = positions[np.isfinite(positions).all(axis=1)]
    if not len(known):
        return None
    # The median, so that one misplaced sensor does not move the site.
    latitude, longitude = to_lat_lon(np.median(to_cartesian(known), axis=0)).tolist()
    cell_height = math.degrees(grid_km / EARTH_RADIUS_KM)
    latitude = min(max((latitude // cell_height + 0.5) * cell_height, -90), 90)
    cell_width = min(cell_height / max(math.cos(math.radians(latitude)), 1e-9), 360)
    return to_meters(latitude, (longitude // cell_width + 0.5) * cell_width)


def quantize_profile(table: ReadingTable, fit_until: int, level_count: int) -> IntArray:
    """Return the mean reading before `fit_until` in PROFILE_BINS parts of the day, in percent of the highest.

    The result takes at most `level_count` distinct values.
    """
    fit_end = np.searchsorted(table.times, fit_until)
    bins = to_local_seconds(table.times[:fit_end], table.timezone) % DAY * PROFILE_BINS // DAY
    values = table.values[:fit_end]
    means = np.array([compute_nanmean(values[bins == index].ravel(), 0) for index in range(PROFILE_BINS)], np.float64)
    with np.errstate(invalid="ignore", divide="ignore"):
        normalized = np.clip(np.nan_to_num(means / np.fmax.reduce(means), nan=1.0), 0, 1)
    levels: IntArray = np.rint(normalized * (level_count - 1)).astype(np.int64)
    return levels * 100 // max(level_count - 1, 1)


@dataclass(frozen=True, eq=False)
class KMeansResult:
    """Each point's cluster index, and the centroids: three coordinates, then the scaled profile, in meters."""

    labels: IntArray
    centroids: IntArray
    inertia: int  # squared distances to the centroids, summed over the points

    @property
    def rms_distance_km(self) -> float:
        """The root mean square distance from a point to its centroid."""
        return math.sqrt(self.inertia / len(self.labels)) / 1000


def cluster_points(positions: IntArray, profiles: IntArray, cluster_count: int | None) -> KMeansResult:
    """Return the best of several initializations, largest cluster first. There must be at least one point.

    If `cluster_count` is None, the Calinski-Harabasz index selects it.
    """
    # Weight position and profile equally, regardless of the size of the area.
    position_inertia, profile_inertia = (run_lloyd(part, part[:1]).inertia for part in (positions, profiles))
    scale = math.isqrt(position_inertia // profile_inertia) if position_inertia and profile_inertia else 10
    points = np.hstack([positions, profiles * min(max(scale, 1), _MAX_PROFILE_SCALE)])
    single_cluster = run_lloyd(points, points[:1])
    sizes = [cluster_count] if cluster_count else range(2, max(2, min(MAX_AUTO_CLUSTERS, len(points) // 3)) + 1)
    results = [
        run_lloyd(points, _select_initial_centroids(points, size, restart))
        for size in sizes
        for restart in range(_RESTART_COUNT)
    ]
    if cluster_count:
        best = min(results, key=lambda result: result.inertia)
    else:
        best = max(results, key=lambda result: _compute_calinski_harabasz(result, single_cluster))
    order = np.argsort(-np.bincount(best.labels), kind="stable")
    return KMeansResult(np.argsort(order)[best.labels], best.centroids[order], best.inertia)


def compute_squared_distances(points: IntArray, centroids: IntArray) -> IntArray:
    """Return the squared distances as [point, centroid]."""
    distances: IntArray = np.zeros((len(points), len(centroids)), np.int64)
    for coordinates, centers in zip(points.T, centroids.T, strict=True):  # by axis, to bound the temporary arrays
        distances += np.square(coordinates[:, None] - centers)
    return distances


def _select_initial_centroids(points: IntArray, count: int, restart: int) -> IntArray:
    """Return up to `count` distinct points by k-means++, with SHA-256 as the source of randomness."""
    chosen: list[int] = []
    weights = np.ones(len(points), object)  # Python integers, whose sums cannot overflow
    while len(chosen) < count and weights.any():
        random_value = int.from_bytes(hashlib.sha256(f"{count} {restart} {len(chosen)}".encode()).digest())
        chosen.append(int(np.argmax(np.cumsum(weights) > random_value % weights.sum())))
        weights = compute_squared_distances(points, points[chosen]).min(axis=1).astype(object)
    return points[chosen]


def run_lloyd(points: IntArray, centroids: IntArray) -> KMeansResult:
    """Run Lloyd's algorithm from `centroids`, dropping any cluster that becomes empty."""
    for _ in range(_MAX_ITERATIONS):
        nearest = compute_squared_distances(points, centroids).argmin(axis=1)
        _, labels, counts = np.unique(nearest, return_inverse=True, return_counts=True)
        sums = np.zeros((len(counts), points.shape[1]), np.int64)
        np.add.at(sums, labels, points)
        previous, centroids = centroids, (2 * sums + counts[:, None]) // (2 * counts[:, None])
        if np.array_equal(previous, centroids):
            break
    return KMeansResult(labels, centroids, sum(np.square(points - centroids[labels]).sum(axis=1).tolist()))


def _compute_calinski_harabasz(result: KMeansResult, single_cluster: KMeansResult) -> Fraction:
    """Return the ratio of between-cluster to within-cluster dispersion, per degree of freedom."""
    cluster_count, within = len(result.centroids), max(result.inertia, 1)
    between = Fraction(single_cluster.inertia - within, max(cluster_count - 1, 1))
    return between / within * (len(result.labels) - cluster_count)
