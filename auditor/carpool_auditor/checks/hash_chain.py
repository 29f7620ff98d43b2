"""Signature and hash link verification for one log, across its key rotations and restores."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import batched, chain

from carpool_auditor.checks.findings import CheckFailedError, require
from carpool_auditor.log.observed_heads import ObservedHead
from carpool_auditor.log.parser import LogEntry
from carpool_core.common.parallel import map_parallel
from carpool_core.identity.audit_events import KeysRotated, LogRestored
from carpool_core.identity.log_format import GENESIS_HASH, SignedLogHead
from carpool_core.identity.party_certificate import PartyCertificate

_SIGNATURES_PER_TASK = 64


@dataclass(frozen=True)
class Restore:
    """A `restored` entry, which begins `branch`."""

    index: int
    branch: int
    is_in_place: bool
    previous_time: datetime
    time: datetime


class HashChain:
    """The verified entry hashes of one log. `owner` is the card whose key signed the last of them."""

    def __init__(self, owner: PartyCertificate) -> None:
        self.owner = owner
        self.last_entry: LogEntry | None = None
        self.restores: list[Restore] = []
        self.stolen_key_index: int | None = None  # of the last rotation that declared a theft
        self._hashes = bytearray()
        self._valid_signatures: set[tuple[bytes, SignedLogHead]] = set()  # each head with the key that signed it

    def __len__(self) -> int:
        return len(self._hashes) // 32

    def get_hash(self, index: int) -> bytes:
        """Return the 32-byte hash of entry `index`, or empty bytes if `index` is past the end."""
        return bytes(self._hashes[32 * index : 32 * index + 32])

    def get_branch(self, index: int) -> int:
        """Return the branch of entry `index`."""
        return max((restore.branch for restore in self.restores if restore.index <= index), default=0)

    @property
    def head(self) -> SignedLogHead | None:
        """The signed head of the last entry, or None if the chain is empty."""
        return self._build_head(self.last_entry) if self.last_entry else None

    def find_signing_key(self, observed: ObservedHead, other_keys: Iterable[bytes]) -> bytes | None:
        """Return the key, among the owner's and `other_keys`, that signed `observed`, or None."""
        head = SignedLogHead(self.owner.id, observed.entry_index, observed.hash, observed.signature, observed.branch)
        return next(filter(head.is_signed_by, (*reversed(self.owner.signing_keys), *other_keys)), None)

    def precheck_signatures(self, entries: Sequence[LogEntry]) -> None:
        """Verify `entries` against the owner's key on all cores, so that `append_entry` can skip the valid ones."""
        key, tasks = self.owner.signing_key, batched(map(self._build_head, entries), _SIGNATURES_PER_TASK, strict=False)
        valid = map_parallel(lambda heads: [(key, head) for head in heads if head.is_signed_by(key)], list(tasks))
        self._valid_signatures = set(chain.from_iterable(valid))

    def _build_head(self, entry: LogEntry) -> SignedLogHead:
        return SignedLogHead(self.owner.id, entry.index, entry.hash, entry.signature, entry.branch)

    def append_entry(self, entry: LogEntry) -> None:
        """Append `entry`; raise CheckFailedError if its signature, index, previous hash or branch is wrong."""
        last, is_rotation = self.last_entry, isinstance(entry.event, KeysRotated)
        signer = entry.parse_card() if is_rotation else self.owner
        key, head = signer.signing_key, self._build_head(entry)
        is_signed = (key, head) in self._valid_signatures or head.is_signed_by(key)
        require(is_signed, "chain", "this line was changed: its signature does not match")
        if entry.index < len(self):
            raise CheckFailedError("chain", f"entry {entry.index} is repeated here")
        if entry.index > len(self):
            raise CheckFailedError("chain", f"this entry was removed or moved: entry {entry.index} is in its place")
        is_linked = entry.previous_hash == (last.hash if last else GENESIS_HASH)
        require(is_linked, "chain", "it does not follow the entry before: the log's owner signed one of the two again")
        if is_rotation:
            require(signer.descends_from(self.owner), "chain", "the new key was not endorsed by the owner's last one")
            if signer.fingerprint != self.owner.fingerprint:
                self.stolen_key_index = entry.index
        if last and isinstance(entry.event, LogRestored):
            require(entry.branch > last.branch, "chain", "this restore does not begin a later branch")
            is_in_place = entry.data.get("in_place") is True
            self.restores.append(Restore(entry.index, entry.branch, is_in_place, last.time, entry.time))
        else:
            require(entry.branch == (last.branch if last else 0), "chain", "its branch changed with no restore")
        self._hashes += entry.hash
        self.last_entry, self.owner = entry, signer
