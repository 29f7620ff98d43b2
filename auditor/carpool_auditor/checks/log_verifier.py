"""All checks that need only one log."""

import hashlib
from collections import defaultdict
from datetime import datetime

from carpool_auditor.checks.findings import MALFORMED_DATA_ERRORS, CheckFailedError, Finding, LogOwner, Rule, require
from carpool_auditor.checks.hash_chain import HashChain
from carpool_auditor.checks.policy_replay import PolicyReplayer
from carpool_auditor.cross_checks.round_consistency import RoundConsistencyChecker
from carpool_auditor.export import ExportManifest
from carpool_auditor.log.blob_reader import BlobReader
from carpool_auditor.log.discovery import EXPORT_FILE, MAX_MANIFEST_BYTES, LogSource
from carpool_auditor.log.observed_heads import ObservedHeads
from carpool_auditor.log.parser import LogEntry, find_log_end, iter_entry_batches, iter_lines
from carpool_core.common.atomic_io import read_file
from carpool_core.common.text import format_list
from carpool_core.errors import CarpoolError
from carpool_core.identity.audit_events import CardUpdated, LogExported
from carpool_core.identity.clock_monitor import CLOCK_TOLERANCE
from carpool_core.identity.party_certificate import PartyCertificate, read_card

MAX_FINDINGS = 100  # per log; chain and identity findings are exempt


class LogVerifier:
    """Verifies one log, and can resume at `offset` after the log has grown."""

    def __init__(self, source: LogSource, round_checker: RoundConsistencyChecker | None = None) -> None:
        self.source = source
        self.blobs = BlobReader(source.directory)
        self.owner: PartyCertificate | None = None
        self.chain: HashChain | None = None
        self.replayer: PolicyReplayer | None = None
        self.observed_heads = ObservedHeads()
        self.peer_cards = defaultdict[str, list[PartyCertificate]](list)  # by id, of the peers that rotated keys
        self.stolen_key_witnesses: set[str] = set()  # they hold entries that only a key declared stolen signed
        self.stolen_key_indices: set[int] = set()  # of those entries
        self.findings: list[Finding] = []
        self.omitted_count = 0  # findings beyond MAX_FINDINGS
        self.is_broken = False  # entries after the first break in the chain are not trusted
        self.offset = 0
        self.digest = hashlib.sha256()  # of the bytes before `offset`
        self.exported_at: datetime | None = None
        self.created_at: datetime | None = None
        self._round_checker = round_checker
        self._has_partial_line = False
        self._clock_rollback_index: int | None = None
        self._unknown_kinds: set[str] = set()

    @property
    def name(self) -> str:
        """The owner's name, or the directory name if the owner is unknown."""
        return self.owner.name if self.owner else self.source.directory.absolute().name

    @property
    def entry_count(self) -> int:
        """The number of entries before the first break in the hash chain."""
        return len(self.chain or ())

    @property
    def notes(self) -> list[str]:
        """Observations that do not fail verification, each prefixed with `name`."""
        notes = []
        if self._has_partial_line:
            notes.append("its last line is unfinished, as after a crash or during a write, and is not counted")
        if self._clock_rollback_index is not None:
            notes.append(f"its clock was set back before entry {self._clock_rollback_index}")
        if self.chain and (index := self.chain.stolen_key_index) is not None:
            notes.append(f"it declared its keys stolen in entry {index}; a thief could have signed the earlier entries")
        if witnesses := format_list(sorted(self.stolen_key_witnesses), limit=8):
            indices = f"{min(self.stolen_key_indices)} to {max(self.stolen_key_indices)}"
            notes.append(
                f"the stolen keys signed entries that are not in this log ({indices}), as seen by {witnesses}. "
                "Either a thief signed them, or the owner rewrote the log"
            )
        if self._unknown_kinds:
            kinds = ", ".join(sorted(self._unknown_kinds))
            notes.append(f"it has kinds of entry that this release does not know ({kinds:.200})")
        if self.omitted_count:
            notes.append(f"{self.omitted_count:,} more findings are not listed")
        return [f"{self.name}: {note}" for note in notes]

    def add_finding(self, rule: Rule, entry_index: int | None, reason: str) -> None:
        """Record a finding, or only count it if MAX_FINDINGS is reached and `rule` is not exempt."""
        if len(self.findings) < MAX_FINDINGS or rule in ("chain", "identity"):
            self.findings.append(Finding(rule, self.name, self.source.label, entry_index, reason))
        else:
            self.omitted_count += 1

    def mark_broken(self, rule: Rule, entry_index: int, reason: str) -> None:
        """Record a finding after which no further entry is verified."""
        self.is_broken = True
        self.add_finding(rule, entry_index, reason)

    def run_checks(self) -> None:
        """Verify the entries, the home's card, the export manifest and every blob, filling `findings`."""
        self.verify_new_entries()
        self._check_home()
        self._check_manifest()
        reported = " ".join(finding.why for finding in self.findings)
        for digest in self.blobs.list_digests():
            try:
                self.blobs.read_blob(digest)
            except CheckFailedError as failure:
                if failure.reason not in reported:
                    self.add_finding(failure.rule, None, failure.reason)

    def verify_new_entries(self, *, collect_heads: bool = True) -> None:
        """Verify complete lines appended since the last call; `collect_heads` stores observed heads."""
        if self.is_broken:
            return
        try:
            require(self.source.log_path.is_file(), "missing", "its log was deleted")
            with self.source.log_path.open("rb") as file:
                end, size = find_log_end(file)
                self._has_partial_line = end < size
                for batch in iter_entry_batches(iter_lines(file, self.offset, end)):
                    if self.chain:
                        self.chain.precheck_signatures([entry for _, entry in batch])
                    for line, entry in batch:
                        self._verify_entry(entry, collect_heads)
                        self.digest.update(line + b"\n")
                        self.offset += len(line) + 1
            require(self.entry_count, "chain", "the log was emptied")
        except CheckFailedError as failure:
            self.mark_broken(failure.rule, self.entry_count, failure.reason)
        except OSError as error:
            self.mark_broken("missing", self.entry_count, f"its log cannot be read ({error.strerror})")

    def _verify_entry(self, entry: LogEntry, collect_heads: bool) -> None:
        if self.chain is None or self.replayer is None:
            self.owner = card = entry.parse_first_card()
            self.chain, self.replayer, self.created_at = HashChain(card), PolicyReplayer(card, self.blobs), entry.time
            self._log_owner = LogOwner(card.id, card.name, self.source.label)
        previous = self.chain.last_entry
        self.chain.append_entry(entry)
        self.owner = self.chain.owner
        if previous and self._clock_rollback_index is None and previous.time - entry.time > CLOCK_TOLERANCE:
            self._clock_rollback_index = entry.index
        if entry.event is None:
            self._unknown_kinds.add(entry.kind)
        try:
            if collect_heads:
                self.observed_heads.add_entry(entry)
            if isinstance(entry.event, CardUpdated):
                peer = entry.parse_card()
                self.peer_cards[peer.id].append(peer)
            context = self.replayer.replay_entry(entry)
            if self._round_checker and (context or self.chain.owner.role == "orchestrator"):
                self._round_checker.add_entry(self._log_owner, entry, context)
        except CheckFailedError as failure:
            self.add_finding(failure.rule, entry.index, failure.reason)
        except MALFORMED_DATA_ERRORS:
            self.add_finding("form", entry.index, f"it lacks what `{entry.kind}` must say")

    def _check_home(self) -> None:
        if not self.source.is_home or not (self.source.directory / "card.json").is_file():
            return
        try:
            card = read_card(self.source.directory / "card.json")
        except CarpoolError:
            self.add_finding("identity", None, "the card in its home is damaged")
            return
        if self.owner and self.owner != card and not card.descends_from(self.owner):
            self.add_finding("identity", 0, f"this log is in the home of another party, {card.name}")
        elif self.owner and self.owner != card and not self.is_broken:
            self.add_finding("chain", self.entry_count, "the log was cut short: it lacks the rotation to its card")
        self.owner = self.owner or card

    def _check_manifest(self) -> None:
        """Check that an export ends with its `exported` entry, and that the manifest has that head."""
        if not self.source.is_export or self.is_broken or not self.chain or not (last := self.chain.last_entry):
            return
        try:
            path = self.source.directory / EXPORT_FILE
            manifest = ExportManifest.model_validate_json(
                read_file(path, MAX_MANIFEST_BYTES) if path.is_file() else b""
            )
        except CarpoolError, ValueError:
            self.add_finding("chain", None, f"its {EXPORT_FILE} is damaged, or a later carpool wrote it")
            return
        if manifest.index >= self.entry_count:
            reason = f"the log was cut short: it was exported with {manifest.index + 1:,} entries"
            self.mark_broken("chain", self.entry_count, reason)
        elif manifest.head != self.chain.head or not isinstance(last.event, LogExported) or self._has_partial_line:
            self.add_finding("chain", manifest.index + 1, "the log does not end as it was exported")
        else:
            self.exported_at = last.time
