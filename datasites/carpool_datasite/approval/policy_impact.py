"""Preview the effects of a draft policy on a site's studies and readings."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from carpool_core.common.atomic_io import read_file
from carpool_core.common.text import format_list
from carpool_core.errors import CarpoolError
from carpool_core.study.toml_reader import MAX_TOML_BYTES
from carpool_datasite.approval import grant_check
from carpool_datasite.authorization import build_grant_authorization
from carpool_datasite.data.operations import get_retention_filter
from carpool_datasite.home import LoadedPolicy, SiteHome
from carpool_policy.agreements import AGREEMENTS, render_agreement
from carpool_policy.schema import Policy


@dataclass(frozen=True)
class PolicyImpact:
    """What would change if the site adopted a policy."""

    stopped_studies: dict[str, list[str]]  # reasons, by running study or "forecasts from STUDY"
    erased_count: int  # readings older than the retention period
    warnings: list[str]  # possible typos, and limits that a running study may reach


def load_policy_source(
    site: SiteHome, name_or_file: str, controller: str | None, legal_basis: str | None = None
) -> bytes:
    """Return the TOML of a named agreement, filled in for `site`, or of a policy file.

    An agreement keeps the present policy's controller and legal basis unless they are given.
    Raise CarpoolError if `name_or_file` is neither, or if `controller` is given with a file.
    """
    if name_or_file in AGREEMENTS:
        cards = site.trusted.load_cards().values()
        partners = {
            f"{role}s": sorted(card.name for card in cards if card.role == role) for role in ("orchestrator", "site")
        }
        with suppress(CarpoolError):  # there may be no readable policy
            terms = site.read_policy().original.terms
            controller, legal_basis = controller or terms.controller, legal_basis or terms.legal_basis
        overrides = {"terms.legal_basis": legal_basis} if legal_basis else {}
        return render_agreement(name_or_file, controller or site.card.name, partners, overrides)
    if not Path(name_or_file).is_file():
        raise CarpoolError(
            f"{name_or_file!r} is neither an agreement nor a file", f"Choose from {', '.join(AGREEMENTS)}"
        )
    if controller:
        raise CarpoolError("--controller fills in an agreement, not a file", "Write `controller` in the file")
    return read_file(Path(name_or_file), MAX_TOML_BYTES)


def compute_policy_impact(site: SiteHome, policy: LoadedPolicy) -> PolicyImpact:
    """Evaluate `policy` against the running studies, the models and the stored readings, without changing the site."""
    stopped_studies, warnings = {}, _find_unmatched_names(site, policy) + find_refusals_of_everyone(policy.original)
    for store in site.list_study_stores():
        if not (granted := store.load_grant()):
            continue
        if store.get_status() == "approved":
            authorization = build_grant_authorization(site, store, granted, policy, "study")
            if reasons := grant_check.list_training_blockers(authorization, store):
                stopped_studies[str(store)] = reasons
            else:
                warnings += grant_check.list_training_risks(authorization, store)
        progress = store.load_progress()
        if progress.final_state or progress.finalized_state:  # the model may not be built yet
            authorization = build_grant_authorization(site, store, granted, policy, "forecast")
            if reasons := grant_check.list_data_blockers(authorization):
                stopped_studies[f"forecasts from {store}"] = reasons
    erasure_filter = get_retention_filter(policy)
    erased_count = site.store.preview_erasure(erasure_filter).reading_count if erasure_filter else 0
    return PolicyImpact(stopped_studies, erased_count, warnings)


def find_refusals_of_everyone(policy: Policy) -> list[str]:
    """Return a sentence for each empty list that makes `policy` refuse every study."""
    lists = {
        "terms.purposes": policy.terms.purposes,
        "partners.orchestrators": policy.partners.orchestrators,
        "partners.sites": policy.partners.sites,
        "data.datasets": policy.data.datasets,
        "data.sensors": policy.data.sensors,
    }
    return [f"{key} is empty, so no study can run here" for key, names in lists.items() if not names]


def _find_unmatched_names(site: SiteHome, policy: LoadedPolicy) -> list[str]:
    partners, data = policy.original.partners, policy.original.data
    trusted_names = {card.name for card in site.trusted.load_cards().values()} | {site.card.name}
    datasets = {dataset.name for dataset in site.store.list_datasets()}
    sensors = {sensor for name in datasets for sensor in site.store.get_sensor_ids(name)}
    name_lists = [
        ("partners.orchestrators", partners.orchestrators, trusted_names, "pinned"),
        ("partners.sites", partners.sites, trusted_names, "pinned"),
        ("data.datasets", data.datasets, datasets, "stored"),
        ("data.sensors", data.sensors, sensors, "stored"),
        ("data.except_sensors", data.except_sensors, sensors, "stored"),
    ]
    return [
        f"{key} names {format_list(unmatched, limit=5)}: not {kind} here"
        for key, names, valid_names, kind in name_lists
        if not isinstance(names, str) and (unmatched := sorted(set(names) - valid_names))
    ]
