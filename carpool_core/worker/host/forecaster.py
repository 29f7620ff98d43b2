"""Forecasts and prediction intervals from a site's readings, through a sandboxed worker."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from carpool_core.common.arrays import FloatArray, IntArray
from carpool_core.common.time import to_local_seconds
from carpool_core.forecasting import intervals
from carpool_core.forecasting.adaptive_interval import IntervalScaler
from carpool_core.forecasting.features.windows import WindowBatch
from carpool_core.forecasting.task import ForecastTask
from carpool_core.forecasting.training import tensors
from carpool_core.forecasting.training.site_model import SiteModel
from carpool_core.forecasting.training.tensors import Arrays
from carpool_core.timeseries.table import ReadingTable
from carpool_core.worker.errors import WorkerError
from carpool_core.worker.host.fork_server_client import ForkServerClient, WorkerLimits
from carpool_core.worker.host.model_proxy import ModelProxy
from carpool_core.worker.host.site_data import SiteData

_WINDOW_BATCH_SIZE = 1 << 16


class LocalForecaster:
    """Runs one study's model on one site's readings."""

    def __init__(self, proxy: ModelProxy, data: SiteData, neighbors: IntArray) -> None:
        self._proxy, self._data, self._task, self._table = proxy, data, data.task, data.table
        self._initial_model = SiteModel(data.table.sensor_ids, neighbors, select_local(proxy.initial_parameters))
        self._shared_shapes = tensors.get_shapes(tensors.select_prefix("shared", proxy.initial_parameters))
        self._local_state_cache: tuple[bytes, SiteModel] | None = None

    @classmethod
    async def open(
        cls, fork_server: ForkServerClient, code: str, task: ForecastTask, table: ReadingTable, limits: WorkerLimits
    ) -> Self:
        """Load `code` and `table` into a worker. Raise CarpoolError if `table` does not fit `task`."""
        data = await asyncio.to_thread(SiteData.from_table, table, task)
        readings = table.times, data.local_times, table.values
        proxy = await ModelProxy.open(fork_server, limits, code, task, readings, data.feature_options)
        try:
            return cls(proxy, data, await proxy.select_neighbors())
        except BaseException:
            await proxy.close()
            raise

    async def close(self) -> None:
        """Kill the worker."""
        await self._proxy.close()

    def assemble_model(self, weights: bytes, local_state: bytes | None) -> bytes:
        """Return a serialized SiteModel of shared `weights` and `local_state`, for `forecast`. It is not trained."""
        return self._build_model(tensors.read_weights(weights), local_state).to_bytes()

    async def forecast(self, model: bytes, origins: IntArray, *, sensors: IntArray | None = None) -> FloatArray:
        """Return forecasts as [origin, sensor, step], each from the readings up to its origin.

        `sensors` selects columns; the default is all.
        """
        (forecasts,) = await self._forecast_sensors([self._load_model(model)], origins, self._resolve_sensors(sensors))
        return forecasts

    async def forecast_with_baseline(self, model: bytes, baseline: bytes, origins: IntArray) -> list[FloatArray]:
        """Return `forecast` of `model` and of the local `baseline` that it was built with, in one pass."""
        local = self._load_model(baseline)
        final = local if model == baseline else self._load_model(model)
        models = [replace(final, partner=local) if final.partner else final, local]
        return await self._forecast_sensors(models, origins, self._resolve_sensors(None))

    async def compute_interval(
        self, model: bytes, origins: IntArray, forecasts: FloatArray, sensors: IntArray | None = None
    ) -> tuple[FloatArray, FloatArray]:
        """Return the (low, high) bounds of the 80% interval around the result of `forecast`.

        The width follows the model's errors up to each origin. If `forecasts` has only the ascending columns
        `sensors`, those alone set the site's width factor. Raise ValueError if `model` is not a final model or the
        shapes do not match.
        """
        site_model, sensors = self._load_model(model), self._resolve_sensors(sensors)
        quantiles = site_model.interval_table
        if quantiles is None or (len(origins), len(quantiles)) != (len(forecasts), forecasts.shape[-1]):
            raise ValueError(f"model is not final, or forecasts.shape={forecasts.shape} does not fit it and origins")
        table = self._data.build_causal_table()
        if len(sensors) < len(table.sensor_ids):
            table = table.select_sensors(sensors)

        async def predict_anchors(anchors: IntArray, columns: IntArray) -> FloatArray:
            return await self._proxy.predict(site_model, await self._build_windows(anchors, sensors[columns]))

        scaler = IntervalScaler(table, quantiles, predict_anchors)
        factors = await scaler.compute_factors(np.asarray(origins, np.int64))
        return intervals.compute_bounds(quantiles, forecasts, factors[:, :, None])

    def _resolve_sensors(self, sensors: IntArray | None) -> IntArray:
        return np.arange(len(self._table.sensor_ids)) if sensors is None else sensors

    async def _forecast_sensors(
        self, models: Sequence[SiteModel], origins: IntArray, sensors: IntArray
    ) -> list[FloatArray]:
        origins, window_count = np.asarray(origins, np.int64), len(origins) * len(sensors)
        forecasts = np.empty((len(models), len(origins), len(sensors), self._task.horizon), np.float32)
        for start in range(0, window_count, _WINDOW_BATCH_SIZE):
            # By sensor, then by origin: consecutive windows read the same cache lines.
            columns, rows = np.divmod(np.arange(start, min(start + _WINDOW_BATCH_SIZE, window_count)), len(origins))
            windows = await self._build_windows(origins[rows], sensors[columns])
            forecasts[:, rows, columns] = await self._proxy.predict_all(models, windows)
        return list(forecasts)

    async def _build_windows(self, origins: IntArray, sensors: IntArray) -> WindowBatch:
        return WindowBatch(origins, await asyncio.to_thread(to_local_seconds, origins, self._table.timezone), sensors)

    def _load_model(self, content: bytes) -> SiteModel:
        model = SiteModel.from_bytes(content).reindex_sensors(self._initial_model)
        self._check_shapes(tensors.select_prefix("shared", model.parameters))
        return model

    def _build_model(self, shared: Arrays, local_state: bytes | None) -> SiteModel:
        self._check_shapes(shared)
        if local_state is None:
            model = self._initial_model
        elif self._local_state_cache and self._local_state_cache[0] == local_state:
            model = self._local_state_cache[1]
        else:
            model = SiteModel.from_bytes(local_state).reindex_sensors(self._initial_model)
        return replace(model, parameters=select_local(model.parameters) | tensors.add_prefix("shared", shared))

    def _check_shapes(self, shared: Arrays) -> None:
        if tensors.get_shapes(shared) != self._shared_shapes:
            raise WorkerError("shape", "The weights lack the names and shapes of model.py's shared parameters")


def select_local(parameters: Arrays) -> Arrays:
    """Return the `parameters` that stay at the site."""
    return {name: array for name, array in parameters.items() if not name.startswith("shared/")}
