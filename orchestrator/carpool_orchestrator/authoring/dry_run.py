"""Dry-run a study on the sites' mock datasets before submitting it."""

import codecs
import tempfile
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from carpool_core.common.text import escape_control_characters
from carpool_core.errors import CarpoolError
from carpool_core.forecasting.metrics import ErrorSums, compute_error_sums, compute_split_times, find_test_origins
from carpool_core.forecasting.training.global_state import GlobalModelState
from carpool_core.study.spec import DataConfig, StudySpec
from carpool_core.study.task_builder import build_task
from carpool_core.timeseries.importers.options import ReadOptions
from carpool_core.timeseries.mock import generate_mock_files
from carpool_core.timeseries.table import Measure, ReadingTable
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_core.worker.host.plaintext_training import train_plaintext
from carpool_core.worker.host.trainer import LocalTrainer
from carpool_orchestrator.authoring.drafts import AUTHOR_WORKER_LIMITS, StudyDraft, expose_worker_errors
from carpool_orchestrator.home import OrchestratorHome

_MAX_MOCK_DATASETS = 8
_MAX_OUTPUT_BYTES = 1_000_000


@dataclass(frozen=True)
class DryRunResult:
    """The result of `carpool study try`."""

    sites: list[str]
    unlisted_sites: list[str]  # named by the study, but not listing its dataset
    parameter_count: int
    validation_errors: list[float | None]
    test_error: float | None


async def run_dry_run(
    orchestrator: OrchestratorHome,
    draft: StudyDraft,
    fork_server: ForkServerClient,
    round_count: int,
    on_output: Callable[[str], None] = lambda text: None,
) -> DryRunResult:
    """Train without encryption for `round_count` rounds on up to `_MAX_MOCK_DATASETS` mocks.

    `on_output` gets the first `_MAX_OUTPUT_BYTES` that model.py prints, with control characters escaped, so
    `fork_server` must run nothing else meanwhile. Raise AuthorCodeError if the code fails. A statistics study is
    only checked against the mocks.
    """
    decoder, byte_count = codecs.getincrementaldecoder("utf-8")("replace"), 0

    def forward_output(chunk: bytes) -> None:
        nonlocal byte_count
        if byte_count <= _MAX_OUTPUT_BYTES:
            text = decoder.decode(chunk[: _MAX_OUTPUT_BYTES - byte_count])
            byte_count += len(chunk)
            suffix = "\n(further output is omitted)\n" if byte_count > _MAX_OUTPUT_BYTES else ""
            on_output(escape_control_characters(text, allowed="\n\t") + suffix)

    fork_server.on_output = forward_output
    try:
        return await _train_on_mocks(orchestrator, draft, fork_server, round_count)
    finally:
        fork_server.on_output = None


async def _train_on_mocks(
    orchestrator: OrchestratorHome, draft: StudyDraft, fork_server: ForkServerClient, round_count: int
) -> DryRunResult:
    spec, all_mocks = draft.spec, _load_mocks(orchestrator, draft.spec)
    mocks = dict(list(all_mocks.items())[:_MAX_MOCK_DATASETS])
    unlisted = [] if spec.sites == "any" else [name for name in spec.sites if name not in all_mocks]
    if not spec.has_model:
        return DryRunResult(list(all_mocks), unlisted, 0, [], None)
    weights = await draft.build_initial_weights(fork_server)
    # The full fine-tune would take several times as long as the rounds, and a few steps run the same code.
    fine_tune_steps = min(spec.training.fine_tune_steps, round_count * spec.training.local_steps)
    config = spec.training.model_copy(update={"rounds": round_count, "fine_tune_steps": fine_tune_steps})
    errors: list[float | None] = []
    total = ErrorSums.create_empty(spec.data.horizon)
    with expose_worker_errors():
        async with AsyncExitStack() as stack:
            trainers, task = [], replace(build_task(spec, None), training_config=config)
            for table in mocks.values():
                validation_from, test_from = compute_split_times(table.times)  # a mock's dates differ from the study's
                task = replace(task, validation_from=validation_from, test_from=test_from)
                trainers.append(await LocalTrainer.open(fork_server, draft.code, task, table, AUTHOR_WORKER_LIMITS))
                stack.push_async_callback(trainers[-1].close)
            models = await train_plaintext(trainers, weights, config, errors.append)
            for trainer, model, table in zip(trainers, models, mocks.values(), strict=True):
                _, test_from = compute_split_times(table.times)
                origins = find_test_origins(table.times, test_from, task.horizon, task.interval)
                total += compute_error_sums(table, origins, await trainer.forecast(model, origins), test_from, None)
    parameter_count = GlobalModelState.from_weights(weights).parameter_count
    return DryRunResult(list(mocks), unlisted, parameter_count, errors, total.mae)


def _load_mocks(orchestrator: OrchestratorHome, spec: StudySpec) -> dict[str, ReadingTable]:
    """Return the mocks by site name. Raise CarpoolError if there is none or any does not fit `spec`."""
    mocks = {}
    for listing in orchestrator.load_catalog().datasets:
        name, summary = orchestrator.trusted.get_name(listing.site), listing.summary
        if (spec.sites == "any" or name in spec.sites) and listing.dataset == spec.data.get_dataset_name(name):
            directory = orchestrator.get_mock_directory(listing.site, listing.dataset)
            try:
                if summary.measure != spec.data.measure:
                    raise CarpoolError(f"It holds {summary.measure}", "Correct `measure` in study.toml")
                table = read_mock(directory, summary.measure, summary.unit)
                mocks[name] = table.resample_and_convert(spec.data.interval, spec.data.unit)
                if len(mocks[name].times) < len(table.times) / 2:  # too short after resampling
                    mocks[name] = _generate_mock(spec.data)
            except CarpoolError as error:
                raise CarpoolError(f"{listing.dataset} at {name} does not suit: {error.cause}", error.remedy) from None
    if not mocks:
        cause = f"None of the study's sites lists a dataset called {spec.data.dataset}"
        raise CarpoolError(cause, "See `carpool study sites`; a site lists its datasets while it serves")
    return dict(sorted(mocks.items()))


def read_mock(directory: Path, measure: Measure, unit: str) -> ReadingTable:
    from carpool_core.timeseries.importers.readings import read_readings

    options = ReadOptions(measure=measure, unit=unit or None)
    return read_readings([directory / "readings.csv"], options, sensors_path=directory / "sensors.csv").table


def _generate_mock(data: DataConfig) -> ReadingTable:
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name, content in generate_mock_files(data.measure, data.unit, data.interval).items():
            Path(temporary_directory, name).write_bytes(content)
        return read_mock(Path(temporary_directory), data.measure, data.unit)
