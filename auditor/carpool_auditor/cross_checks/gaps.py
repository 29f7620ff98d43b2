"""Declared gaps: the entries that a restore lost, as far as other logs show them."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime

from carpool_auditor.checks.hash_chain import Restore
from carpool_auditor.checks.log_verifier import LogVerifier
from carpool_core.common.text import format_count, format_list, format_timestamp


@dataclass(frozen=True)
class DeclaredGap:
    """One restore in a log. The field names are keys of `carpool audit verify --json`."""

    party: str
    entry: int  # index of the `restored` entry
    in_place: bool
    since: datetime  # time of the entry before it
    restored: datetime
    lost: int  # a lower bound, since entries after the last witnessed one leave no trace
    first_lost: int | None
    last_lost: int | None
    witnesses: list[str]

    def __str__(self) -> str:
        source = "a copy made by hand" if self.in_place else f"a backup of {format_timestamp(self.since)}"
        text = f"{self.party}: declared gap at entry {self.entry}. It was restored at "
        text += f"{format_timestamp(self.restored)} from {source}. "
        if not self.lost:
            return text + "No log here witnessed an entry that was lost"
        entries = f"{format_count(self.lost, 'entry', 'entries')} ({self.first_lost} to {self.last_lost})"
        witnesses = format_list(self.witnesses, limit=8)
        text += f"At least {entries} that this audit cannot check are missing from it, as seen by {witnesses}"
        if self.first_lost is not None and self.first_lost < self.entry:
            text += f". Its entries {self.first_lost} to {self.entry - 1} contradict the witnesses, and prove nothing"
        return text


@dataclass
class _LostEntries:
    indices: range = range(0)
    witnesses: set[str] = field(default_factory=set)


class GapCollector:
    """Attributes signed entries that the log of `verifier` lacks to its restores."""

    def __init__(self, verifier: LogVerifier) -> None:
        self.verifier = verifier
        self._lost = defaultdict[Restore, _LostEntries](_LostEntries)

    def add_lost_entry(self, branch: int, index: int, witness: str) -> bool:
        """Count an entry in the gap of the first later restore, and return whether that explains its absence.

        A backup's entries are all in the restored log, so a restore explains none before its own index. A home
        that was copied back by hand may have written entries before the declaration, so that explains any.
        """
        chain = self.verifier.chain
        later = (restore for restore in (chain.restores if chain else ()) if restore.branch > branch)
        if (restore := next(later, None)) is None or (index < restore.index and not restore.is_in_place):
            return False
        lost = self._lost[restore]
        known = lost.indices or range(restore.index, index)
        lost.indices = range(min(known.start, index), max(known.stop, index + 1))
        lost.witnesses.add(witness)
        return True

    def list_gaps(self) -> list[DeclaredGap]:
        """Return a gap for every restore in the log, whether or not a lost entry is known."""
        gaps = []
        for restore in self.verifier.chain.restores if self.verifier.chain else ():
            indices = self._lost[restore].indices
            gap = DeclaredGap(
                party=self.verifier.name,
                entry=restore.index,
                in_place=restore.is_in_place,
                since=restore.previous_time,
                restored=restore.time,
                lost=max(indices.stop - indices.start, 0),
                first_lost=indices[0] if indices else None,
                last_lost=indices[-1] if indices else None,
                witnesses=sorted(self._lost[restore].witnesses),
            )
            gaps.append(gap)
        return gaps
