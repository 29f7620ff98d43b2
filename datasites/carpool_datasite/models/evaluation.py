"""Scores a site's models and the baselines on every reading of one period."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import date, datetime, timedelta

from carpool_core.common.atomic_io import read_file
from carpool_core.common.serialization import Digest, FrozenModel
from carpool_core.common.time import to_datetime, to_seconds
from carpool_core.errors import AuditLogWriteError, CarpoolError
from carpool_core.forecasting.metrics import MODEL_LABELS, ErrorMetrics
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_datasite.authorization import authorize
from carpool_datasite.data.backtest import compute_test_errors
from carpool_datasite.data.snapshot import DataAccess, SnapshotKey
from carpool_datasite.home import SiteHome
from carpool_datasite.inference.input_window import authorize_read
from carpool_datasite.inference.model_lookup import find_study_with_model, translate_refusals
from carpool_datasite.inference.request import parse_datetime
from carpool_datasite.models.comparison import COMPARISON_DAYS
from carpool_datasite.models.monitor import ModelMonitor
from carpool_datasite.models.registry import get_dataset_name, is_revoked, list_studies_with_models, load_registry
from carpool_datasite.models.scoring import Period, find_recent_period, get_training_end, open_period_runtime
from carpool_datasite.study_store import SiteStudyStore


class ModelEvaluation(FrozenModel):
    """One model's `errors` and those of its baselines, keyed as in `MODEL_LABELS`."""

    study: str
    digest: Digest
    active: bool
    unit: str
    interval_minutes: float
    horizon: int
    trained_on_period: bool
    errors: dict[str, ErrorMetrics]


class Evaluation(FrozenModel):
    """The errors on the readings of `dataset` in [start, end)."""

    dataset: str
    start: datetime
    end: datetime
    models: tuple[ModelEvaluation, ...]
    notes: tuple[str, ...]


def parse_bound(text: str | None, *, is_end: bool) -> datetime | None:
    """Parse a time or a date; as the end of a period, a date includes that day. Raise CarpoolError if invalid."""
    if text is None:
        return None
    is_date = len(text.strip()) <= len(date.min.isoformat())
    return parse_datetime(text) + timedelta(days=is_date and is_end)


async def evaluate_models(
    site: SiteHome,
    fork_server: ForkServerClient,
    dataset: str | None = None,
    studies: tuple[str, ...] = (),
    start: datetime | None = None,
    end: datetime | None = None,
) -> Evaluation:
    """Score `studies`, or every model of `dataset` that is not revoked. Raise CarpoolError if none can be scored.

    The period defaults to the last week of readings, less any that a model was trained on. A naive `start` or `end`
    is in the dataset's time zone. A model that cannot be scored is left out with a note.
    """
    await ModelMonitor(site, fork_server).update_for_owner(dataset)
    dataset, stores = _select_studies(site, dataset, studies)
    active_digest = load_registry(site).get_active(dataset)
    accesses: dict[SiteStudyStore, DataAccess] = {}
    failures: list[CarpoolError] = []
    for store in stores:
        with _collect_failure(store, failures):
            accesses[store] = await asyncio.to_thread(authorize_read, site, store)
    if not accesses:
        raise failures[-1]
    period = await asyncio.to_thread(_resolve_period, site, accesses, start, end)
    models = []
    for store, access in accesses.items():
        with _collect_failure(store, failures):
            models.append(await _evaluate_model(store, access, period, fork_server, store.digest == active_digest))
    if not models:
        raise failures[-1]
    notes = [failure.cause for failure in failures]
    notes += [
        f"{site.get_study_store(model.digest)} was trained on readings of this period, so its errors may be too low"
        for model in models
        if model.trained_on_period
    ]
    return Evaluation(dataset=dataset, **period.to_datetimes(), models=tuple(models), notes=tuple(notes))


@contextmanager
def _collect_failure(store: SiteStudyStore, failures: list[CarpoolError]) -> Iterator[None]:
    try:
        with translate_refusals(store):
            yield
    except AuditLogWriteError:
        raise
    except CarpoolError as error:
        failures.append(error)


def _select_studies(site: SiteHome, dataset: str | None, studies: tuple[str, ...]) -> tuple[str, list[SiteStudyStore]]:
    if studies:
        dataset = dataset or get_dataset_name(site, find_study_with_model(site, studies[0]))
        return dataset, list(dict.fromkeys(find_study_with_model(site, study, dataset) for study in studies))
    stores = list_studies_with_models(site, dataset or load_registry(site).default_dataset)
    stores = [store for store in stores if not is_revoked(store)] or [find_study_with_model(site, None, dataset)]
    dataset = get_dataset_name(site, stores[0])
    return dataset, [store for store in stores if get_dataset_name(site, store) == dataset]


def _resolve_period(
    site: SiteHome, accesses: dict[SiteStudyStore, DataAccess], start: datetime | None, end: datetime | None
) -> Period:
    access = next(iter(accesses.values()))
    timezone = site.store.get_time_range(access.scope.dataset).dataset.timezone
    if start and end and to_seconds(start, timezone) >= to_seconds(end, timezone):
        raise CarpoolError("--from is not before --to", "Swap them")
    end_seconds = to_seconds(end, timezone) if end else None
    if end_seconds is not None:
        last_day = min(to_datetime(end_seconds - 1, timezone).date(), access.scope.last_day or date.max)
        access = replace(access, scope=access.scope.replace(last_day=last_day))
    period = find_recent_period(access, COMPARISON_DAYS)
    period = period if end_seconds is None else replace(period, end=min(period.end, end_seconds))
    if start:
        period = replace(period, start=to_seconds(start, timezone))
    elif (training_end := max(get_training_end(site, store, timezone) for store in accesses)) < period.end:
        period = period.starting_at(training_end)
    if period.start >= period.end:
        raise _build_empty_period_error()
    return period


def _build_empty_period_error() -> CarpoolError:
    return CarpoolError(
        "The period has no readings that the policy lets the models use",
        "Check --from and --to against `carpool site datasets`",
    )


async def _evaluate_model(
    store: SiteStudyStore, access: DataAccess, period: Period, fork_server: ForkServerClient, is_active: bool
) -> ModelEvaluation:
    site, data = access.site, access.study.spec.data
    baseline = read_file(store.baseline_path) if store.baseline_path.exists() else None
    async with open_period_runtime(store, access, period, fork_server) as runtime:
        series = runtime.series
        task = replace(runtime.task, validation_from=period.start, test_from=period.start)
        with runtime.use_trainer() as trainer:
            sums = await compute_test_errors(trainer, read_file(store.model_path), series, task, baseline)
    with authorize(site, store, "forecast") as authorization:
        if SnapshotKey.from_authorization(authorization) != access.snapshot_key:
            raise CarpoolError(f"Readings were erased or the policy changed while {store} was scored", "Ask again")
    if sums["federated"].mae is None:
        raise _build_empty_period_error()
    if series.times[0] >= period.start:  # no earlier readings to average
        del sums["seasonal"]
    return ModelEvaluation(
        study=store.request.name,
        digest=store.digest,
        active=is_active,
        unit=data.unit,
        interval_minutes=data.interval_minutes,
        horizon=data.horizon,
        trained_on_period=period.start < get_training_end(site, store, period.timezone),
        errors={name: ErrorMetrics.from_sums(sums[name]) for name in MODEL_LABELS if name in sums},
    )
