"""The result of an audit. Dataclass field names are keys of `carpool audit verify --json`."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

from carpool_auditor.checks.findings import Finding
from carpool_auditor.checks.log_verifier import LogVerifier
from carpool_auditor.cross_checks.gaps import DeclaredGap
from carpool_auditor.cross_checks.witnesses import WitnessCoverage
from carpool_core.common.text import format_count


@dataclass(frozen=True)
class LogSummary:
    """Owner, counts, times and status of one verified log."""

    party: str
    role: str | None
    fingerprint: str | None
    path: str
    entries: int  # count up to the first break in the hash chain
    acts: int  # count of actions re-evaluated against the policy
    last_witnessed: int | None
    unwitnessed: int  # entries after `last_witnessed`, whose completeness cannot be proved
    began: datetime | None
    ended: datetime | None
    exported: datetime | None
    beyond: int  # entries known to have been appended after the export
    ok: bool

    @classmethod
    def from_verifier(cls, verifier: LogVerifier, coverage: WitnessCoverage) -> Self:
        """Summarize a `verifier` that has run, with its witness `coverage`."""
        return cls(
            party=verifier.name,
            role=verifier.owner.role if verifier.owner else None,
            fingerprint=verifier.owner.fingerprint if verifier.owner else None,
            path=verifier.source.label,
            entries=verifier.entry_count,
            acts=verifier.replayer.action_count if verifier.replayer else 0,
            last_witnessed=coverage.last_index,
            unwitnessed=verifier.entry_count - (0 if coverage.last_index is None else coverage.last_index + 1),
            began=verifier.created_at,
            ended=verifier.chain.last_entry.time if verifier.chain and verifier.chain.last_entry else None,
            exported=verifier.exported_at,
            beyond=coverage.post_export_count,
            ok=not verifier.findings,
        )


@dataclass(frozen=True)
class VerificationResult:
    """Summaries and findings for all audited logs."""

    logs: list[LogSummary]
    findings: list[Finding]  # sorted by entry index within each log
    notes: list[str]  # limitations that do not fail verification
    alone: bool  # only one party's log was present, so there were no cross-checks
    cards_checked: bool  # against the auditor's trusted cards
    gaps: list[DeclaredGap] = field(default_factory=list)
    theft_count: int = 0  # logs that contradict a witness, with only a declared key theft as the explanation

    @property
    def ok(self) -> bool:
        """Whether there are no findings."""
        return not self.findings

    @property
    def complete_until(self) -> datetime | None:
        """The earliest export time of a log known to have grown since its export, or None."""
        return min((log.exported for log in self.logs if log.beyond and log.exported), default=None)

    @property
    def limitations(self) -> list[str]:
        """One sentence for each property that this audit could not prove."""
        unwitnessed = format_count(sum(log.unwitnessed for log in self.logs), "entry comes", "entries come")
        limitations = [f"{unwitnessed} after the last that another party witnessed, and cannot be proved complete"]
        if self.alone:
            limitations.append("One party's log was checked alone: only the others' show if it was cut or rewritten")
        if not self.cards_checked:
            limitations.append("No trusted cards identify the logs' owners, so confirm each fingerprint with its owner")
        return limitations

    @property
    def headline(self) -> str:
        """A one-line summary of the outcome."""
        if self.findings:
            return f"Not verified: {format_count(len(self.findings), 'finding')}"
        logs, actions = format_count(len(self.logs), "log"), format_count(sum(log.acts for log in self.logs), "action")
        entries = format_count(sum(log.entries for log in self.logs), "entry", "entries")
        qualifier = " alone" if self.alone else ""
        counts = {"declared gap": len(self.gaps), "declared key theft": self.theft_count}
        if declarations := [format_count(count, noun) for noun, count in counts.items() if count]:
            qualifier += f" with {' and '.join(declarations)}"
        if until := self.complete_until:
            qualifier += f" only up to {until:%F %T} UTC"
        return f"Verified{qualifier}: {logs}, {entries}, {actions} checked again against the policy"


def sort_findings(findings: list[Finding]) -> list[Finding]:
    """Return `findings` sorted by entry index, with those that have no index last."""
    return sorted(findings, key=lambda finding: (finding.entry is None, finding.entry or 0))
