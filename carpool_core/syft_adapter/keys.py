"""A party's Syft name and keys. Does not import Syft, which is slow to load."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import Any

import syft_crypto_python as crypto

from carpool_core.errors import CarpoolError

_VERSION = b"\x01"


def get_syft_name(party: str) -> str:
    """Return the email-style name of `party`. Syft ignores the datasets of a name without `@`."""
    return f"{party}@carpool.invalid"


def generate_syft_keys() -> bytes:
    """Return a version byte followed by a new 32-byte Syft recovery key."""
    return _VERSION + bytes.fromhex(crypto.SyftRecoveryKey.generate().to_hex_string().replace("-", ""))


def derive_private_keys(keys: bytes) -> Any:
    """Return Syft's private keys for `keys`. Raise CarpoolError on a wrong version or length."""
    if keys[:1] != _VERSION or len(keys) != 33:
        raise CarpoolError("The Syft keys are damaged or come from a newer carpool", "Restore them, or upgrade carpool")
    return crypto.SyftRecoveryKey.from_hex_string(keys[1:].hex()).derive_keys()


def derive_public_bundle(keys: bytes, party: str) -> bytes:
    """Return a version byte, three public keys and two signatures, without Syft's DID document."""
    fields = _list_key_fields(_build_did_document(keys, party))
    return _VERSION + b"".join(urlsafe_b64decode(key[field] + "==") for key, field, _ in fields)


def build_peer_document(bundle: bytes, party: str) -> dict[str, Any]:
    """Return Syft's DID document for a peer's public `bundle`. Raise ValueError if it is unusable."""
    ephemeral_keys = generate_syft_keys()
    document = _build_did_document(ephemeral_keys, party)
    remaining = bundle[1:]
    for key, field, size in _list_key_fields(document):
        key[field], remaining = urlsafe_b64encode(remaining[:size]).rstrip(b"=").decode(), remaining[size:]
    if bundle[:1] != _VERSION or remaining:
        raise ValueError("the key bundle is damaged or comes from a newer carpool")
    try:
        recipient = crypto.EncryptionRecipient(party, crypto.SyftPublicKeyBundle.from_did_document(document))
        crypto.encrypt_message("trial", derive_private_keys(ephemeral_keys), [recipient], b"trial")
    except Exception as error:
        raise ValueError("a test encryption to the key bundle failed") from error
    return document


def _build_did_document(keys: bytes, party: str) -> dict[str, Any]:
    return dict(derive_private_keys(keys).to_public_bundle().to_did_document(f"did:syft:{get_syft_name(party)}"))


def _list_key_fields(document: dict[str, Any]) -> list[tuple[dict[str, str], str, int]]:
    keys = [entry["publicKeyJwk"] for entry in document["verificationMethod"] + document["keyAgreement"]]
    return [(key, field, size) for key in keys for field, size in (("x", 32), ("signature", 64)) if field in key]
