"""One-sentence descriptions of log entries."""

import re
from collections.abc import Callable
from typing import Any

from carpool_auditor.checks.findings import MALFORMED_DATA_ERRORS
from carpool_auditor.log.parser import LogEntry
from carpool_auditor.output.phrases import (
    NameResolver,
    describe_attribution,
    describe_charge,
    describe_close,
    describe_erasure,
    describe_grant,
    describe_model_review,
    describe_private_copy,
    describe_responses,
    describe_rotation,
    format_detail,
    format_pairs,
    format_short_list,
)
from carpool_core.identity import audit_events as events
from carpool_policy.description import format_period

__all__ = ["DESCRIPTIONS", "NameResolver", "describe_entry"]

_MAX_DESCRIPTION_LENGTH = 1200
_SINGULAR_PATTERN = re.compile(r"(?<![\w,.])1 (sensor|reading|round|sum|site|log|vehicle|byte|survivor|forecast)s\b")


# A format string over the event's fields, or a function of the event and a NameResolver.
_TEMPLATES: dict[type[events.AuditEvent], str | Callable[[Any, NameResolver], str]] = {
    events.LogCreated: "Began this log as the {card[role]} {card[name]}",
    events.KeysRotated: describe_rotation,
    events.LogRestored: lambda e, _: (
        f"Declared a restore from {'a copy made by hand' if e.in_place else 'a backup'}; entries since then are lost"
    ),
    events.BackupCreated: "Made an encrypted backup of its home",
    events.ClockConfirmed: "The owner confirmed that the clock is right",
    events.ClockSetBack: "Found that the clock was set back",
    events.CardUpdated: "Took the new keys of {card[name]}",
    events.PartiesTrusted: lambda e, _: f"Trusted the cards of {format_short_list(name for _, name, _ in e.parties)}",
    events.PartyUntrusted: "Stopped trusting {name}",
    events.RelayJoined: "Joined a relay ({relay})",
    events.HeadsWitnessed: "Recorded the latest entries of other parties' logs",
    events.PacketsDropped: lambda e, _: f"Dropped packets that it could not accept ({format_pairs(e.packets)})",
    events.LogExported: "Exported this log for an auditor",
    events.LogsVerified: "Verified {logs} logs, and recorded their latest entries",
    events.PolicyAdopted: "Put policy {policy:.12} in force",
    events.ReadingsAdding: "Began to import {readings:,} readings of {sensors:,} sensors into {dataset}",
    events.ReadingsAdded: "Added {readings:,} readings to {dataset}; {unchanged:,} were there already",
    events.ReadingsReplacing: "Began to replace the readings of {sensors:,} sensors in {dataset} from {start} to {end}",
    events.ReadingsReplaced: "Replaced {dataset} readings: {changed:,} changed, {removed:,} removed, {added:,} added",
    events.PointsAdding: "Began to import {points:,} GPS points of {vehicles:,} vehicles into {dataset}",
    events.PointsAdded: "Added {points:,} GPS points to {dataset}",
    events.DataChangeFailed: "The last `{action}` was refused or did not complete",
    events.DeviceAdding: "Registered the {type} device {device} for {dataset}",
    events.DeviceRemoving: "Removed the device {device}",
    events.IngestionStarted: lambda e, _: (
        f"Began to take batches for {e.dataset}{f' from the device {e.device}' if e.device else ''}, "
        f"until {e.until:.19} UTC"
    ),
    events.ReadingsErased: describe_erasure,
    events.PrivacyCharged: describe_charge,
    events.PrivateCopyPlanned: describe_private_copy,
    events.DatasetsListed: lambda e, _: f"Listed datasets for orchestrators: {format_short_list(e.datasets)}",
    events.StudyRequested: lambda e, names: f"{names(e.orchestrator)} asked to run {e.name}",
    events.SubmissionRejected: lambda e, names: (
        f"Rejected a request from {names(e.orchestrator)}{format_detail(e.reason)}"
    ),
    events.StudyGranted: describe_grant,
    events.StudyDenied: lambda e, _: f"The owner denied the study{format_detail(e.reason)}",
    events.GrantRevoked: lambda e, _: f"The owner revoked the grant{format_detail(e.reason)}",
    events.RequestRefused: lambda e, _: f"Refused a step ({e.reason.lower().replace('_', ' ')})",
    events.SecretsDiscarded: "The sum of round {round} failed its check, so the key was deleted",
    events.DataRead: "Read {sensors:,} sensors",
    events.ForecastServed: "Made its own forecast for {sensors:,} sensors, showing {readings_shown:,} recent readings",
    events.StatementSigned: "Told the members its sample count ({parameters[samples]:,}) and limits for epoch {epoch}",
    events.SecretsDealt: "Dealt the members' key for epoch {epoch}",
    events.EpochJoined: lambda e, names: f"Joined epoch {e.epoch} with a key from {names(e.dealer)}",
    events.KeysShared: "Entered round {round} ({query}) in a cohort of {cohort}",
    events.InputUploaded: "Sent {byte_count:,} masked and encrypted bytes in round {round}",
    events.SurvivorsSigned: "Signed the list of {survivors} survivors of round {round}",
    events.SharesDisclosed: "Gave the shares that unmask the sum of round {round}",
    events.SumDecrypted: "Decrypted the sum of round {round}",
    events.SumApplied: "Applied the sum of round {round} to its model",
    events.ClusterReported: "Told the orchestrator its main cluster",
    events.StateReceived: lambda e, names: f"Took model state {e.state:.12} from {names(e.sender)}",
    events.StateSent: lambda e, names: f"Gave model state {e.state:.12} to {names(e.recipient)}",
    events.StateReused: lambda e, names: f"Started from the model of {names(e.earlier)}",
    events.ModelFinalizing: "Began to build its own model from state {state:.12}, and to score it on its readings",
    events.ModelsReviewed: describe_model_review,
    events.ModelActivated: lambda e, _: (
        f"The owner {'rolled back to' if e.action == 'rollback' else 'promoted'} this model for {e.dataset}"
    ),
    events.ApiTokenAdding: "Issued the API token {token}",
    events.ApiTokenRemoving: "Removed the API token {token}",
    events.ApiUseStarted: "Served forecasts to the API token {token}, and may do so until {until}",
    events.ApiUseCounted: "Served {forecasts:,} forecasts to the API token {token}",
    events.ForecastsShared: lambda e, names: (
        f"Began to share forecasts of {e.sensors:,} sensors with {names(e.partner)}"
    ),
    events.ForecastsWithdrawn: lambda e, names: f"Stopped sharing forecasts with {names(e.partner)}",
    events.PartnerForecastsStored: lambda e, names: f"Stored forecasts of {e.sensors:,} sensors from {names(e.owner)}",
    events.PartnerForecastsDeleted: lambda e, names: f"Deleted the forecasts from {names(e.owner)} ({e.reason})",
    events.ModelReleased: "Gave the model (state {state:.12}) to the orchestrator",
    events.StudyClosed: describe_close,
    events.StudySubmitted: "Submitted {name}",
    events.SitesResponded: describe_responses,
    events.HandshakeStarted: lambda e, names: f"Began epoch {e.epoch} with {names.format_names(e.roster)}",
    events.CohortInvited: "Invited a cohort to round {round} ({query})",
    events.UploadsSummed: "Added the encrypted uploads of {survivors} sites in round {round}",
    events.RoundDropped: "Dropped round {round}",
    events.SitesTimedOut: lambda e, names: f"Had no answer in time ({e.step}) from {names.format_names(e.sites)}",
    events.ModelReceived: lambda e, names: f"Received the model from {names(e.site)}",
}
DESCRIPTIONS = {event_type.kind: template for event_type, template in _TEMPLATES.items()}


def _describe_context(entry: LogEntry) -> str:
    """Return the end of the description that comes from the entry's policy context or attribution."""
    match entry.event:
        case events.StudyGranted() | events.StudyDenied() | events.GrantRevoked() | events.ModelActivated():
            return describe_attribution(entry.event.attribution)
        case events.DataRead():
            scope = entry.context["scope"]
            period = format_period(scope["first_day"], scope["last_day"]) or "any day"
            purpose = "its own forecasts" if entry.context["use"] == "forecast" else "the study"
            return f" of {scope['dataset']} ({period}) for {purpose}"
        case events.SumDecrypted() | events.SumApplied() if released := entry.context.get("released"):
            return f", and told the orchestrator the pooled {format_short_list(released)}"
    return ""


def describe_entry(entry: LogEntry, names: NameResolver) -> str:
    """Return a description of `entry`. It may contain untrusted text, which the caller must escape.

    An entry of an unknown kind, or with malformed data, is described by its keys and values.
    """
    try:
        template = DESCRIPTIONS[entry.kind]
        text = template.format_map(vars(entry.event)) if isinstance(template, str) else template(entry.event, names)
        text = _SINGULAR_PATTERN.sub(r"1 \1", text) + _describe_context(entry)
    except MALFORMED_DATA_ERRORS:
        text = entry.kind.replace("_", " ").capitalize() + format_detail(format_pairs(entry.data))
    return text if len(text) <= _MAX_DESCRIPTION_LENGTH else text[:_MAX_DESCRIPTION_LENGTH] + "…"
