"""Verification of every log under a path, individually and against each other."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import combinations
from pathlib import Path

from carpool_auditor.checks.findings import Finding
from carpool_auditor.checks.log_verifier import LogVerifier
from carpool_auditor.cross_checks.gaps import GapCollector
from carpool_auditor.cross_checks.result import LogSummary, VerificationResult, sort_findings
from carpool_auditor.cross_checks.round_consistency import RoundConsistencyChecker
from carpool_auditor.cross_checks.witnesses import check_against_witnesses, compare_copies
from carpool_auditor.log.discovery import LOG_FILE, LogSource, find_sources
from carpool_core.common.text import format_count
from carpool_core.identity.audit_events import LogsVerified
from carpool_core.identity.home import PartyHome


def verify_logs(
    path: Path, auditor: PartyHome | None = None, *, partial: bool = False, requested_at: datetime | None = None
) -> VerificationResult:
    """Verify the logs under `path`; raise CarpoolError if there are none.

    With `partial`, a missing log is a note instead of a finding. An export older than `requested_at` is a
    finding. The `auditor` home supplies the trusted cards and, if verification passes, records each log's
    head for the next audit.
    """
    # 1. Verify each log individually: hash chain, signatures, blobs, and policy replay.
    round_checker = RoundConsistencyChecker()
    verifiers = [LogVerifier(source, round_checker) for source in find_sources(path)]
    for verifier in verifiers:
        verifier.run_checks()
    witnesses = [*verifiers, *_verify_auditor_log(auditor, verifiers)]

    # 2. Read new entries: a running party may have appended while its witnesses' logs were read.
    for verifier in verifiers:
        if not verifier.source.is_export:
            verifier.verify_new_entries(collect_heads=False)

    # 3. Compare each log with the heads and round values that other parties recorded.
    gap_collectors = [GapCollector(verifier) for verifier in verifiers]
    coverages = [check_against_witnesses(collector, witnesses) for collector in gap_collectors]
    for first, second in combinations(gap_collectors, 2):
        if (owner := first.verifier.owner) and second.verifier.owner and owner.id == second.verifier.owner.id:
            compare_copies(first, second)
    by_path = {verifier.source.label: verifier for verifier in verifiers}
    for finding in round_checker.iter_findings():
        by_path[finding.path or ""].add_finding(finding.rule, finding.entry, finding.why)

    # 4. Check each owner's identity against the auditor and the other logs, and find missing logs.
    for verifier in verifiers:
        _check_identity(verifier, verifiers, auditor)
        if requested_at and verifier.exported_at and verifier.exported_at < requested_at:
            reason = f"this export is dated {verifier.exported_at:%F %T} UTC, before it was asked for"
            verifier.add_finding("witness", verifier.entry_count - 1, reason)
    is_single_party = _is_single_party(path, verifiers)
    missing = [] if is_single_party else list(_find_missing_logs(verifiers))

    summaries = list(map(LogSummary.from_verifier, verifiers, coverages, strict=True))
    findings = [finding for verifier in witnesses for finding in sort_findings(verifier.findings)]
    gaps = [gap for collector in gap_collectors for gap in collector.list_gaps()]
    notes = [*map(str, gaps), *(note for verifier in verifiers for note in verifier.notes)]
    notes += [_describe_stale_export(summary) for summary in summaries if summary.beyond]
    if partial:
        notes += [f"{finding.party}: its log is not here, and was not audited" for finding in missing]
    else:
        findings += missing
    theft_count = sum(bool(verifier.stolen_key_indices) for verifier in verifiers)
    result = VerificationResult(summaries, findings, notes, is_single_party, auditor is not None, gaps, theft_count)
    if auditor and result.ok:
        _record_verified_heads(auditor, verifiers)
    return result


def _verify_auditor_log(auditor: PartyHome | None, verifiers: Sequence[LogVerifier]) -> list[LogVerifier]:
    if auditor is None or any(verifier.owner == auditor.card for verifier in verifiers):
        return []
    auditor_verifier = LogVerifier(LogSource(auditor.root / LOG_FILE))
    auditor_verifier.run_checks()
    return [auditor_verifier]


def _record_verified_heads(auditor: PartyHome, verifiers: Sequence[LogVerifier]) -> None:
    """Log each verified head, so that a later audit detects rewrites even of unwitnessed entries."""
    chains = [verifier.chain for verifier in verifiers if verifier.chain and verifier.owner != auditor.card]
    heads = [chain.head for chain in chains if chain.head]
    auditor.trusted.add_cards([chain.owner for chain in chains])  # follows the rotations that the logs show
    for head in heads:
        auditor.log.observe_head(head)
    auditor.log.append(LogsVerified(logs=len(heads)))


def _check_identity(verifier: LogVerifier, verifiers: Sequence[LogVerifier], auditor: PartyHome | None) -> None:
    if (card := verifier.owner) is None:
        return
    cards = auditor.trusted.load_cards() | {auditor.card.id: auditor.card} if auditor else {}
    known = cards.get(card.id)
    if auditor and not (known and (known == card or card.is_successor_of(known) or known.is_successor_of(card))):
        fingerprint = next((other.fingerprint for other in cards.values() if other.name == card.name), None)
        hint = f"; the card trusted under that name is {fingerprint}" if fingerprint else ""
        verifier.add_finding("identity", 0, f"its card ({card.fingerprint}) is not one that you trust{hint}")
    for peer in verifiers:
        trusted = peer.replayer.trusted_parties.get(card.id) if peer.replayer else None
        if trusted and trusted != (card.name, card.role):
            reason = f"it logged the {card.role} {card.name} as the {trusted.role} {trusted.name}"
            peer.add_finding("identity", None, reason[:300])


def _is_single_party(path: Path, verifiers: Sequence[LogVerifier]) -> bool:
    """Return whether `path` holds one party, auditors aside, and no unrelated subdirectory.

    Other subdirectories, as in a simulation's output, indicate that the other parties' logs were removed.
    """
    audited = [verifier for verifier in verifiers if verifier.owner is None or verifier.owner.role != "auditor"]
    if len({verifier.owner.id if verifier.owner else verifier.name for verifier in audited}) > 1:
        return False
    directories = {verifier.source.directory for verifier in verifiers}
    if path.is_file() or path in directories:
        return True
    return all(any(directory.is_relative_to(child) for directory in directories) for child in path.glob("*/"))


def _find_missing_logs(verifiers: Sequence[LogVerifier]) -> Iterator[Finding]:
    handled_ids = {verifier.owner.id for verifier in verifiers if verifier.owner}
    unreadable = {verifier.name for verifier in verifiers if verifier.owner is None}
    for verifier in verifiers:
        if verifier.replayer is None or (verifier.owner and verifier.owner.role == "auditor"):
            continue
        for party_id in verifier.observed_heads.party_ids:
            name = trusted.name if (trusted := verifier.replayer.trusted_parties.get(party_id)) else party_id
            if party_id not in handled_ids and name not in unreadable:
                handled_ids.add(party_id)
                max_index = max(head.entry_index for head in verifier.observed_heads.iter_heads(party_id))
                reason = f"its log is not here, and {verifier.name} saw it reach entry {max_index}"
                yield Finding("missing", name[:100], None, None, reason)


def _describe_stale_export(summary: LogSummary) -> str:
    return (
        f"{summary.party}: its export says that it was taken at {summary.exported:%F %T} UTC. Others have since seen "
        f"{format_count(summary.beyond, 'later entry', 'later entries')}, which this audit does not cover. "
        "If you asked for the export after that time, the log was cut"
    )
