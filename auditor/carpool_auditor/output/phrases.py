"""Names, values and the longer sentences of log entry descriptions."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from functools import partial
from itertools import chain
from typing import Any

from carpool_auditor.checks.findings import MALFORMED_DATA_ERRORS
from carpool_auditor.log.parser import LogEntry
from carpool_core.common.text import format_count, format_list
from carpool_core.identity import audit_events as events
from carpool_core.study.bundle import abbreviate_digest

_UNLISTED_ERASURE_FIELDS = {"by", "readings", "normalized_device", "other_spellings"}


@dataclass
class NameResolver:
    """Maps party ids and study digests to names; an unknown key resolves to its abbreviation."""

    names_by_key: dict[str, str] = field(default_factory=dict)

    def __call__(self, key: str) -> str:
        return self.names_by_key.get(key) or abbreviate_digest(key)

    def format_names(self, keys: Iterable[str]) -> str:
        """Return the names of `keys`, comma-separated and truncated after eight."""
        return format_short_list(map(self, keys))

    def add_entry(self, entry: LogEntry) -> None:
        """Record the party or study names in `entry`, ignoring malformed data."""
        with suppress(*MALFORMED_DATA_ERRORS):  # `verify_logs` reports it
            match event := entry.event:
                case events.PartiesTrusted():
                    self.names_by_key |= {str(party): str(name) for party, name, _ in event.parties}
                case events.StudyRequested() | events.StudySubmitted() if entry.study:
                    self.names_by_key[entry.study] = event.name


format_short_list = partial(format_list, default="none", limit=8)


def format_detail(detail: str) -> str:
    """Return `detail` after a colon, or nothing if it is empty."""
    return f": {detail}" if detail else ""


def _format_value(value: object) -> str:
    """Return a JSON `value` in words, without brackets or quotes."""
    match value:
        case bool():
            return "yes" if value else "no"
        case dict():
            return f"({format_pairs(value)})"
        case list() | tuple():
            return format_short_list(map(_format_value, value))
    return "none" if value is None else str(value)


def format_pairs(data: Mapping[str, Any]) -> str:
    """Return the keys and values of `data` in words, without those of an authorization."""
    return ", ".join(
        f"{key.replace('_', ' ')} {_format_value(value)}"
        for key, value in data.items()
        if key not in ("policy", "occasion")
    )


def describe_attribution(attribution: events.Attribution | None) -> str:
    """Return a sentence that names who decided, or nothing for an automatic decision."""
    return f". Decided by {attribution.author}{format_detail(attribution.comment)}" if attribution else ""


def describe_charge(event: events.PrivacyCharged, _: NameResolver) -> str:
    """Return the description of an entry for a charge."""
    noise, days = " without noise" if event.rho is None else "", _format_day_count(event.days)
    return f"Charged one release{noise} of {event.dataset} to {days}, for a {event.reason}"


def describe_private_copy(event: events.PrivateCopyPlanned, _: NameResolver) -> str:
    """Return the description of an entry for a private copy."""
    days = _format_day_count(chain.from_iterable(event.releases.values()))
    omitted = f", leaving out {_format_day_count(event.days_over_cap)} over the cap" if event.days_over_cap else ""
    return f"Chose {days} of {event.dataset} for the private copy{omitted}"


def _format_day_count(ranges: Iterable[tuple[date, date]]) -> str:
    return format_count(sum((last - first).days + 1 for first, last in ranges), "day")


def describe_grant(event: events.StudyGranted, names: NameResolver) -> str:
    """Return the description of an entry for a grant."""
    grant = event.grant
    approver = "The owner" if grant["approver"] == "owner" else "The policy"
    renewal = f", as a renewal of {names(grant['renews'])}" if grant["renews"] else ""
    return f"{approver} approved code {abbreviate_digest(grant['code'])} for {names(grant['orchestrator'])}{renewal}"


def describe_rotation(event: events.KeysRotated, _: NameResolver) -> str:
    """Return the description of an entry for a rotation."""
    is_stolen = event.card["retired_keys"][-1]["stolen"]
    return "Declared its keys stolen, and replaced them and its fingerprint" if is_stolen else "Replaced its keys"


def describe_erasure(event: events.ReadingsErased, _: NameResolver) -> str:
    """Return the description of an entry for an erasure."""
    criteria = {key: value for key, value in event if key in event.model_fields_set - _UNLISTED_ERASURE_FIELDS}
    reason = "at the owner's request" if event.by == "owner" else "older than the policy's retention period"
    erased = "a vehicle's points" if event.readings is None else format_count(event.readings, "reading")
    return f"Erased {erased} {reason} ({format_pairs(criteria)})"


def describe_model_review(event: events.ModelsReviewed, names: NameResolver) -> str:
    """Return the description of an entry for a model review."""
    return "Reviewed its active models" + "".join(
        f"; {change.dataset} now uses {names(change.study) if change.study else 'no model'} ({change.cause})"
        for change in event.changes
    )


def describe_close(event: events.StudyClosed, _: NameResolver) -> str:
    """Return the description of an entry for a study's close."""
    return "Closed the study after " + (f"{event.rounds:,} rounds" if event.sums is None else f"{event.sums:,} sums")


def describe_responses(event: events.SitesResponded, names: NameResolver) -> str:
    """Return the description of an entry for sites' responses."""
    return "Heard from sites: " + format_short_list(f"{names(site)} {status}" for site, status in event.sites.items())
