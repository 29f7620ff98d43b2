"""Finding a model state, requesting a missing one, and serving one to another member."""

from collections.abc import Sequence

from carpool_core.identity.audit_events import StateReceived, StateReused, StateSent
from carpool_core.secure_aggregation.hazmat.ephemeral_keys import EphemeralKey, encrypt_to_key
from carpool_core.study.bundle import Study
from carpool_core.study.messages import StateRequest, StateResponse, get_initial_state_id
from carpool_core.transport.messages import require
from carpool_datasite.protocol.checkpoint_pruning import is_state_prunable
from carpool_datasite.protocol.checkpoints import Checkpoint, CheckpointStore
from carpool_datasite.protocol.study_context import MessageDeferred, StudyContext

_REQUEST_FANOUT = 2


class StateMissing(MessageDeferred):
    """Defer the current message until `state_id` has been fetched from one of `source_ids`."""

    def __init__(self, state_id: bytes, source_ids: Sequence[str]) -> None:
        self.state_id, self.source_ids = state_id, source_ids


def get_checkpoint(context: StudyContext, study: Study, state_id: bytes, source_ids: Sequence[str]) -> Checkpoint:
    """Return the checkpoint for `state_id`, or raise StateMissing with the parties that may have it."""
    require(study.spec.has_model, "a statistics study has no model state")
    site = context.site
    if checkpoint := context.checkpoints.find_checkpoint(study, state_id):
        return checkpoint
    if state_id == get_initial_state_id(study.digest):
        if study.spec.start_from is None:
            raise StateMissing(state_id, [context.orchestrator_id])
        base = site.get_study_store(study.spec.start_from)
        granted = None if is_state_prunable(base, study.start_digest) else base.load_grant()
        if granted and (state := CheckpointStore(base).export_state(granted[1], bytes.fromhex(study.start_digest))):
            site.log.append(StateReused(earlier=base.digest, state=study.start_digest), study.digest)
            return context.checkpoints.import_state(study, state_id, state)
    peers = dict.fromkeys([*source_ids, *context.roster])
    raise StateMissing(state_id, [peer for peer in peers if peer != site.card.id])


def handle_state_request(context: StudyContext, peer: str, request: StateRequest) -> StateResponse | None:
    """Return the requested state, or None if it is missing or `peer` is not in the current epoch.

    A current member could have computed the state itself, so it learns nothing new.
    """
    if peer not in context.roster or request.epoch != context.epoch_digest:
        return None
    # The other states are pruned once the site's own model is built, and no peer may learn when that is.
    if context.store.receipt_path.exists() and request.state.hex() != context.progress.finalized_state:
        return None
    with context.authorize("handover", roster=(peer,)) as authorization:
        if response := context.checkpoints.export_state(authorization.study, request.state):
            authorization.log_events(StateSent(recipient=peer, state=request.state.hex()))
    try:
        return response and response.replace(
            content=encrypt_to_key(request.ephemeral_key, request.state, response.content)
        )
    except ValueError:  # a degenerate key
        return None


class StateFetcher:
    """Tracks the one state that a session is waiting for."""

    def __init__(self, context: StudyContext) -> None:
        self._context = context
        self.state_id: bytes | None = None
        self._request_count = self._poll_count = 0
        self._key = EphemeralKey()

    def build_requests(self, missing: StateMissing) -> dict[str, StateRequest]:
        """Return the requests for `missing`, by recipient. Each call rotates through its sources."""
        self.state_id, sources, start = missing.state_id, missing.source_ids, self._request_count
        self._request_count += min(len(sources), _REQUEST_FANOUT)
        request = StateRequest(
            state=missing.state_id, epoch=self._context.epoch_digest, ephemeral_key=self._key.public_key
        )
        return {sources[index % len(sources)]: request for index in range(start, self._request_count)}

    def poll_timeout(self) -> bool:
        """Count one poll. Abandon the request and return True after 1, 2, 4, ... polls without a response."""
        self._poll_count = self._poll_count + 1 if self.state_id else 0
        if has_expired := self._poll_count.bit_count() == 1:
            self.state_id = None
        return has_expired

    def handle_response(self, sender: str, response: StateResponse, max_round: int) -> bool:
        """Verify and store the awaited state, and return whether one was awaited.

        The orchestrator may send only the initial state. `max_round` is the latest round known to have begun.
        """
        context, state_id = self._context, self.state_id
        if not state_id or context.checkpoints.find_trained(state_id):
            return False
        require(response.round <= max_round, "the round of a received state has not begun")
        is_initial = sender == context.orchestrator_id and state_id == get_initial_state_id(context.store.digest)
        require(is_initial or sender in context.roster, "the sender of a state is not on the roster")
        if not is_initial:  # the initial weights are no secret from the orchestrator, so they are not encrypted again
            if (content := self._key.decrypt(state_id, response.content)) is None:
                return False  # the response to an earlier request
            response = response.replace(content=content)
        with context.authorize("handover", roster=() if is_initial else (sender,)) as authorization:
            authorization.log_events(StateReceived(sender=sender, state=state_id.hex()))
            context.checkpoints.import_state(authorization.study, state_id, response)
        self.discard_key()
        return True

    def discard_key(self) -> None:
        """Stop waiting for a state, and replace the key that would decrypt a recorded response."""
        self.state_id, self._key = None, EphemeralKey()
