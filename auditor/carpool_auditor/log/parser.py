"""Parsing of log lines into entries, without signature verification."""

import json
import math
import os
import re
from binascii import a2b_hex
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from itertools import chain
from typing import Any, BinaryIO

from carpool_auditor.checks.findings import MALFORMED_DATA_ERRORS, CheckFailedError
from carpool_core.identity.audit_events import EVENT_TYPES, AuditEvent, CardUpdated, KeysRotated, LogCreated
from carpool_core.identity.log_format import LOG_VERSION, MAX_LINE_BYTES, parse_line
from carpool_core.identity.party_certificate import PartyCertificate

MAX_NESTING_DEPTH = 32
_BATCH_BYTES = 2**19

# Header fields have a fixed order and encoding, so that searches can filter lines without parsing them.
HEADER_PATTERN = re.compile(
    rb'\{"version":[12],"index":(\d{1,18}),"previous":"([0-9a-f]{64})","time":"([0-9T:.-]{23}\+00:00)",'
    rb'"kind":"(\w{1,64})","study":(null|"[^"\\]*(?:\\.[^"\\]*)*"),"data":'
)
_VERSION_PATTERN = re.compile(rb'\{"version":(\d{1,9}),')
_OBSERVED_HEADS_KEY = ',"saw":'
_TRAILER_PATTERNS = {  # by the start of the line
    '{"version":1': re.compile(r'(),"signature":".{128}"\}'),
    '{"version":2': re.compile(r'(?:,"branch":([1-9]\d{0,17}))?,"salt":"[0-9a-f]{32}","signature":".{128}"\}'),
}


@dataclass(slots=True)
class LogEntry:
    """One parsed log line; `observed_heads` holds the signed heads of other parties' logs."""

    index: int
    previous_hash: bytes
    time: datetime
    kind: str
    study: str | None
    data: dict[str, Any]
    event: AuditEvent | None  # `data`, parsed; None if this release does not know `kind`
    observed_heads: list[Any]
    hash: bytes
    signature: bytes
    branch: int

    @property
    def has_context(self) -> bool:
        """Whether the entry claims to be an authorized action, which logs the inputs of its policy check."""
        return "occasion" in self.data

    @property
    def context(self) -> Any:
        """The logged PolicyContext, unvalidated. Raises KeyError unless `has_context`."""
        return self.data["occasion"]

    def parse_card(self) -> PartyCertificate:
        """Return the card that this entry holds; raise CheckFailedError if it has no valid one."""
        try:
            if not isinstance(self.event, LogCreated | KeysRotated | CardUpdated):
                raise ValueError(f"an entry of kind={self.kind} holds no card")
            return PartyCertificate.model_validate_json(json.dumps(self.event.card))
        except MALFORMED_DATA_ERRORS:
            raise CheckFailedError("chain", "the card in this entry was changed") from None

    def parse_first_card(self) -> PartyCertificate:
        """Return the log owner's first card; raise CheckFailedError unless this is a valid first entry."""
        if self.index != 0 or not isinstance(self.event, LogCreated):
            raise CheckFailedError("chain", "the log's first entry was removed or moved")
        return self.parse_card()


def _parse_finite_float(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value


_DECODER = json.JSONDecoder(parse_float=_parse_finite_float, parse_constant=_parse_finite_float)


def parse_entry(line: bytes) -> LogEntry:
    """Parse `line`, which excludes its newline; raise CheckFailedError if it is malformed."""
    try:
        if len(line) >= MAX_LINE_BYTES or not (header := HEADER_PATTERN.match(line)):
            raise ValueError("the line is too long or does not match HEADER_PATTERN")
        text = line.decode("ascii")
        data, data_end = _DECODER.raw_decode(text, header.end())
        heads, heads_end = _DECODER.raw_decode(text, data_end + len(_OBSERVED_HEADS_KEY))
        trailer = _TRAILER_PATTERNS[text[:12]].fullmatch(text, heads_end)
        if not text.startswith(_OBSERVED_HEADS_KEY, data_end) or trailer is None:
            raise ValueError("the fields after `data` are not those of this version")
        if type(data) is not dict or type(heads) is not list:
            raise ValueError("`data` is not an object, or `saw` is not an array")
        if line.count(b"[") + line.count(b"{") > MAX_NESTING_DEPTH:
            _check_nesting([data, heads])
        index, previous_hash, time = int(header[1]), a2b_hex(header[2]), datetime.fromisoformat(header[3].decode())
        kind, study, branch = header[4].decode(), _parse_study(header[5]), int(trailer[1] or 0)
        event = EVENT_TYPES[kind].from_data(data) if kind in EVENT_TYPES else None
        return LogEntry(index, previous_hash, time, kind, study, data, event, heads, *parse_line(line), branch)
    except MALFORMED_DATA_ERRORS:
        reason = "this line was changed or added: it is not an entry"
        if line.endswith(b'"}\r') or line.startswith(BOM_UTF8):
            reason = "this line was changed, as by an editor or a copy made as text"
        elif (version := _VERSION_PATTERN.match(line)) and int(version[1]) > LOG_VERSION:
            reason = "this line was changed, or a later carpool wrote it (if so, upgrade)"
        raise CheckFailedError("chain", reason) from None


def iter_entry_batches(lines: Iterable[bytes]) -> Iterator[list[tuple[bytes, LogEntry]]]:
    """Yield `lines` with their entries, about _BATCH_BYTES at a time. An error follows all the lines before it."""
    batch, byte_count = [], 0
    try:
        for line in lines:
            batch.append((line, parse_entry(line)))
            if (byte_count := byte_count + len(line)) >= _BATCH_BYTES:
                yield batch
                batch, byte_count = [], 0
    except CheckFailedError, OSError:
        yield batch
        raise
    yield batch


@lru_cache(maxsize=64)
def _parse_study(encoded: bytes) -> str | None:
    """Decode the study field, rejecting non-canonical encodings, which could evade a raw line filter."""
    study: str | None = json.loads(encoded)
    if json.dumps(study).encode() != encoded:
        raise ValueError("`study` is not canonically encoded")
    return study


def _check_nesting(containers: list[Any]) -> None:
    for _ in range(MAX_NESTING_DEPTH):
        children = chain.from_iterable(parent.values() if type(parent) is dict else parent for parent in containers)
        containers = [child for child in children if type(child) in (dict, list)]
    if containers:
        raise ValueError(f"the nesting depth exceeds MAX_NESTING_DEPTH={MAX_NESTING_DEPTH}")


def find_log_end(file: BinaryIO) -> tuple[int, int]:
    """Return the offset after the last complete line, and the file size.

    Writers never modify the bytes before that offset.
    """
    size = os.fstat(file.fileno()).st_size
    for window_size in (8192, MAX_LINE_BYTES):
        start = max(0, size - window_size)
        newline_index = os.pread(file.fileno(), size - start, start).rfind(b"\n")
        if newline_index >= 0 or start == 0:
            return start + newline_index + 1, size
    return size, size  # the last line exceeds the entry size limit, so it is not a partial write


def iter_lines(file: BinaryIO, start: int, end: int) -> Iterator[bytes]:
    """Yield the lines between offsets `start` and `end`, without newlines; oversized lines are split."""
    file.seek(start)
    while start < end and (line := file.readline(min(MAX_LINE_BYTES, end - start))):
        start += len(line)
        yield line.removesuffix(b"\n")
