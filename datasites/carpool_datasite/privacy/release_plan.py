"""Which days a study's private copy holds, under which releases, and the charge for the new ones."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta

import numpy as np

from carpool_core.common.time import HOUR, to_datetime, to_seconds
from carpool_core.errors import CarpoolError
from carpool_core.identity.audit_events import PrivateCopyPlanned
from carpool_core.privacy.accounting import ReleaseCost, get_release_cost
from carpool_core.privacy.ledger import PrivacyLedger, to_ranges
from carpool_core.privacy.parameters import PrivacyParameters
from carpool_core.study.spec import DataConfig
from carpool_core.timeseries.storage.datasets import Dataset
from carpool_core.timeseries.storage.released_days import ReleasedDays
from carpool_core.timeseries.table import ReadingTable
from carpool_datasite.home import SiteHome
from carpool_datasite.privacy import ledger
from carpool_datasite.privacy.noise_key import NoiseKey, load_noise_key

type TimeBounds = tuple[int | None, int | None]  # [start, end) in epoch seconds; None is unbounded

_MAX_UTC_LAG = 12 * HOUR  # of a fleet's local time, if its time zone is unstated


@dataclass(frozen=True)
class ReleasePlan:
    """The days of one private copy. It allows a copy only after `charge_plan`."""

    dataset: Dataset
    parameters: PrivacyParameters
    noise_key: NoiseKey
    state: ledger.LedgerState
    # The dataset in the ledger. A fleet's speeds and counts share the name of the speeds.
    ledger_name: str
    # Set for a fleet whose copy has noise. Without noise, a fleet's cells are read like fixed sensors.
    released_days: ReleasedDays | None
    # Length in seconds of the readings that get noise.
    interval: int
    cost: ReleaseCost
    generations: Mapping[date, int]
    # Release id of each day in the copy.
    releases: dict[date, str]
    new_days: list[date]
    days_over_cap: list[date]
    incomplete_days: list[date]


def get_time_bounds(
    timezone: str | None, first_day: date | None, last_day: date | None, start: datetime | None, end: datetime | None
) -> TimeBounds:
    """Return the intersection of a policy's local days with a study's [start, end)."""
    day_after = last_day + timedelta(days=1) if last_day and last_day < date.max else None
    first, after = (datetime.combine(day, time()) if day else None for day in (first_day, day_after))
    starts = [to_seconds(timestamp, timezone) for timestamp in (first, start) if timestamp]
    ends = [to_seconds(timestamp, timezone) for timestamp in (after, end) if timestamp]
    return max(starts, default=None), min(ends, default=None)


def get_study_dataset(site: SiteHome, data: DataConfig) -> Dataset:
    """Return the site's dataset for `data`. Raise CarpoolError if it is missing or cannot be converted."""
    dataset = site.store.get_time_range(data.get_dataset_name(site.card.name)).dataset
    if dataset.measure != data.measure:
        raise CarpoolError(f"The dataset {dataset.name} holds no {data.measure}", "Use another dataset")
    # Converting no readings raises the same errors as converting all, and before anything is charged.
    empty = ReadingTable(
        np.empty(0, np.int64), np.empty((0, 0), np.float32), (), np.empty((0, 2)), **dataset.schema._asdict()
    )
    empty.resample_and_convert(data.interval, data.unit)
    return dataset


def plan_releases(
    site: SiteHome, data: DataConfig, parameters: PrivacyParameters, first_day: date | None, last_day: date | None
) -> ReleasePlan:
    """Return the plan for a study's `data` within the policy's days, changing nothing.

    Raise CarpoolError if the site has no suitable dataset.
    """
    dataset, state = get_study_dataset(site, data), ledger.load_ledger_state(site)
    noise_key = load_noise_key(site) or NoiseKey()  # a preview before the first charge: every release is new
    bounds = get_time_bounds(dataset.timezone, first_day, last_day, data.start, data.end)
    released = ledger.find_released_days(site, dataset.name, parameters)
    name, spent = released.fleet.speeds.name if released else dataset.name, state.build_ledger()
    released = released if parameters.adds_noise else None
    generations, interval, incomplete_days = site.store.get_day_generations(dataset.name), dataset.interval, []

    if released:
        reserved, now = released.get_releases(), datetime.now(UTC).timestamp()
        days = _filter_days({*released.list_point_days(), *reserved}, dataset.timezone, bounds)
        complete_until = now if dataset.timezone else now - _MAX_UTC_LAG
        incomplete_days = [day for day in days if released.get_bounds(day)[1] > complete_until]
        mechanism: list[object] = [name, dataset.timezone, dataset.interval, dataset.phase, released.parameters]
        # The number of earlier charges gives a day that was erased and stored again a new id.
        new_id = noise_key.derive_release_id(mechanism, len(state.charges + state.pending_charges), state.salt)
        candidates = {day: reserved.get(day) or new_id for day in sorted({*days} - {*incomplete_days})}
    else:
        days = _filter_days(ledger.list_reading_days(site, dataset.name), dataset.timezone, bounds)
        interval = _get_release_interval(dataset, data.interval, days)
        mechanism = [name, *dataset.schema, dataset.phase, interval, _get_noise_parameters(parameters, dataset)]
        versions = {day: (number := generations.get(day, 0), state.get_salt(name, day, number)) for day in days}
        ids = {version: noise_key.derive_release_id(mechanism, version) for version in set(versions.values())}
        candidates = {day: ids[version] for day, version in versions.items()}

    cost, logged = get_release_cost(parameters, is_fleet=released is not None), PrivacyLedger(state.charges)
    releases, new_days, days_over_cap = {}, [], []
    for day, release in candidates.items():
        if release not in logged.get_releases(name, day):
            if not spent.is_within_cap(name, day, release, cost, parameters):
                days_over_cap.append(day)
                continue
            new_days.append(day)
        releases[day] = release
    return ReleasePlan(
        dataset=dataset,
        parameters=parameters,
        noise_key=noise_key,
        state=state,
        ledger_name=name,
        released_days=released,
        interval=interval,
        cost=cost,
        generations=generations,
        releases=releases,
        new_days=new_days,
        days_over_cap=days_over_cap,
        incomplete_days=incomplete_days,
    )


def charge_plan(site: SiteHome, plan: ReleasePlan, study: str) -> None:
    """Charge the plan's new days, and log the plan. The decision lock must be held since before planning."""
    if plan.released_days:
        plan.released_days.reserve_days(plan.releases.items())
    if plan.new_days:
        new_releases = _group_by_release({day: plan.releases[day] for day in plan.new_days})
        charges = [ledger.build_charge(plan.ledger_name, *item, plan.cost, "study") for item in new_releases.items()]
        ledger.commit_charges(site, plan.state, charges, study)
    elif plan.released_days:
        # Every packet shows the log's length, which must not show whether any vehicle drove on a new day.
        site.log.append(ledger.build_charge(plan.ledger_name, "", (), plan.cost, "study"), study)
    releases = {release: to_ranges(days) for release, days in _group_by_release(plan.releases).items()}
    days_over_cap = to_ranges(plan.days_over_cap)
    site.log.append(PrivateCopyPlanned(dataset=plan.ledger_name, releases=releases, days_over_cap=days_over_cap), study)


def _group_by_release(releases: Mapping[date, str]) -> dict[str, list[date]]:
    days_by_release: dict[str, list[date]] = {}
    for day, release in releases.items():
        days_by_release.setdefault(release, []).append(day)
    return days_by_release


def _filter_days(days: Iterable[date], timezone: str | None, bounds: TimeBounds) -> list[date]:
    """Return the `days` that overlap `bounds`, in order."""
    start, end = bounds
    first = date.min if start is None else to_datetime(start, timezone).date()
    last = date.max if end is None else to_datetime(end - 1, timezone).date()
    return sorted(day for day in days if first <= day <= last)


def _get_release_interval(dataset: Dataset, study_interval: int, days: Iterable[date]) -> int:
    """Return the study's interval for counts, whose noise would otherwise add up; else the stored interval.

    Speeds get noise as stored: averaging them afterwards costs nothing and lowers the noise, whereas a late
    reading would change a mean that keeps its noise. So do counts whose steps would span two days of the ledger.
    """
    if dataset.measure == "speed" or study_interval == dataset.interval:
        return dataset.interval
    midnights = (datetime.combine(day, time()) + timedelta(days=offset) for day in days for offset in (0, 1))
    offsets = {(to_seconds(midnight, dataset.timezone) - dataset.phase) % study_interval for midnight in midnights}
    return study_interval if offsets <= {0} else dataset.interval


def _get_noise_parameters(parameters: PrivacyParameters, dataset: Dataset) -> list[float]:
    """Return the parameters that determine the noise. A change to any other needs no new release."""
    if not parameters.adds_noise:
        return []
    sensitivity = parameters.speed_sensitivity_kmh if dataset.measure == "speed" else 1
    return [float(parameters.epsilon), parameters.delta, parameters.max_readings_per_trip, float(sensitivity)]
