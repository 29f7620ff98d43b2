"""Filtering and pagination of log entries. Entries are not verified here; see `verify_logs`."""

import heapq
import io
import json
import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, BinaryIO

from carpool_auditor.checks.findings import CheckFailedError
from carpool_auditor.log.discovery import LogSource, find_sources
from carpool_auditor.log.parser import find_log_end, iter_lines, parse_entry
from carpool_auditor.output.descriptions import NameResolver, describe_entry
from carpool_core.errors import CarpoolError
from carpool_core.identity.audit_events import EVENT_TYPES, AuditEvent, PartiesTrusted, StudyRequested, StudySubmitted
from carpool_core.identity.log_format import MAX_LINE_BYTES
from carpool_core.study.bundle import find_study

UNREADABLE_KIND = "unreadable"
_BLOCK_BYTES = 1 << 18
_FILTER_PATTERN = re.compile(  # HEADER_PATTERN without its slow parts
    rb'(?s)\{"version":\d+,"index":\d+,"previous":".{64}","time":"(.{23})\+00:00","kind":"([^"]+)","study":'
)
_KINDS_WITH_NAMES = (PartiesTrusted.kind, StudyRequested.kind, StudySubmitted.kind)


@dataclass(frozen=True)
class LogFilter:
    """Search criteria. An entry must match every field that is set."""

    kinds: Sequence[str] = ()
    study: str | None = None  # full digest
    party_id: str | None = None  # must occur in the entry's data
    since: datetime | None = None
    until: datetime | None = None  # exclusive


class _RawLineFilter:
    """Applies a LogFilter to unparsed lines, which is many times faster than parsing them."""

    def __init__(self, log_filter: LogFilter) -> None:
        self._matches_all = log_filter == LogFilter()
        self._kinds = {kind.encode(errors="replace") for kind in log_filter.kinds}
        self._study = json.dumps(log_filter.study)[1:-1].encode() if log_filter.study else b""
        self._party_id = json.dumps(log_filter.party_id).encode() if log_filter.party_id else b""
        self._since = _encode_timestamp(log_filter.since) if log_filter.since else b""
        self._until = _encode_timestamp(log_filter.until) if log_filter.until else b"~"

    def can_match_block(self, block: bytes) -> bool:
        """Return False only if no line in `block` can match."""
        # With more than two kinds, the substring searches cost more than they save.
        has_kind = not 0 < len(self._kinds) <= 2 or any(b'"kind":"%b"' % kind in block for kind in self._kinds)
        return has_kind and self._study in block and self._party_id in block

    def matches_line(self, line: bytes) -> bool:
        """Return whether `line` matches. A line without a valid header matches only the empty filter."""
        if self._matches_all:
            return True
        if (header := _FILTER_PATTERN.match(line)) is None:
            return False
        time, kind = header.groups()
        return (
            self._since <= time < self._until
            and (not self._kinds or kind in self._kinds)
            and (not self._study or line.startswith(b'"%b"' % self._study, header.end()))
            and (not self._party_id or line.find(self._party_id, header.end(), line.rfind(b',"saw":[')) >= 0)
        )


def _encode_timestamp(time: datetime) -> bytes:
    return time.astimezone(UTC).isoformat(timespec="milliseconds")[:23].encode()


def parse_datetime(text: str, *, end_of_day: bool = False) -> datetime:
    """Parse ISO 8601 `text` to UTC, assuming UTC if it has no offset; raise CarpoolError if invalid.

    With `end_of_day`, a date without a time means the following midnight.
    """
    try:
        time = datetime.fromisoformat(text) + timedelta(days=end_of_day and len(text) <= len("2027-01-31"))
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except ValueError, OverflowError:
        raise CarpoolError(f"{text!r} is not a time", "Write it like 2027-01-31 or 2027-01-31T09:30") from None


@dataclass(frozen=True)
class LogRow:
    """One entry for display. Its strings are untrusted and must be escaped. Field names up to `data` are JSON keys."""

    time: datetime | None  # `time` and `index` are None for an unparsable line
    party: str
    index: int | None
    kind: str
    study: str | None
    study_name: str | None
    what: str
    data: dict[str, Any] = field(default_factory=dict)
    event: AuditEvent | None = None


def _parse_row(line: bytes, party: str, names: NameResolver) -> LogRow:
    try:
        entry = parse_entry(line)
    except CheckFailedError:
        description = "A line that is not an entry; `carpool audit verify` says which"
        return LogRow(None, party, None, UNREADABLE_KIND, None, None, description)
    names.add_entry(entry)
    study_name, text = names(entry.study) if entry.study else None, describe_entry(entry, names)
    return LogRow(entry.time, party, entry.index, entry.kind, entry.study, study_name, text, entry.data, entry.event)


@dataclass(frozen=True)
class LogPage:
    """One page of matching rows."""

    rows: list[LogRow]  # newest first
    next_offset: int | None  # `before` for the next page, or None on the last page


def read_page(
    log_path: Path, log_filter: LogFilter, names: NameResolver, *, before: int | None = None, page_size: int = 50
) -> LogPage:
    """Return the last `page_size` matching rows that precede the byte offset `before`.

    The log is read backwards, only as far as needed. Offsets stay valid while the log grows.
    """
    owner, line_filter, rows = LogSource(log_path).read_owner(), _RawLineFilter(log_filter), list[LogRow]()
    with log_path.open("rb") as file:
        end = find_log_end(file)[0]
        end = end if before is None else min(max(before, 0), end)
        for start, block in _iter_blocks_reversed(file, end):
            lines = io.BytesIO(block).readlines() if line_filter.can_match_block(block) else []
            while lines:
                if not line_filter.matches_line(line := lines.pop()):
                    continue
                if len(rows) == page_size:
                    return LogPage(rows, start + sum(map(len, lines)) + len(line))
                rows.append(_parse_row(line.removesuffix(b"\n"), owner.name if owner else log_path.parent.name, names))
    return LogPage(rows, None)


def _iter_blocks_reversed(file: BinaryIO, end: int) -> Iterator[tuple[int, bytes]]:
    """Yield (offset, block) pairs from `end` to the start of `file`; blocks hold complete lines."""
    while end > 0:
        for window_size in (_BLOCK_BYTES, MAX_LINE_BYTES + 1):
            start = max(0, end - window_size)
            block = os.pread(file.fileno(), end - start, start)
            if line_start := block.find(b"\n", 0, -1) + 1 if start else 0:
                break
        yield (end := start + line_start), block[line_start:]


def iter_rows(
    source: LogSource, log_filter: LogFilter, names: NameResolver, limit: int | None = None
) -> Iterator[LogRow]:
    """Yield matching rows, oldest first. With `limit`, parse only the last `limit` matches."""
    if not source.log_path.is_file():
        raise CarpoolError(f"{source.log_path} is missing", "Restore it; `carpool audit verify` tells what others saw")
    party = owner.name if (owner := source.read_owner()) else source.directory.absolute().name
    with source.log_path.open("rb") as file:
        matches = filter(_RawLineFilter(log_filter).matches_line, iter_lines(file, 0, find_log_end(file)[0]))
        for line in deque(matches, limit) if limit else matches:
            yield _parse_row(line, party, names)


def load_names(sources: Sequence[LogSource]) -> NameResolver:
    """Return a resolver for the party and study names that the logs in `sources` record."""
    names = NameResolver()
    for source in sources:
        deque(iter_rows(source, LogFilter(_KINDS_WITH_NAMES), names), 0)  # parsing a row records its names
    names.names_by_key |= {owner.id: owner.name for source in sources if (owner := source.read_owner())}
    return names


def search_logs(
    path: Path, log_filter: LogFilter, study: str | None = None, party: str | None = None, limit: int | None = None
) -> Iterator[LogRow]:
    """Return the matching rows of every log under `path`, merged by time; only the last `limit` if set.

    `study` is a name or digest prefix. `party` is a name or id, and selects that party's log if present,
    otherwise the entries that reference it. Raise CarpoolError for an unknown study, party or kind.
    """
    sources = find_sources(path)
    names = load_names(sources)
    if study is not None:
        studies = {key: name for key, name in names.names_by_key.items() if re.fullmatch(r"[0-9a-f]{64}", key)}
        log_filter = replace(log_filter, study=find_study(study, studies, "carpool audit log --kind requested"))
    if party is not None:
        parties = {key: name for key, name in names.names_by_key.items() if len(key) == 32}
        party_ids = [key for key, name in parties.items() if party.casefold() in (name.casefold(), key)]
        if not party_ids:
            choices = ", ".join(sorted(set(parties.values()))[:20])
            raise CarpoolError(f"No party called {party!r} is in these logs", f"Choose from {choices}")
        if own_logs := [source for source in sources if (owner := source.read_owner()) and owner.id in party_ids]:
            sources = own_logs
        else:
            log_filter = replace(log_filter, party_id=party_ids[-1])
    for kind in set(log_filter.kinds) - EVENT_TYPES.keys():
        if not any(any(iter_rows(source, LogFilter([kind]), names)) for source in sources):
            choices = ", ".join(sorted(EVENT_TYPES))
            raise CarpoolError(f"There is no kind of entry called {kind!r}", f"Choose from {choices}")
    streams = [iter_rows(source, log_filter, names, limit) for source in sources]
    rows = heapq.merge(*streams, key=lambda row: row.time or datetime.min.replace(tzinfo=UTC))
    return iter(deque(rows, limit) if limit else rows)
