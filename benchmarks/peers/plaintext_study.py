"""A study with no framework: carpool's LocalTrainer with model.py in-process, and plaintext averaging.

Flower runs these steps between its server and clients; `no_framework.py` submits them to a process pool.
"""

import asyncio
import json
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from carpool_core.forecasting.metrics import compute_error_sums, find_test_origins
from carpool_core.forecasting.task import ForecastTask
from carpool_core.forecasting.training.config import TrainingConfig
from carpool_core.forecasting.training.global_state import GlobalModelState
from carpool_core.timeseries.table import UNITS, ReadingTable
from carpool_core.worker.host.final_model import list_candidates
from carpool_core.worker.host.trainer import LocalTrainer, build_initial_weights

type SiteResponse = Mapping[str, Any]
type Broadcast = Callable[[bytes], Sequence[SiteResponse]]  # sends the model state to every site


def run_study(directory: Path, initial_weights: bytes, train_all: Broadcast, finalize_all: Broadcast) -> None:
    """Run every round, finalize, and write the round count and test MAE to `directory`/metrics.json."""
    state, training_config = (GlobalModelState.from_weights(initial_weights), _read_task(directory).training_config)
    for _ in range(training_config.rounds):
        responses = train_all(state.to_bytes())
        updates = [np.frombuffer(response["update"], np.float32) for response in responses]
        average = np.average(updates, axis=0, weights=[response["samples"] for response in responses])
        state = state.apply_update(average, _compute_pooled_mae(responses), training_config)
    mae = _compute_pooled_mae(finalize_all(state.to_bytes()))
    (directory / "metrics.json").write_text(json.dumps({"rounds": state.round_count, "mae": mae}))


def build_weights(directory: Path) -> bytes:
    """Return the serialized initial weights of `directory`/model.py."""
    code = (directory / "model.py").read_text()
    return asyncio.run(build_initial_weights(_InProcessWorker(), code, _read_task(directory), None))


def train_site(directory: Path, site_index: int, state: bytes, local_state: bytes | None) -> tuple[SiteResponse, bytes]:
    """Train one round; return the site's response and its site-local parameters."""
    (trainer, _), global_state = _load_site(directory, site_index), GlobalModelState.from_bytes(state)
    result = asyncio.run(trainer.train(global_state, local_state, global_state.round_count + 1))
    response = {
        "update": result.update.tobytes(),
        "samples": trainer.sample_count,
        "absolute": result.validation_error_sum,
        "count": result.validation_count,
    }
    return response, result.local_state


def finalize_site(directory: Path, site_index: int, state: bytes, local_state: bytes | None) -> SiteResponse:
    """Fine-tune the final model, and return the site's absolute test error sum and count."""
    (trainer, series), task = _load_site(directory, site_index), _read_task(directory)
    origins = find_test_origins(series.times, task.test_from, task.horizon, task.interval)
    candidates = list_candidates(GlobalModelState.from_bytes(state), local_state)
    model = asyncio.run(trainer.build_final_model(candidates, None)).content
    errors = compute_error_sums(series, origins, asyncio.run(trainer.forecast(model, origins)), task.test_from, None)
    return {"absolute": float(errors.absolute.sum()), "count": float(errors.count.sum())}


class _InProcessWorker:
    """In-process substitute for both ForkServerClient and the WorkerClient that it returns."""

    async def spawn(self, limits: None) -> Self:
        from carpool_core.worker.guest.model_executor import ModelExecutor

        self._executor = ModelExecutor()
        return self

    async def call(self, method: str, settings: Any, arrays: Any, max_bytes: int) -> Any:
        return getattr(self._executor, method)(settings, arrays)

    async def close(self) -> None:
        pass


def _read_task(directory: Path) -> ForecastTask:
    fields = json.loads((directory / "task.json").read_text())
    return ForecastTask(**fields | {"training_config": TrainingConfig(**fields["training_config"])})


@cache  # prepare a site's data once per process, not once per message
def _load_site(directory: Path, site_index: int) -> tuple[LocalTrainer, ReadingTable]:
    task, data = _read_task(directory), np.load(directory / f"site-{site_index}.npz")
    keys = tuple(map(str, range(len(data["positions"]))))
    series = ReadingTable(
        data["times"],
        data["values"],
        keys,
        data["positions"],
        task.interval,
        None,
        task.measure,
        UNITS[task.measure][0],
    )
    code = (directory / "model.py").read_text()
    return asyncio.run(LocalTrainer.open(_InProcessWorker(), code, task, series, None)), series


def _compute_pooled_mae(responses: Sequence[SiteResponse]) -> float:
    return sum(response["absolute"] for response in responses) / sum(response["count"] for response in responses)
