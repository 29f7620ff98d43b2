"""Site-side training rounds, the local baseline and fine-tuning.

This runs in the site's process, which samples the windows and computes every error. model.py runs in the
worker and returns only parameters and forecasts.
"""

import asyncio
import hmac
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from carpool_core.common.arrays import FloatArray
from carpool_core.forecasting.features.options import FeatureOptions
from carpool_core.forecasting.features.windows import WindowBatch
from carpool_core.forecasting.metrics import compute_mae
from carpool_core.forecasting.task import ForecastTask
from carpool_core.forecasting.training import tensors
from carpool_core.forecasting.training.config import TrainingConfig
from carpool_core.forecasting.training.early_stopping import has_converged
from carpool_core.forecasting.training.global_state import GlobalModelState
from carpool_core.forecasting.training.site_model import SiteModel
from carpool_core.worker.errors import WorkerError
from carpool_core.worker.host.final_model import Candidate, FinalModel, FineTuningStage, ModelSelector, list_candidates
from carpool_core.worker.host.forecaster import LocalForecaster, select_local
from carpool_core.worker.host.fork_server_client import ForkServerClient, WorkerLimits
from carpool_core.worker.host.model_proxy import LabeledBatch, ModelProxy

EXECUTOR_MODULE = "carpool_core.worker.guest.preload"

_FINAL_VALIDATION_WINDOWS = 8_192
_FINE_TUNE_RATE_FACTORS = (0.12, 0.05, 0.012)
_MIN_VALIDATION_WINDOWS = 32
_MAX_INLINE_SAMPLING_COST = 1 << 18  # windows * sensors; below it, sampling costs less than a thread handoff


@dataclass(frozen=True, eq=False)
class LocalTrainingResult:
    """The result of one round at one site. `local_state` is a serialized SiteModel for the next round."""

    update: FloatArray
    """The result of `GlobalModelState.compute_update` for the weights after local training."""
    local_state: bytes
    validation_error_sum: float
    """The summed absolute error of the state before training, estimated from a fixed sample."""
    validation_count: float


async def build_initial_weights(
    fork_server: ForkServerClient, code: str, task: ForecastTask, limits: WorkerLimits
) -> bytes:
    """Return model.py's initial shared parameters as safetensors. They depend only on `code` and `task`.

    Raise WorkerError if the code fails or their shapes depend on the sensor count.
    """
    shared_weights = []
    for sensor_count in (1, 2):
        times, values = np.empty(0, np.int64), np.empty((0, sensor_count), np.float32)
        options = FeatureOptions(task.training_config.features_version)
        proxy = await ModelProxy.open(fork_server, limits, code, task, (times, times, values), options)
        await proxy.close()
        shared_weights.append(tensors.select_prefix("shared", proxy.initial_parameters))
    if tensors.get_shapes(shared_weights[0]) != tensors.get_shapes(shared_weights[1]):
        raise WorkerError("shape", "A parameter that depends on the number of sensors is not in PER_SENSOR")
    return tensors.write_arrays(shared_weights[0])


class LocalTrainer(LocalForecaster):
    """Trains one study's model on one site's readings, through a sandboxed worker."""

    @property
    def sample_count(self) -> int:
        """The number of training windows in the fit period."""
        return len(self._data.fit_sampler)

    @property
    def validation_reading_count(self) -> int:
        """The number of readings in the validation period."""
        return self._data.validation_sampler.reading_count

    @cached_property
    def _validation_batch(self) -> LabeledBatch:
        """The fixed validation windows of every round, and their targets."""
        # A secret sample with replacement keeps two studies with nearly equal periods from being subtracted.
        # It is no larger than the period, because a larger one would average the secret away.
        available = len(self._data.validation_sampler)
        requested = min(self._task.training_config.validation_windows, available)
        count = max(requested, _MIN_VALIDATION_WINDOWS) if available else 0
        windows = self._data.validation_sampler.sample_random(count, self._create_rng("validation"))
        return windows, self._data.validation_sampler.get_targets(windows)

    async def train(self, state: GlobalModelState, local_state: bytes | None, round_number: int) -> LocalTrainingResult:
        """Train `local_steps` batches from `state`. `local_state` is None before the site's first round.

        The result is deterministic in the arguments. Raise WorkerError if model.py fails.
        """
        return await self._train_round(state, local_state, round_number, self._task.training_config)

    async def _train_round(
        self, state: GlobalModelState, local_state: bytes | None, round_number: int, config: TrainingConfig
    ) -> LocalTrainingResult:
        model = self._build_model(tensors.unflatten_weights(state.weights, state.shapes), local_state)
        windows, targets = self._validation_batch
        learning_rate = config.get_learning_rate(state.round_count)
        purpose = f"round {round_number}"
        model, forecasts = await self._train_steps(model, config.local_steps, learning_rate, purpose, windows)
        with np.errstate(over="ignore"):
            update = state.compute_update(
                tensors.select_prefix("shared", model.parameters), self._proxy.buffers, config
            )
        if not np.isfinite(update).all():
            raise WorkerError("not_finite", "The weight update overflows float32")
        site_model = replace(model, parameters=select_local(model.parameters), interval_table=None)
        self._local_state_cache = (local_state := site_model.to_bytes()), site_model
        target_count = float(self._data.validation_sampler.target_count)
        return LocalTrainingResult(update, local_state, compute_mae(forecasts, targets) * target_count, target_count)

    async def train_alone(self, initial_weights: bytes | None) -> bytes:
        """Return the local baseline as a serialized final SiteModel, trained on this site's readings only.

        `initial_weights` is safetensors; None means the model's own seeded weights.
        """
        # Momentum makes up for the small step of an average. On a single site's update it only amplifies the noise.
        config = self._task.training_config.model_copy(update={"outer_momentum": 0})
        seeded_weights = tensors.select_prefix("shared", self._proxy.initial_parameters)
        state = GlobalModelState.from_weights(initial_weights or tensors.write_arrays(seeded_weights))
        local_state = None
        while self.sample_count and state.round_count < config.rounds and not has_converged(state.history, config):
            try:
                result = await self._train_round(state, local_state, state.round_count + 1, config)
            except WorkerError as error:
                if error.code != "not_finite" or not state.round_count:
                    raise
                break
            mae = result.validation_error_sum / result.validation_count if result.validation_count else None
            state, local_state = state.apply_update(result.update, mae, config), result.local_state
        # It has trained on the true readings already, so fine-tuning matters only if it has had few steps.
        fine_tune = state.round_count * config.local_steps < 2 * config.fine_tune_steps
        return (await self.build_final_model(list_candidates(state, local_state), None, fine_tune=fine_tune)).content

    async def build_final_model(
        self, candidates: Sequence[Candidate], baseline: bytes | None, *, fine_tune: bool = True
    ) -> FinalModel:
        """Return the best of `candidates` after fine-tuning, `baseline` (from `train_alone`), or a blend of the two.

        A candidate with non-finite or huge forecasts is skipped. Raise WorkerError if model.py fails.
        """
        models = {
            candidate.name: self._build_model(tensors.read_weights(candidate.weights), candidate.local_state)
            for candidate in candidates
        }
        sampler = self._data.get_selection_sampler()
        windows = await asyncio.to_thread(sampler.sample_stratified, _FINAL_VALIDATION_WINDOWS)
        can_fine_tune = fine_tune and self.sample_count and len(self._data.validation_sampler)
        selector = ModelSelector(self._proxy, (windows, sampler.get_targets(windows)))
        stages = self._list_fine_tuning_stages() if can_fine_tune else []
        untrained = self._build_model(tensors.select_prefix("shared", self._proxy.initial_parameters), None)
        return await selector.select(models, self._load_model(baseline) if baseline else None, untrained, stages)

    def _list_fine_tuning_stages(self) -> list[FineTuningStage]:
        config, (windows, _) = self._task.training_config, self._validation_batch
        step_count = -(-config.fine_tune_steps // len(_FINE_TUNE_RATE_FACTORS))

        async def run_stage(factor: float, model: SiteModel) -> SiteModel:
            learning_rate = factor * config.learning_rate
            return (await self._train_steps(model, step_count, learning_rate, f"fine-tune {factor}", windows[:0]))[0]

        return [partial(run_stage, factor) for factor in _FINE_TUNE_RATE_FACTORS if step_count]

    def _create_rng(self, purpose: str) -> np.random.Generator:
        """Return a generator that only a holder of `sampling_key` can reproduce."""
        message = f"{self._task.seed} {self.sample_count} {purpose}".encode()
        return np.random.default_rng(int.from_bytes(hmac.digest(self._task.sampling_key, message, "sha256")))

    async def _train_steps(
        self, model: SiteModel, step_count: int, learning_rate: float, purpose: str, validation: WindowBatch
    ) -> tuple[SiteModel, FloatArray]:
        """Return the trained model, and the forecasts for `validation` from before training."""
        if not self.sample_count:
            return model, await self._proxy.predict(model, validation)
        rng = self._create_rng(purpose)
        window_count = step_count * self._task.training_config.batch_size

        def sample_batch() -> LabeledBatch:
            windows = self._data.fit_sampler.sample_random(window_count, rng)
            return windows, self._data.fit_sampler.get_targets(windows)

        is_cheap = window_count * (len(self._table.sensor_ids) + self._task.horizon) <= _MAX_INLINE_SAMPLING_COST
        batch = sample_batch() if is_cheap else await asyncio.to_thread(sample_batch)
        seed = int(rng.integers(2**63))
        parameters, forecasts = await self._proxy.train(model, batch, learning_rate, seed, validation)
        return replace(model, parameters=parameters), forecasts
