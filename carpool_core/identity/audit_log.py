"""A party's audit log: a hash chain with one signed JSON entry per line."""

import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from carpool_core.common.atomic_io import fsync_file, lock_file
from carpool_core.errors import AuditLogWriteError
from carpool_core.identity.audit_events import AuditEvent, ClockSetBack, HeadsWitnessed, KeysRotated, LogRestored
from carpool_core.identity.clock_monitor import CLOCK_TOLERANCE, ClockMonitor
from carpool_core.identity.keys import PrivateKeys
from carpool_core.identity.log_format import MAX_LINE_BYTES, SignedLogHead, build_line

type Entries = Mapping[str, Mapping[str, object]]  # event data by kind

_MAX_LOST_BRANCH = 10**17  # a thief can sign any branch, and an auditor accepts at most 18 digits


class AuditLog:
    """An append-only log, safe across processes and threads. An entry is on disk when its append returns.

    Access raises `AuditLogWriteError` if the file is unwritable or does not end in this party's entry.
    """

    def __init__(self, path: Path, keys: PrivateKeys) -> None:
        self.path, self._keys, self._party = path, keys, keys.party_id
        self.clock = ClockMonitor(path.with_name("clock.json"), self.get_last_time)
        self._head: SignedLogHead | None = None
        self._last_time = datetime.min.replace(tzinfo=UTC)  # of the entry at `_head`
        self._file_state = (-1, -1)  # inode and size when `_head` was cached
        self._pending_heads: list[SignedLogHead] = []
        self._last_observed: dict[str, SignedLogHead] = {}
        self._lock = threading.Lock()

    def create_log(self, event: AuditEvent) -> None:
        """Create the log file with its first entry; raise FileExistsError if the file exists."""
        self.path.touch(mode=0o600, exist_ok=False)
        with self._open() as descriptor:
            self._write_entries(descriptor, None, None, {event.kind: event.to_data()})

    def append(self, event: AuditEvent, study: str | None = None) -> None:
        """Append one signed entry; raise CarpoolError if it exceeds MAX_LINE_BYTES."""
        self.append_entries(study, {event.kind: event.to_data()})

    def append_entries(self, study: str | None, entries: Entries) -> None:
        """Append already serialized entries with one fsync; a failed write is rolled back."""
        with self._open() as descriptor:
            head = self._read_head(descriptor)
            if self._last_time - datetime.now(UTC) > CLOCK_TOLERANCE:
                self._write_entries(descriptor, head, None, {ClockSetBack.kind: {}})
            self._write_entries(descriptor, self._head, study, entries)

    def append_rotation(self, event: KeysRotated, old_signing_key: bytes) -> None:
        """Continue a log that `old_signing_key` signed; do nothing if this log's keys have signed it already."""
        with self._open() as descriptor:
            head = self._read_head(descriptor, old_signing_key)
            if head.is_signed_by(old_signing_key):
                self._write_entries(descriptor, head, None, {event.kind: event.to_data()})

    def append_restore(self, event: LogRestored, lost_branch: int = 0) -> None:
        """Begin a branch above `lost_branch`. It is numbered by the time, so two restores of one backup differ."""
        with self._open() as descriptor:
            head = self._read_head(descriptor)
            branch = max(head.branch + 1, min(lost_branch, _MAX_LOST_BRANCH) + 1, time.time_ns() // 10**6)
            self._write_entries(descriptor, head, None, {event.kind: event.to_data()}, branch)

    def observe_head(self, head: SignedLogHead) -> None:
        """Queue another party's head, to be written with the next entry or by `flush`.

        A head older than the party's last is ignored: the last covers it, and a relay can replay old ones.
        """
        with self._lock:
            last = self._last_observed.get(head.party)
            if last is None or (head != last and head.position >= last.position):
                self._last_observed[head.party] = head
                self._pending_heads.append(head)

    def reset_observed_head(self, party: str) -> None:
        """Make `observe_head` accept the next head of `party`, whatever its position."""
        with self._lock:
            self._last_observed.pop(party, None)

    @property
    def pending_head_count(self) -> int:
        """The number of observed heads that are not yet written."""
        return len(self._pending_heads)

    def flush(self) -> None:
        """Write any pending observed heads in a `witnessed` entry."""
        if self._pending_heads:
            self.append(HeadsWitnessed())

    def get_head(self) -> SignedLogHead:
        """Return the signed head of the last entry, rereading the file only if its inode or size changed."""
        with self._lock, suppress(OSError):
            stat_result = os.stat(self.path)  # noqa: PTH116
            if self._head and self._file_state == (stat_result.st_ino, stat_result.st_size):
                return self._head
        with self._open() as descriptor:
            return self._read_head(descriptor)

    def get_last_time(self) -> datetime:
        """Return the time of the last entry."""
        self.get_head()
        return self._last_time

    @contextmanager
    def _open(self) -> Iterator[int]:
        # Open by path each time, without O_CREAT, to detect a log that was removed or replaced.
        try:
            with self._lock, lock_file(self.path, os.O_RDWR) as descriptor:
                yield descriptor
        except OSError as error:
            raise AuditLogWriteError(
                f"Cannot write the audit log {self.path} ({error.strerror}), so nothing more is done",
                "Free some space or restore the file, then try again",
            ) from None

    def _read_head(self, descriptor: int, *other_signing_keys: bytes) -> SignedLogHead:
        stat_result = os.fstat(descriptor)
        if self._head is not None and self._file_state == (stat_result.st_ino, stat_result.st_size):
            return self._head
        for read_size in (8192, 2 * MAX_LINE_BYTES):
            start = max(0, stat_result.st_size - read_size)
            *lines, partial_line = os.pread(descriptor, read_size, start).split(b"\n")
            if len(lines) > 1 or start == 0:
                break
        try:
            head, last_time = SignedLogHead.from_line(self._party, lines[-1])
            if not any(map(head.is_signed_by, (self._keys.signing_key, *other_signing_keys))):
                raise ValueError("the entry's signature does not match")
        except ValueError, IndexError:
            raise AuditLogWriteError(
                f"The audit log {self.path} does not end in an entry that this party and release wrote, "
                "so nothing more is done",
                "Restart this command if the keys were just rotated, or else run `carpool restore` with a backup",
            ) from None
        if partial_line:  # a crash interrupted this entry, so its action never took effect
            os.ftruncate(descriptor, stat_result.st_size - len(partial_line))
        self._head, self._last_time = head, last_time
        self._file_state = stat_result.st_ino, stat_result.st_size - len(partial_line)
        return head

    def _write_entries(
        self, descriptor: int, head: SignedLogHead | None, study: str | None, entries: Entries, new_branch: int = 0
    ) -> None:
        lines, now, branch = b"", datetime.now(UTC), new_branch or (head.branch if head else 0)
        if head:  # before the entry, whose time would otherwise pass for the trusted one
            self.clock.record_time(now, self._last_time)
        for kind, data in entries.items():
            observed = [] if lines else [observed_head.to_json() for observed_head in self._pending_heads]
            head, line = build_line(self._keys, head, branch, now, kind, study=study, data=data, saw=observed)
            lines += line
        stat_result = os.fstat(descriptor)
        try:
            written = 0
            while written < len(lines):
                written += os.pwrite(descriptor, lines[written:], stat_result.st_size + written)
            fsync_file(descriptor)
        except OSError:
            os.ftruncate(descriptor, stat_result.st_size)
            raise
        self._head, self._last_time = head, now
        self._file_state = stat_result.st_ino, stat_result.st_size + len(lines)
        self._pending_heads.clear()
