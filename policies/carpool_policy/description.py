"""Describe a policy in text for its owner."""

import math
from datetime import date

from carpool_core.common.text import format_count, format_list
from carpool_core.privacy.parameters import PrivacyParameters
from carpool_policy.custom_code import MIN_WINDOWS_PER_ROUND
from carpool_policy.schema import DataPolicy, Policy
from carpool_policy.sharing import describe_sharing

_NO_CUSTOM_CODE = (
    "Custom code cannot be approved: only a shipped or listed model.py, with verified starting weights and at least "
    f"{MIN_WINDOWS_PER_ROUND} windows a round."
)


def describe_policy(policy: Policy) -> dict[str, str]:
    """Return a short paragraph for each policy section, by section name."""
    terms, partners, code, rounds, release = policy.terms, policy.partners, policy.code, policy.rounds, policy.release
    allowed = partners.orchestrators
    requesters = "Any trusted orchestrator" if allowed == "pinned" else format_list(allowed, "Nobody")
    peers = "any trusted site" if partners.sites == "pinned" else format_list(partners.sites, "no other site")
    digests = format_list((digest[:12] for digest in code.approved), conjunction="or")
    exemptions = {
        f"code with the digest {digests}": digests,
        "a renewal that changes only dates or continues from its last model": code.renewals,
    }
    preapproved = format_list(text for text, applies in exemptions.items() if applies)
    labels = {
        "pooled errors": release.errors,
        "this site's cluster point": release.clusters,
        "the final model": release.model,
        "pooled statistics": release.statistics,
    }
    released = [label for label in labels if labels[label]]
    withheld = [label for label in labels if not labels[label]]
    return {
        "terms": f"{terms.controller} controls the data, on this basis: {terms.legal_basis}. "
        f"It may be used for {format_list(terms.purposes, 'nothing')}, until {terms.until or 'this policy changes'}.",
        "partners": f"{requesters} may ask. This site trains with {peers}.",
        "data": _describe_data(policy.data),
        "code": "Every study needs a person's approval"
        + (f", except {preapproved}. " if preapproved else ". ")
        + ("Custom code can be approved." if code.custom else _NO_CUSTOM_CODE),
        "rounds": f"Each sum is over at least {rounds.smallest_cohort} sites, and this site is at most "
        f"{rounds.largest_share:.0%} of it. A study gets at most {format_count(rounds.most_sums, 'sum')}.",
        "worker": f"A study's code gets {policy.worker.cpu_seconds:g} s of CPU time a round and "
        f"{policy.worker.memory_mb:,} MB of memory.",
        "release": f"The orchestrator may be told {format_list(released, 'nothing')}"
        + (f", but not {format_list(withheld, '', 'or')}. " if released and withheld else ". ")
        + f"A cluster point is the center of the sensors, snapped to {release.grid_km:g} km, and their mean daily "
        f"profile in {format_count(release.profile_levels, 'level')}.",
        "privacy": _describe_privacy(policy.privacy),
        "sharing": describe_sharing(policy.sharing),
    }


def describe_logged_policy(policy: Policy) -> dict[str, str]:
    """Describe a policy from an audit log. One without [privacy] is from a release that had neither of these rules."""
    description = describe_policy(policy)
    if "privacy" not in policy.model_fields_set:
        description["code"] = description["code"].removesuffix(_NO_CUSTOM_CODE).rstrip()
        del description["privacy"]
    if "sharing" not in policy.model_fields_set:
        del description["sharing"]
    return description


def format_period(first_day: date | str | None, last_day: date | str | None) -> str:
    """Return "from FIRST up to LAST" without the bounds that are None; empty if both are."""
    return " ".join(f"{label} {day}" for label, day in (("from", first_day), ("up to", last_day)) if day)


def _describe_data(data: DataPolicy) -> str:
    datasets = "every dataset" if data.datasets == "all" else format_list(data.datasets, "no dataset")
    period = f" {format_period(data.first_day, data.last_day)}".rstrip()
    sensors = "all sensors" if data.sensors == "all" else f"only {format_count(len(data.sensors), 'listed sensor')}"
    exclusions = f" but for the {len(data.except_sensors)} excepted" if data.except_sensors else ""
    retention = (
        f"erased after {format_count(data.keep_days, 'day')}" if data.keep_days else "kept until they are erased"
    )
    return f"Studies may use {datasets}{period}, {sensors}{exclusions}. Readings are {retention}."


def _describe_privacy(privacy: PrivacyParameters) -> str:
    if math.isinf(privacy.epsilon):
        return "No noise is added (epsilon = inf): studies train on the true readings, with no guarantee for drivers."
    cap = "are not capped" if math.isinf(privacy.total_epsilon) else f"are capped at epsilon {privacy.total_epsilon:g}"
    return (
        f"Studies get a copy of the readings with noise that hides any one trip, at epsilon {privacy.epsilon:g} and "
        f"delta {privacy.delta:g} for each release of a day. All releases of one day {cap}. A trip is assumed to "
        f"change at most {format_count(privacy.max_readings_per_trip, 'reading')}: a count by 1, or a mean speed by "
        f"{privacy.speed_sensitivity_kmh:g} km/h."
    )
