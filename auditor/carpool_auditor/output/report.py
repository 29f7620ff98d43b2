"""The audit report: one HTML page with no scripts or external resources."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import islice
from json import dumps

from carpool_auditor.checks.aggregation_steps import AGGREGATION_STEPS
from carpool_auditor.checks.findings import MALFORMED_DATA_ERRORS, RULE_TITLES, CheckFailedError
from carpool_auditor.cross_checks.result import LogSummary, VerificationResult
from carpool_auditor.log.blob_reader import BlobReader
from carpool_auditor.log.discovery import LogSource
from carpool_auditor.log.search import LogFilter, LogRow, iter_rows, load_names
from carpool_auditor.output.descriptions import NameResolver
from carpool_core.identity import audit_events as events
from carpool_core.reporting.templates import render_template
from carpool_core.study.grants import Grant
from carpool_core.study.spec import StudySpec
from carpool_core.study.templates import match_template
from carpool_policy.description import describe_logged_policy

_STUDY_STATUSES: dict[type, str] = {
    events.StudyRequested: "waiting",
    events.StudySubmitted: "submitted",
    events.SubmissionRejected: "rejected",
    events.StudyGranted: "approved",
    events.StudyDenied: "denied",
    events.GrantRevoked: "revoked",
    events.StudyClosed: "closed",
}
_ACCESS_EVENTS = (
    *(events.ReadingsAdding, events.PointsAdding, events.ReadingsErased),
    *(events.ReadingsAdded, events.PointsAdded, events.ReadingsReplacing, events.ReadingsReplaced),
    *(events.DataChangeFailed, events.PrivacyCharged, events.BackupCreated, events.LogRestored),
    *(events.ApiTokenAdding, events.ApiTokenRemoving, events.ApiUseCounted, events.ForecastsWithdrawn),
    *(events.DeviceAdding, events.DeviceRemoving, events.IngestionStarted),
    *(events.ModelReleased, events.ModelReceived, events.StateSent, events.StateReused),
)


@dataclass
class StudyHistory:
    """One study's status, decisions and aggregation totals in one log."""

    digest: str
    name: str
    status: str = "no request logged"
    decisions: list[LogRow] = field(default_factory=list)
    grant: Grant | None = None
    spec: StudySpec | None = None
    template: str | None = None  # shipped template that the code matches byte for byte
    sum_count: int = 0
    bytes_sent: int = 0
    released: set[str] = field(default_factory=set)  # categories released to the orchestrator


@dataclass
class PolicyHistory:
    """A policy's description by section, and the entries that activated it."""

    description: dict[str, str]  # empty if the policy blob is missing or altered
    adoptions: list[LogRow] = field(default_factory=list)


class PartyHistory:
    """Studies, policies and accesses from the entries before the first break in the hash chain."""

    def __init__(self, summary: LogSummary, names: NameResolver) -> None:
        self.summary = summary
        self.studies: dict[str, StudyHistory] = {}
        self.policies: dict[str, PolicyHistory] = {}
        self.accesses: list[tuple[LogRow, str | None]] = []  # (row, policy digest)
        source = LogSource.from_label(summary.path)
        self._blobs = BlobReader(source.directory)
        for row in islice(iter_rows(source, LogFilter(), names), summary.entries):
            with suppress(CheckFailedError, *MALFORMED_DATA_ERRORS):  # verification already reported it
                self._add_row(row)

    def _add_row(self, row: LogRow) -> None:
        event, context = row.event, row.data.get("occasion", {})
        reads_data = "scope" in context and not isinstance(event, AGGREGATION_STEPS)
        if reads_data or event is None or isinstance(event, _ACCESS_EVENTS):
            policy_digest = str(row.data["policy"]) if "policy" in row.data else None
            self.accesses.append((replace(row, data={}, event=None), policy_digest))
        if isinstance(event, events.PolicyAdopted):
            policy = self.policies.setdefault(event.policy, PolicyHistory({}))
            policy.adoptions.append(row)
            policy.description = describe_logged_policy(self._blobs.load_policy(event.policy))
        if row.study is None:
            return
        study = self.studies.setdefault(row.study, StudyHistory(row.study, row.study_name or ""))
        if status := _STUDY_STATUSES.get(type(event)):
            if status != "closed" or study.status not in ("denied", "revoked"):
                study.status = status
            study.decisions.append(row)
        study.sum_count += isinstance(event, (events.InputUploaded, events.UploadsSummed))
        study.released.update(map(str, context.get("released", ())))
        if isinstance(event, events.InputUploaded):
            study.bytes_sent += event.byte_count
        elif isinstance(event, events.StudyGranted):
            study.grant = Grant.model_validate_json(dumps(event.grant))
            approved = self._blobs.load_study(study.grant)
            study.spec, study.template = approved.spec, match_template(approved.code_file)


def render_report(result: VerificationResult) -> str:
    """Return the HTML for `result`, with the history of each party, sites first."""
    names = load_names([LogSource.from_label(log.path) for log in result.logs if log.entries])
    histories = [PartyHistory(log, names) for log in sorted(result.logs, key=lambda log: log.role != "site")]
    values = {"result": result, "histories": histories, "names": names, "rule_titles": RULE_TITLES}
    return render_template("carpool_auditor", "report.html", now=datetime.now(UTC), **values)
