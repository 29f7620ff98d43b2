"""Privacy spending by dataset and day. The site and the auditor replay the same charges into it."""

import math
from collections.abc import Iterable, Mapping
from datetime import date, timedelta
from itertools import groupby

from carpool_core.identity.audit_events import PrivacyCharged
from carpool_core.identity.audit_events.privacy import DayRanges
from carpool_core.privacy.accounting import ReleaseCost, compose_epsilon
from carpool_core.privacy.parameters import PrivacyParameters

MAX_DAY_COUNT = 100_000  # in one log entry


class PrivacyLedger:
    """The releases of each dataset's days, with their costs."""

    def __init__(self, charges: Iterable[PrivacyCharged] = ()) -> None:
        self._releases: dict[str, dict[date, dict[str, ReleaseCost]]] = {}
        for charge in charges:
            self.add_charge(charge)

    def add_charge(self, charge: PrivacyCharged) -> None:
        """Record `charge`, whatever the cap. A release that a day already has keeps its first cost."""
        days, cost = self._releases.setdefault(charge.dataset, {}), get_charge_cost(charge)
        for day in expand_ranges(charge.days):
            days.setdefault(day, {}).setdefault(charge.release, cost)

    def list_days(self) -> list[tuple[str, date]]:
        """Return every (dataset, day) that has a release, sorted."""
        return sorted((dataset, day) for dataset, days in self._releases.items() for day in days)

    def get_releases(self, dataset: str, day: date) -> Mapping[str, ReleaseCost]:
        """Return the cost of each release of `day`, by release id."""
        return self._releases.get(dataset, {}).get(day, {})

    def is_within_cap(
        self, dataset: str, day: date, release: str, cost: ReleaseCost, parameters: PrivacyParameters
    ) -> bool:
        """Return whether `day` stays within `total_epsilon` with `release` added.

        Earlier releases without noise do not count: they were made with the cap off.
        """
        if not parameters.adds_noise:
            return True
        earlier = {key: value for key, value in self.get_releases(dataset, day).items() if value.rho != math.inf}
        return compose_epsilon((earlier | {release: cost}).values(), parameters.delta) <= parameters.total_epsilon


def get_charge_cost(charge: PrivacyCharged) -> ReleaseCost:
    """Return the cost of `charge` for each of its days."""
    return ReleaseCost(math.inf if charge.rho is None else charge.rho, charge.threshold_delta)


def to_ranges(days: Iterable[date]) -> DayRanges:
    """Return distinct `days` as sorted ranges of consecutive days."""
    runs = [list(run) for _, run in groupby(enumerate(sorted(days)), lambda item: item[1].toordinal() - item[0])]
    return tuple((run[0][1], run[-1][1]) for run in runs)


def expand_ranges(ranges: DayRanges) -> list[date]:
    """Invert `to_ranges`. Raise ValueError for a reversed range or more than MAX_DAY_COUNT days."""
    lengths = [(last - first).days + 1 for first, last in ranges]
    if min(lengths, default=1) < 1 or sum(lengths) > MAX_DAY_COUNT:
        raise ValueError(f"day ranges must be ascending and hold at most {MAX_DAY_COUNT} days")
    return [first + timedelta(offset) for first, last in ranges for offset in range((last - first).days + 1)]


def format_days(days: Iterable[date]) -> str:
    """Return "3 days (2026-01-01 to 2026-01-02, 2026-01-05)", with at most three ranges."""
    days = list(days)
    ranges = [str(first) if first == last else f"{first} to {last}" for first, last in to_ranges(days)]
    listed = ", ".join(ranges[:3]) + (", ..." if len(ranges) > 3 else "")
    return f"{len(days):,} day{'' if len(days) == 1 else 's'} ({listed})"
