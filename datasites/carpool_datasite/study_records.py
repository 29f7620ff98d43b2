"""A site's studies as records, with the keys of `site requests --json` and `site results --json`."""

from typing import Any

from carpool_core.identity.party_names import find_party_name
from carpool_datasite.home import SiteHome
from carpool_datasite.study_store import SiteStudyStore


def list_request_stores(site: SiteHome, *, include_answered: bool) -> list[SiteStudyStore]:
    """Return the studies that wait for a decision, or all with `include_answered`, oldest first."""
    return [store for store in site.list_study_stores() if include_answered or store.get_status() == "waiting"]


def build_request_record(site: SiteHome, store: SiteStudyStore) -> dict[str, Any]:
    """Return the record of one request."""
    return {
        "digest": store.digest,
        "name": store.request.name,
        "orchestrator": find_party_name(site, store.request.orchestrator),
        "received": store.request.received.isoformat(timespec="seconds"),
        "status": store.get_status(),
    } | get_attribution_fields(store)


def get_attribution_fields(store: SiteStudyStore) -> dict[str, str | None]:
    """Return the keys for who made the latest decision. They are None if no person is recorded."""
    attribution = decision.attribution if (decision := store.load_decision()) else None
    return attribution.model_dump() if attribution else dict.fromkeys(("user", "by", "comment"))


def list_result_stores(site: SiteHome, study: str | None) -> list[SiteStudyStore]:
    """Return the study with the name or digest prefix `study`, or else every study that was granted."""
    if study:
        return [site.find_study_store(study)]
    return [store for store in site.list_study_stores() if (decision := store.load_decision()) and decision.grant]


def build_results_record(store: SiteStudyStore) -> dict[str, object]:
    """Return the record of one study's results."""
    from carpool_datasite.models.results import load_results, load_test_errors

    results = load_results(store)
    progress = store.load_progress().replace(test=load_test_errors(store))
    return (
        {"digest": store.digest, "name": store.request.name, "status": store.get_status()}
        | progress.model_dump(mode="json", exclude={"version"})
        | {"model_source": results.source, "model_failure": results.failure}
        | {"worker_output": store.worker_output_path.read_text() if store.worker_output_path.exists() else None}
    )


def find_data_problem(site: SiteHome, store: SiteStudyStore) -> str | None:
    """Return why the study cannot run on the site's present readings, or None."""
    from carpool_datasite.approval.data_offer import get_data_offer
    from carpool_datasite.approval.request_check import build_request_authorization

    return get_data_offer(build_request_authorization(site, store, site.read_policy())).problem
