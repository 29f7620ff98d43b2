"""Encryption of a site's Shamir shares to a whole cohort under one ephemeral X25519 key that the site signs.

HPKE would send a key and a long tag per holder, 12 kB in a cohort of 256, and would not authenticate the
sender. A short tag suffices: a holder decrypts each ciphertext once, and a wrong share only makes the sum
fail its MAC check.
"""

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESCCM

from carpool_core.secure_aggregation.hazmat.ephemeral_keys import EphemeralKey
from carpool_core.secure_aggregation.hazmat.prg import derive_key
from carpool_core.secure_aggregation.hazmat.shamir import SECRET_BYTES

_TAG_BYTES = 4
_NONCE = bytes(13)  # each derived key encrypts one value
ENCRYPTED_SHARE_BYTES = 2 * SECRET_BYTES + _TAG_BYTES


def encrypt_shares(sender_key: EphemeralKey, holder_key: bytes, binding: bytes, index: int, shares: bytes) -> bytes:
    """Encrypt `shares` to the public `holder_key`, bound to `binding` and the holder's cohort `index`.

    `sender_key` must not be the round key, which the orchestrator recovers after a dropout.
    """
    return _create_cipher(sender_key.derive_shared_secret(holder_key), binding, index).encrypt(_NONCE, shares, None)


def decrypt_shares(
    holder_key: EphemeralKey, sender_key: bytes, binding: bytes, index: int, sealed: bytes
) -> bytes | None:
    """Return the shares, or None if authentication fails or `sender_key` is degenerate."""
    try:
        return _create_cipher(holder_key.derive_shared_secret(sender_key), binding, index).decrypt(_NONCE, sealed, None)
    except InvalidTag, ValueError:
        return None


def _create_cipher(shared_secret: bytes, binding: bytes, index: int) -> AESCCM:
    return AESCCM(derive_key(shared_secret, binding, f"shares for {index}"), _TAG_BYTES)
