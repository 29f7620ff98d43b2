"""Executes a study's model.py inside a worker. No other module executes it.

Every call rebuilds the model from the arrays that it receives, so calls are independent of each other.
`ModelProxy` is the client, and validates everything that is returned from here.
"""

import linecache
import sys
from collections.abc import Iterator
from types import ModuleType

import numpy as np
import torch
from torch import Tensor, nn

from carpool_core.common.arrays import FloatArray
from carpool_core.forecasting.features.builder import FeatureBuilder, get_input_shapes
from carpool_core.forecasting.features.options import FeatureOptions
from carpool_core.forecasting.features.windows import WindowBatch
from carpool_core.forecasting.training.tensors import Arrays, add_prefix, select_prefix
from carpool_core.worker.framing import Settings
from carpool_core.worker.guest.portable_init import PortableUniformMode

type Response = tuple[Settings, Arrays]

_INPUT_BATCH_SIZE = 1_024  # larger inputs would pass the mmap threshold of `tune_allocator`
_MAX_CACHED_WINDOWS = 2_048


class ModelExecutor:
    """The methods that `ModelProxy` calls by name. Each takes and returns (settings, arrays)."""

    def load(self, settings: Settings, arrays: Arrays) -> Response:
        """Execute model.py, allocate the readings array, and return the initial parameters and the buffers' names."""
        self._settings = settings
        self._task_fields = settings["interval"], settings["measure"], settings["horizon"]
        self._shapes = get_input_shapes(*self._task_fields, settings["features_version"])
        suspects = arrays["immediate_suspects"], arrays["delayed_suspects"]
        self._options = FeatureOptions(settings["features_version"], arrays["holidays"], *suspects)
        self._module = _execute_module(settings["code"])
        self._values = np.empty((len(arrays["times"]), settings["sensor_count"]), np.float32)
        self._readings = arrays["times"], arrays["local_times"], self._values
        self._builders: dict[bool, FeatureBuilder] = {}
        self._validation_cache: dict[bytes, list[Arrays]] = {}
        with PortableUniformMode():
            model = self._build_model()
        return {"buffers": [name for name, _ in model.named_buffers()]}, self._export_parameters(model)

    def store_readings(self, settings: Settings, arrays: Arrays) -> Response:
        """Copy a batch of rows into the readings array, starting at row `settings["start"]`."""
        self._values[settings["start"] :][: len(arrays["values"])] = arrays["values"]
        return {}, {}

    def select_neighbors(self, settings: Settings, arrays: Arrays) -> Response:
        """Return each sensor's neighbor indices, selected on the fit period."""
        return {}, {"neighbors": self._get_builder(lookahead=True).select_neighbors()}

    def train(self, settings: Settings, arrays: Arrays) -> Response:
        """Return the trained parameters, and forecasts from before training for the `validation/` windows."""
        model, batch_size = self._restore_model(arrays), settings["batch_size"]
        outputs = [self._predict_batch(model, inputs) for inputs in self._get_validation_inputs(arrays)]
        forecasts = np.concat(outputs) if outputs else np.empty((0, self._settings["horizon"]), np.float32)
        torch.default_generator.manual_seed(settings["seed"])
        rng = np.random.default_rng(settings["seed"])
        chunk_size = batch_size * max(1, _INPUT_BATCH_SIZE // batch_size)
        batches = (
            _to_tensors(inputs, slice(start, start + batch_size))
            for inputs in self._iter_inputs(arrays, chunk_size, rng)
            for start in range(0, len(inputs["sensor"]), batch_size)
        )
        targets = torch.split(torch.tensor(arrays["targets"]), batch_size)
        self._module.train(model.train(), zip(batches, targets, strict=True), settings["learning_rate"])
        return {}, self._export_parameters(model) | {"forecasts": forecasts}

    def predict(self, settings: Settings, arrays: Arrays) -> Response:
        """Return forecasts as [window, step] for the windows in `arrays`, under each prefix in `settings["models"]`."""
        requests = {name: select_prefix(name, arrays) for name in settings["models"]}
        models = {name: self._restore_model(request) for name, request in requests.items()}
        neighbor_tables = [request["neighbors"] for request in requests.values()]
        builder = self._get_builder(lookahead=settings["lookahead"])
        forecasts: dict[str, list[FloatArray]] = {name: [] for name in models}
        for batch in _split_windows(arrays, _INPUT_BATCH_SIZE):
            for name, inputs in zip(models, builder.iter_inputs(batch, neighbor_tables), strict=True):
                forecasts[name].append(self._predict_batch(models[name], inputs))
        return {}, {name: np.concat(batches) for name, batches in forecasts.items()}

    def _predict_batch(self, model: nn.Module, inputs: Arrays) -> FloatArray:
        with torch.no_grad():
            return np.atleast_1d(_to_array(self._module.predict(model.eval(), _to_tensors(inputs))))

    def _get_validation_inputs(self, arrays: Arrays) -> Iterator[Arrays]:
        """Return the validation inputs: cached across rounds, and copied because model.py may mutate them."""
        request = select_prefix("validation", arrays) | {"neighbors": arrays["neighbors"]}
        input_batches = self._iter_inputs(request, _INPUT_BATCH_SIZE)
        if not 0 < len(request["origins"]) <= _MAX_CACHED_WINDOWS:
            return input_batches
        if (key := b"".join(array.tobytes() for array in request.values())) not in self._validation_cache:
            self._validation_cache = {key: list(input_batches)}
        return ({name: array.copy() for name, array in inputs.items()} for inputs in self._validation_cache[key])

    def _get_builder(self, *, lookahead: bool) -> FeatureBuilder:
        if lookahead not in self._builders:
            lookahead_until = self._settings["validation_from"] if lookahead else None
            self._builders[lookahead] = FeatureBuilder(
                *self._readings, *self._task_fields, lookahead_until, self._options
            )
        return self._builders[lookahead]

    def _iter_inputs(self, arrays: Arrays, batch_size: int, rng: np.random.Generator | None = None) -> Iterator[Arrays]:
        """Yield the training inputs of the windows in `arrays`. With `rng`, some get a wrong calendar."""
        builder = self._get_builder(lookahead=True)
        for batch in _split_windows(arrays, batch_size):
            yield builder.build_inputs(batch, arrays["neighbors"], builder.sample_swaps(batch, rng) if rng else None)

    def _build_model(self) -> nn.Module:
        torch.default_generator.manual_seed(self._settings["seed"])
        model: nn.Module = self._module.build(self._settings["sensor_count"], self._settings["horizon"], self._shapes)
        return model

    def _restore_model(self, arrays: Arrays) -> nn.Module:
        model = self._build_model()
        parameters = select_prefix("shared", arrays) | select_prefix("sensor", arrays) | select_prefix("site", arrays)
        model.load_state_dict({name: torch.tensor(array) for name, array in parameters.items()}, strict=False)
        return model

    def _export_parameters(self, model: nn.Module) -> Arrays:
        """Return the floating-point state, with keys prefixed by `shared/`, `sensor/` or `site/`."""
        state = {name: _to_array(value) for name, value in model.state_dict().items() if value.is_floating_point()}
        per_sensor = {name: state.pop(name) for name in getattr(self._module, "PER_SENSOR", ())}
        per_site = {name: state.pop(name) for name in getattr(self._module, "PER_SITE", ())}
        return add_prefix("shared", state) | add_prefix("sensor", per_sensor) | add_prefix("site", per_site)


def _execute_module(code: str) -> ModuleType:
    module = sys.modules["model"] = ModuleType("model")
    # Register the source so that tracebacks quote its lines.
    linecache.cache["model.py"] = (len(code), None, code.splitlines(keepends=True), "model.py")
    exec(compile(code, "model.py", "exec"), module.__dict__)
    return module


def _split_windows(arrays: Arrays, batch_size: int) -> Iterator[WindowBatch]:
    windows = WindowBatch(arrays["origins"], arrays["local_times"], arrays["sensors"])
    return (windows[start : start + batch_size] for start in range(0, len(windows), batch_size))


def _to_tensors(inputs: Arrays, rows: slice = slice(None)) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array[rows]) for name, array in inputs.items()}


def _to_array(tensor: Tensor) -> FloatArray:
    return torch.as_tensor(tensor).detach().float().contiguous().numpy()
