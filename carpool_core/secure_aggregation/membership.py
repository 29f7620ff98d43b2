"""A site's identity and state in a study's epochs. No secret of an epoch is ever written to disk."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from pydantic import Field

from carpool_core.common.serialization import FrozenModel, Key
from carpool_core.common.versioning import Version2
from carpool_core.identity.keys import PrivateKeys
from carpool_core.identity.party_certificate import PartyCertificate
from carpool_core.secure_aggregation.epoch import EpochConfig
from carpool_core.secure_aggregation.hazmat import bfv
from carpool_core.secure_aggregation.hazmat.ephemeral_keys import EphemeralKey
from carpool_core.secure_aggregation.release_limits import ReleaseLimits
from carpool_core.transport.messages import Digestible


@dataclass(frozen=True)
class ParticipantIdentity:
    """A site's keys and trusted peers in one study."""

    study: str
    site: str
    keys: PrivateKeys
    cards: Mapping[str, PartyCertificate]  # its own and the trusted parties', by id
    # By epoch number: the current epoch's and a proposed one's. The handshake adds and removes them.
    ephemeral_keys: dict[int, EphemeralKey]
    inherited_limits: Mapping[str, ReleaseLimits] = field(default_factory=dict)  # from the base study


class ReplayCounters(FrozenModel):
    """Replay protection, saved before each response: no round is answered twice, no epoch out of order."""

    overwrite_in_place = True

    version: Version2 = 2
    last_epoch: int = 0
    last_round: int = 0
    last_draw: int = 0  # the index of the last cohort that this site trained in
    sums: int = 0


class EpochSecrets(Digestible):
    """The BFV secret key (`decryption`) and the MAC key (`check`) shared by an epoch's members."""

    digest_tag = "EpochKey"

    decryption: bytes
    check: Key

    def __repr_args__(self) -> list[tuple[str, object]]:
        return []

    @cached_property
    def cipher(self) -> bfv.BfvCipher:
        """The cipher for `decryption`; raises ValueError if that is not a BFV secret key."""
        return bfv.BfvCipher(self.decryption)


class EpochMembership(FrozenModel):
    """A site's epoch, saved at each handshake without `key`.

    `key` is None after a restart, a failed MAC check or the study's end. Format version 1 stored it.
    """

    version: Version2 = 2
    terms: EpochConfig
    key: EpochSecrets | None = Field(None, exclude=True)

    def without_secrets(self) -> EpochMembership:
        """Return a copy with the epoch secrets removed."""
        return self.replace(key=None)
