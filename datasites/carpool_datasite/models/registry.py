"""Which model is active for each dataset (models.json), and the rules that need no readings."""

from collections.abc import Iterable
from datetime import date
from pathlib import Path
from typing import Literal, Self

from carpool_core.common.serialization import Digest, FrozenModel, filter_loadable
from carpool_core.errors import CarpoolError
from carpool_core.identity.audit_events import ModelChange
from carpool_core.study.spec import StudySpec
from carpool_datasite.home import SiteHome
from carpool_datasite.models.results import load_results
from carpool_datasite.study_store import SiteStudyStore

type Outcome = Literal["not better", "rolled back", "superseded", "revoked"]

_spec_cache: dict[str, StudySpec] = {}  # by study digest, which covers the spec


class NoModelError(CarpoolError):
    """The study has no model, or the dataset has no active one."""


class ModelRegistry(FrozenModel):
    """A site's active models. A model that is in neither `histories` nor `outcomes` is a candidate."""

    version: Literal[1] = 1
    default_dataset: str | None = None
    histories: dict[str, tuple[Digest, ...]] = {}  # by dataset: a stack with the active model last
    outcomes: dict[Digest, Outcome] = {}  # models that only the owner can activate
    unlogged_changes: tuple[ModelChange, ...] = ()
    reviewed_on: date | None = None
    reviewed_study_count: int = 0  # closed studies at the owner's last use

    def get_active(self, dataset: str | None) -> str | None:
        """Return the digest of the study whose model is active for `dataset`, or None."""
        return next(reversed(self.histories.get(dataset or "", ())), None)

    def is_candidate(self, digest: str) -> bool:
        """Return whether the model of the study `digest` has been neither activated nor set aside."""
        return digest not in self.outcomes and not any(digest in history for history in self.histories.values())

    def with_history(self, dataset: str, history: Iterable[str], cause: str | None = None) -> Self:
        """Return a copy with a new `history`. With `cause`, a change of the active model is queued for the log."""
        history = tuple(history)
        registry = self.replace(
            default_dataset=self.default_dataset or dataset,
            histories=self.histories | {dataset: history},
            outcomes={digest: outcome for digest, outcome in self.outcomes.items() if digest not in history},
        )
        if cause and (active := registry.get_active(dataset)) != self.get_active(dataset):
            change = ModelChange(dataset=dataset, study=active, cause=cause)
            return registry.replace(unlogged_changes=(*self.unlogged_changes, change))
        return registry

    def with_active(self, dataset: str, digest: str, cause: str | None = None) -> Self:
        """Return a copy in which `digest` is at the top of the history of `dataset`."""
        earlier = (other for other in self.histories.get(dataset, ()) if other != digest)
        return self.with_history(dataset, (*earlier, digest), cause)

    def with_outcome(self, digests: Iterable[str], outcome: Outcome) -> Self:
        """Return a copy in which each of `digests` has `outcome`."""
        return self.replace(outcomes=self.outcomes | dict.fromkeys(digests, outcome))


def load_registry(site: SiteHome) -> ModelRegistry:
    """Return the stored registry, with revoked models removed and each dataset's first model activated."""
    stores = list_studies_with_models(site)
    registry = ModelRegistry.load_optional(get_registry_path(site)) or _migrate_released_models(site, stores)
    revoked = {store.digest for store in stores if is_revoked(store)}
    for dataset, history in registry.histories.items():
        if removed := revoked.intersection(history):
            remaining = [digest for digest in history if digest not in removed]
            registry = registry.with_history(dataset, remaining, "revocation").with_outcome(removed, "revoked")
    for store in list_candidates(registry, stores):
        if not registry.get_active(dataset := get_dataset_name(site, store)):
            registry = registry.with_active(dataset, store.digest, "first model")
    return registry


def save_registry(site: SiteHome, registry: ModelRegistry) -> None:
    """Store `registry` if it changed. The caller must hold the decision lock, from before it was loaded."""
    if registry != ModelRegistry.load_optional(get_registry_path(site)):
        registry.save(get_registry_path(site))


def get_registry_path(site: SiteHome) -> Path:
    """Return the file that stores the registry."""
    return site.root / "models.json"


def _migrate_released_models(site: SiteHome, stores: list[SiteStudyStore]) -> ModelRegistry:
    """Activate the newest model of each dataset among those of format version 1, which have no results.json."""
    registry = ModelRegistry()
    for store in stores:
        if not store.results_path.exists():
            dataset = get_dataset_name(site, store)
            registry = registry.with_active(dataset, store.digest).replace(default_dataset=dataset)
    changes = (
        ModelChange(dataset=dataset, study=history[-1], cause="upgrade")
        for dataset, history in registry.histories.items()
    )
    return registry.replace(unlogged_changes=tuple(changes))


def list_finalized_studies(site: SiteHome, dataset: str | None = None) -> list[SiteStudyStore]:
    """Return the studies of `dataset` (default: any) that have a final state or a model, oldest first."""
    stores = [
        store
        for store in site.list_study_stores()
        if store.model_path.exists() or store.load_progress().finalized_state
    ]
    return [store for store in filter_loadable(stores, load_spec) if dataset in (None, get_dataset_name(site, store))]


def list_studies_with_models(site: SiteHome, dataset: str | None = None) -> list[SiteStudyStore]:
    """Return the studies of `dataset` (default: any) that have a model, oldest first, including revoked ones."""
    return [store for store in list_finalized_studies(site, dataset) if store.model_path.exists()]


def list_candidates(registry: ModelRegistry, stores: list[SiteStudyStore]) -> list[SiteStudyStore]:
    """Return the `stores` whose model may still become active by itself."""
    undecided = [store for store in stores if registry.is_candidate(store.digest) and not is_revoked(store)]
    return [store for store in filter_loadable(undecided, load_results) if is_trained(store)]


def is_revoked(store: SiteStudyStore) -> bool:
    """Return whether the study's grant has ended."""
    return store.get_status() not in ("approved", "finished")


def is_trained(store: SiteStudyStore) -> bool:
    """Return False if the model is only fine-tuned from initial weights: no round ran, or every state diverged."""
    sources = (load_results(store).source or "").split("+")
    has_shared_training = bool(store.load_progress().rounds or load_spec(store).start_from)
    return "local" in sources or (has_shared_training and sources != ["untrained"])


def load_spec(store: SiteStudyStore) -> StudySpec:
    """Return the study's spec, even after a revocation. Raise CarpoolError if its files are damaged."""
    if store.digest not in _spec_cache:
        grant = decision.grant if (decision := store.load_decision()) else None
        _spec_cache[store.digest] = (store.load_granted_study(grant) if grant else store.load_submitted_study()).spec
    return _spec_cache[store.digest]


def get_dataset_name(site: SiteHome, store: SiteStudyStore) -> str:
    """Return the name of the study's dataset at `site`."""
    return load_spec(store).data.get_dataset_name(site.card.name)


def require_model(site: SiteHome, store: SiteStudyStore) -> SiteStudyStore:
    """Return `store`; raise NoModelError if it has no model."""
    if not store.model_path.exists():
        cause, failure = f"{store} has left no model at {site.card.name}", load_results(store).failure
        raise NoModelError(f"{cause}: {failure.rstrip('.')}" if failure else cause, "See `carpool site results`")
    return store
