"""A party's private keys, Ed25519 signatures and HPKE encryption."""

import hashlib
import hmac
import secrets
from enum import StrEnum
from functools import cached_property, lru_cache
from operator import not_
from typing import Literal, Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from nacl.bindings import crypto_sign, crypto_sign_open, crypto_sign_seed_keypair
from nacl.exceptions import BadSignatureError
from pydantic import Field

from carpool_core.common.serialization import FrozenModel, Key, PartyId

HPKE_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)


class DomainTag(StrEnum):
    """Domain separation: a prefix of every signed or sealed value, so none is valid for another use."""

    CARD = "card"
    ENTRY = "audit entry"
    PACKET = "packet"
    CHUNK = "chunk"
    SUCCESSOR = "successor"
    GRANT = "grant"
    RECEIPT = "receipt"
    STATEMENT = "statement"
    EPOCH = "epoch"
    ROUND_KEY = "round key"
    SURVIVORS = "survivors"

    def add_prefix(self, content: bytes) -> bytes:
        """Return `content` prefixed with the protocol version and this tag."""
        return b"carpool 1 " + self.encode() + b"\0" + content


def derive_party_id(signing_key: bytes) -> str:
    """Return the party id for a public signing key: 32 hex digits of its SHA-256 digest."""
    return hashlib.sha256(DomainTag.CARD.add_prefix(signing_key)).hexdigest()[:32]


class PrivateKeys(FrozenModel):
    """The secrets in keys.json, hidden from `repr`. The `*_key` properties return the public keys."""

    version: Literal[1, 2] = 1  # 2 after a rotation
    signing: Key
    sealing: Key
    relay_login: Key  # separate from `signing`, because a relay client signs any nonce it receives
    naming: Key
    syft: bytes
    party: PartyId | None = Field(default=None, exclude_if=not_)  # the id, which derives from the first signing key
    previous_sealing: Key | None = Field(default=None, exclude_if=not_)  # for packets sent before peers knew

    @classmethod
    def generate(cls, syft: bytes = b"") -> Self:
        """Create random keys; `syft` is the serialized private Syft key bundle."""
        signing, sealing, relay_login, naming = (secrets.token_bytes(32) for _ in range(4))
        return cls(signing=signing, sealing=sealing, relay_login=relay_login, naming=naming, syft=syft)

    def generate_successor(self, *, is_stolen: bool = False) -> Self:
        """Return new signing and sealing keys for the same party, and with `is_stolen` a new relay login.

        The naming key stays, so that pseudonyms do. So do the Syft keys, whose messages travel inside packets.
        """
        new = self.generate()
        keys = self.replace(version=2, party=self.party_id, signing=new.signing, sealing=new.sealing)
        if is_stolen:
            return keys.replace(relay_login=new.relay_login, previous_sealing=None)
        return keys.replace(previous_sealing=self.sealing)

    def __repr_args__(self) -> list[tuple[str, object]]:
        return []

    @cached_property
    def _ed25519_keypair(self) -> tuple[bytes, bytes]:
        """The (public, secret) key pair for libsodium, which takes two thirds of OpenSSL's time."""
        return crypto_sign_seed_keypair(self.signing)

    @cached_property
    def _x25519_key(self) -> X25519PrivateKey:
        return X25519PrivateKey.from_private_bytes(self.sealing)

    @property
    def party_id(self) -> str:
        """The id of the party that holds these keys."""
        return self.party or derive_party_id(self.signing_key)

    @property
    def signing_key(self) -> bytes:
        """The public Ed25519 key that verifies `sign`."""
        return self._ed25519_keypair[0]

    @property
    def sealing_key(self) -> bytes:
        """The public X25519 key for `seal_content`."""
        return self._x25519_key.public_key().public_bytes_raw()

    @property
    def relay_key(self) -> bytes:
        """The public Ed25519 key that logs in to a NATS relay."""
        return crypto_sign_seed_keypair(self.relay_login)[0]

    def sign(self, domain: DomainTag, content: bytes) -> bytes:
        """Return the 64-byte Ed25519 signature on `content` in `domain`."""
        return crypto_sign(domain.add_prefix(content), self._ed25519_keypair[1])[:64]

    def unseal(self, domain: DomainTag, binding: bytes, sealed: bytes) -> bytes | None:
        """Decrypt the output of `seal_content`; return None if authentication fails."""
        try:
            return HPKE_SUITE.decrypt(sealed, self._x25519_key, info=domain.add_prefix(binding))
        except InvalidTag, ValueError:
            return None

    def unseal_with_previous_key(self, domain: DomainTag, binding: bytes, sealed: bytes) -> bytes | None:
        """Like `unseal`, with the sealing key that the last rotation replaced, if that was kept."""
        if self.previous_sealing is None:
            return None
        return self.replace(sealing=self.previous_sealing).unseal(domain, binding, sealed)

    def derive_shared_secret(self, public_key: bytes) -> bytes:
        """Return the X25519 secret of the sealing key and `public_key`; raise ValueError if degenerate."""
        return self._x25519_key.exchange(X25519PublicKey.from_public_bytes(public_key))

    def pseudonymize(self, name: str) -> str:
        """Return the keyed hash that replaces a sensor or device name in logs and stored policies."""
        return hmac.digest(self.naming, name.encode(), "sha256")[:12].hex()


@lru_cache(maxsize=512)  # a party verifies some signatures several times per round
def verify_signature(signing_key: bytes, domain: DomainTag, content: bytes, signature: bytes) -> bool:
    """Return whether `signature` is a valid Ed25519 signature on `content` in `domain`."""
    if (len(signing_key), len(signature)) != (32, 64):
        return False
    try:
        crypto_sign_open(signature + domain.add_prefix(content), signing_key)
    except BadSignatureError:
        return False
    return True


def seal_content(sealing_key: bytes, domain: DomainTag, binding: bytes, content: bytes) -> bytes:
    """Encrypt `content` with HPKE. Decryption needs the private key and the same `domain` and `binding`."""
    return HPKE_SUITE.encrypt(content, X25519PublicKey.from_public_bytes(sealing_key), info=domain.add_prefix(binding))
