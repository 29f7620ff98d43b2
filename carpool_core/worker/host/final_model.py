"""Selects a site's final model from the shared candidates and its local baseline, by its own validation error."""

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from carpool_core.common.arrays import FloatArray
from carpool_core.forecasting.intervals import calibrate_quantiles
from carpool_core.forecasting.metrics import compute_mae
from carpool_core.forecasting.training import tensors
from carpool_core.forecasting.training.global_state import GlobalModelState
from carpool_core.forecasting.training.site_model import SiteModel
from carpool_core.worker.errors import WorkerError
from carpool_core.worker.host.model_proxy import LabeledBatch, ModelProxy

type FineTuningStage = Callable[[SiteModel], Awaitable[SiteModel]]

LOCAL_SOURCE = "local"
UNTRAINED_SOURCE = "untrained"

_SCREENING_WINDOWS = 2_048
_MAX_UNTRAINED_ERROR_RATIO = 3  # a candidate above this multiple of the untrained model's error is skipped
_MIN_ROLLBACK_GAIN = 0.02  # noise in the private copy alone can put an earlier state slightly ahead
_BASELINE_WEIGHTS = (0, 0.25, 0.5, 0.75)
_ERROR_BLOCK_COUNT = 16
# Standard errors by which a model must beat the baseline. A state from before a divergence is barely trained, so
# its lead on a short validation period is more often luck.
_MIN_LEAD, _MIN_LEAD_AFTER_DIVERGENCE = 1, 3


@dataclass(frozen=True)
class Candidate:
    """Shared `weights` as safetensors, and the serialized local parameters that were trained with them."""

    name: str
    weights: bytes
    local_state: bytes | None


@dataclass(frozen=True)
class FinalModel:
    """A serialized final SiteModel.

    `source` is a candidate's name, "NAME+local" for its blend with the baseline, "local" for the baseline, or
    "untrained" if there is no baseline and every candidate was skipped.
    """

    content: bytes
    source: str


def list_candidates(state: GlobalModelState, local_state: bytes | None) -> list[Candidate]:
    """Return the latest weights of `state`, and those with the lowest validation error if it has a history."""
    best_weights = tensors.write_arrays(tensors.unflatten_weights(state.best_weights, state.shapes))
    latest = Candidate("final", state.serialize_weights(), local_state)
    return [latest, Candidate("best", best_weights, local_state)] if state.history else [latest]


@dataclass(frozen=True, eq=False)
class _ScoredModel:
    model: SiteModel
    forecasts: FloatArray
    mae: float


class ModelSelector:
    """Compares models on one `batch` of windows in time order."""

    def __init__(self, proxy: ModelProxy, batch: LabeledBatch) -> None:
        self._proxy = proxy
        self._windows, self._targets = batch

    async def select(
        self,
        candidates: Mapping[str, SiteModel],
        baseline: SiteModel | None,
        untrained: SiteModel,
        stages: Sequence[FineTuningStage],
    ) -> FinalModel:
        """Fine-tune the best of `candidates` through `stages`, and blend it with `baseline` where that is better.

        Earlier candidates are preferred, and `baseline` is kept unless the gain over it exceeds the noise.
        """
        source, has_skipped = await self._screen_candidates(candidates, untrained)
        if source is None and baseline:
            return self._build_result(await self._score_model(baseline), LOCAL_SOURCE)
        try:
            tuned = await self._fine_tune(untrained if source is None else candidates[source], stages)
        except WorkerError as error:
            if error.code != "not_finite" or source is None:
                raise
            remaining = {name: model for name, model in candidates.items() if name != source}
            return await self.select(remaining, baseline, untrained, stages)
        if not baseline or not len(self._windows):
            return self._build_result(tuned, source or UNTRAINED_SOURCE)
        local = await self._score_model(baseline)
        blends = (self._blend_models(tuned, local, weight) for weight in _BASELINE_WEIGHTS)
        best = min(blends, key=lambda blend: blend.mae)
        if not self._is_clearly_better(best, local, _MIN_LEAD_AFTER_DIVERGENCE if has_skipped else _MIN_LEAD):
            return self._build_result(local, LOCAL_SOURCE)
        return self._build_result(best, f"{source}+{LOCAL_SOURCE}" if best.model.partner else f"{source}")

    async def _screen_candidates(
        self, candidates: Mapping[str, SiteModel], untrained: SiteModel
    ) -> tuple[str | None, bool]:
        """Return the name of the candidate to fine-tune, and whether any was skipped for non-finite or huge errors."""
        rows = slice(None, None, len(self._windows) // _SCREENING_WINDOWS + 1)
        windows, targets = self._windows[rows], self._targets[rows]
        untrained_mae = compute_mae(await self._proxy.predict(untrained, windows), targets)
        # The added 1 keeps the candidates on constant readings, where the untrained error is 0.
        max_mae = usable_mae = _MAX_UNTRAINED_ERROR_RATIO * untrained_mae + 1
        best_name, has_skipped = None, False
        for name, model in candidates.items():
            try:
                mae = compute_mae(await self._proxy.predict(model, windows), targets)
            except WorkerError as error:
                if error.code != "not_finite":
                    raise
                mae = math.inf
            has_skipped |= mae >= usable_mae
            if mae < max_mae:
                best_name, max_mae = name, (1 - _MIN_ROLLBACK_GAIN) * mae
        return best_name, has_skipped

    async def _fine_tune(self, model: SiteModel, stages: Sequence[FineTuningStage]) -> _ScoredModel:
        """Return `model` after all `stages`, or unchanged if they diverge or raise its error."""
        original = await self._score_model(model)
        try:
            for run_stage in stages:
                model = await run_stage(model)
            tuned = await self._score_model(model) if stages else original
        except WorkerError as error:
            if error.code != "not_finite":
                raise
            return original
        return tuned if tuned.mae < original.mae else original

    async def _score_model(self, model: SiteModel) -> _ScoredModel:
        forecasts = await self._proxy.predict(model, self._windows)
        return _ScoredModel(model, forecasts, compute_mae(forecasts, self._targets))

    def _blend_models(self, first: _ScoredModel, second: _ScoredModel, weight: float) -> _ScoredModel:
        if not weight:
            return first
        forecasts = first.forecasts + np.float32(weight) * (second.forecasts - first.forecasts)
        model = replace(first.model, partner=second.model, partner_weight=weight)
        return _ScoredModel(model, forecasts, compute_mae(forecasts, self._targets))

    def _is_clearly_better(self, challenger: _ScoredModel, incumbent: _ScoredModel, min_lead: float) -> bool:
        """Return whether the gain exceeds `min_lead` standard errors, taken over blocks because errors correlate."""
        errors = [np.abs(scored.forecasts.astype(np.float64) - self._targets) for scored in (incumbent, challenger)]
        gains = np.nansum(errors[0] - errors[1], axis=1)
        block_gains = np.array([block.sum() for block in np.array_split(gains, _ERROR_BLOCK_COUNT)])
        return bool(block_gains.mean() > min_lead * block_gains.std(ddof=1) / math.sqrt(_ERROR_BLOCK_COUNT))

    def _build_result(self, scored: _ScoredModel, source: str) -> FinalModel:
        interval_table = calibrate_quantiles(scored.forecasts, self._targets)
        return FinalModel(replace(scored.model, interval_table=interval_table).to_bytes(), source)
