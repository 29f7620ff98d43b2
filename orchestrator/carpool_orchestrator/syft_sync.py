"""Reconcile Syft with an orchestrator's home: submit jobs, and store listings and site responses."""

import re
from contextlib import suppress
from typing import TYPE_CHECKING

from carpool_core.common.atomic_io import write_atomic
from carpool_core.common.serialization import NAME_PATTERN, filter_loadable
from carpool_core.identity.audit_events import SitesResponded
from carpool_core.identity.party_certificate import PartyCertificate
from carpool_core.study.dataset_summary import DatasetSummary
from carpool_core.study.grants import Receipt
from carpool_orchestrator.home import OrchestratorHome
from carpool_orchestrator.models import DatasetCatalog, DatasetListing, SiteResponse, SiteResponses
from carpool_orchestrator.study_store import OrchestratorStudyStore

if TYPE_CHECKING:
    from carpool_core.syft_adapter.loader import JobResult, OrchestratorEndpoint, SyftDatasetListing

MOCK_FILES = ("readings.csv", "sensors.csv")


class OrchestratorSyftReconciler:
    """Keeps a Syft endpoint and the orchestrator's files consistent."""

    def __init__(self, home: OrchestratorHome) -> None:
        self._home = home
        self._entries: dict[tuple[str, str], tuple[SyftDatasetListing, DatasetListing | None]] = {}  # by site and name
        self._saved_results: dict[str, tuple[list[str], dict[str, JobResult]]] = {}  # with the invited sites
        self._closed_digests: set[str] = set()

    def reconcile(self, endpoint: OrchestratorEndpoint) -> None:
        """Update the dataset catalog, submit undelivered studies, save site responses and prune closed studies."""
        self._update_catalog(endpoint)
        cards, stores = self._home.trusted.load_cards(), self._home.list_study_stores()
        closed_jobs: list[tuple[str, str]] = []
        filter_loadable(stores, lambda store: closed_jobs.extend(self._reconcile_study(endpoint, store, cards)))
        if closed_jobs:
            endpoint.archive_jobs(closed_jobs)

    def _update_catalog(self, endpoint: OrchestratorEndpoint) -> None:
        entries = {}
        for listing in endpoint.get_listings():
            previous = self._entries.get(key := (listing.site, listing.name))
            entries[key] = previous if previous and previous[0] == listing else (listing, self._import_listing(listing))
        self._entries, peered = entries, tuple(sorted(endpoint.get_peered_sites()))
        datasets = tuple(dataset for _, dataset in entries.values() if dataset)
        self._home.save_catalog(DatasetCatalog(peered=peered, datasets=datasets))

    def _import_listing(self, listing: SyftDatasetListing) -> DatasetListing | None:
        """Save the mock of `listing` and return its catalog entry, or None if it is invalid."""
        if re.fullmatch(NAME_PATTERN, listing.name) and listing.mock.keys() == set(MOCK_FILES):
            with suppress(ValueError):
                summary = DatasetSummary.model_validate_json(listing.summary)
                dataset = DatasetListing(site=listing.site, dataset=listing.name, summary=summary)
                directory = self._home.get_mock_directory(listing.site, listing.name)
                for name, content in listing.mock.items():
                    write_atomic(directory / name, content, durable=False)
                return dataset
        return None

    def _reconcile_study(
        self, endpoint: OrchestratorEndpoint, store: OrchestratorStudyStore, cards: dict[str, PartyCertificate]
    ) -> list[tuple[str, str]]:
        """Return the jobs, as (site, digest), that can be archived because the study is closed."""
        invited, peered = store.list_invited_sites(cards), endpoint.get_peered_sites()
        if store.digest not in self._closed_digests:
            if (phase := store.load_run_state().phase) == "open":
                for site in peered.intersection(invited):
                    endpoint.submit_job(site, store.digest, store.study.files)
            elif phase == "closed":
                # Sites ask for these only to train. A study that starts from this one gets its state from them.
                store.initial_weights_path.unlink(missing_ok=True)
                self._closed_digests.add(store.digest)
        results = {site: result for site in invited if (result := endpoint.get_job_result(site, store.digest))}
        is_closed = store.digest in self._closed_digests
        if (results or not is_closed) and (invited, results) != self._saved_results.get(store.digest):
            _save_responses(store, [cards[site] for site in invited], results)
            self._saved_results[store.digest] = invited, results
        return [(site, store.digest) for site in results if is_closed]


def _save_responses(
    store: OrchestratorStudyStore, sites: list[PartyCertificate], results: dict[str, JobResult]
) -> None:
    """Save and log the changed responses. A site without a result keeps its saved response."""
    previous = store.load_responses().by_site
    responses = {site.id: SiteResponse(status="not delivered") for site in sites} | previous
    responses |= {
        site.id: _parse_job_result(results[site.id], site, store.digest) for site in sites if site.id in results
    }
    if changed := {site: response.status for site, response in responses.items() if previous.get(site) != response}:
        store.log_event(SitesResponded(sites=changed))
        SiteResponses(by_site=responses).save(store.responses_path)


def _parse_job_result(result: JobResult, site: PartyCertificate, study: str) -> SiteResponse:
    receipt = None
    with suppress(ValueError):
        unverified = Receipt.model_validate_json(result.receipt or b"")
        receipt = unverified if unverified.verify_signer(site, study) else None
    if result.status == "rejected":
        verdict, _, reason = (result.reason or "").partition(":")
        if verdict not in ("denied", "revoked", "withdrawn"):
            verdict, reason = "denied", result.reason or ""
        return SiteResponse.model_validate({"status": verdict, "reason": reason.strip(), "receipt": receipt})
    if result.status == "pending":
        return SiteResponse(status="waiting")
    return SiteResponse(status="finished" if receipt else "approved", receipt=receipt)
