from dataclasses import replace

import numpy as np
import pytest
from sklearn.cluster import KMeans

from carpool.simulation.partitioning import partition_by_position
from carpool_core.forecasting import kmeans
from carpool_core.secure_aggregation.participants import MAX_ROSTER_SIZE, ClusterPoint
from carpool_core.timeseries.synthetic import generate_synthetic_dataset

MAX_METERS = 6_400_000  # the bound of ClusterPoint.position


def generate_blobs(cluster_count, cluster_size=12, spread=0.02):
    rng = np.random.default_rng(cluster_count)
    centers = np.repeat([[50 + blob // 3, 8 + 1.5 * (blob % 3)] for blob in range(cluster_count)], cluster_size, axis=0)
    return np.array([kmeans.to_meters(*position) for position in centers + rng.normal(0, spread, centers.shape)])


def cluster_positions(positions, cluster_count):
    return kmeans.cluster_points(positions, np.full((len(positions), kmeans.PROFILE_BINS), 100), cluster_count)


def count_members(result):
    return np.bincount(result.labels).tolist()


@pytest.mark.parametrize("seed", range(5))
def test_lloyd_matches_scikit_learn_from_same_initialization(seed):
    points = np.random.default_rng(seed).integers(-(10**6), 10**6, (56, 11))
    actual = kmeans.run_lloyd(points, points[:4])
    expected = KMeans(4, init=points[:4], n_init=1, tol=0).fit(points)
    assert actual.centroids == pytest.approx(expected.cluster_centers_, abs=0.5 + 1e-6)
    assert actual.inertia == pytest.approx(expected.inertia_)


@pytest.mark.parametrize("cluster_count", [2, 3, 5, 6, 8])
def test_search_selects_cluster_count(cluster_count):
    result = cluster_positions(generate_blobs(cluster_count), None)
    assert count_members(result) == [12] * cluster_count
    assert (np.ptp(result.labels.reshape(cluster_count, 12), axis=1) == 0).all()


@pytest.mark.parametrize("cluster_count", range(2, 9))
@pytest.mark.parametrize("spread", [0.02, 0.15])
def test_planted_clusters_are_found_as_well_as_by_scikit_learn(cluster_count, spread):
    positions = generate_blobs(cluster_count, spread=spread)
    expected = KMeans(cluster_count, n_init=10, random_state=0).fit(positions).inertia_
    assert cluster_positions(positions, cluster_count).inertia <= 1.01 * expected


def test_profile_separates_sites_that_position_does_not():
    positions, is_night_site = generate_blobs(1, cluster_size=16), np.arange(16) % 4 == 0
    profiles = np.where(is_night_site[:, None], [100, 100, 33, 0, 0, 33, 66, 100], [0, 0, 66, 100, 100, 66, 33, 0])
    assert kmeans.cluster_points(positions, profiles, 2).labels.tolist() == is_night_site.tolist()


def test_empty_cluster_is_dropped():
    points = generate_blobs(2)
    result = kmeans.run_lloyd(points, np.stack([points[0], -points[0], points[-1]]))
    assert (count_members(result), len(result.centroids)) == ([12, 12], 2)


def test_search_handles_identical_too_few_and_single_points():
    points = generate_blobs(2, cluster_size=1)
    for cluster_count in (None, 4):
        assert count_members(cluster_positions(points[[0] * 9], cluster_count)) == [9]
        assert count_members(cluster_positions(points[:1], cluster_count)) == [1]
        result = cluster_positions(points[[0, 1, 1]], cluster_count)
        assert (result.labels.tolist(), result.rms_distance_km) == ([1, 0, 0], 0)


@pytest.mark.parametrize("cluster_count", [1, 2, None])
def test_extreme_points_do_not_overflow(cluster_count):
    """Opposite corners, in a full roster. One outlying profile gives profiles their maximum scale."""
    signs = np.resize([1, -1], MAX_ROSTER_SIZE)
    positions, profiles = np.outer(signs, [MAX_METERS] * 3), np.zeros((MAX_ROSTER_SIZE, kmeans.PROFILE_BINS), np.int64)
    profiles[0] = 100
    assert ClusterPoint(position=positions[0].tolist(), profile=profiles[0].tolist())
    result = kmeans.cluster_points(positions, profiles, cluster_count)

    points = np.hstack([positions, profiles * kmeans._MAX_PROFILE_SCALE]).astype(object)  # exact integers
    assert result.inertia == ((points - result.centroids[result.labels].astype(object)) ** 2).sum()
    assert count_members(result) == {1: [1024], 2: [512, 512], None: [512, 511, 1]}[cluster_count]


def test_point_is_quantized_and_uses_only_fit_period():
    table = generate_synthetic_dataset(days=7)[0]
    fit_until, position = table.times[400], kmeans.snap_centroid(table.positions, 2)
    distance_km = np.linalg.norm(position / 1000 - np.median(kmeans.to_cartesian(table.positions), axis=0))
    assert 0 < distance_km < 2**0.5 + 0.01
    assert np.array_equal(kmeans.snap_centroid(table.positions + 1e-9, 2), position)
    profile = kmeans.quantize_profile(table, fit_until, 4)
    assert {0, 100} <= set(profile.tolist()) <= {0, 33, 66, 100}

    values = table.values.copy()
    values[400:, :] = np.arange(len(values) - 400)[:, None] % 96 < 12
    altered = replace(table, values=values * np.where(np.arange(len(values)) < 400, 1, 10**5)[:, None])
    assert np.array_equal(kmeans.quantize_profile(altered, fit_until, 4), profile)
    assert not np.array_equal(kmeans.quantize_profile(altered, table.times[-1], 4), profile)


def test_centroid_ignores_missing_and_misplaced_sensors():
    positions = np.array([[50.001, 8.001]] * 3 + [[0, 0], [np.nan, np.nan]])
    assert np.array_equal(kmeans.snap_centroid(positions, 2), kmeans.snap_centroid(positions[:1], 2))
    assert kmeans.snap_centroid(positions[4:], 2) is None


@pytest.mark.parametrize("position", [(90, 0), (-90, 45), (0, 180), (0, -180), (89.999, 179.999)])
@pytest.mark.parametrize("grid_km", [0.1, 1000])
def test_centroid_at_a_pole_or_the_date_line_stays_near(position, grid_km):
    snapped = kmeans.snap_centroid(np.array([position], float), grid_km)
    assert np.linalg.norm(snapped - kmeans.to_meters(*position)) <= 1000 * grid_km


@pytest.mark.parametrize(("value", "level_count"), [(0, 4), (np.nan, 4), (7, 16), (7, 1)])
def test_constant_or_missing_readings_give_a_flat_profile(value, level_count):
    table = generate_synthetic_dataset(days=7)[0]
    profile = kmeans.quantize_profile(replace(table, values=np.full_like(table.values, value)), 2**40, level_count)
    assert profile.tolist() == [100 if level_count > 1 else 0] * kmeans.PROFILE_BINS


@pytest.mark.parametrize(("site_count", "seed"), [(3, 0), (8, 0), (8, 1), (20, 2), (56, 3)])
def test_partition_is_as_compact_as_with_scikit_learn(site_count, seed):
    table = generate_synthetic_dataset(days=7)[0]
    points = kmeans.to_cartesian(table.positions)
    groups = partition_by_position(table, site_count, seed).sensors_by_site.values()
    inertia = sum(np.square(points[group] - points[group].mean(axis=0)).sum() for group in groups)
    assert len(groups) == site_count
    assert inertia <= 1.05 * KMeans(site_count, n_init=10, random_state=seed).fit(points).inertia_ + 1e-9


def test_partition_leaves_no_site_empty_when_positions_nearly_coincide():
    table = generate_synthetic_dataset(days=7)[0].select_sensors(range(5))
    positions = np.array([[-40, 170], *([50, 8 + index * 1e-12] for index in range(4))])
    partition = partition_by_position(replace(table, positions=positions), 5, 0)
    assert sorted(partition.sensors_by_site.values()) == [[0], [1], [2], [3], [4]]
