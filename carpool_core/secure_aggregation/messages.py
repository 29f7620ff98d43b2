"""Request and response messages of the handshake and of a secure sum, in protocol order."""

import hashlib
from typing import Annotated

from pydantic import Field

from carpool_core.common.serialization import FrozenModel, Key, PartyId, Signature
from carpool_core.secure_aggregation.epoch import (
    Epoch,
    EpochConfig,
    Roster,
    RoundContext,
    SignedStatement,
    StatementSet,
)
from carpool_core.secure_aggregation.hazmat.share_encryption import ENCRYPTED_SHARE_BYTES
from carpool_core.transport.messages import MAX_LARGE_MESSAGE_BYTES, Message, UInt63

_MAX_HANDSHAKE_BYTES = 32_000_000


class StatementRequest(Message, kind=10):
    """Handshake step 1: ask each site on `roster` for its signed statement."""

    roster: Roster


class StatementResponse(Message, kind=11):
    """A site's signed parameters for the proposed epoch."""

    signed: SignedStatement


class KeyGenerationRequest(Message, kind=12, max_bytes=_MAX_HANDSHAKE_BYTES):
    """Handshake step 2: ask the dealer to generate the epoch secrets."""

    statements: StatementSet

    @property
    def roster(self) -> tuple[str, ...]:
        """The ids of the sites in the proposed epoch."""
        return self.statements.roster


class KeyGenerationResponse(Message, kind=13, max_bytes=_MAX_HANDSHAKE_BYTES):
    """The signed epoch, and its secrets encrypted to each member."""

    epoch: Epoch
    signature: Signature
    sealed_keys: tuple[bytes, ...]  # in roster order


class JoinEpochRequest(Message, kind=14, max_bytes=_MAX_HANDSHAKE_BYTES):
    """Handshake step 3: deliver the epoch configuration and the recipient's encrypted secrets."""

    terms: EpochConfig
    sealed_key: bytes

    @property
    def roster(self) -> tuple[str, ...]:
        """The ids of the sites in the proposed epoch."""
        return self.terms.roster


class JoinEpochResponse(Message, kind=15):
    """Acknowledges that the site has saved its epoch membership."""


class ShareKeysRequest(Message, kind=20, transient=True):
    """Round step 1: start a sum over `cohort` from the model state with id `state`."""

    epoch: UInt63
    cohort: Roster
    state: Key
    query: Annotated[bytes, Field(alias="work")]  # serialized; only bound into the context here
    min_threshold: UInt63 = 0  # the study's minimum cohort size, which also bounds the survivors

    def get_context(self, epoch_config: EpochConfig) -> RoundContext:
        """Return this round's context; refuse a cohort that is off the roster or violates its members' limits."""
        return epoch_config.get_context(self.round, self.cohort, self.state, self.query, self.min_threshold)


class PeerShare(FrozenModel):
    """One peer's signed public keys, and its Shamir shares encrypted to one holder."""

    round_key: Key
    sealing_key: Key
    signature: Signature
    sealed: Annotated[bytes, Field(min_length=ENCRYPTED_SHARE_BYTES, max_length=ENCRYPTED_SHARE_BYTES)]


class ShareKeysResponse(Message, kind=21, transient=True):
    """A site's signed public keys for the round, and its encrypted Shamir shares for every holder."""

    round_key: Key
    sealing_key: Key
    signature: Signature  # covers both keys
    sealed: bytes  # one ciphertext per site, concatenated in cohort order

    def get_peer_share(self, holder_index: int) -> PeerShare:
        """Return the part of this response for the site at `holder_index` in the cohort."""
        sealed = self.sealed[holder_index * ENCRYPTED_SHARE_BYTES : (holder_index + 1) * ENCRYPTED_SHARE_BYTES]
        return PeerShare(
            round_key=self.round_key, sealing_key=self.sealing_key, signature=self.signature, sealed=sealed
        )


class MaskedInputRequest(Message, kind=22, transient=True):
    """Round step 2: deliver the peers' shares and ask for the masked input."""

    peers: dict[PartyId, PeerShare]


class MaskedInputResponse(Message, kind=23, max_bytes=MAX_LARGE_MESSAGE_BYTES, transient=True):
    """A site's masked input, as BFV ciphertext blocks."""

    blocks: tuple[bytes, ...]


class ConsistencyCheckRequest(Message, kind=24, transient=True):
    """Round step 3: ask for a signature on the list of sites whose input was received."""

    survivors: Roster
    unmask: bool = False  # also disclose shares now; allowed only if `survivors` is the whole cohort


class ConsistencyCheckResponse(Message, kind=25, transient=True):
    """A site's signature on the survivor list."""

    signature: Signature
    shares: bytes = b""  # as in `UnmaskResponse`, if the request set `unmask`


class UnmaskRequest(Message, kind=26, transient=True):
    """Round step 4: present `threshold` signatures on the survivor list and ask for shares."""

    signatures: dict[PartyId, Signature]


class UnmaskResponse(Message, kind=27, transient=True):
    """The Shamir shares that the orchestrator needs to remove the masks."""

    shares: bytes  # per site of step 1, in cohort order: a seed share if it survived, else a key share


class QuorumCertificate(FrozenModel):
    """Proof that `threshold` members signed the same survivor list for one round."""

    invite: ShareKeysRequest
    survivors: Roster
    signatures: dict[PartyId, Signature]


class EncryptedSum(FrozenModel):
    """The survivors' sum with the masks removed, as BFV ciphertext blocks."""

    blocks: tuple[bytes, ...]


def build_key_binding(context: RoundContext, site: str, round_key: bytes, sealing_key: bytes) -> bytes:
    """Return the bytes that bind a site's two public keys to its id and to the round."""
    return context.hash + bytes.fromhex(site) + round_key + sealing_key


def hash_survivors(context: RoundContext, survivors: tuple[str, ...]) -> bytes:
    """Return the SHA-256 digest that a site signs to confirm `survivors` for this round."""
    return hashlib.sha256(context.hash + bytes.fromhex("".join(survivors))).digest()
