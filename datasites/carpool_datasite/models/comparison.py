"""Compares each candidate with the active model on recent readings that neither was trained on."""

import asyncio
from datetime import timedelta

from carpool_core.common.text import format_duration
from carpool_core.common.time import DAY
from carpool_core.errors import AuditLogWriteError, CarpoolError
from carpool_core.timeseries.table import ReadingTable
from carpool_core.transport.messages import RequestRefusedError
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_datasite.data.snapshot import DataAccess
from carpool_datasite.home import SiteHome
from carpool_datasite.models.registry import (
    get_dataset_name,
    list_candidates,
    list_studies_with_models,
    load_registry,
    load_spec,
    save_registry,
)
from carpool_datasite.models.scores import Comparison, load_scores, save_scores
from carpool_datasite.models.scoring import (
    Period,
    SampleScore,
    authorize_covered_read,
    find_recent_period,
    get_training_end,
    open_period_runtime,
    score_sample,
)
from carpool_datasite.study_store import SiteStudyStore

COMPARISON_DAYS = 7
TOO_FEW_READINGS = "needs a day of readings that neither it nor the active model was trained on"
_WINDOW_COUNT = 50_000
_RETRY_AFTER = timedelta(hours=6)  # of readings, so that a model that fails slowly does not delay every forecast


def find_incompatibility(candidate: SiteStudyStore, active: SiteStudyStore) -> str | None:
    """Return how `candidate` would change the meaning of a forecast or shorten it, or None if it would not."""
    new, old = load_spec(candidate).data, load_spec(active).data
    if new.unit != old.unit:
        return f"its unit is {new.unit or 'unstated'}, not {old.unit or 'unstated'}"
    if new.interval != old.interval:
        return f"its step is {format_duration(new.interval)}, not {format_duration(old.interval)}"
    return f"its horizon is {new.horizon}, not {old.horizon}" if new.horizon < old.horizon else None


async def compare_candidates(
    site: SiteHome, fork_server: ForkServerClient, dataset: str | None = None, *, retry: bool = False
) -> None:
    """Activate each candidate of `dataset` (default: any) that has a lower MAE than the active model.

    A candidate that cannot be compared keeps waiting. Without `retry`, it is tried again only after _RETRY_AFTER.
    Nothing is logged: the caller must have called `log_daily_review`.
    """
    registry = await asyncio.to_thread(load_registry, site)
    for candidate in list_candidates(registry, list_studies_with_models(site, dataset)):
        active_digest = load_registry(site).get_active(get_dataset_name(site, candidate))
        if active_digest in (None, candidate.digest):
            continue
        try:
            await _compare_with_active(site, candidate, site.get_study_store(active_digest), fork_server, retry)
        except AuditLogWriteError:
            raise
        except CarpoolError, RequestRefusedError:  # `list_models` reports a refusal by the grant or the policy
            continue


async def _compare_with_active(
    site: SiteHome, candidate: SiteStudyStore, active: SiteStudyStore, fork_server: ForkServerClient, retry: bool
) -> None:
    if find_incompatibility(candidate, active):
        return
    accesses = {store: await asyncio.to_thread(authorize_covered_read, site, store) for store in (candidate, active)}
    period = await asyncio.to_thread(find_recent_period, accesses[candidate], COMPARISON_DAYS)
    period = period.starting_at(max(get_training_end(site, store, period.timezone) for store in accesses))
    if period.end - period.start < DAY:
        return
    comparison = Comparison.model_validate({"active": active.digest} | period.to_datetimes())
    previous = load_scores(site).comparisons.get(candidate.digest)
    if retry or not previous or previous.active != active.digest or abs(comparison.end - previous.end) >= _RETRY_AFTER:
        comparison = await _measure_errors(comparison, accesses, period, fork_server)
        await asyncio.to_thread(_commit_comparison, site, candidate, accesses[candidate], comparison)


async def _measure_errors(
    comparison: Comparison, accesses: dict[SiteStudyStore, DataAccess], period: Period, fork_server: ForkServerClient
) -> Comparison:
    """Return `comparison` with the errors of the candidate and the active model, in the order of `accesses`."""
    scores: list[SampleScore] = []
    targets: ReadingTable | None = None  # from the first load, since readings may arrive before the second
    for store, access in accesses.items():
        try:
            async with open_period_runtime(store, access, period, fork_server) as runtime:
                targets = runtime.series if targets is None else targets
                if runtime.series.sensor_ids != targets.sensor_ids:
                    return comparison.replace(waiting_reason="the sensors changed during the comparison")
                scores.append(score := await score_sample(runtime, period, _WINDOW_COUNT, targets=targets))
        except (RequestRefusedError, CarpoolError) as error:
            cause = error.detail if isinstance(error, RequestRefusedError) else error.cause
            return comparison.replace(waiting_reason=f"{store} could not be scored: {cause}")
        if not score.is_representative or score.sums.mae is None:
            return comparison.replace(waiting_reason=TOO_FEW_READINGS)
    new, old = (score.sums for score in scores)
    mae = float(new.absolute[: len(old.count)].sum() / old.count.sum())  # over the steps that both forecast
    return comparison.replace(mae=mae, active_mae=old.mae)


def _commit_comparison(site: SiteHome, candidate: SiteStudyStore, access: DataAccess, comparison: Comparison) -> None:
    """Apply `comparison`, unless readings were erased or either model's state changed since it began."""
    dataset, digest = access.scope.dataset, candidate.digest
    with site.lock_decisions():
        registry, scores = load_registry(site), load_scores(site)
        is_current = registry.get_active(dataset) == comparison.active and list_candidates(registry, [candidate])
        if not is_current or scores.erasure_count != access.snapshot_key.erasure_count:
            return
        if comparison.mae is not None and comparison.active_mae is not None:
            if comparison.mae < comparison.active_mae:
                save_registry(site, registry.with_active(dataset, digest, "lower error"))
            else:
                save_registry(site, registry.with_outcome([digest], "not better"))
        save_scores(site, scores.replace(comparisons=scores.comparisons | {digest: comparison}))
