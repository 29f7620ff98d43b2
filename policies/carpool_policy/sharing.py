"""The rules of [sharing], which the site and the auditor both apply, and their description."""

from collections.abc import Iterable

from carpool_core.common.text import format_count, format_list
from carpool_core.identity.party_certificate import PartyCertificate
from carpool_policy.context import DataScope
from carpool_policy.evaluator import PolicyViolation, TrustedParty
from carpool_policy.schema import SharingPolicy

type _Party = TrustedParty | PartyCertificate | None  # None: not trusted


def is_recipient(sharing: SharingPolicy, party: _Party) -> bool:
    """Return whether `party` is a trusted site that `sharing.partners` names."""
    return _is_named_site(party, sharing.partners)


def is_accepted_sender(sharing: SharingPolicy, party: _Party) -> bool:
    """Return whether `party` is a trusted site that `sharing.accept_from` allows."""
    return party is not None and _is_named_site(
        party, (party.name,) if sharing.accept_from == "pinned" else sharing.accept_from
    )


def _is_named_site(party: _Party, names: Iterable[str]) -> bool:
    return party is not None and party.role == "site" and party.name.casefold() in map(str.casefold, names)


def select_shared_sensors(sharing: SharingPolicy, scope: DataScope) -> tuple[str, ...]:
    """Return the sensors of `scope` that `sharing` selects. Both must identify sensors by pseudonym."""
    if sharing.datasets != "all" and scope.dataset not in sharing.datasets:
        return ()
    selected = set(scope.sensors if sharing.sensors == "all" else sharing.sensors)
    return tuple(sensor for sensor in scope.sensors if sensor in selected)


def evaluate_sharing(sharing: SharingPolicy, recipient: _Party, scope: DataScope) -> list[PolicyViolation]:
    """Return every rule of `sharing` that sending `recipient` the forecasts of `scope` violates."""
    violations = []
    if not is_recipient(sharing, recipient):
        name = recipient.name if recipient else "an untrusted party"
        violations.append(PolicyViolation("sharing.partners", f"forecasts may not be sent to {name}"))
    if count := len(scope.sensors) - len(select_shared_sensors(sharing, scope)):
        message = f"the forecasts of {format_count(count, 'sensor')} of {scope.dataset} may not be sent"
        violations.append(PolicyViolation("sharing.sensors", message))
    return violations


def describe_sharing(sharing: SharingPolicy) -> str:
    """Return a paragraph on what `sharing` sends and accepts."""
    senders = "any trusted site" if sharing.accept_from == "pinned" else format_list(sharing.accept_from, "no site")
    accepted = f"Forecasts are accepted from {senders}."
    if not (sharing.partners and sharing.sensors and sharing.datasets):
        return f"No forecast is shared. {accepted}"
    sensors = "every sensor" if sharing.sensors == "all" else format_count(len(set(sharing.sensors)), "listed sensor")
    datasets = "" if sharing.datasets == "all" else f" of {format_list(sharing.datasets)}"
    return (
        f"The position and forecasts of {sensors}{datasets} go to {format_list(sharing.partners)} as readings arrive. "
        "These forecasts are close to the readings, have no noise, and lie outside the privacy guarantee. "
        f"{accepted}"
    )
