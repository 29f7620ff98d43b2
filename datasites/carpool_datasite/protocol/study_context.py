"""In-memory state of one study at a serving site."""

import secrets
from contextlib import AbstractContextManager
from typing import Unpack

from carpool_core.common.atomic_io import overwrite_sector
from carpool_core.secure_aggregation.epoch import EpochConfig, ParticipantParameters
from carpool_core.secure_aggregation.handshake import StepResult
from carpool_core.secure_aggregation.hazmat.ephemeral_keys import EphemeralKey
from carpool_core.secure_aggregation.membership import EpochMembership, ParticipantIdentity, ReplayCounters
from carpool_core.study.cohorts import CohortPlan
from carpool_core.study.spec import StudySpec
from carpool_core.transport.messages import Message, RefusalReason, RequestRefusedError, compute_digest, require
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_datasite.authorization import Authorization, ContextProvider, authorize
from carpool_datasite.data.shared_runtime import SharedRuntime
from carpool_datasite.home import SiteHome
from carpool_datasite.protocol.checkpoints import CheckpointStore
from carpool_datasite.protocol.runtime_cache import RuntimeCache
from carpool_datasite.protocol.single_use import SingleUseRecord
from carpool_datasite.protocol.validation_tracker import ValidationTracker
from carpool_datasite.study_store import SiteStudyStore
from carpool_policy.context import ActionFields, Use


class MessageDeferred(Exception):
    """Defer the current message until the worker has finished."""


class StudyContext:
    """A study's membership, counters and progress. Only this class's methods assign its attributes."""

    def __init__(self, site: SiteHome, store: SiteStudyStore, fork_server: ForkServerClient) -> None:
        self.site, self.store = site, store
        self.site_id, self.orchestrator_id = site.card.id, store.request.orchestrator
        self.runtimes = RuntimeCache(site, store, fork_server)
        self.checkpoints = CheckpointStore(store)
        self.membership = load_membership(store)
        self.counters = ReplayCounters.load_optional(store.counters_path) or ReplayCounters()
        self.progress = store.load_progress()
        self.validation = ValidationTracker(store)
        self.single_use = SingleUseRecord(store.single_use_path)
        self.renew_session_id()
        self._ephemeral_keys: dict[int, EphemeralKey] = {}
        self._opened_sums: dict[int, bytes] = {}  # ciphertext hash by round
        self._cohort_plan: CohortPlan | None = None

    @property
    def roster(self) -> tuple[str, ...]:
        """Party ids of the current epoch's members; empty before the first handshake."""
        return self.membership.terms.roster if self.membership else ()

    @property
    def epoch_digest(self) -> bytes | None:
        """The digest of the current epoch; None before the first handshake."""
        return compute_digest(self.membership.terms.epoch) if self.membership else None

    def get_epoch_config(self) -> EpochConfig:
        """Return the current epoch's configuration. Raise RequestRefusedError before the first handshake."""
        if self.membership is None:
            raise RequestRefusedError(RefusalReason.HANDSHAKE, "this site has not joined an epoch")
        return self.membership.terms

    def get_cohort_plan(self, spec: StudySpec) -> CohortPlan:
        """Return the cohorts that `spec` gives in the current epoch."""
        if self._cohort_plan is None:
            pool = self.get_epoch_config().pool
            assert pool  # an epoch that has secrets has a pool
            self._cohort_plan = CohortPlan(spec, pool)
        return self._cohort_plan

    def claim_ciphertext(self, round_number: int, ciphertext_hash: bytes) -> None:
        """Raise RequestRefusedError if another ciphertext of this round was opened: each verdict leaks the key."""
        is_only = self._opened_sums.setdefault(round_number, ciphertext_hash) == ciphertext_hash
        require(is_only, "another ciphertext of the round has already been opened")

    def authorize(
        self, use: Use = "study", provider: ContextProvider | None = None, **action: Unpack[ActionFields]
    ) -> AbstractContextManager[Authorization]:
        """Check the grant and the policy for this study; `roster` defaults to the current epoch's."""
        action.setdefault("roster", self.roster)
        return authorize(self.site, self.store, use, provider, **action)

    def build_identity(self, authorization: Authorization) -> ParticipantIdentity:
        """Return this site's keys, trusted cards and inherited release limits for the protocol."""
        site, base_digest = self.site, authorization.study.spec.start_from
        # A base study's release limits also apply to every model derived from it.
        inherited = load_membership(site.get_study_store(base_digest)) if base_digest else None
        cards = authorization.trusted_parties | {site.card.id: site.card}
        limits = inherited.terms.limits_by_site if inherited else {}
        return ParticipantIdentity(self.store.digest, site.card.id, site.keys, cards, self._ephemeral_keys, limits)

    def get_participant_parameters(self, authorization: Authorization, runtime: SharedRuntime) -> ParticipantParameters:
        """Return the sample count and policy limits that this site signs in a handshake."""
        policy = authorization.policy.pseudonymized
        return ParticipantParameters(
            samples=runtime.sample_count,
            smallest_cohort=policy.rounds.smallest_cohort,
            largest_share=policy.rounds.largest_share,
            release=policy.release,
        )

    def require_unchanged_parameters(self, authorization: Authorization, runtime: SharedRuntime) -> None:
        """Raise RequestRefusedError if the parameters differ from the signed ones, which peers enforce."""
        signed = self.membership.terms.parameters_by_site[self.site_id] if self.membership else None
        is_unchanged = signed == self.get_participant_parameters(authorization, runtime)
        require(is_unchanged, "the sample count or limits have changed since the handshake", RefusalReason.HANDSHAKE)

    def commit_step(self, authorization: Authorization, step: StepResult, **event_fields: object) -> Message:
        """Save the step's state, log its events with `event_fields`, and return the response to send."""
        if isinstance(step.state, EpochMembership) and step.state is not self.membership:
            self._save_membership(step.state)
        elif isinstance(step.state, ReplayCounters):
            step.state.save(self.store.counters_path)
            self.counters = step.state
        authorization.log_events(*(event.replace(**event_fields) for event in step.events))
        return step.response

    def _save_membership(self, membership: EpochMembership) -> None:
        membership.save(self.store.membership_path)
        self.membership, self._cohort_plan = membership, None

    def discard_epoch_secrets(self) -> None:
        """Drop the epoch secrets and the keys that would decrypt them again."""
        self._ephemeral_keys.clear()
        self.membership = self.membership and self.membership.without_secrets()

    def renew_session_id(self) -> None:
        """Change `session_id`, which tells the orchestrator that this site needs a handshake."""
        self.session_id = secrets.token_hex(8)

    def update_progress(self, **changes: object) -> None:
        """Apply `changes` in memory. The next `save_progress` writes them."""
        self.progress = self.progress.replace(**changes)

    def save_progress(self, *, durable: bool = True, **changes: object) -> None:
        """Apply `changes` and the current sum count, and write progress.json; `durable=False` skips fsync."""
        self.update_progress(sums=self.counters.sums, **changes)
        overwrite_sector(self.store.progress_path, self.progress.to_json(), durable=durable)

    async def release_resources(self) -> None:
        """Close the runtime and drop the cached checkpoints. Both are reloaded on demand."""
        self.checkpoints = CheckpointStore(self.store)
        await self.runtimes.close()


def load_membership(store: SiteStudyStore) -> EpochMembership | None:
    """Return the saved epoch membership, which has no secrets, or None before the first handshake."""
    membership = EpochMembership.load_optional(store.membership_path)
    if membership and membership.key:  # format version 1 stored the secrets
        (membership := membership.without_secrets()).save(store.membership_path)
    return membership
