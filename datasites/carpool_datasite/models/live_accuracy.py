"""Measures each active model's error and interval coverage on the latest readings, and flags drift."""

import asyncio
import logging
from datetime import UTC, datetime

from carpool_core.errors import AuditLogWriteError, CarpoolError
from carpool_core.transport.messages import RequestRefusedError
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_datasite.home import SiteHome
from carpool_datasite.models.registry import load_registry
from carpool_datasite.models.results import load_test_mae
from carpool_datasite.models.scores import DriftSignal, LiveAccuracy, load_scores, save_scores
from carpool_datasite.models.scoring import (
    authorize_covered_read,
    find_recent_period,
    get_training_end,
    open_period_runtime,
    score_sample,
)
from carpool_datasite.study_store import SiteStudyStore

log = logging.getLogger(__name__)

MAX_ERROR_RATIO = 1.5
MIN_COVERAGE = 0.6
_LIVE_DAYS = 2  # the latest day, which is usually incomplete, and the one before
_WINDOW_COUNT = 5_000


async def update_accuracy(
    site: SiteHome, fork_server: ForkServerClient, dataset: str | None = None, *, force: bool = False
) -> None:
    """Measure the active model of `dataset` (default: each). Without `force`, only if it has a new step to score.

    Nothing is logged: the caller must have called `log_daily_review`.
    """
    for name, history in (await asyncio.to_thread(load_registry, site)).histories.items():
        if history and dataset in (None, name):
            try:
                await _update_model_accuracy(site, site.get_study_store(history[-1]), fork_server, force)
            except AuditLogWriteError:
                raise
            except (CarpoolError, RequestRefusedError) as error:  # a forecast reports the same error
                log.debug("The live accuracy of %s was not measured: %s", name, error)


async def _update_model_accuracy(
    site: SiteHome, store: SiteStudyStore, fork_server: ForkServerClient, force: bool
) -> None:
    access = await asyncio.to_thread(authorize_covered_read, site, store)
    dataset = access.scope.dataset
    period = await asyncio.to_thread(find_recent_period, access, _LIVE_DAYS)
    period = period.starting_at(get_training_end(site, store, period.timezone))
    previous, times = load_scores(site).accuracy.get(dataset), period.to_datetimes()
    is_current = previous and (previous.digest, previous.end) == (store.digest, times["end"])
    if period.start == period.end or (is_current and not force):
        return
    async with open_period_runtime(store, access, period, fork_server) as runtime:
        score = await score_sample(runtime, period, _WINDOW_COUNT, with_interval=True)
    if (mae := score.sums.mae) is None or (coverage := score.coverage) is None:
        return
    scored_count, test_mae = round(score.sums.count.sum()), load_test_mae(store)
    accuracy = LiveAccuracy(
        digest=store.digest,
        measured_at=datetime.now(UTC),
        **times,
        scored=scored_count,
        mae=mae,
        test_mae=test_mae,
        unit=access.study.spec.data.unit,
        coverage=coverage,
        # Part of a day, such as a rush hour, cannot be compared with the test period's mean.
        drift=_detect_drift(mae, test_mae, coverage) if score.is_representative else (),
    )
    if accuracy.drift and not (previous and previous.digest == store.digest and previous.drift):
        log.warning("The model of %s has drifted on %s. See `carpool site models`.", store, dataset)
    await asyncio.to_thread(_save_accuracy, site, dataset, accuracy, access.snapshot_key.erasure_count)


def _detect_drift(mae: float, test_mae: float | None, coverage: float) -> tuple[DriftSignal, ...]:
    signals: dict[DriftSignal, bool] = {
        "error": test_mae is not None and mae > MAX_ERROR_RATIO * test_mae,
        "coverage": coverage < MIN_COVERAGE,
    }
    return tuple(signal for signal, is_raised in signals.items() if is_raised)


def _save_accuracy(site: SiteHome, dataset: str, accuracy: LiveAccuracy, erasure_count: int) -> None:
    with site.lock_decisions():
        if (scores := load_scores(site)).erasure_count == erasure_count:
            save_scores(site, scores.replace(accuracy=scores.accuracy | {dataset: accuracy}))
