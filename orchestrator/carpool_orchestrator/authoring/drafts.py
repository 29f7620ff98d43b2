"""Create, read and submit the study directory that an author edits."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from math import lcm
from pathlib import Path
from typing import Self

from carpool_core.common.atomic_io import read_file, require_empty_directory
from carpool_core.common.serialization import check_name
from carpool_core.errors import CarpoolError
from carpool_core.forecasting.holiday_calendar import check_holiday_calendar, check_holidays
from carpool_core.forecasting.training.global_state import GlobalModelState
from carpool_core.forecasting.training.tensors import MAX_WEIGHTS_BYTES, get_shapes, read_weights
from carpool_core.study.bundle import CODE_FILE, MAX_FILE_BYTES, SPEC_FILE, Study, compute_sha256, decode_code
from carpool_core.study.dataset_summary import DatasetSummary
from carpool_core.study.spec import StudySpec
from carpool_core.study.task_builder import build_task
from carpool_core.study.templates import TEMPLATES, is_current_template, match_template, migrate_weights, read_template
from carpool_core.study.toml_reader import parse_toml, validate_config
from carpool_core.worker.errors import WorkerError
from carpool_core.worker.host.fork_server_client import ForkServerClient, WorkerLimits
from carpool_core.worker.host.trainer import build_initial_weights
from carpool_orchestrator.home import OrchestratorHome
from carpool_orchestrator.study_store import OrchestratorStudyStore

WEIGHTS_FILE = "start.safetensors"
DEFAULT_PURPOSE = "traffic forecasting"
AUTHOR_WORKER_LIMITS = WorkerLimits(cpu_seconds=600, memory_mb=8192)  # for the author's own code
_DEFAULT_EXPIRY_DAYS = 90


def get_default_horizon(interval: int) -> int:
    """Return the number of `interval`-second steps in an hour, clamped to 1..60."""
    return max(1, min(3600 // interval, 60))


def get_default_expiry() -> date:
    """Return the UTC date `_DEFAULT_EXPIRY_DAYS` from today."""
    return datetime.now(UTC).date() + timedelta(days=_DEFAULT_EXPIRY_DAYS)


def create_draft(
    orchestrator: OrchestratorHome | None,
    directory: Path,
    template: str | None,
    dataset: str | None,
    horizon: int | None,
    rounds: int | None,
    start_from: str | None,
    holidays: str | None = None,
) -> StudySpec:
    """Write model.py and study.toml into an unused `directory`, and return the spec.

    The spec is derived from the sites' listings. Without a home or listings, it has example values.
    With `start_from`, that study gives model.py, the training configuration, the step, the horizon and the holidays,
    unless an argument names another. Otherwise `template` defaults to lstm. The template "statistics" has no model.py.
    """
    from carpool_core.study.spec_writer import serialize_spec

    name = check_name(directory.resolve().name, "a study")
    base = orchestrator.find_study_store(start_from).study if orchestrator and start_from else None
    if is_statistics := template == "statistics":
        if (horizon, rounds, start_from, holidays) != (None,) * 4:
            raise CarpoolError(
                "A statistics study has no model", "Omit --horizon, --rounds, --start-from and --holidays"
            )
        code, training = b"", TEMPLATES["lstm"]
    elif base and not base.spec.has_model:
        raise CarpoolError(f"{start_from} is a statistics study, which has no model", "Start from another study")
    elif base and template in (None, match_template(base.code_file)):
        code, training = base.code_file, base.spec.training
    else:
        code, training = read_template(template or "lstm"), TEMPLATES[template or "lstm"]
    require_empty_directory(directory)
    listings = orchestrator.load_catalog().datasets if orchestrator else ()
    listing_counts = Counter(listing.dataset for listing in listings)
    if dataset and listings and dataset not in listing_counts:
        raise CarpoolError(f"No site lists a dataset called {dataset!r}", "`carpool study sites` shows those listed")
    if base and not dataset and base.spec.data.dataset in listing_counts:
        dataset = base.spec.data.dataset
    dataset = dataset or max(listing_counts, key=listing_counts.__getitem__, default="flow")
    summaries = {
        orchestrator.trusted.get_name(listing.site): listing.summary
        for listing in listings
        if orchestrator and listing.dataset == dataset
    }
    cards = orchestrator.trusted.load_cards().values() if orchestrator else ()
    trusted_names = [card.name for card in cards if card.role == "site"]
    data = _propose_data_config(list(summaries.values()), is_statistics)
    if base:
        data |= base.spec.data.model_dump(include={"horizon", "holidays"})
        if dataset == base.spec.data.dataset:
            data |= base.spec.data.model_dump(include={"measure", "unit", "interval_minutes"})
    if holidays is not None:
        data["holidays"] = check_holidays(holidays)
    fields = {
        "name": name,
        "task": "statistics" if is_statistics else "forecast",
        "orchestrator": orchestrator.card.name if orchestrator else "orchestrator",
        "purpose": DEFAULT_PURPOSE,
        "sites": next((sorted(names) for names in (summaries, trusted_names) if len(names) >= 3), "any"),
        "expires": get_default_expiry(),
        "start_from": base.digest if base else None,
        "data": data | {"dataset": dataset} | ({"horizon": horizon} if horizon is not None else {}),
        "training": dict(training) | ({"rounds": rounds} if rounds is not None else {}),
    }
    spec = validate_config(StudySpec, fields, "The study")
    directory.mkdir(parents=True, exist_ok=True)
    if spec.has_model:
        (directory / CODE_FILE).write_bytes(code)
    (directory / SPEC_FILE).write_bytes(serialize_spec(spec))
    return spec


def _propose_data_config(summaries: Sequence[DatasetSummary], is_statistics: bool = False) -> dict[str, object]:
    today = datetime.now(UTC).date()
    start = today - timedelta(days=60)
    if not summaries:
        summaries = [DatasetSummary(measure="flow", unit="vehicles", interval=900, first_day=start, last_day=today)]
    interval = min(lcm(*(summary.interval for summary in summaries)), 86_400)
    # Split the median date range: 70% training, 10% validation, 20% test. A fleet may list no days.
    first_days = [summary.first_day for summary in summaries if summary.first_day] or [start]
    last_days = [summary.last_day for summary in summaries if summary.last_day] or [today]
    first_day, last_day = (
        datetime.combine(sorted(days)[(len(days) - 1) // 2], time()) for days in (first_days, last_days)
    )
    hour_count = 24 * (max((last_day - first_day).days, 0) + 1)
    measure = Counter(summary.measure for summary in summaries).most_common(1)[0][0]
    return {
        "measure": measure,
        "unit": Counter(summary.unit for summary in summaries if summary.measure == measure).most_common(1)[0][0],
        "interval_minutes": interval / 60,
        "end": datetime.combine(max(last_days), time()) + timedelta(days=1) if is_statistics else None,
        "horizon": get_default_horizon(interval),
        "validation_from": first_day + timedelta(hours=hour_count * 7 // 10),
        "test_from": first_day + timedelta(hours=hour_count * 8 // 10),
    }


@dataclass(frozen=True)
class StudyDraft:
    """The contents of an unsubmitted study's files."""

    code_file: bytes
    spec_file: bytes
    pretrained: bytes | None = None

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Read a draft. Raise CarpoolError if it is invalid or has both `start_from` and a weights file."""
        if not (directory / SPEC_FILE).exists():
            raise CarpoolError(f"{directory} has no {SPEC_FILE}", "Name a directory that `carpool study new` created")
        spec, weights_path = read_file(directory / SPEC_FILE, MAX_FILE_BYTES), directory / WEIGHTS_FILE
        if not (draft := cls(b"", spec)).spec.has_model:
            if unused := [name for name in (CODE_FILE, WEIGHTS_FILE) if (directory / name).exists()]:
                raise CarpoolError(f"{directory} is a statistics study, and has {unused[0]}", "Remove that file")
            return draft
        code = read_file(directory / CODE_FILE, MAX_FILE_BYTES)
        draft = cls(code, spec, read_file(weights_path, MAX_WEIGHTS_BYTES) if weights_path.exists() else None)
        if draft.spec.start_from and draft.pretrained:
            raise CarpoolError(f"{directory} has both `start_from` and {WEIGHTS_FILE}", "Remove one of them")
        return draft

    @property
    def spec(self) -> StudySpec:
        """The parsed study.toml. Raises ConfigValidationError if it is invalid."""
        return parse_toml(StudySpec, self.spec_file, SPEC_FILE)

    @property
    def code(self) -> str:
        """The text of model.py, as it is reviewed and executed."""
        return decode_code(self.code_file)

    async def build_initial_weights(self, fork_server: ForkServerClient) -> bytes:
        """Return the pretrained weights, or else the model's own. Raise CarpoolError on a shape mismatch.

        Weights of a released template are migrated if model.py has the current parameter names.
        """
        task = build_task(self.spec, None)
        if task.holidays:
            check_holiday_calendar(task.holidays)
        with expose_worker_errors():
            default_weights = await build_initial_weights(fork_server, self.code, task, AUTHOR_WORKER_LIMITS)
        for weights in (self.pretrained, migrate_weights(self.pretrained)) if self.pretrained else (default_weights,):
            if _have_same_shapes(weights, default_weights):
                return weights
        cause = f"{WEIGHTS_FILE} lacks the names and shapes of the shared parameters in {CODE_FILE}"
        raise CarpoolError(cause, "Use the model.py and horizon of the study that trained them")

    async def submit(self, orchestrator: OrchestratorHome, fork_server: ForkServerClient) -> OrchestratorStudyStore:
        """Record the study in `orchestrator`. Raise CarpoolError if `start_from` has no compatible model."""
        if not self.spec.has_model:
            return orchestrator.submit_study(Study(b"", self.spec_file, compute_sha256(b"")), None)
        weights = await self.build_initial_weights(fork_server)
        if (start_from := self.spec.start_from) is None:
            return orchestrator.submit_study(Study(self.code_file, self.spec_file, compute_sha256(weights)), weights)
        base_store = orchestrator.find_study_store(start_from)
        run_state = base_store.load_run_state()
        if run_state.phase != "closed" or not run_state.rounds:
            raise CarpoolError(f"{base_store} has no final model to start from", "Run it to its end first")
        if run_state.parameters != GlobalModelState.from_weights(weights).parameter_count:
            remedy = "Create the study with `carpool study new DIR --start-from STUDY`, which copies its model.py"
            raise CarpoolError(f"The model of {base_store} has another size", remedy)
        # Sites never execute code to derive the initial state, so they migrate it only for an unchanged template.
        base_draft = StudyDraft(base_store.study.code_file, base_store.study.spec_file)
        base_weights = await base_draft.build_initial_weights(fork_server)
        if is_current_template(self.code_file):
            base_weights = migrate_weights(base_weights)
        if not _have_same_shapes(base_weights, weights):
            cause = f"The parameters in {CODE_FILE} differ in name or shape from those of {base_store}"
            raise CarpoolError(cause, f"Start from a copy of {base_store.directory / CODE_FILE}")
        return orchestrator.submit_study(Study(self.code_file, self.spec_file, run_state.state), None)


def _have_same_shapes(first_weights: bytes, second_weights: bytes) -> bool:
    return get_shapes(read_weights(first_weights)) == get_shapes(read_weights(second_weights))


class AuthorCodeError(CarpoolError):
    """A failure of the author's own model.py. The message has a summary, and `traceback` the whole text."""

    def __init__(self, error: WorkerError) -> None:
        super().__init__(f"{error.cause} ({summarize_traceback(error.detail)})", f"Correct {CODE_FILE}")
        self.traceback = error.detail.partition("\nEnd of the worker's output:")[0]


@contextmanager
def expose_worker_errors() -> Iterator[None]:
    """Re-raise WorkerError as AuthorCodeError. Only for an author's code on their own machine."""
    try:
        yield
    except WorkerError as error:
        raise AuthorCodeError(error) from None


def summarize_traceback(detail: str) -> str:
    """Return the last model.py line number and the last error message in the traceback `detail`."""
    line_numbers = re.findall(rf'{re.escape(CODE_FILE)}", line (\d+)', detail)
    errors = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", detail, re.MULTILINE)
    message = errors[-1] if errors else detail.strip().partition("\n")[0]
    return (f"line {line_numbers[-1]}: " if line_numbers else "") + message[:300]
