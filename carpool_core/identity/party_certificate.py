"""A party's self-signed certificate (a "card" in the CLI): its name, role and public keys."""

from collections.abc import Sequence
from functools import cached_property
from operator import not_
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, ValidationError, model_validator

from carpool_core.common.atomic_io import read_file
from carpool_core.common.serialization import (
    FrozenModel,
    Key,
    Name,
    Signature,
    is_newer_version,
    serialize_signed_fields,
)
from carpool_core.errors import CarpoolError
from carpool_core.identity.keys import DomainTag, PrivateKeys, derive_party_id, seal_content, verify_signature

MAX_CARD_BYTES = 32_000
MAX_ROTATIONS = 120  # so that a card stays within MAX_CARD_BYTES
_STORED_RECORD_DOMAINS = (DomainTag.GRANT, DomainTag.RECEIPT)  # signatures that outlive their key

type Role = Literal["site", "orchestrator", "auditor"]


class RetiredKey(FrozenModel):
    """A replaced signing key, and its signature on the key that replaced it."""

    signing_key: Key
    stolen: bool
    signature: Signature


def _build_succession_bytes(party: str, generation: int, is_stolen: bool, next_key: bytes) -> bytes:
    return bytes.fromhex(party) + generation.to_bytes(2) + is_stolen.to_bytes() + next_key


class PartyCertificate(FrozenModel):
    """Public keys signed by `signing_key`, which descends from the key whose hash is the fingerprint."""

    version: Literal[1, 2] = 1  # 2 after a rotation
    name: Name
    role: Role
    signing_key: Key
    sealing_key: Key
    relay_key: Key
    syft_bundle: bytes
    retired_keys: tuple[RetiredKey, ...] = Field(default=(), max_length=MAX_ROTATIONS, exclude_if=not_)  # oldest first
    signature: Signature

    @classmethod
    def issue(
        cls, name: str, role: Role, keys: PrivateKeys, syft_bundle: bytes = b"", retired_keys: Sequence[RetiredKey] = ()
    ) -> Self:
        """Create and sign the certificate for `keys`."""
        unsigned = cls.model_construct(
            version=2 if retired_keys else 1,
            name=name,
            role=role,
            signing_key=keys.signing_key,
            sealing_key=keys.sealing_key,
            relay_key=keys.relay_key,
            syft_bundle=syft_bundle,
            retired_keys=tuple(retired_keys),
            signature=b"",
        )
        return cls(**dict(unsigned, signature=keys.sign(DomainTag.CARD, serialize_signed_fields(unsigned))))

    def issue_successor(self, keys: PrivateKeys, new_keys: PrivateKeys, *, is_stolen: bool = False) -> Self:
        """Return this party's card for `new_keys`, endorsed by its present `keys`.

        With `is_stolen` it has a new fingerprint. Raise CarpoolError after MAX_ROTATIONS rotations.
        """
        if self.generation >= MAX_ROTATIONS:
            raise CarpoolError(f"A card allows {MAX_ROTATIONS} rotations", "Make a new party with `carpool init`")
        content = _build_succession_bytes(self.id, self.generation, is_stolen, new_keys.signing_key)
        signature = keys.sign(DomainTag.SUCCESSOR, content)
        retired = RetiredKey(signing_key=self.signing_key, stolen=is_stolen, signature=signature)
        return self.issue(self.name, self.role, new_keys, self.syft_bundle, (*self.retired_keys, retired))

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if not self.verify_signature(DomainTag.CARD, serialize_signed_fields(self), self.signature):
            raise ValueError("signature does not match signing_key and the other fields")
        for generation, retired in enumerate(self.retired_keys):
            content = _build_succession_bytes(self.id, generation, retired.stolen, self.signing_keys[generation + 1])
            if not verify_signature(retired.signing_key, DomainTag.SUCCESSOR, content, retired.signature):
                raise ValueError(f"retired_keys[{generation}] did not sign the next key")
        try:
            seal_content(self.sealing_key, DomainTag.CARD, b"", b"")
        except ValueError:
            raise ValueError("sealing_key is a degenerate X25519 key") from None
        return self

    @cached_property
    def signing_keys(self) -> tuple[bytes, ...]:
        """Every signing key that the party has had, oldest first."""
        return (*(retired.signing_key for retired in self.retired_keys), self.signing_key)

    @cached_property
    def id(self) -> str:
        """The party id, derived from its first signing key."""
        return derive_party_id(self.signing_keys[0])

    @property
    def generation(self) -> int:
        """The number of key rotations."""
        return len(self.retired_keys)

    @property
    def stolen_key_count(self) -> int:
        """The number of leading `signing_keys` that a thief may hold."""
        return max((index + 1 for index, retired in enumerate(self.retired_keys) if retired.stolen), default=0)

    @property
    def fingerprint(self) -> str:
        """The hash of the first key that was not stolen, in groups of four digits, for comparison by phone."""
        digits = derive_party_id(self.signing_keys[self.stolen_key_count])
        return "-".join(digits[start : start + 4] for start in range(0, 32, 4))

    def descends_from(self, card: PartyCertificate) -> bool:
        """Return whether this is a later card of the same party, with the same name and role."""
        is_later = self.generation > card.generation and self.signing_keys[: card.generation + 1] == card.signing_keys
        return is_later and (self.name, self.role) == (card.name, card.role)

    def is_successor_of(self, card: PartyCertificate) -> bool:
        """Return whether trust in `card` extends to this later card. It does not across a stolen key."""
        return self.descends_from(card) and self.fingerprint == card.fingerprint

    def verify_signature(self, domain: DomainTag, content: bytes, signature: bytes) -> bool:
        """Return whether this party signed `content` in `domain`. Retired keys count only for grants and receipts."""
        keys = self.signing_keys if domain in _STORED_RECORD_DOMAINS else (self.signing_key,)
        return any(verify_signature(key, domain, content, signature) for key in reversed(keys))


def read_card(path: Path) -> PartyCertificate:
    """Read and verify a card file from another party; raise CarpoolError if it is invalid."""
    try:
        # Windows shells and editors add a byte-order mark.
        return PartyCertificate.model_validate_json(read_file(path, MAX_CARD_BYTES).decode("utf-8-sig"))
    except (ValidationError, UnicodeDecodeError) as error:
        if isinstance(error, ValidationError) and is_newer_version(error):
            raise CarpoolError(f"{path} was written by a later carpool", "Upgrade carpool") from None
        remedy = "Ask its owner to send the file that `carpool card --out FILE` writes"
        raise CarpoolError(f"{path} is not a card, or was damaged on the way", remedy) from None
