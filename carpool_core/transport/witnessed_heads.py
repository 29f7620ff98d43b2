"""The latest head of each peer's log. Packets return it to that peer, which thereby detects a rolled-back home."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from carpool_core.common.atomic_io import write_atomic
from carpool_core.common.serialization import FrozenModel
from carpool_core.errors import CarpoolError
from carpool_core.identity.log_format import SignedLogHead
from carpool_core.identity.party_certificate import PartyCertificate
from carpool_core.transport.messages import Message

_SAVE_INTERVAL_SECONDS = 5


class WitnessNotice(Message, kind=200):
    """An empty message, sent only for the witnessed head that its packet carries."""


class _StoredHeads(FrozenModel):
    version: Literal[1] = 1
    heads: dict[str, SignedLogHead]


class WitnessedHeads:
    """Heads by party id, cached in the home at `root`. The log has them too, so the cache need not be durable."""

    def __init__(self, root: Path) -> None:
        self._path = root / "witnessed.json"
        self._heads: dict[str, SignedLogHead] = {}
        with suppress(CarpoolError):
            self._heads = _StoredHeads.load(self._path).heads
        self._key_ids: dict[str, bytes] = {}
        self._is_changed, self._next_save_at = False, 0.0

    def get_head(self, party: str) -> SignedLogHead | None:
        """Return the latest head of `party`, or None if it has sent none."""
        return self._heads.get(party)

    def discard_stolen_head(self, card: PartyCertificate) -> bool:
        """Discard the party's head if it declared a theft and a retired key signed that head; return whether it did.

        A thief can sign a position that none of the party's later heads exceeds.
        """
        head = self._heads.get(card.id)
        if not card.stolen_key_count or head is None or head.is_signed_by(card.signing_key):
            return False
        del self._heads[card.id]
        return True

    def is_notice_due(self, head: SignedLogHead, key_id: bytes) -> bool:
        """Return whether `head` is the first under a new packet key, and differs from the stored head.

        The sender may have restarted from a copy, so it must get the stored head before `head` replaces that.
        """
        is_new_key = self._key_ids.get(head.party) != key_id
        self._key_ids[head.party] = key_id
        return is_new_key and self._heads.get(head.party, head) != head

    def add_head(self, head: SignedLogHead) -> None:
        """Store `head` if it is later than the party's stored head."""
        if (last := self._heads.get(head.party)) is None or head.position > last.position:
            self._heads[head.party], self._is_changed = head, True
            if time.monotonic() >= self._next_save_at:
                self.save()

    def save(self) -> None:
        """Write the heads if they have changed and the disk has room."""
        self._next_save_at = time.monotonic() + _SAVE_INTERVAL_SECONDS
        with suppress(OSError):
            if self._is_changed:
                write_atomic(self._path, _StoredHeads(heads=self._heads).to_json(), durable=False)
                self._is_changed = False
