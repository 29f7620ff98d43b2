"""Packet encryption. A packet is one chunk of a message, authenticated and readable only by its recipient.

    version (1) | sender (16) | signature (64) | sealed key (80) | nonce (12) | AES-GCM(signature | header | chunk)

The sender seals a random key to the recipient and signs it together with both party ids. It reuses the key
for `_KEY_LIFETIME_SECONDS` to amortize the public-key operations. Every packet repeats the sealed key, so
each can be decrypted independently. The recipient's long-term key opens that key too, so the sender also signs
the hash of each chunk and its header, with both party ids.
"""

import hashlib
import secrets
import struct
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from carpool_core.identity.keys import DomainTag, PrivateKeys, seal_content
from carpool_core.identity.log_format import SignedLogHead
from carpool_core.identity.party_certificate import PartyCertificate
from carpool_core.transport.relay import MAX_PACKET_BYTES

_VERSION = b"\x03"
_KEY_HEADER = struct.Struct(">c16s64s80s")
_NONCE_BYTES = 12
_SIGNATURE_BYTES = 64
_HEAD = struct.Struct(">Q32s64sQ")
_NO_HEAD = bytes(_HEAD.size)
_CHUNK_HEADER = struct.Struct(f">32sB16sHH{_HEAD.size}s{_HEAD.size}s")
_KEY_LIFETIME_SECONDS = 600
NO_STUDY = "0" * 64

type _Cards = Mapping[str, PartyCertificate]  # by party id


class InvalidPacketError(ValueError):
    """A packet failed validation. `sender` is set only if the packet was authenticated as that party's.

    `reason` is a key of the drop counts in the audit log, so it is a fixed string that contains no value.
    """

    def __init__(self, reason: str, sender: str | None = None) -> None:
        super().__init__(reason)
        self.sender = sender


@dataclass(frozen=True, slots=True)
class Chunk:
    """Plaintext of one packet: part `index` of `count` of a message, and the sender's signed log head.

    `witnessed_head` is the recipient's latest head that the sender holds. Decryption does not verify it.
    """

    study: str
    kind: int
    message_id: bytes  # prefix of the message's hash; all zeros if count == 1
    index: int
    count: int
    head: SignedLogHead
    content: bytes
    witnessed_head: SignedLogHead | None = None


def _pack_head(head: SignedLogHead | None) -> bytes:
    return _HEAD.pack(head.index, head.hash, head.signature, head.branch) if head else _NO_HEAD


def get_claimed_sender(packet: bytes) -> str:
    """Return the sender id in the header of `packet`, which is not authenticated."""
    return packet[1:17].hex()


def get_key_id(packet: bytes) -> bytes:
    """Return the bytes that identify the packet key, which changes when the sender restarts."""
    return packet[: _KEY_HEADER.size]


class _PacketKey(NamedTuple):
    header: bytes  # the bytes that precede the nonce
    cipher: AESGCM
    created_at: float


class PacketCodec:
    """Encrypts and decrypts one party's packets. The latest key per peer and direction is in memory only."""

    def __init__(self, keys: PrivateKeys) -> None:
        self._keys, self._party_id = keys, bytes.fromhex(keys.party_id)
        self._send_keys: dict[bytes, _PacketKey] = {}
        self._receive_keys: dict[str, _PacketKey] = {}
        self.outdated_senders: set[str] = set()  # they sealed a packet key to something other than the current card

    def encrypt_chunk(self, chunk: Chunk, recipient: PartyCertificate) -> bytes:
        """Return `chunk` as a packet that only `recipient` can decrypt."""
        key, nonce = self._get_send_key(recipient), secrets.token_bytes(_NONCE_BYTES)
        fields = bytes.fromhex(chunk.study), chunk.kind, chunk.message_id, chunk.index, chunk.count
        body = _CHUNK_HEADER.pack(*fields, _pack_head(chunk.head), _pack_head(chunk.witnessed_head)) + chunk.content
        parties = self._party_id + bytes.fromhex(recipient.id)
        signature = self._keys.sign(DomainTag.CHUNK, parties + hashlib.sha256(body).digest())
        return key.header + nonce + key.cipher.encrypt(nonce, signature + body, key.header)

    def decrypt_packet(self, packet: bytes, trusted_parties: _Cards) -> Chunk:
        """Authenticate and decrypt `packet`, and verify the signatures on its content and its log head.

        Raise InvalidPacketError if a check fails or the sender is not in `trusted_parties`.
        """
        body_offset = _KEY_HEADER.size + _NONCE_BYTES
        if not body_offset < len(packet) <= MAX_PACKET_BYTES:
            raise InvalidPacketError("a packet of the wrong size")
        card, key = self._get_receive_key(packet[: _KEY_HEADER.size], trusted_parties)
        nonce = packet[_KEY_HEADER.size : body_offset]
        try:
            plaintext = key.cipher.decrypt(nonce, memoryview(packet)[body_offset:], key.header)
        except InvalidTag:
            raise InvalidPacketError("a packet that was changed on the way") from None
        signature, body = plaintext[:_SIGNATURE_BYTES], memoryview(plaintext)[_SIGNATURE_BYTES:]
        parties = bytes.fromhex(card.id) + self._party_id
        if not card.verify_signature(DomainTag.CHUNK, parties + hashlib.sha256(body).digest(), signature):
            raise InvalidPacketError("a packet whose content its sender did not sign")
        if len(body) < _CHUNK_HEADER.size:
            raise InvalidPacketError("a packet with no label", card.id)
        study, kind, message_id, index, count, packed_head, packed_witnessed = _CHUNK_HEADER.unpack_from(body)
        head = SignedLogHead(card.id, *_HEAD.unpack(packed_head))
        if not head.is_signed_by(card.signing_key):
            raise InvalidPacketError("a packet without its sender's word on its log", card.id)
        witnessed = None
        if packed_witnessed != _NO_HEAD:
            witnessed = SignedLogHead(self._party_id.hex(), *_HEAD.unpack(packed_witnessed))
        return Chunk(study.hex(), kind, message_id, index, count, head, bytes(body[_CHUNK_HEADER.size :]), witnessed)

    def _get_send_key(self, recipient: PartyCertificate) -> _PacketKey:
        key = self._send_keys.get(recipient.signature)
        if key is None or time.monotonic() > key.created_at + _KEY_LIFETIME_SECONDS:
            secret, parties = secrets.token_bytes(32), _VERSION + self._party_id + bytes.fromhex(recipient.id)
            sealed_key = seal_content(recipient.sealing_key, DomainTag.PACKET, parties, secret)
            signature = self._keys.sign(DomainTag.PACKET, parties + sealed_key)
            header = _KEY_HEADER.pack(_VERSION, self._party_id, signature, sealed_key)
            key = self._send_keys[recipient.signature] = _PacketKey(header, AESGCM(secret), time.monotonic())
        return key

    def _get_receive_key(self, header: bytes, trusted_parties: _Cards) -> tuple[PartyCertificate, _PacketKey]:
        version, sender, signature, sealed_key = _KEY_HEADER.unpack(header)
        if version != _VERSION:
            raise InvalidPacketError("a packet of an unknown version")
        if (card := trusted_parties.get(sender.hex())) is None:
            raise InvalidPacketError("a packet from a party that is not pinned")
        key = self._receive_keys.get(card.id)
        if key is None or key.header != header:
            parties = version + sender + self._party_id
            if not card.verify_signature(DomainTag.PACKET, parties + sealed_key, signature):
                raise InvalidPacketError("a packet whose signature does not match")
            if (secret := self._keys.unseal(DomainTag.PACKET, parties, sealed_key)) is None:
                self.outdated_senders.add(card.id)
                secret = self._keys.unseal_with_previous_key(DomainTag.PACKET, parties, sealed_key)
            if secret is None:
                raise InvalidPacketError("a packet that does not open", card.id)
            key = self._receive_keys[card.id] = _PacketKey(header, AESGCM(secret), time.monotonic())
        return card, key
