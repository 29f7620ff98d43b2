"""Study lifecycle messages outside secure aggregation. Each request is followed by its response."""

from typing import Annotated

from pydantic import Field

from carpool_core.common.serialization import FrozenModel, Key
from carpool_core.secure_aggregation.epoch import Roster
from carpool_core.secure_aggregation.messages import QuorumCertificate, ShareKeysRequest, ShareKeysResponse
from carpool_core.transport.messages import MAX_LARGE_MESSAGE_BYTES, Message, UInt63

type FiniteFloat = Annotated[float, Field(allow_inf_nan=False)]


class ReadinessRequest(Message, kind=30):
    """Asks whether a site can take part in the study."""


class ReadinessResponse(Message, kind=31):
    """Reports that a site is ready. An unsolicited one has `round` 0."""

    config_fingerprint: Annotated[str, Field(max_length=32)]  # changes with the site's policy or trusted cards
    # For an orchestrator that was restored from a backup:
    last_round: UInt63 = 0
    last_draw: UInt63 = 0
    latest_state: tuple[UInt63, Key] | None = None  # the number of applied rounds, and the state's digest


class StateRequest(Message, kind=32):
    """Requests the initial weights from the orchestrator, or a later model state from a peer."""

    state: Key
    epoch: Key | None = None  # the epoch that the requester has joined, so it has every member's limits
    ephemeral_key: Key  # a peer encrypts the state to it, so that no stored key decrypts the response


class StateResponse(Message, kind=33, max_bytes=MAX_LARGE_MESSAGE_BYTES):
    """The serialized weights or model state that a StateRequest named."""

    content: bytes


class NextRound(FrozenModel):
    """A ShareKeysRequest that is sent before its starting state, the result of the present sum, is known."""

    cohort: Roster
    query: bytes
    min_threshold: UInt63

    def build_request(self, present: ShareKeysRequest, state: bytes) -> ShareKeysRequest:
        """Return the request of the round that follows `present` and starts from `state`."""
        return ShareKeysRequest(round=present.round + 1, epoch=present.epoch, state=state, **dict(self))


class AggregateNotification(Message, kind=34, max_bytes=MAX_LARGE_MESSAGE_BYTES, transient=True):
    """Announces the encrypted sum, which is in `content` or else in the relay's object store."""

    certificate: QuorumCertificate
    size: UInt63
    sum_hash: Key
    content: bytes = b""
    next_round: NextRound | None = None


class AggregateReport(Message, kind=35, transient=True):
    """A member's result from a decrypted sum, limited to what every member's policy releases."""

    state: Key
    clipped_count: UInt63 = 0  # updates that exceeded update_bound
    validation_error: FiniteFloat | None = None
    step_size: FiniteFloat | None = None
    has_converged: bool = False
    statistics: tuple[FiniteFloat | None, ...] = ()
    # The fields above are equal among members; these are a member's own.
    is_diverged: bool = False  # by its own validation error
    next_shares: ShareKeysResponse | None = None  # its response to the notification's `next_round`


class FinalizeRequest(Message, kind=38):
    """Names the final `state`. The site builds its own model afterwards, and no response waits for that."""

    state: Key


class FinalizeResponse(Message, kind=39):
    """Acknowledges a FinalizeRequest."""


class ModelRequest(Message, kind=40):
    """Asks a site to release the shared weights of `state`."""

    state: Key


class ModelResponse(Message, kind=41, max_bytes=MAX_LARGE_MESSAGE_BYTES):
    """The released weights, as safetensors."""

    weights: bytes


class CloseRequest(Message, kind=42):
    """Ends the study. A site without a final model finalizes `state`, or its latest state if that is None."""

    state: Key | None


class CloseResponse(Message, kind=43):
    """Acknowledges a CloseRequest."""


def get_initial_state_id(study_digest: str) -> bytes:
    """Return the id of the initial state: the study digest, which covers it. Later ids are state digests."""
    return bytes.fromhex(study_digest)
