"""Detection of a home that was replaced by an earlier copy, from the heads that its peers witnessed."""

import mmap
from bisect import bisect_left
from collections import OrderedDict
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NoReturn

from carpool_core.common.serialization import FrozenModel
from carpool_core.errors import AuditLogWriteError
from carpool_core.identity.log_format import SignedLogHead

if TYPE_CHECKING:
    from carpool_core.identity.home import PartyHome

ROLLBACK_FILE = "rollback.json"
_MAX_CACHED_HEADS = 4096


class RollbackRecord(FrozenModel):
    """Which peer held a head that the log lacks. While this file exists, the home stays off the relay."""

    version: Literal[1] = 1
    witness: str
    index: int
    branch: int


def require_no_rollback(root: Path) -> None:
    """Raise AuditLogWriteError if the home at `root` was found to be an earlier copy, and that is undeclared."""
    if record := RollbackRecord.load_optional(root / ROLLBACK_FILE):
        _raise_rollback_error(root, record)


def _raise_rollback_error(root: Path, record: RollbackRecord) -> NoReturn:
    raise AuditLogWriteError(
        f"{root} is an earlier copy of this home: {record.witness} saw an entry {record.index:,} that its log lacks",
        "Use the newer home if it still exists, or else run `carpool restore --in-place`. "
        "If this home was never copied back, its keys may be stolen: then also run `carpool rotate-keys --stolen`",
    )


class RollbackDetector:
    """Compares the heads that peers return with the log of `home`."""

    def __init__(self, home: PartyHome) -> None:
        self._home = home
        self._known_hashes = OrderedDict[bytes, None]()

    def record_own_head(self, head: SignedLogHead) -> None:
        """Remember that `head` is in the log, which saves a search when a peer returns it."""
        self._known_hashes[head.hash] = None
        if len(self._known_hashes) > _MAX_CACHED_HEADS:
            self._known_hashes.popitem(last=False)

    def check_witnessed_head(self, head: SignedLogHead, witness: str) -> None:
        """Raise AuditLogWriteError, and mark the home, if it signed `head` and its log lacks that entry.

        A head without this party's signature is ignored, as is one from before a declared restore.
        """
        if head.hash in self._known_hashes or not head.is_signed_by(self._home.keys.signing_key):
            return
        last = self._home.log.get_head()
        if head.branch < last.branch or (head.index <= last.index and self._find_hash(head.index) == head.hash):
            self.record_own_head(head)
            return
        record = RollbackRecord(witness=witness, index=head.index, branch=head.branch)
        record.save(self._home.root / ROLLBACK_FILE)
        _raise_rollback_error(self._home.root, record)

    def _find_hash(self, index: int) -> bytes | None:
        """Return the hash of entry `index` by binary search, or None if a line on the way is damaged."""
        with self._home.log.path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as log:

            def read_head(offset: int) -> SignedLogHead:
                line = log[log.rfind(b"\n", 0, offset) + 1 : log.find(b"\n", offset)]
                return SignedLogHead.from_line(self._home.card.id, line)[0]

            try:
                offsets = range(log.rfind(b"\n"))
                return read_head(bisect_left(offsets, index, key=lambda offset: read_head(offset).index)).hash
            except ValueError:
                return None
