"""An orchestrator's home directory: its studies, and the datasets that sites have published."""

import shutil
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

from carpool_core.common.atomic_io import write_atomic
from carpool_core.common.serialization import filter_loadable
from carpool_core.errors import CarpoolError
from carpool_core.forecasting.training.global_state import GlobalModelState
from carpool_core.identity.audit_events import StudySubmitted
from carpool_core.identity.home import PartyHome
from carpool_core.study.bundle import Study, find_study
from carpool_core.study.messages import get_initial_state_id
from carpool_orchestrator.models import DatasetCatalog, RunState, TuningTrial
from carpool_orchestrator.study_store import RUN_STATE_FILE, OrchestratorStudyStore


class OrchestratorHome(PartyHome):
    """A party home with the role "orchestrator"."""

    def __init__(self, root: Path) -> None:
        super().__init__(root, "orchestrator")
        self._catalog_path = self.root / "offerings.json"
        self._study_stores: dict[str, OrchestratorStudyStore] = {}

    def get_study_store(self, digest: str) -> OrchestratorStudyStore:
        """Return the cached store for `digest`, whether or not that study exists."""
        return self._study_stores.setdefault(digest, OrchestratorStudyStore(self, digest))

    def has_study(self, digest: str) -> bool:
        """Return whether the study was submitted and its files match `digest`."""
        exists = OrchestratorStudyStore(self, digest).run_state_path.exists()  # caches no store for an unknown digest
        return exists and bool(filter_loadable([self.get_study_store(digest)], lambda store: store.study))

    def list_study_stores(self) -> list[OrchestratorStudyStore]:
        """Return the stores of all studies with valid files, sorted by digest."""
        paths = sorted((self.root / "studies").glob(f"*/{RUN_STATE_FILE}"))
        return filter_loadable((self.get_study_store(path.parent.name) for path in paths), lambda store: store.study)

    def find_study_store(self, name_or_digest: str) -> OrchestratorStudyStore:
        """Resolve a digest prefix, or a name to its latest renewal. Raise CarpoolError unless that is one study."""
        stores = self.list_study_stores()
        if len(named := [store for store in stores if store.spec.name == name_or_digest]) > 1:
            stores = [store for store in stores if store not in named] + sort_by_submission(named)
        names = {store.digest: store.spec.name for store in stores}
        digest = find_study(name_or_digest, names, "carpool study list", lambda key: self.get_study_store(key).study)
        return self.get_study_store(digest)

    def load_catalog(self) -> DatasetCatalog:
        """Return the sites' dataset listings as of the last sync."""
        return DatasetCatalog.load_optional(self._catalog_path) or DatasetCatalog()

    def save_catalog(self, catalog: DatasetCatalog) -> None:
        """Save `catalog` if it changed, and delete the mock datasets that it no longer lists."""
        if catalog != (previous := self.load_catalog()):
            catalog.save(self._catalog_path)
            current_keys = {(entry.site, entry.dataset) for entry in catalog.datasets}
            for site, dataset in {(entry.site, entry.dataset) for entry in previous.datasets} - current_keys:
                shutil.rmtree(self.get_mock_directory(site, dataset), ignore_errors=True)

    def get_mock_directory(self, site: str, dataset: str) -> Path:
        """Return the directory of the mock of `dataset` that the site with id `site` published."""
        return self.root / "mocks" / site / dataset

    def submit_study(
        self, study: Study, weights: bytes | None, trials: tuple[TuningTrial, ...] = ()
    ) -> OrchestratorStudyStore:
        """Record a study; the process that holds the home's lock sends it to the sites. `trials` are inherited.

        Raise CarpoolError if it names another orchestrator or an untrusted site, has expired, or is closed.
        """
        spec, store = study.spec, self.get_study_store(study.digest)
        if spec.orchestrator != self.card.name:
            raise CarpoolError(
                f"study.toml names {spec.orchestrator} as its orchestrator, and this is {self.card.name}",
                "Correct `orchestrator` in study.toml",
            )
        trusted_names = {card.name for card in self.trusted.load_cards().values() if card.role == "site"}
        if spec.sites != "any" and (untrusted := sorted(set(spec.sites) - trusted_names)):
            raise CarpoolError(
                f"No site's card is trusted for {', '.join(untrusted)}", "Run `carpool trust CARD`, or edit `sites`"
            )
        if spec.expires < (now := datetime.now(UTC)).date():
            raise CarpoolError(f"The study expired on {spec.expires}", "Set a later `expires` in study.toml")
        if spec.start_from:
            parameter_count = self.get_study_store(spec.start_from).load_run_state().parameters
        else:
            parameter_count = GlobalModelState.from_weights(weights or b"").parameter_count if spec.has_model else 0
        with self.lock_decisions_and_notify():
            if not store.run_state_path.exists():
                store.log_event(StudySubmitted(name=spec.name))
                study.write(store.directory)
                if weights:
                    write_atomic(store.initial_weights_path, weights)
                state = get_initial_state_id(study.digest).hex()
                run = RunState(submitted=now, parameters=parameter_count, state=state, trials=trials)
                run.replace(last_listed_day=store.get_last_listed_day()).save(store.run_state_path)
            elif store.load_run_state().phase != "open":
                raise CarpoolError(
                    f"This very study, {store}, has been run or closed already",
                    "Change something in its directory, such as its name or seed, to make a new one",
                )
        return store


def sort_by_submission(stores: Iterable[OrchestratorStudyStore]) -> list[OrchestratorStudyStore]:
    """Return `stores`, oldest submission first."""
    return sorted(stores, key=lambda store: store.load_run_state().submitted)
