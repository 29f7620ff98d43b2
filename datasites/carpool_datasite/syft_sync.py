"""Reconcile Syft with a site's home: publish datasets, receive requests and update job states."""

import logging
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import TYPE_CHECKING, Literal

from carpool_core.common.serialization import FrozenModel, filter_loadable
from carpool_core.common.time import DAY, to_datetime
from carpool_core.errors import AuditLogWriteError, CarpoolError
from carpool_core.identity.audit_events import DatasetsListed, SubmissionRejected
from carpool_core.study.dataset_summary import DatasetSummary
from carpool_core.timeseries.mock import generate_mock_files
from carpool_datasite.approval import decisions
from carpool_datasite.home import SiteHome
from carpool_datasite.privacy.ledger import find_released_days
from carpool_datasite.study_store import SiteStudyStore
from carpool_policy.evaluator import get_first_allowed_day
from carpool_policy.schema import Policy

if TYPE_CHECKING:
    from carpool_core.syft_adapter.loader import SiteEndpoint, SyftJob

log = logging.getLogger(__name__)


class _PublishedDatasets(FrozenModel):
    version: Literal[1] = 1
    datasets: dict[str, DatasetSummary] = {}


def _summarize_allowed_datasets(site: SiteHome, policy: Policy) -> dict[str, DatasetSummary]:
    """Summarize the datasets that `policy` allows, except intervals over a day, which no study can use."""
    summaries, first_allowed_day = {}, get_first_allowed_day(policy, datetime.now(UTC).date()) or date.min
    last_allowed_day = policy.data.last_day or date.max
    for dataset in site.store.list_datasets():
        if not policy.data.allows_dataset(dataset.name) or dataset.interval > DAY:
            continue
        fields = {"measure": dataset.measure, "unit": dataset.unit, "interval": dataset.interval}
        if policy.privacy.adds_noise and (released := find_released_days(site, dataset.name, policy.privacy)):
            # A fleet's true first and last day can depend on one driver, so only released days are listed.
            days = [
                day for day in released.get_releases(with_cells=True) if first_allowed_day <= day <= last_allowed_day
            ]
            period = {"first_day": min(days, default=None), "last_day": max(days, default=None)}
            summaries[dataset.name] = DatasetSummary.model_validate(fields | period)
        elif dataset.start is not None and dataset.end is not None:
            first_day = max(to_datetime(dataset.start, dataset.timezone).date(), first_allowed_day)
            last_day = min(to_datetime(dataset.end, dataset.timezone).date(), last_allowed_day)
            if first_day <= last_day:
                period = {"first_day": first_day, "last_day": last_day}
                summaries[dataset.name] = DatasetSummary.model_validate(fields | period)
    return summaries


class SiteSyftReconciler:
    """Keeps a Syft endpoint consistent with the site's datasets and decisions."""

    def __init__(self, site: SiteHome) -> None:
        self._site = site
        self._published_version: tuple[int, str | None] | None = None
        self._job_states: dict[tuple[str, str], object] = {}

    def reconcile(self, endpoint: SiteEndpoint) -> None:
        """Publish dataset changes, store new requests, and copy decisions and receipts to their jobs."""
        self._publish_datasets(endpoint)
        filter_loadable(endpoint.get_jobs(), lambda job: self._reconcile_job(endpoint, job))

    def _publish_datasets(self, endpoint: SiteEndpoint) -> None:
        site, policy, published = self._site, None, _PublishedDatasets()
        with suppress(CarpoolError):
            policy = site.read_policy()
        if self._published_version == (version := (site.store.get_revision(), policy.digest if policy else None)):
            return
        with suppress(CarpoolError):
            published = _PublishedDatasets.load(site.root / "listed.json")
        summaries = _summarize_allowed_datasets(site, policy.pseudonymized) if policy else {}
        if summaries != published.datasets:
            listing = _PublishedDatasets(datasets=summaries)
            site.log.append(DatasetsListed(datasets=listing.model_dump(mode="json")["datasets"]))
            for name in published.datasets.keys() - summaries.keys():
                endpoint.withdraw_dataset(name)
            listing.save(site.root / "listed.json")
        for name, summary in summaries.items():
            mock = generate_mock_files(summary.measure, summary.unit, summary.interval)
            endpoint.publish_dataset(name, summary.model_dump_json(), mock)
        self._published_version = version

    def _reconcile_job(self, endpoint: SiteEndpoint, job: SyftJob) -> None:
        if (study_store := self._receive_job(endpoint, job)) is None:
            return
        decisions.auto_approve(self._site, study_store)
        decision, receipt = job_state = study_store.load_decision(), study_store.load_receipt()
        if self._job_states.get((job.submitter, job.name)) == job_state:
            return
        if decision and decision.verdict == "approved":
            endpoint.approve_job(job, study_store.digest)
        elif decision:
            endpoint.reject_job(job, f"{decision.verdict}: {decision.reason}")
        elif receipt:
            endpoint.reject_job(job, "withdrawn: ")
        if receipt:
            endpoint.deposit_receipt(job, receipt.to_json())
        self._job_states[job.submitter, job.name] = job_state

    def _receive_job(self, endpoint: SiteEndpoint, job: SyftJob) -> SiteStudyStore | None:
        """Return the job's study store, saving a new request first; None if the job is rejected."""
        site = self._site
        if site.has_study(job.name) and site.get_study_store(job.name).request.orchestrator == job.submitter:
            return site.get_study_store(job.name)
        if job.status != "pending":
            return None
        try:
            study_store = decisions.receive_request(site, job.submitter, job.name, job.files)
        except AuditLogWriteError:
            raise
        except CarpoolError as error:
            site.log.append(SubmissionRejected(orchestrator=job.submitter, reason=error.cause[:1000]), job.name)
            endpoint.reject_job(job, f"denied: {error}")
            return None
        name = site.trusted.get_name(job.submitter)
        log.info("%s asks to run %s: `carpool site review %s`", name, study_store, study_store.digest[:12])
        return study_store
