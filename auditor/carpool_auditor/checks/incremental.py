"""Incremental verification of a growing log, so that the console need not recheck every signature."""

import hashlib
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from carpool_auditor.checks.log_verifier import LogVerifier
from carpool_auditor.cross_checks.gaps import GapCollector
from carpool_auditor.cross_checks.result import LogSummary, VerificationResult, sort_findings
from carpool_auditor.cross_checks.witnesses import WitnessCoverage
from carpool_auditor.log.discovery import LogSource
from carpool_core.identity.blob_store import BLOB_DIRECTORY
from carpool_core.identity.log_format import SignedLogHead

type _FileStats = dict[Path, tuple[int, ...]]


class IncrementalVerifier:
    """Verifies only appended entries, provided that the earlier bytes and the blobs are unchanged."""

    def __init__(self, log_path: Path) -> None:
        self._source = LogSource(log_path)
        self._verifier: LogVerifier | None = None
        self._file_stats: _FileStats = {}
        self._result: VerificationResult | None = None
        self._verified_head: SignedLogHead | None = None
        self._pending: Future[VerificationResult] | None = None
        self._lock, self._start_lock = threading.Lock(), threading.Lock()

    def verify_log(self) -> VerificationResult:
        """Return the result for the current log, blocking until verification completes."""
        with self._lock:
            file_stats = self._stat_files()
            if self._result is None or file_stats != self._file_stats:
                self._result, self._file_stats = self._run_verifier(file_stats), file_stats
            return self._result

    def get_latest_result(self, timeout: float = 0.1) -> tuple[VerificationResult | None, bool]:
        """Return (last result, whether it is current) within `timeout` seconds.

        A slower verification continues in a thread. The result is None until the first one completes.
        """
        with self._start_lock:
            if self._pending is None or self._pending.done():
                self._pending = Future()
                threading.Thread(target=self._resolve_future, args=[self._pending], daemon=True).start()
            pending = self._pending
        try:
            return pending.result(timeout), True
        except TimeoutError:
            return self._result, False

    def _resolve_future(self, future: Future[VerificationResult]) -> None:
        try:
            future.set_result(self.verify_log())
        except Exception as error:
            future.set_exception(error)

    def _stat_files(self) -> _FileStats:
        file_stats: _FileStats = {}
        for path in (self._source.log_path, *(self._source.directory / BLOB_DIRECTORY).glob("[0-9a-f]*")):
            with suppress(OSError):
                stat = path.stat()
                file_stats[path] = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        return file_stats

    def _run_verifier(self, file_stats: _FileStats) -> VerificationResult:
        if (verifier := self._verifier) and self._can_resume(verifier, file_stats):
            verifier.verify_new_entries(collect_heads=False)
        else:
            verifier = LogVerifier(self._source)
            verifier.run_checks()
        self._verifier = verifier
        self._check_verified_head(verifier)
        summary = LogSummary.from_verifier(verifier, WitnessCoverage())
        findings = sort_findings(verifier.findings)
        gaps = GapCollector(verifier).list_gaps()
        notes = verifier.notes + list(map(str, gaps))
        return VerificationResult([summary], findings, notes, alone=True, cards_checked=False, gaps=gaps)

    def _check_verified_head(self, verifier: LogVerifier) -> None:
        """Report a finding if the log no longer contains the last verified head, even if re-signed."""
        head = self._verified_head
        if verifier.is_broken or verifier.chain is None:
            return
        if head is None or verifier.chain.get_hash(head.index) == head.hash:
            self._verified_head = verifier.chain.head
        else:
            reason = f"the log was cut short or rewritten: it was seen here with another entry {head.index}"
            verifier.mark_broken("witness", min(head.index, verifier.entry_count), reason)

    def _can_resume(self, verifier: LogVerifier, file_stats: _FileStats) -> bool:
        """Return whether the blobs and the bytes that `verifier` has read are intact and unchanged."""
        changed_paths = {path for path, stats in self._file_stats.items() if file_stats.get(path) != stats}
        has_bad_blob = any(finding.rule == "kept" for finding in verifier.findings)  # it may have been restored
        if verifier.is_broken or has_bad_blob or changed_paths - {self._source.log_path}:
            return False
        digest, remaining = hashlib.sha256(), verifier.offset
        with suppress(OSError), self._source.log_path.open("rb") as file:
            while remaining and (block := file.read(min(remaining, 1 << 20))):
                digest.update(block)
                remaining -= len(block)
        return digest.digest() == verifier.digest.digest()
