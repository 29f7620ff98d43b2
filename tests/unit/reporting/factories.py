"""Builds a Simulation from a finished study's records and forecasts with known errors."""

from dataclasses import replace

import numpy as np

from carpool.simulation.partitioning import SensorPartition
from carpool.simulation.results import Simulation, SiteResult
from carpool_core.common.arrays import find_rows
from carpool_core.common.time import to_seconds
from carpool_core.forecasting.kmeans import to_cartesian
from carpool_core.forecasting.metrics import ErrorMetrics, compute_error_sums, find_test_origins
from carpool_core.privacy.parameters import PrivacyParameters
from carpool_orchestrator.home import OrchestratorHome
from carpool_orchestrator.models import ClusteringResult
from tests.support.federation import build_small_dataset

ERROR_FACTORS = {"federated": 1, "local": 1.25, "pooled": 0.9, "persistence": 2, "seasonal": 4}


def build_simulation(
    directory, *, site_count=2, sensor_count=10, models=("federated", "persistence", "seasonal"), **changes
):
    """Return a Simulation in which sensor k's forecast has a bias of (k + 1) * ERROR_FACTORS[model]."""
    store, (table, _) = (OrchestratorHome(directory / "orchestrator").find_study_store("trial"), build_small_dataset())
    rng, columns = np.random.default_rng(0), np.arange(sensor_count) % len(table.sensor_ids)
    table = replace(
        table,
        values=table.values[:, columns],
        sensor_ids=tuple(f"s{index}" for index in range(sensor_count)),
        positions=rng.normal([48, 11], 0.05, (sensor_count, 2)),
    )
    data_config = store.study.spec.data
    test_from = to_seconds(data_config.test_from, None)
    origins = find_test_origins(table.times, test_from, data_config.horizon, table.interval)
    rows = [find_rows(table.times, origins + (step + 1) * table.interval)[0] for step in range(data_config.horizon)]
    targets = np.nan_to_num(np.stack([table.values[index] for index in rows], axis=2))
    bias = np.arange(1, sensor_count + 1, dtype=np.float32)[:, None]

    def compute_metrics(indices):
        sensor_ids = tuple(table.sensor_ids[index] for index in indices)
        subset = replace(
            table, values=table.values[:, indices], sensor_ids=sensor_ids, positions=table.positions[indices]
        )
        return {
            model: ErrorMetrics.from_sums(
                compute_error_sums(
                    subset, origins, targets[:, indices] + bias[indices] * ERROR_FACTORS[model], test_from, None
                )
            )
            for model in models
        }

    sensors_by_site = {
        f"site-{site_index + 1}": indices.tolist()
        for site_index, indices in enumerate(np.array_split(range(sensor_count), site_count))
    }
    centroids = np.hstack([to_cartesian(table.positions[:2]), np.zeros((2, 8))])
    clustering = ClusteringResult(centres=centroids.tolist(), mean_distance=3.25, main={"a" * 32: 1})
    simulation = Simulation(
        out=directory,
        made_up=False,
        table=table,
        split=SensorPartition(sensors_by_site, "by the roll of a die"),
        study=store.study,
        run=store.load_run_state().replace(clustering=clustering),
        sites=[
            SiteResult(name, indices, 1000, 2_500_000, 0, compute_metrics(indices))
            for name, indices in sensors_by_site.items()
        ],
        test=compute_metrics(list(range(sensor_count))),
        origins=origins,
        forecasts=targets + bias,
        notes=[],
        privacy=PrivacyParameters(),
    )
    return replace(simulation, **changes)
