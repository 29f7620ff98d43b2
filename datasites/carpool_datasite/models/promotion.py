"""The owner's changes of an active model."""

from typing import Literal

from carpool_core.common.text import format_list
from carpool_core.errors import CarpoolError
from carpool_core.identity.audit_events import Attribution, ModelActivated
from carpool_datasite.authorization import Authorization, authorize
from carpool_datasite.home import SiteHome
from carpool_datasite.inference.model_lookup import translate_refusals
from carpool_datasite.models.builder import wait_for_model
from carpool_datasite.models.registry import (
    ModelRegistry,
    get_dataset_name,
    list_finalized_studies,
    load_registry,
    require_model,
    save_registry,
)
from carpool_datasite.models.review_log import append_review
from carpool_datasite.study_store import SiteStudyStore


async def promote_model(
    site: SiteHome, study: str, attribution: Attribution, make_default: bool = False
) -> SiteStudyStore:
    """Activate the model of `study`, after any pending build. `make_default` makes its dataset the default one.

    Raise CarpoolError if it has no model, or the grant or the policy forbids its use.
    """
    store = site.find_study_store(study)
    await wait_for_model(site, store)
    dataset = get_dataset_name(site, require_model(site, store))
    with translate_refusals(store), authorize(site, store, "forecast") as authorization:
        registry = append_review(site, load_registry(site))
        changed = registry.with_active(dataset, store.digest)
        changed = changed.replace(default_dataset=dataset) if make_default else changed
        _commit_change(authorization, "promote", dataset, registry.get_active(dataset), changed, attribution)
    return store


def roll_back_model(site: SiteHome, dataset: str | None, attribution: Attribution) -> SiteStudyStore:
    """Activate the model that preceded the active one of `dataset`, which may be None if only one has a model.

    Raise CarpoolError if there is no such model, or the policy forbids its use.
    """
    registry = load_registry(site)
    datasets = [name for name, history in registry.histories.items() if history]
    if dataset is None and len(datasets) > 1:
        raise CarpoolError(f"{format_list(datasets)} each have an active model", "Choose one with --dataset")
    dataset = dataset or next(iter(datasets), "")
    if len(history := registry.histories.get(dataset, ())) < 2:
        cause = f"No model was active before {site.get_study_store(history[0])}" if history else "No model is active"
        raise CarpoolError(f"{cause} for {dataset!r}" if dataset else cause, "See `carpool site models`")
    store = require_model(site, site.get_study_store(history[-2]))
    with translate_refusals(store), authorize(site, store, "forecast") as authorization:
        if (registry := load_registry(site)).histories.get(dataset) != history:
            raise CarpoolError(f"The active model of {dataset} has just changed", "See `carpool site models`")
        registry = append_review(site, registry)
        changed = registry.with_history(dataset, history[:-1]).with_outcome(history[-1:], "rolled back")
        _commit_change(authorization, "rollback", dataset, history[-1], changed, attribution)
    return store


def _commit_change(
    authorization: Authorization,
    action: Literal["promote", "rollback"],
    dataset: str,
    previous: str | None,
    registry: ModelRegistry,
    attribution: Attribution,
) -> None:
    """Log and store `registry`, in which no study that has already ended can then take over by itself."""
    site, is_default = authorization.site, registry.default_dataset == dataset
    digests = [store.digest for store in list_finalized_studies(site, dataset) if registry.is_candidate(store.digest)]
    authorization.log_events(
        ModelActivated(
            dataset=dataset, action=action, previous=previous, is_default_dataset=is_default, attribution=attribution
        )
    )
    save_registry(site, registry.with_outcome(digests, "superseded"))
