"""Site-side proxy for a model.py that runs in a worker."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from carpool_core.common.arrays import FloatArray, IntArray
from carpool_core.forecasting.features.neighbors import NEIGHBOR_COUNT, NO_SENSOR
from carpool_core.forecasting.features.options import FeatureOptions
from carpool_core.forecasting.features.windows import WindowBatch
from carpool_core.forecasting.task import ForecastTask
from carpool_core.forecasting.training import tensors
from carpool_core.forecasting.training.site_model import SiteModel
from carpool_core.forecasting.training.tensors import MAX_PARAMETERS, MAX_WEIGHTS_BYTES, Arrays, TensorShapes
from carpool_core.worker.errors import WorkerError
from carpool_core.worker.framing import Settings
from carpool_core.worker.host.fork_server_client import ForkServerClient, WorkerLimits
from carpool_core.worker.host.worker_client import WorkerClient

type Readings = tuple[IntArray, IntArray, FloatArray]  # times, local times, and values[time, sensor]
type LabeledBatch = tuple[WindowBatch, FloatArray]  # windows and their targets

_MAX_BYTES_PER_SENSOR = 16_384
_RESPONSE_OVERHEAD_BYTES = 1 << 20
_READINGS_PER_CALL = 1 << 22
_WINDOWS_PER_CALL = 16_384


class ModelProxy:
    """Calls a `ModelExecutor`. Raises WorkerError if a response has a wrong shape, dtype or value."""

    def __init__(
        self,
        worker: WorkerClient,
        task: ForecastTask,
        sensor_count: int,
        initial_parameters: Arrays,
        buffers: frozenset[str],
    ) -> None:
        self._worker, self._task, self._sensor_count = worker, task, sensor_count
        self.initial_parameters = initial_parameters
        """The parameters from model.py's `build`, keyed `shared/...`, `sensor/...` or `site/...`."""
        self.buffers = buffers
        """The names of the entries that are buffers, such as the running statistics of BatchNorm."""

    @classmethod
    async def open(
        cls,
        fork_server: ForkServerClient,
        limits: WorkerLimits,
        code: str,
        task: ForecastTask,
        readings: Readings,
        options: FeatureOptions,
    ) -> Self:
        """Spawn a worker, execute `code` in it, and send it `readings`."""
        times, local_times, values = readings
        sensor_count = values.shape[1]
        settings = {name: getattr(task, name) for name in ("horizon", "interval", "measure", "validation_from")}
        settings |= {"code": code, "sensor_count": sensor_count, "seed": task.seed % 2**63}
        settings["features_version"] = options.version
        worker = await fork_server.spawn(limits)
        try:
            max_bytes = 2 * MAX_WEIGHTS_BYTES + sensor_count * _MAX_BYTES_PER_SENSOR
            arrays = {"times": times, "local_times": local_times}
            arrays |= {name: getattr(options, name) for name in ("holidays", "immediate_suspects", "delayed_suspects")}
            response, initial_parameters = await worker.call("load", settings, arrays, max_bytes=max_bytes)
            if not isinstance(buffers := response.get("buffers"), list):
                raise WorkerError("shape", "load must return `buffers` as a list of names")
            _check_initial_parameters(initial_parameters, sensor_count)
            batch_size = max(1, _READINGS_PER_CALL // max(1, sensor_count))
            for start in range(0, len(values), batch_size):
                batch = {"values": np.ascontiguousarray(values[start : start + batch_size], np.float32)}
                await worker.call("store_readings", {"start": start}, batch, max_bytes=_RESPONSE_OVERHEAD_BYTES)
        except BaseException:
            await worker.close()
            raise
        return cls(worker, task, sensor_count, initial_parameters, frozenset(map(str, buffers)))

    async def close(self) -> None:
        """Kill the worker."""
        await self._worker.close()

    async def select_neighbors(self) -> IntArray:
        """Return [sensor, NEIGHBOR_COUNT] sensor indices, padded with `NO_SENSOR`."""
        shapes = (("neighbors", (self._sensor_count, NEIGHBOR_COUNT)),)
        neighbors = (await self._call_worker("select_neighbors", {}, {}, shapes))["neighbors"]
        if np.any((neighbors < NO_SENSOR) | (neighbors >= self._sensor_count)):
            raise WorkerError("shape", f"A neighbor index is out of range for sensor_count={self._sensor_count}")
        return neighbors

    async def train(
        self, model: SiteModel, batch: LabeledBatch, learning_rate: float, seed: int, validation: WindowBatch
    ) -> tuple[Arrays, FloatArray]:
        """Return all parameters after training on `batch`, and the prior forecasts for `validation`."""
        windows, targets = batch
        settings = {"learning_rate": learning_rate, "batch_size": self._task.training_config.batch_size, "seed": seed}
        arrays = _get_model_arrays(model) | vars(windows) | {"targets": targets}
        arrays |= tensors.add_prefix("validation", vars(validation))
        shapes = (("forecasts", (len(validation), self._task.horizon)), *tensors.get_shapes(self.initial_parameters))
        parameters = await self._call_worker("train", settings, arrays, shapes)
        return parameters, np.maximum(parameters.pop("forecasts"), 0)

    async def predict(self, model: SiteModel, windows: WindowBatch) -> FloatArray:
        """Return non-negative forecasts as [window, step], blended with those of `model.partner` if it has one."""
        forecasts: FloatArray = (await self.predict_all([model], windows))[0]
        return forecasts

    async def predict_all(self, models: Sequence[SiteModel], windows: WindowBatch) -> FloatArray:
        """Return `predict` as [model, window, step]. Inputs are built once, and an object given twice runs once."""
        members = list(dict.fromkeys([*models, *(model.partner for model in models if model.partner)]))
        outputs = dict(zip(members, await self._predict_members(members, windows), strict=True))
        forecasts = np.stack([outputs[model] for model in models])
        for model, own in zip(models, forecasts, strict=True):
            if model.partner:
                own += model.partner_weight * (outputs[model.partner] - own)
        return forecasts

    async def _predict_members(self, models: Sequence[SiteModel], windows: WindowBatch) -> FloatArray:
        forecasts = np.empty((len(models), len(windows), self._task.horizon), np.float32)
        names = [f"model {index}" for index in range(len(models))]
        arrays: Arrays = {}
        for name, model in zip(names, models, strict=True):
            arrays |= tensors.add_prefix(name, _get_model_arrays(model))
        # The training features use later days of the fit period, if any lie beyond the window's horizon.
        # Only forecasts from such early origins need a second feature builder, without lookahead.
        allows_lookahead = windows.origins + self._task.horizon * self._task.interval >= self._task.validation_from
        for lookahead in (False, True):
            settings, indices = {"lookahead": lookahead, "models": names}, np.flatnonzero(allows_lookahead == lookahead)
            for start in range(0, len(indices), _WINDOWS_PER_CALL):
                batch = indices[start : start + _WINDOWS_PER_CALL]
                shapes = tuple((name, (len(batch), self._task.horizon)) for name in sorted(names))
                response = await self._call_worker("predict", settings, arrays | vars(windows[batch]), shapes)
                forecasts[:, batch] = np.maximum([response[name] for name in names], 0)
        return forecasts

    async def _call_worker(self, method: str, settings: Settings, arrays: Arrays, shapes: TensorShapes) -> Arrays:
        max_bytes = sum(8 * math.prod(shape) for _, shape in shapes) + _RESPONSE_OVERHEAD_BYTES
        _, response = await self._worker.call(method, settings, arrays, max_bytes=max_bytes)
        if (actual_shapes := tensors.get_shapes(response)) != shapes:
            raise WorkerError("shape", f"{method} returned shapes {actual_shapes!s:.500}, expected {shapes!s:.500}")
        _check_values(response, np.int64 if method == "select_neighbors" else np.float32)
        return response


def _get_model_arrays(model: SiteModel) -> Arrays:
    return model.parameters | {"neighbors": model.neighbors}


def _check_initial_parameters(parameters: Arrays, sensor_count: int) -> None:
    if not all(name.startswith(("shared/", "sensor/", "site/")) for name in parameters):
        raise WorkerError("shape", "Every parameter name must start with shared/, sensor/ or site/")
    shared, per_sensor = tensors.select_prefix("shared", parameters), tensors.select_prefix("sensor", parameters)
    if not 0 < sum(array.size for array in shared.values()) <= MAX_PARAMETERS:
        raise WorkerError("shape", f"A model needs from 1 to {MAX_PARAMETERS:,} shared parameters")
    if any(array.shape[:1] != (sensor_count,) for array in per_sensor.values()):
        raise WorkerError("shape", "Each parameter in PER_SENSOR needs one row for each sensor")
    _check_values(parameters, np.float32)


def _check_values(arrays: Arrays, dtype: type[np.number[Any]]) -> None:
    for name, array in arrays.items():
        if array.dtype != dtype:
            raise WorkerError("shape", f"{name!r:.100} has dtype {array.dtype}, expected {dtype.__name__}")
        if not np.isfinite(array).all():
            raise WorkerError("not_finite", f"{name!r:.100} contains NaN or infinity")
