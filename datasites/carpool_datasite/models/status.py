"""The state of a site's models, from its files alone: no worker is started and nothing is logged."""

from typing import Literal

from carpool_core.common.serialization import Digest, FrozenModel, filter_loadable
from carpool_core.errors import CarpoolError
from carpool_datasite.authorization import build_grant_authorization
from carpool_datasite.home import SiteHome
from carpool_datasite.models.comparison import TOO_FEW_READINGS, find_incompatibility
from carpool_datasite.models.registry import (
    ModelRegistry,
    Outcome,
    get_dataset_name,
    is_revoked,
    is_trained,
    list_finalized_studies,
    load_registry,
    load_spec,
)
from carpool_datasite.models.results import load_results, load_test_mae
from carpool_datasite.models.scores import Comparison, LiveAccuracy, ModelScores, load_scores
from carpool_datasite.study_store import SiteStudyStore

type ModelState = Outcome | Literal["active", "previous", "waiting", "incompatible", "untrained", "building", "failed"]


class ModelInfo(FrozenModel):
    """One study's model. `detail` explains `state`; only an active model has `accuracy`."""

    study: str
    digest: Digest
    dataset: str
    is_default_dataset: bool
    active: bool
    state: ModelState
    detail: str
    unit: str
    interval_minutes: float
    horizon: int
    test_mae: float | None
    comparison: Comparison | None
    accuracy: LiveAccuracy | None


class ActiveModel(FrozenModel):
    """A dataset's active model, and the number of candidates that wait for a comparison with it."""

    dataset: str
    is_default_dataset: bool
    study: str
    digest: Digest
    waiting_count: int
    accuracy: LiveAccuracy | None


def list_active_models(site: SiteHome) -> list[ActiveModel]:
    """Return the active model of each dataset that has one, sorted by dataset."""
    models = list_models(site)
    return [
        ActiveModel(
            **{field: getattr(model, field) for field in ActiveModel.model_fields.keys() - {"waiting_count"}},
            waiting_count=sum(other.state == "waiting" for other in models if other.dataset == model.dataset),
        )
        for model in models
        if model.active
    ]


def list_models(site: SiteHome, dataset: str | None = None) -> list[ModelInfo]:
    """Return the models of `dataset` (default: any), sorted by dataset and then oldest first."""
    registry, scores = load_registry(site), load_scores(site)
    stores = filter_loadable(list_finalized_studies(site, dataset), load_results)
    return sorted((_build_info(site, store, registry, scores) for store in stores), key=lambda model: model.dataset)


def _build_info(site: SiteHome, store: SiteStudyStore, registry: ModelRegistry, scores: ModelScores) -> ModelInfo:
    data, dataset = load_spec(store).data, get_dataset_name(site, store)
    comparison, accuracy = scores.comparisons.get(store.digest), scores.accuracy.get(dataset)
    state, detail = _get_state(site, store, registry, comparison)
    return ModelInfo(
        study=store.request.name,
        digest=store.digest,
        dataset=dataset,
        is_default_dataset=dataset == registry.default_dataset,
        active=state == "active",
        state=state,
        detail=detail,
        unit=data.unit,
        interval_minutes=data.interval_minutes,
        horizon=data.horizon,
        test_mae=load_test_mae(store),
        comparison=comparison,
        accuracy=accuracy if state == "active" and accuracy and accuracy.digest == store.digest else None,
    )


def _get_state(
    site: SiteHome, store: SiteStudyStore, registry: ModelRegistry, comparison: Comparison | None
) -> tuple[ModelState, str]:
    history = registry.histories.get(get_dataset_name(site, store), ())
    detail = _describe_refusal(site, store) or _describe_comparison(site, comparison)
    if is_revoked(store):
        return "revoked", ""
    if store.digest in history:
        return "active" if store.digest == history[-1] else "previous", detail
    if not store.model_path.exists():
        return ("failed", failure) if (failure := load_results(store).failure) else ("building", detail)
    if outcome := registry.outcomes.get(store.digest):
        return outcome, detail
    if not is_trained(store):
        return "untrained", "no round was run, or every shared state diverged"
    if not history:  # its build ended after the registry was loaded
        return "waiting", detail
    active = site.get_study_store(history[-1])
    if incompatibility := find_incompatibility(store, active):
        return "incompatible", incompatibility
    refusal = _describe_refusal(site, store) or _describe_refusal(site, active)
    return "waiting", refusal or (comparison and comparison.waiting_reason) or TOO_FEW_READINGS


def _describe_comparison(site: SiteHome, comparison: Comparison | None) -> str:
    if not comparison or comparison.mae is None:
        return ""
    return f"MAE {comparison.mae:.3f} against {comparison.active_mae:.3f} for {site.get_study_store(comparison.active)}"


def _describe_refusal(site: SiteHome, store: SiteStudyStore) -> str:
    """Return why the policy forbids forecasts with the model, or "". Unlike `authorize`, it takes no lock."""
    try:
        granted = store.load_grant()
        authorization = granted and build_grant_authorization(site, store, granted, site.read_policy(), "forecast")
    except CarpoolError as error:
        return error.cause
    return (
        f"the policy forbids {store}: {violations[0]}"
        if authorization and (violations := authorization.violations)
        else ""
    )
