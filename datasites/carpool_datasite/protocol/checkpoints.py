"""A site's checkpoints of the shared model: initial, previous and latest."""

import os
from dataclasses import dataclass
from functools import cached_property

from carpool_core.common.atomic_io import has_content, write_atomic
from carpool_core.errors import CarpoolError
from carpool_core.forecasting.training.global_state import GlobalModelState
from carpool_core.study.bundle import Study, compute_sha256
from carpool_core.study.messages import StateResponse, get_initial_state_id
from carpool_core.study.templates import is_current_template, migrate_weights
from carpool_core.transport.messages import RefusalReason, RequestRefusedError, require
from carpool_datasite.study_store import SiteStudyStore


@dataclass(frozen=True)
class Checkpoint:
    """A global model state and the round that produced it."""

    round: int  # 0 for the initial state
    state: GlobalModelState


class CheckpointStore:
    """One study's checkpoints and site-local parameters, on disk and cached in memory."""

    def __init__(self, store: SiteStudyStore) -> None:
        self._directory = store.checkpoint_directory
        self._initial_path = self._directory / "start"
        self._local_path = store.local_parameters_path
        self._initial: Checkpoint | None = None

    @cached_property
    def _trained(self) -> list[Checkpoint]:
        checkpoints = []
        for path in sorted(self._directory.glob("round-*")):
            try:
                state = GlobalModelState.from_bytes(path.read_bytes())
            except CarpoolError:
                continue  # a corrupt state can be fetched from a peer
            _, round_number, digest = path.name.split("-")
            if state.digest.hex() == digest:
                checkpoints.append(Checkpoint(int(round_number), state))
        return checkpoints

    @property
    def latest(self) -> Checkpoint | None:
        """The checkpoint with the highest round, or None before the first update."""
        return self._trained[-1] if self._trained else None

    def find_checkpoint(self, study: Study, state_id: bytes) -> Checkpoint | None:
        """Return the initial or trained checkpoint with `state_id`, or None."""
        if state_id != get_initial_state_id(study.digest):
            return self.find_trained(state_id)
        if self._initial is None and self._initial_path.exists():
            self._initial = _build_initial_checkpoint(study, self._initial_path.read_bytes())
        return self._initial

    def find_trained(self, digest: bytes) -> Checkpoint | None:
        """Return the checkpoint with `digest`, ignoring the initial one, or None."""
        return next((checkpoint for checkpoint in self._trained if checkpoint.state.digest == digest), None)

    def export_state(self, study: Study, state_id: bytes) -> StateResponse | None:
        """Serialize the state for another party, or return None if it is not stored."""
        if (checkpoint := self.find_checkpoint(study, state_id)) is None:
            return None
        content = checkpoint.state.to_bytes() if checkpoint.round else self._initial_path.read_bytes()
        return StateResponse(round=checkpoint.round, content=content)

    def import_state(self, study: Study, state_id: bytes, response: StateResponse) -> Checkpoint:
        """Store a state from another party. Raise RequestRefusedError unless it matches `state_id`."""
        if state_id == get_initial_state_id(study.digest):
            if (initial := _build_initial_checkpoint(study, response.content)) is None:
                raise RequestRefusedError(RefusalReason.PROTOCOL, "the initial weights do not match start_digest")
            write_atomic(self._initial_path, response.content)
            self._initial = initial
            return initial
        try:
            checkpoint = Checkpoint(response.round, GlobalModelState.from_bytes(response.content))
        except CarpoolError as error:
            raise RequestRefusedError(RefusalReason.PROTOCOL, error.cause) from None
        require(checkpoint.state.digest == state_id, "the digest of the received state differs from state_id")
        self.add_checkpoint(checkpoint, self.latest)
        return checkpoint

    def add_checkpoint(self, new: Checkpoint, previous: Checkpoint | None) -> None:
        """Save `new` and delete other trained checkpoints, except `previous`: peers may never get `new`.

        Raise RequestRefusedError unless `new.round` is higher than the latest round.
        """
        latest_round = self.latest.round if self.latest else 0
        require(new.round > latest_round, "the state's round is not after the latest checkpoint's")
        self._trained[:] = [previous, new] if previous and previous.round else [new]
        names = [f"round-{checkpoint.round:020}-{checkpoint.state.digest.hex()}" for checkpoint in self._trained]
        write_atomic(self._directory / names[-1], new.state.to_bytes())
        for name in os.listdir(self._directory):  # noqa: PTH208
            if name.startswith("round-") and name not in names:
                (self._directory / name).unlink()

    def load_local_parameters(self, checkpoint: Checkpoint) -> bytes | None:
        """Return the site-local parameters, or None if none are saved or `checkpoint` is the initial one."""
        return self._local_path.read_bytes() if checkpoint.round and self._local_path.exists() else None

    def save_local_parameters(self, content: bytes) -> None:
        """Write the site-local parameters, unless they are unchanged."""
        if not has_content(self._local_path, content):
            write_atomic(self._local_path, content)


def _build_initial_checkpoint(study: Study, content: bytes) -> Checkpoint | None:
    """Return the round-0 checkpoint, or None unless `content`, as stored, matches `study.start_digest`."""
    try:
        base_state = GlobalModelState.from_bytes(content) if study.spec.start_from else None
        if (base_state.digest.hex() if base_state else compute_sha256(content)) != study.start_digest:
            return None
        weights = base_state.serialize_final_weights() if base_state else content
        if is_current_template(study.code_file):
            weights = migrate_weights(weights)
        return Checkpoint(0, GlobalModelState.from_weights(weights))
    except CarpoolError:
        return None
