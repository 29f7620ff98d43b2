"""Keeps the active models and their scores up to date: in a serving site, and at the owner's use."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, date, datetime
from pathlib import Path

from carpool_core.common.task_group import run_in_background
from carpool_core.errors import CarpoolError
from carpool_core.transport.messages import RequestRefusedError
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_core.worker.host.model_server import run_with_fork_server
from carpool_datasite.home import SiteHome
from carpool_datasite.models.builder import wait_for_model
from carpool_datasite.models.comparison import compare_candidates
from carpool_datasite.models.live_accuracy import update_accuracy
from carpool_datasite.models.registry import get_registry_path, list_finalized_studies
from carpool_datasite.models.review_log import count_closed_studies, log_daily_review, log_owner_review
from carpool_datasite.models.status import ModelInfo, list_models

log = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 1
_IDLE_RATIO = 10  # new readings trigger scoring only after this multiple of the last run's duration


class ModelMonitor:
    """Compares candidates and measures live accuracy, one run at a time."""

    def __init__(self, site: SiteHome, fork_server: ForkServerClient) -> None:
        self._site, self._fork_server = site, fork_server
        self._comparison_lock = asyncio.Lock()
        self._reviewed_on: date | None = None
        self._reviewed_study_count: int | None = None
        # What the last background run saw, and the monotonic time before which new readings wait.
        self._file_versions: dict[Path, int] = {}
        self._store_revision: int | None = None
        self._idle_until = 0.0

    async def update_for_owner(self, dataset: str | None, *, is_review: bool = False) -> None:
        """Finish the pending builds and comparisons of `dataset` (default: any), for an owner's command.

        With `is_review`, it also retries every comparison, measures live accuracy, and always logs an entry.
        """
        site, fork_server = self._site, self._fork_server
        await self._log_if_due()
        for store in list_finalized_studies(site, dataset):
            await wait_for_model(site, store, fork_server)
        async with self._comparison_lock:
            await compare_candidates(site, fork_server, dataset, retry=is_review)
        if is_review:
            await update_accuracy(site, fork_server, dataset, force=True)
        if (study_count := count_closed_studies(site)) != self._reviewed_study_count or is_review:
            await asyncio.to_thread(log_owner_review, site, always=is_review)
            self._reviewed_study_count = study_count

    async def run(self, on_models_changed: Callable[[], Awaitable[None]]) -> None:
        """Follow new models and readings until cancelled. `on_models_changed` must not write to the audit log."""
        # The log has its own task, so that no computation can delay an entry.
        async with run_in_background(_repeat_step(self._log_if_due)):
            await _repeat_step(lambda: self._score_if_due(on_models_changed))

    async def _log_if_due(self) -> None:
        if self._reviewed_on != (today := datetime.now(UTC).date()) and count_closed_studies(self._site):
            await asyncio.to_thread(log_daily_review, self._site)
            self._reviewed_on = today

    async def _score_if_due(self, on_models_changed: Callable[[], Awaitable[None]]) -> None:
        site, started = self._site, time.monotonic()
        if self._reviewed_on != datetime.now(UTC).date():
            return
        versions, revision = await asyncio.to_thread(lambda: (self._get_file_versions(), site.store.get_revision()))
        have_models_changed = versions != self._file_versions
        if not have_models_changed and (revision == self._store_revision or started < self._idle_until):
            return
        self._file_versions, self._store_revision = versions, revision
        try:
            async with self._comparison_lock:
                await compare_candidates(site, self._fork_server)
            await update_accuracy(site, self._fork_server)
        finally:
            self._idle_until = time.monotonic() + _IDLE_RATIO * (time.monotonic() - started)
        if have_models_changed:
            await on_models_changed()

    def _get_file_versions(self) -> dict[Path, int]:
        """Return the modification times of the files that determine which models are active and allowed."""
        # Until its receipt, a study's own snapshot and worker occupy memory.
        stores = [store for store in self._site.list_all_study_stores() if store.receipt_path.exists()]
        paths = [path for store in stores for path in (store.model_path, store.decision_path)]
        paths += get_registry_path(self._site), self._site.policy_path
        return {path: path.stat().st_mtime_ns for path in paths if path.exists()}


async def refresh_and_list_models(site: SiteHome, dataset: str | None = None) -> list[ModelInfo]:
    """Return `list_models` after the pending builds, comparisons and live measurements, and log the review.

    Raise CarpoolError if `dataset` has no study and does not exist.
    """
    if list_finalized_studies(site, dataset):
        await run_with_fork_server(lambda server: ModelMonitor(site, server).update_for_owner(dataset, is_review=True))
    elif dataset:
        site.store.get_time_range(dataset)
    return list_models(site, dataset)


async def _repeat_step(step: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await step()
        except (CarpoolError, RequestRefusedError, OSError) as error:
            log.debug("The models were not updated: %s", error)  # the owner's next command reports it
        except Exception:  # other parties would see `site serve` end
            log.exception("Scoring the models raised an unexpected error")
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
