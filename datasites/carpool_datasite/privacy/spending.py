"""The guarantee and its spending, for the owner: a study's preview, and the ledger by period."""

import math
from dataclasses import dataclass
from datetime import UTC, date, datetime
from itertools import groupby

from carpool_core.errors import CarpoolError
from carpool_core.privacy.accounting import compose_epsilon, get_noise_std, get_release_cost
from carpool_core.privacy.fleet_mechanism import MAX_CONTRIBUTIONS, calibrate_fleet
from carpool_core.privacy.ledger import format_days, to_ranges
from carpool_core.privacy.parameters import PrivacyParameters
from carpool_core.study.spec import DataConfig, StudySpec
from carpool_datasite.home import SiteHome
from carpool_datasite.privacy.ledger import find_released_days, load_ledger_state
from carpool_datasite.privacy.private_copy import describe_omissions, describe_small_fleet
from carpool_datasite.privacy.release_plan import ReleasePlan, plan_releases
from carpool_policy.evaluator import get_first_allowed_day
from carpool_policy.schema import Policy


@dataclass(frozen=True)
class SpendingPreview:
    """What a study would spend if it started now."""

    parameters: PrivacyParameters
    data: DataConfig
    # None if the site has no suitable dataset.
    plan: ReleasePlan | None
    # The highest total epsilon that a day of the study would then have, over its releases with noise.
    max_epsilon: float = 0.0
    # Days of the study that were released without noise before.
    unprotected_days: tuple[date, ...] = ()


@dataclass(frozen=True)
class LedgerPeriod:
    """Consecutive days of a dataset with equal spending. The field names are keys of `site privacy --json`."""

    dataset: str
    first_day: date
    last_day: date
    releases: int
    # Of all releases together; inf if one had no noise.
    epsilon: float
    # Whether the cap allows one more release under the present policy.
    can_release: bool


def preview_spending(site: SiteHome, spec: StudySpec, policy: Policy) -> SpendingPreview:
    """Return what `spec` would spend under `policy`, changing nothing. It needs no lock."""
    parameters, first_day = policy.privacy, get_first_allowed_day(policy, datetime.now(UTC).date())
    try:
        plan = plan_releases(site, spec.data, parameters, first_day, policy.data.last_day)
    except CarpoolError:
        return SpendingPreview(parameters, spec.data, None)
    ledger, max_epsilon, unprotected_days = plan.state.build_ledger(), 0.0, []
    for day, release in plan.releases.items():
        earlier = ledger.get_releases(plan.ledger_name, day).values()
        if any(cost.rho == math.inf for cost in earlier):
            unprotected_days.append(day)
        costs = {**ledger.get_releases(plan.ledger_name, day), release: plan.cost}.values()
        epsilon = compose_epsilon((cost for cost in costs if cost.rho != math.inf), parameters.delta)
        max_epsilon = max(max_epsilon, epsilon)
    return SpendingPreview(parameters, spec.data, plan, max_epsilon, tuple(unprotected_days))


def describe_guarantee(preview: SpendingPreview) -> list[str]:
    """Return plain sentences on the guarantee, its unit, its assumptions and what the study would spend."""
    parameters, plan = preview.parameters, preview.plan
    if not parameters.adds_noise:
        return [
            "No noise is added, because the policy sets privacy.epsilon = inf: shared training sees the true readings, "
            "drivers have no differential-privacy guarantee, and no cap applies."
        ]
    is_fleet = plan is not None and plan.released_days is not None
    unit = "any one vehicle's hour" if is_fleet else "any one trip"
    return [
        "Everything that this study sends from this site, in any number of rounds and under any code, is computed "
        f"from a copy of the readings with random noise that hides {unit} (differential privacy with "
        f"epsilon {parameters.epsilon:g} and delta {parameters.delta:g} for each release of a day).",
        *(_describe_fleet(parameters) if is_fleet else _describe_sensors(preview)),
        *_describe_spending(preview),
    ]


def list_ledger_periods(site: SiteHome, parameters: PrivacyParameters) -> list[LedgerPeriod]:
    """Return the ledger by dataset and period, with epsilon at `parameters.delta`."""
    ledger, schemas = load_ledger_state(site).build_ledger(), site.store.get_schemas()
    fleets = {name for name in schemas if site.store.get_time_range(name).is_fleet}

    def summarize_day(item: tuple[str, date]) -> tuple[str, int, float, bool]:
        costs, next_cost = ledger.get_releases(*item).values(), get_release_cost(parameters, is_fleet=item[0] in fleets)
        can_release = ledger.is_within_cap(*item, "next", next_cost, parameters)
        return item[0], len(costs), compose_epsilon(costs, parameters.delta), can_release

    return [
        LedgerPeriod(dataset, first_day, last_day, release_count, epsilon, can_release)
        for (dataset, release_count, epsilon, can_release), items in groupby(ledger.list_days(), summarize_day)
        for first_day, last_day in to_ranges(day for _, day in items)
    ]


def describe_small_fleets(site: SiteHome, parameters: PrivacyParameters) -> list[str]:
    """Return the cause and remedy for each fleet whose days released with `parameters` are all empty."""
    return [
        describe_small_fleet(released, parameters)
        for name in site.store.get_schemas()
        if (released := find_released_days(site, name, parameters)) and released.fleet.speeds.name == name
        if released.get_releases() and not released.get_releases(with_cells=True)
    ]


def _describe_sensors(preview: SpendingPreview) -> list[str]:
    parameters, data = preview.parameters, preview.data
    readings_per_step = max(1, data.interval // preview.plan.interval) if preview.plan else 1
    noise_std = f"{get_noise_std(parameters, data.measure, data.unit, readings_per_step):.1f} {data.unit}".strip()
    change = "one vehicle"
    if data.measure == "speed":
        change = (
            f"{parameters.speed_sensitivity_kmh:g} km/h, which holds only where dozens of vehicles pass in an interval"
        )
    return [
        f"The noise has a standard deviation of {noise_std}. It covers a trip that changes at most "
        f"{parameters.max_readings_per_trip} readings here, each by at most {change}.",
        "Which readings are missing is not hidden. A driver with several trips has the guarantee for each trip, "
        "not for all together.",
    ]


def _describe_fleet(parameters: PrivacyParameters) -> list[str]:
    return [
        f"A vehicle counts at most {MAX_CONTRIBUTIONS} times an hour, in areas seven times the size of the fleet's "
        f"cells. An area is used only when about {calibrate_fleet(parameters).threshold} vehicles are in it in one "
        "interval. A smaller fleet adds nothing, and still gets the model.",
        "A driver has the guarantee for each hour, not for all together. Only days that have ended are released, and a "
        "released day stays as it is when a driver withdraws.",
    ]


def _describe_spending(preview: SpendingPreview) -> list[str]:
    if (plan := preview.plan) is None:
        return ["This site has no readings that suit the study, so it would spend nothing now."]
    sentences = []
    if plan.new_days:
        sentences.append(f"This study would spend one release on {format_days(plan.new_days)}.")
    if reused_days := plan.releases.keys() - set(plan.new_days):
        sentences.append(f"It would reuse the earlier noise of {format_days(reused_days)}, which spends nothing.")
    released = plan.released_days
    if released and reused_days and not reused_days & released.get_releases(with_cells=True).keys():
        sentences.append(describe_small_fleet(released, plan.parameters))
    if plan.releases:
        sentences.append(
            f"No day would then have spent more than epsilon {preview.max_epsilon:.2f}; "
            f"the cap is {plan.parameters.total_epsilon:g}."
        )
    else:
        sentences.append("No day of the study can be released now, so it would spend nothing.")
    if preview.unprotected_days:
        sentences.append(
            f"Released without noise before: {format_days(preview.unprotected_days)}. Noise cannot undo that."
        )
    return sentences + describe_omissions(plan)
