"""The relay interface. A relay is untrusted, and may lose, duplicate or reorder encrypted packets."""

import hashlib
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

CHUNK_BYTES = 512_000
MAX_PACKET_BYTES = CHUNK_BYTES + 1_024  # a chunk plus headers and authentication tag
MAX_MAILBOX_PACKETS = 4_096


def check_party_id(party: str) -> str:
    """Return `party`. Raise ValueError unless it is 32 lowercase hex digits."""
    if not re.fullmatch(r"[0-9a-f]{32}", party):
        raise ValueError(f"party={party!r} is not a party id of 32 lowercase hex digits")
    return party


def check_object_key(key: str) -> str:
    """Return `key`. Raise ValueError unless it is 1 to 200 letters, digits and hyphens."""
    if not re.fullmatch(r"[A-Za-z0-9-]{1,200}", key):
        raise ValueError(f"key={key!r} is not an object key of 1 to 200 letters, digits and hyphens")
    return key


def check_packet_size(packet: bytes) -> bytes:
    """Return `packet`. Raise ValueError if it exceeds `MAX_PACKET_BYTES`."""
    if len(packet) > MAX_PACKET_BYTES:
        raise ValueError(f"a packet has at most {MAX_PACKET_BYTES:,} bytes, not {len(packet):,}")
    return packet


def compute_packet_name(packet: bytes) -> str:
    """Return the hash under which `packet` is stored, which deduplicates resends in a mailbox."""
    return hashlib.sha256(check_packet_size(packet)).hexdigest()[:32]


@dataclass(frozen=True)
class Delivery:
    """A received packet. Awaiting `acknowledge` deletes it from the mailbox."""

    packet: bytes
    acknowledge: Callable[[], Awaitable[None]]


class Relay(Protocol):
    """One party's connection to a relay. Parties are addressed by id (32 hex digits)."""

    on_reconnect: Callable[[], None]  # called when receiving resumes after a disconnection

    @property
    def is_connected(self) -> bool:
        """Whether the link to the relay is up."""
        return True

    @property
    def certificate_expires_at(self) -> datetime | None:
        """When the first of the relay's TLS certificates expires; None if it has none or is disconnected."""
        return None

    @property
    def burst_bytes(self) -> int:
        """How many bytes this party can send in the time of a `put_object` and a `get_object`."""
        return 0

    async def send(self, recipient: str, packet: bytes, transient: bool = False) -> None:
        """Add `packet` to a mailbox. It is lost if that is full or the connection is down; callers resend.

        A `transient` packet need not be stored, so it may also be lost if `recipient` is not receiving.
        """

    def receive_packets(self) -> AsyncIterator[Delivery]:
        """Yield this party's packets until closed. Unacknowledged packets are redelivered after a restart."""

    async def put_object(self, key: str, packet: bytes) -> None:
        """Set `key` (letters, digits and `-`) to `packet` in this party's object store."""

    async def get_object(self, owner: str, key: str) -> bytes | None:
        """Return the latest value of `key` in the object store of `owner`, or None."""

    async def delete_object(self, key: str) -> None:
        """Delete `key` from this party's object store, if it exists."""

    async def close(self) -> None:
        """Disconnect and end `receive_packets`. Calling it again has no effect."""
