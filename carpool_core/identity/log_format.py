"""The lines of an audit log, and the signed head of each.

A line is `{...,"signature":"<128 hex digits>"}`. Its hash is SHA-256 of the bytes before `,"signature"`, which
include a random salt, so that a head cannot confirm a guess of its entry. Its signature covers the log owner's id,
the index, that hash and the branch: the values of the signed head that the owner attaches to its messages.
"""

import hashlib
import json
import secrets
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from carpool_core.errors import CarpoolError
from carpool_core.identity.keys import DomainTag, PrivateKeys, verify_signature

LOG_VERSION = 2  # version 1 has no salt and no branch
MAX_LINE_BYTES = 4_000_000
GENESIS_HASH = bytes(32)
_SIGNATURE_KEY = b',"signature":"'
_SIGNATURE_BYTES = len(_SIGNATURE_KEY) + 128 + len(b'"}')
_encode_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


@dataclass(frozen=True, slots=True)
class SignedLogHead:
    """The index and hash of a log's latest entry, signed by the log's owner.

    `branch` is 0 until the home is restored. Each restore begins a higher branch, which may reuse lost indices.
    """

    party: str
    index: int
    hash: bytes
    signature: bytes
    branch: int = 0

    @staticmethod
    def build_signed_bytes(party: str, index: int, entry_hash: bytes, branch: int = 0) -> bytes:
        """Return the bytes that an entry's signature covers."""
        return bytes.fromhex(party) + index.to_bytes(8) + entry_hash + (branch.to_bytes(8) if branch else b"")

    @classmethod
    def from_line(cls, party: str, line: bytes) -> tuple[Self, datetime]:
        """Return the unverified head and the time of `line`; raise ValueError if it is not an entry."""
        try:
            entry = json.loads(line)
            head = cls(party, entry["index"], *parse_line(line), entry.get("branch", 0))
            cls.build_signed_bytes(party, head.index, head.hash, head.branch)
            if entry["version"] not in (1, LOG_VERSION):
                raise ValueError(f"version={entry['version']!r} is unknown")
            return head, datetime.fromisoformat(entry["time"])
        except (LookupError, TypeError, AttributeError, OverflowError) as error:
            raise ValueError("the line lacks a valid version, index, branch or time") from error

    @property
    def position(self) -> tuple[int, int]:
        """The key that orders one party's heads by age."""
        return self.branch, self.index

    def is_signed_by(self, signing_key: bytes) -> bool:
        """Return whether `signature` is valid for the public `signing_key`."""
        content = self.build_signed_bytes(self.party, self.index, self.hash, self.branch)
        return verify_signature(signing_key, DomainTag.ENTRY, content, self.signature)

    def to_json(self) -> list[str | int]:
        """Return the form stored in an entry's `saw` list."""
        return [self.party, self.index, self.hash.hex(), self.signature.hex(), *([self.branch] if self.branch else [])]


def parse_line(line: bytes) -> tuple[bytes, bytes]:
    """Return the hash and signature of `line` (without its newline); raise ValueError if it is malformed."""
    body, tail = line[:-_SIGNATURE_BYTES], line[-_SIGNATURE_BYTES:]
    signature = bytes.fromhex(tail[len(_SIGNATURE_KEY) : -2].decode())
    if tail != _format_signature_suffix(signature):
        raise ValueError("the line does not end in a signature")
    return hashlib.sha256(body).digest(), signature


def _format_signature_suffix(signature: bytes) -> bytes:
    return _SIGNATURE_KEY + signature.hex().encode() + b'"}'


def build_line(
    keys: PrivateKeys, previous: SignedLogHead | None, branch: int, time: datetime, kind: str, **fields: object
) -> tuple[SignedLogHead, bytes]:
    """Return the head and the line of the entry after `previous`; raise CarpoolError if it is too large."""
    party = previous.party if previous else keys.party_id
    index, previous_hash = (previous.index + 1, previous.hash) if previous else (0, GENESIS_HASH)
    header = {"version": LOG_VERSION, "index": index, "previous": previous_hash.hex()}
    header |= {"time": time.isoformat(timespec="milliseconds"), "kind": kind}
    trailer = ({"branch": branch} if branch else {}) | {"salt": secrets.token_hex(16)}
    body = _encode_json({**header, **fields, **trailer}).encode()[:-1]
    entry_hash = hashlib.sha256(body).digest()
    signature = keys.sign(DomainTag.ENTRY, SignedLogHead.build_signed_bytes(party, index, entry_hash, branch))
    line = body + _format_signature_suffix(signature) + b"\n"
    if len(line) > MAX_LINE_BYTES:
        raise CarpoolError(f"The `{kind}` entry is too large for the audit log", "Do this in smaller parts")
    return SignedLogHead(party, index, entry_hash, signature, branch), line
