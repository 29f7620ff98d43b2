"""The signed heads of other logs that one log records."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from carpool_auditor.checks.findings import MALFORMED_DATA_ERRORS, CheckFailedError
from carpool_auditor.log.parser import LogEntry

_HEAD_STRUCT = struct.Struct("Q32s64sQQd")
_PARTY_ID_PATTERN = re.compile(r"[0-9a-f]{32}")


class ObservedHead(NamedTuple):
    """Another log's signed head, as recorded by a witness."""

    entry_index: int
    hash: bytes
    signature: bytes
    branch: int
    witness_index: int  # index of the witness's entry that records it
    observed_at: float  # epoch seconds, by the witness's clock


class ObservedHeads:
    """Observed heads by party id, packed into bytes because they can outnumber the entries."""

    def __init__(self) -> None:
        self._packed: dict[str, bytearray] = {}

    @property
    def party_ids(self) -> list[str]:
        """The ids of the parties with an observed head."""
        return list(self._packed)

    def add_entry(self, entry: LogEntry) -> None:
        """Store the heads in `entry`; raise CheckFailedError if one is malformed."""
        try:
            for party_id, index, entry_hash, signature, *branch in entry.observed_heads:
                if party_id not in self._packed and not _PARTY_ID_PATTERN.fullmatch(party_id):
                    raise ValueError(party_id)
                signed_hash = bytes.fromhex(entry_hash), bytes.fromhex(signature)
                packed = _HEAD_STRUCT.pack(index, *signed_hash, *(branch or [0]), entry.index, entry.time.timestamp())
                self._packed.setdefault(party_id, bytearray()).extend(packed)
        except (*MALFORMED_DATA_ERRORS, struct.error):
            raise CheckFailedError("witness", "its record of another log's head is malformed") from None

    def iter_heads(self, party_id: str) -> Iterator[ObservedHead]:
        """Iterate over the observed heads of `party_id`'s log, in the order recorded."""
        return map(ObservedHead._make, _HEAD_STRUCT.iter_unpack(self._packed.get(party_id, b"")))
