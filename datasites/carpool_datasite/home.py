"""A site's home directory: reading store, active policy and study requests."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from carpool_core.common.atomic_io import has_content, read_file, write_atomic
from carpool_core.common.serialization import filter_loadable, to_canonical_json
from carpool_core.errors import CarpoolError
from carpool_core.identity.audit_events import PolicyAdopted
from carpool_core.identity.home import PartyHome
from carpool_core.study.bundle import compute_sha256, find_study
from carpool_core.study.toml_reader import MAX_TOML_BYTES
from carpool_core.timeseries.storage.store import ReadingStore
from carpool_datasite.study_store import SiteStudyStore
from carpool_policy.schema import Policy, parse_policy


@dataclass(frozen=True)
class LoadedPolicy:
    """A policy as parsed, with pseudonymized sensor ids, and as canonical JSON for the audit log."""

    original: Policy
    pseudonymized: Policy  # the form that is evaluated
    serialized: bytes

    @cached_property
    def digest(self) -> str:
        return compute_sha256(self.serialized)


class SiteHome(PartyHome):
    """A party home with the role "site"."""

    def __init__(self, root: Path) -> None:
        super().__init__(root, "site")
        self.policy_path = self.root / "policy.toml"
        self._policy_digest_path = self.root / "policy.sha256"
        self._policy_cache: tuple[bytes, LoadedPolicy] | None = None
        self._study_stores: dict[str, SiteStudyStore] = {}

    @cached_property
    def store(self) -> ReadingStore:
        return ReadingStore(self.root / "readings.sqlite")

    def parse_policy(self, content: bytes, name: str) -> LoadedPolicy:
        """Parse `content` without activating it. `name` identifies the source in validation errors."""
        original = parse_policy(content, name)
        pseudonymized = original.pseudonymize_sensors(self.keys.pseudonymize)
        return LoadedPolicy(original, pseudonymized, to_canonical_json(pseudonymized.model_dump(mode="json")))

    def read_policy(self) -> LoadedPolicy:
        """Return the policy now on disk. Raise CarpoolError if it is missing or invalid: nothing is allowed."""
        if (cached := self._policy_cache) and has_content(self.policy_path, cached[0]):
            return cached[1]
        if not self.policy_path.exists():
            raise CarpoolError(
                f"{self.card.name} has no policy, so it allows nothing",
                "Start from an agreement with `carpool site policy --use city-consortium`",
            )
        content = read_file(self.policy_path, MAX_TOML_BYTES)
        self._policy_cache = cached = content, self.parse_policy(content, str(self.policy_path))
        return cached[1]

    def get_active_policy(self) -> LoadedPolicy:
        """Return the policy, logging it first if it is new. The caller must hold the decision lock."""
        policy = self.read_policy()
        self._log_policy(policy)
        return policy

    def set_policy(self, content: bytes, name: str) -> LoadedPolicy:
        """Validate, log and activate the policy in `content`."""
        policy = self.parse_policy(content, name)
        with self.lock_decisions_and_notify():
            self._log_policy(policy)
            write_atomic(self.policy_path, content)
        return policy

    def _log_policy(self, policy: LoadedPolicy) -> None:
        if not has_content(digest_path := self._policy_digest_path, policy.digest.encode()):
            digest_path.unlink(missing_ok=True)  # a crash here only logs the policy twice
            self.log.append(PolicyAdopted(policy=self.blobs.put(policy.serialized)))
            write_atomic(digest_path, policy.digest.encode())

    def get_study_store(self, digest: str) -> SiteStudyStore:
        """Return the cached store for `digest`, whether or not that study exists."""
        return self._study_stores.get(digest) or self._study_stores.setdefault(digest, SiteStudyStore(self, digest))

    def get_seed_check_path(self, digest: str) -> Path:
        """Return the file that caches whether the initial weights of the study `digest` come from its seed."""
        return self.root / "seed-checks" / f"{digest}.json"

    def has_study(self, digest: str) -> bool:
        """Return whether `digest` was requested here, without caching a store for an unknown digest."""
        return SiteStudyStore(self, digest).exists

    def list_all_study_stores(self) -> list[SiteStudyStore]:
        """Return a store for every study directory, even one whose files cannot be loaded."""
        return [self.get_study_store(path.name) for path in self.root.glob("studies/*")]

    def list_study_stores(self) -> list[SiteStudyStore]:
        """Return the stores whose files can be loaded, oldest request first."""
        stores = [store for store in self.list_all_study_stores() if store.exists]
        loadable = filter_loadable(stores, lambda store: (store.request, store.get_status(), store.load_progress()))
        return sorted(loadable, key=lambda store: store.request.received)

    def find_study_store(self, name_or_digest: str) -> SiteStudyStore:
        """Resolve a study name or digest prefix. Raise CarpoolError unless it identifies one study."""
        names = {store.digest: store.request.name for store in self.list_study_stores()}
        digest = find_study(
            name_or_digest,
            names,
            "carpool site requests --all",
            lambda digest: self.get_study_store(digest).load_submitted_study(),
        )
        return self.get_study_store(digest)
