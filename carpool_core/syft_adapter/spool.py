"""The only durable state of a Syft endpoint, and its delivery to peers.

Two peers share a set of slots. Each holds the latest value of a hello, a listing, a job, a job state or a
receipt. A value replaces only one with a lower sequence number, so duplicates, replays and reordering have no
effect, and no slot waits for another.
"""

import sqlite3
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from carpool_core.syft_adapter.payload import MAX_PAYLOAD_ITEMS, Slot, build_payloads
from carpool_core.syft_adapter.spool_database import compact_database, open_database

HELLO_KEY = "hello"
# Quotas for each peer. Sizes are uncompressed, and archived slots count only toward the second pair.
MAX_SLOTS, MAX_STORED_BYTES = 2000, 64 << 20
MAX_TOTAL_SLOTS, MAX_TOTAL_BYTES = 200_000, 2 << 30

SpoolError = sqlite3.Error  # a local storage failure


class Spool:
    """SQLite store of sent and received slots. Raises CarpoolError if `path` is unreadable or too new."""

    def __init__(self, path: Path) -> None:
        self._db = open_database(path)
        weakref.finalize(self, self._db.close)
        self._pending_acks: defaultdict[str, dict[str, int]] = defaultdict(dict)
        self._sent_sequences: defaultdict[str, dict[str, int]] = defaultdict(dict)

    def set_peer_bundles(self, peers: dict[str, bytes]) -> None:
        """Record the key bundles used with each peer, and delete slots encrypted under other keys."""
        stored_bundles = dict(self._db.execute("SELECT peer, bundles FROM links").fetchall())
        with self._db:
            for peer in stored_bundles.keys() - peers.keys():
                # If trusted again, the peer gets a new hello, which makes it resend the ignored slots.
                self._db.execute("DELETE FROM sent WHERE peer = ? AND key = ?", (peer, HELLO_KEY))
            for peer, bundles in peers.items():
                if stored_bundles.get(peer) != bundles:
                    self._db.execute("DELETE FROM received WHERE peer = ?", (peer,))
                    self._db.execute("DELETE FROM sent WHERE peer = ?", (peer,))
                    self._db.execute("REPLACE INTO links VALUES (?, ?)", (peer, bundles))

    def get_local_value(self, peer: str, key: str) -> bytes | None:
        """Return a value that this party stored itself (a listing, a decision or a job's result), or None."""
        return next(iter(self._fetch_row("notes", "value", peer, key)), None)

    def set_local_value(self, peer: str, key: str, value: bytes) -> None:
        """Store or replace a local value. It is not sent to `peer`."""
        with self._db:
            self._db.execute("REPLACE INTO notes VALUES (?, ?, ?)", (peer, key, value))

    def list_local_keys(self, peer: str) -> list[str]:
        """Return the keys of the local values for `peer`, least recently written first."""
        return [key for (key,) in self._db.execute("SELECT key FROM notes WHERE peer = ? ORDER BY rowid", (peer,))]

    def list_received_keys(self, peer: str, *, archived: bool = False) -> list[str]:
        """Return the keys of the active, or `archived`, slots received from `peer`, least recently written first."""
        query = "SELECT key FROM received WHERE peer = ? AND archived = ? ORDER BY rowid"
        return [key for (key,) in self._db.execute(query, (peer, archived))]

    def archive_slots(self, slots: Iterable[tuple[str, str]]) -> None:
        """Archive the received `slots`, given as (peer, key). They keep their values."""
        with self._db:
            self._db.executemany("UPDATE received SET archived = 1 WHERE peer = ? AND key = ?", slots)

    def discard_values(self, slots: list[tuple[str, str]], local_values: Iterable[tuple[str, str, bytes]]) -> None:
        """Atomically replace the values of sent or received `slots` with `local_values`, and archive the slots.

        Their sequence numbers stay, so a replay of an older value is still ignored.
        """
        where = "WHERE peer = ? AND key = ?"
        with self._db:
            self._db.executemany("REPLACE INTO notes VALUES (?, ?, ?)", local_values)
            self._db.executemany(f"UPDATE received SET archived = 1, size = 0, value = NULL {where}", slots)
            self._db.executemany(f"UPDATE sent SET acknowledged = 1, value = NULL {where}", slots)
        compact_database(self._db)

    def unarchive_slot(self, peer: str, key: str) -> bool:
        """Make a received slot active again, and return whether it was archived."""
        query = "UPDATE received SET archived = 0 WHERE peer = ? AND key = ? AND archived"
        with self._db:
            return self._db.execute(query, (peer, key)).rowcount > 0

    def has_sent_value(self, peer: str, key: str) -> bool:
        """Return whether a value was stored for sending in this slot, and has not been discarded."""
        return self._fetch_row("sent", "typeof(value)", peer, key) == ("blob",)

    def get_received_value(self, peer: str, key: str) -> bytes:
        """Return the encrypted value of a received slot, which must exist."""
        return bytes(self._fetch_row("received", "value", peer, key)[0])

    def get_content_hash(self, peer: str, key: str) -> bytes | None:
        """Return the content hash of the last value stored for sending in this slot, or None."""
        return next(iter(self._fetch_row("sent", "gist", peer, key)), None)

    def store_outgoing(self, values: Iterable[tuple[str, str, bytes, bytes]]) -> None:
        """Store (peer, key, content_hash, value) tuples for sending, in one transaction."""
        with self._db:
            for peer, key, content_hash, value in values:
                (last_sequence,) = self._fetch_row("sent", "sequence", peer, key) or (0,)
                # The time keeps sequence numbers increasing after a restore from backup.
                row = (peer, key, max(last_sequence + 1, time.time_ns()), content_hash, value)
                self._db.execute("REPLACE INTO sent VALUES (?, ?, ?, 0, ?, ?)", row)

    def store_incoming(
        self, peer: str, acks: list[tuple[str, int]], slots: list[Slot], admit_slot: Callable[[Slot], int | None]
    ) -> list[str]:
        """Apply `acks`, store the newer `slots` for which `admit_slot` returns a size, and return their keys."""
        stored_keys = []
        with self._db:
            for slot in slots:
                (last_sequence,) = self._fetch_row("received", "sequence", peer, slot.key) or (0,)
                if slot.sequence <= last_sequence or (size := admit_slot(slot)) is None:
                    continue
                row = (peer, slot.key, slot.sequence, size, slot.value)
                self._db.execute("REPLACE INTO received VALUES (?, ?, ?, ?, ?, 0)", row)
                stored_keys.append(slot.key)
            if HELLO_KEY in stored_keys:
                # The peer has just started to trust this party, so it may have ignored all earlier slots.
                self._db.execute("UPDATE sent SET acknowledged = 0 WHERE peer = ? AND value IS NOT NULL", (peer,))
                self._sent_sequences[peer].clear()
            query = "UPDATE sent SET acknowledged = 1 WHERE peer = ? AND key = ? AND sequence = ?"
            self._db.executemany(query, [(peer, *ack) for ack in acks])
        # Rejected slots are acknowledged too, because a resend would be rejected again.
        pending_acks = self._pending_acks[peer]
        for key, sequence, _ in slots:
            if key in pending_acks or len(pending_acks) < MAX_PAYLOAD_ITEMS:
                pending_acks[key] = max(sequence, pending_acks.get(key, 0))
        return stored_keys

    def has_slot(self, peer: str, key: str) -> bool:
        """Return whether slot `key` has been received from `peer`."""
        return bool(self._fetch_row("received", "sequence", peer, key))

    def has_capacity(self, peer: str, key: str, size: int) -> bool:
        """Return whether `peer` stays within its slot and byte quotas with `size` bytes in slot `key`."""
        query = "SELECT count(*), total(size) FROM received WHERE peer = ? AND archived <= ? AND key != ?"
        for with_archived, max_slots, max_bytes in (
            (0, MAX_SLOTS, MAX_STORED_BYTES),
            (1, MAX_TOTAL_SLOTS, MAX_TOTAL_BYTES),
        ):
            slot_count, stored_bytes = self._db.execute(query, (peer, with_archived, key)).fetchone()
            if slot_count >= max_slots or stored_bytes + size > max_bytes:
                return False
        return True

    def is_acknowledged(self, peers: Collection[str]) -> bool:
        """Return whether `peers` have acknowledged every slot sent to them."""
        return not any(peer in peers for peer, _, _ in self._list_unacknowledged())

    def collect_payloads(self, peers: Collection[str], *, resend: bool) -> list[tuple[str, bytes]]:
        """Return (peer, payload) pairs with pending acknowledgements and unsent slots, and mark these sent.

        With `resend`, include all unacknowledged slots.
        """
        outgoing: dict[str, list[Slot]] = {peer: [] for peer in peers if self._pending_acks.get(peer)}
        for peer, key, sequence in self._list_unacknowledged():
            if peer in peers and (resend or self._sent_sequences[peer].get(key) != sequence):
                self._sent_sequences[peer][key] = sequence
                outgoing.setdefault(peer, []).append(Slot(key, sequence, *self._fetch_row("sent", "value", peer, key)))
        return [
            (peer, payload)
            for peer, slots in outgoing.items()
            for payload in build_payloads(list(self._pending_acks.pop(peer, {}).items()), slots)
        ]

    def _list_unacknowledged(self) -> list[tuple[str, str, int]]:
        return self._db.execute("SELECT peer, key, sequence FROM sent WHERE NOT acknowledged").fetchall()

    def _fetch_row(self, table: str, column: str, peer: str, key: str) -> tuple[Any, ...]:
        query = f"SELECT {column} FROM {table} WHERE peer = ? AND key = ?"
        return self._db.execute(query, (peer, key)).fetchone() or ()
