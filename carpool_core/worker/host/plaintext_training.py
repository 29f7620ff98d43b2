"""Federated averaging without encryption, for mock datasets and comparison runs on local data."""

import asyncio
from collections.abc import Callable, Sequence

import numpy as np

from carpool_core.forecasting.training.config import TrainingConfig
from carpool_core.forecasting.training.early_stopping import has_converged
from carpool_core.forecasting.training.global_state import GlobalModelState
from carpool_core.worker.host.final_model import Candidate, list_candidates
from carpool_core.worker.host.trainer import LocalTrainer


async def train_plaintext(
    trainers: Sequence[LocalTrainer],
    initial_weights: bytes,
    config: TrainingConfig,
    on_round: Callable[[float | None], object] = lambda error: None,
) -> list[bytes]:
    """Call `run_rounds`, and return each trainer's serialized final model, without a local baseline."""
    candidates = await run_rounds(trainers, initial_weights, config, on_round)
    builds = (trainer.build_final_model(own, None) for trainer, own in zip(trainers, candidates, strict=True))
    return [model.content for model in await asyncio.gather(*builds)]


async def run_rounds(
    trainers: Sequence[LocalTrainer],
    initial_weights: bytes,
    config: TrainingConfig,
    on_round: Callable[[float | None], object] = lambda error: None,
) -> list[list[Candidate]]:
    """Train until convergence or the round limit, and return each trainer's candidates for its final model.

    `on_round` receives each round's pooled validation MAE, or None if there are no validation targets.
    """
    state = GlobalModelState.from_weights(initial_weights)
    sample_counts = np.array([trainer.sample_count for trainer in trainers])
    local_states: dict[LocalTrainer, bytes] = {}
    while sample_counts.any() and state.round_count < config.rounds and not has_converged(state.history, config):
        calls = (trainer.train(state, local_states.get(trainer), state.round_count + 1) for trainer in trainers)
        results = await asyncio.gather(*calls)
        local_states = {trainer: result.local_state for trainer, result in zip(trainers, results, strict=True)}
        validation_count = sum(result.validation_count for result in results)
        mae = sum(result.validation_error_sum for result in results) / validation_count if validation_count else None
        average = np.average([result.update for result in results], axis=0, weights=sample_counts)
        state = state.apply_update(average, mae, config)
        on_round(mae)
    return [list_candidates(state, local_states.get(trainer)) for trainer in trainers]
