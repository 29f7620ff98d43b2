"""X25519 keys that exist only in memory, so that no stored key decrypts recorded traffic."""

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from carpool_core.identity.keys import HPKE_SUITE


class EphemeralKey:
    """A random private key that has no serialization."""

    def __init__(self) -> None:
        self._key = X25519PrivateKey.generate()
        self.public_key = self._key.public_key().public_bytes_raw()

    def derive_shared_secret(self, public_key: bytes) -> bytes:
        """Return the X25519 secret shared with `public_key`; raise ValueError if that key is degenerate."""
        return self._key.exchange(X25519PublicKey.from_public_bytes(public_key))

    def decrypt(self, binding: bytes, ciphertext: bytes) -> bytes | None:
        """Decrypt the output of `encrypt_to_key`; return None if authentication fails."""
        try:
            return HPKE_SUITE.decrypt(ciphertext, self._key, info=binding)
        except InvalidTag, ValueError:
            return None


def encrypt_to_key(public_key: bytes, binding: bytes, content: bytes) -> bytes:
    """Encrypt `content` with HPKE, bound to `binding`; raise ValueError if `public_key` is degenerate."""
    return HPKE_SUITE.encrypt(content, X25519PublicKey.from_public_bytes(public_key), info=binding)
