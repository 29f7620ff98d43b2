"""Key derivation and a pseudorandom generator: AES-CTR under an HKDF key bound to a context and a label."""

from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from carpool_core.secure_aggregation.hazmat.bfv import PRIME, Slots

_LOW_BITS_MASK = np.uint64((1 << PRIME.bit_length()) - 1)
_HASH, _CTR_MODE = SHA256(), modes.CTR(bytes(16))


def derive_key(secret: bytes, context: bytes, label: str) -> bytes:
    """Derive a 32-byte key from `secret` with HKDF-SHA256, with `context` as the salt."""
    return HKDF(_HASH, 32, salt=context, info=b"carpool 1 " + label.encode()).derive(secret)


class PseudorandomGenerator:
    """A deterministic stream of numbers, determined by `secret`, `context` and `label`."""

    def __init__(self, secret: bytes, context: bytes, label: str) -> None:
        self._cipher = Cipher(algorithms.AES(derive_key(secret, context, label)), _CTR_MODE).encryptor()

    def generate_words(self, count: int, dtype: type[np.unsignedinteger[Any]]) -> NDArray[np.uint64]:
        """Return the next `count` unsigned integers of type `dtype`."""
        words: NDArray[np.uint64] = np.empty(count, dtype)  # TenSEAL runs only on little-endian CPUs
        self._cipher.update_into(bytes(words.nbytes), words.data.cast("B"))
        return words

    def generate_slots(self, count: int) -> Slots:
        """Return `count` values that are exactly uniform modulo PRIME, by rejection sampling."""
        values = self.generate_words(count, np.uint64)
        values &= _LOW_BITS_MASK
        while values.max() >= PRIME:
            rejected = np.flatnonzero(values >= PRIME)
            values[rejected] = self.generate_words(len(rejected), np.uint64) & _LOW_BITS_MASK
        return values
