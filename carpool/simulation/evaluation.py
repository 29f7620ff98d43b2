"""Forecasts and scores a simulation's test period on the timestamps of the whole table."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from carpool.simulation.forecast_files import pop_forecast_batches
from carpool.simulation.partitioning import SensorPartition
from carpool_core.common.arrays import FloatArray, IntArray, find_rows
from carpool_core.common.task_group import run_in_background
from carpool_core.forecasting.metrics import ErrorSums, compute_error_sums
from carpool_core.forecasting.task import ForecastTask
from carpool_core.timeseries.table import ReadingTable
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_core.worker.host.trainer import LocalTrainer
from carpool_datasite.data.backtest import score_with_baselines
from carpool_datasite.home import SiteHome
from carpool_datasite.inference.model_lookup import open_forecast_runtime
from carpool_datasite.models.results import load_results
from carpool_orchestrator.authoring.drafts import AUTHOR_WORKER_LIMITS, expose_worker_errors

_MAX_LOCAL_STEPS = 2000


@dataclass(frozen=True)
class SimulationEvaluator:
    """Forecasts all sensors of `table` from `origins` and scores the forecasts per site."""

    table: ReadingTable
    partition: SensorPartition
    task: ForecastTask
    origins: IntArray
    fork_server: ForkServerClient

    async def run_site_models(
        self, sites: Sequence[SiteHome], digest: str
    ) -> tuple[dict[str, FloatArray], dict[str, ErrorSums]]:
        """Return the "federated" forecasts [origin, sensor, step], each sensor's from its own site's final model.

        Also return the error sums of each site's local baseline by site name, if the study has one.
        """
        results = await _gather_limited([partial(self._run_site_model, site, digest) for site in sites])
        local_errors = {site.card.name: errors for site, (_, errors) in zip(sites, results, strict=True) if errors}
        return {"federated": self._merge_forecasts([forecasts for forecasts, _ in results])}, local_errors

    async def _run_site_model(self, site: SiteHome, digest: str) -> tuple[FloatArray, ErrorSums | None]:
        """Reuse the results of the site's model build, which cover the origins at which the site has a reading."""
        store, task = site.get_study_store(digest), self.task
        sensor_ids = [self.table.sensor_ids[index] for index in self.partition.sensors_by_site[site.card.name]]
        forecasts = np.empty((len(self.origins), len(sensor_ids), task.horizon), np.float32)
        is_missing = np.ones(len(self.origins), bool)

        def add_batch(batch_sensor_ids: Sequence[str], origins: IntArray, batch: FloatArray) -> None:
            columns = {sensor: column for column, sensor in enumerate(batch_sensor_ids)}
            rows, has_row = find_rows(self.origins, origins)
            forecasts[rows[has_row]] = batch[np.ix_(has_row, [columns[sensor] for sensor in sensor_ids])]
            is_missing[rows[has_row]] = False

        for saved_batch in pop_forecast_batches(store):
            add_batch(*saved_batch)
        local_errors = load_results(store).get_error_sums("local") if store.baseline_path.exists() else None
        if len(origins := self.origins[is_missing]):
            async with open_forecast_runtime(site, store, self.fork_server) as runtime:
                with runtime.use_trainer() as trainer:
                    batch = await trainer.forecast(store.model_path.read_bytes(), origins)
                    add_batch(runtime.table.sensor_ids, origins, batch)
                    if local_errors:
                        origins = np.setdiff1d(self.origins, runtime.series.times)
                        batch = await trainer.forecast(store.baseline_path.read_bytes(), origins)
                        local_errors += compute_error_sums(runtime.series, origins, batch, task.test_from, None)
        return forecasts, local_errors

    async def forecast_pooled(self, code: str, weights: bytes, cohort_size: int) -> FloatArray:
        """Return the forecasts of a model trained from `weights` on all true readings.

        It has `cohort_size` times the local steps, up to _MAX_LOCAL_STEPS.
        """
        config = self.task.training_config
        config = config.model_copy(update={"local_steps": min(config.local_steps * cohort_size, _MAX_LOCAL_STEPS)})
        task = replace(self.task, training_config=config)
        with expose_worker_errors():
            return await train_and_forecast_locally(self.fork_server, code, weights, self.origins, self.table, task)

    async def forecast_local(self, code: str, weights: bytes) -> FloatArray:
        """Return the forecasts of one model per site, for a study whose sites train no local baseline."""
        train = partial(train_and_forecast_locally, self.fork_server, code, weights, self.origins)
        tables = map(self.table.select_sensors, self.partition.sensors_by_site.values())
        with expose_worker_errors():
            return self._merge_forecasts(await _gather_limited([partial(train, table, self.task) for table in tables]))

    def compute_error_sums(self, forecasts: dict[str, FloatArray]) -> dict[str, dict[str, ErrorSums]]:
        """Return the error sums of `forecasts` and the baselines, keyed by site name, then by model."""
        by_site = {}
        for name, columns in self.partition.sensors_by_site.items():
            table = self.table.select_sensors(columns)
            sums = score_with_baselines(table, self.task, self.origins, forecasts["federated"][:, columns])
            by_site[name] = sums | {
                model: compute_error_sums(table, self.origins, predictions[:, columns], self.task.test_from, None)
                for model, predictions in forecasts.items()
                if model not in sums
            }
        return by_site

    def _merge_forecasts(self, by_site: Sequence[FloatArray]) -> FloatArray:
        merged = np.empty((len(self.origins), len(self.table.sensor_ids), self.task.horizon), np.float32)
        for columns, predictions in zip(self.partition.sensors_by_site.values(), by_site, strict=True):
            merged[:, columns] = predictions
        return merged


async def train_and_forecast_locally(
    fork_server: ForkServerClient, code: str, weights: bytes, origins: IntArray, table: ReadingTable, task: ForecastTask
) -> FloatArray:
    """Train a model from `weights` on `table` only and return its forecasts [origin, sensor, step]."""
    trainer = await LocalTrainer.open(fork_server, code, task, table, AUTHOR_WORKER_LIMITS)
    try:
        return await trainer.forecast(await trainer.train_alone(weights), origins)
    finally:
        await trainer.close()


async def _gather_limited[T](jobs: Sequence[Callable[[], Awaitable[T]]]) -> list[T]:
    """Run `jobs`, at most CPU count + 1 at a time to bound worker memory; return results in order."""
    semaphore = asyncio.Semaphore((os.process_cpu_count() or 1) + 1)

    async def run_job(job: Callable[[], Awaitable[T]]) -> T:
        async with semaphore:
            return await job()

    async with run_in_background() as task_group:
        return await asyncio.gather(*(task_group.create_task(run_job(job)) for job in jobs))
