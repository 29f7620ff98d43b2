"""A site's stored privacy ledger, and the charges that it writes to the audit log."""

import math
import secrets
from collections.abc import Iterable, Sequence
from datetime import date
from typing import Literal, NamedTuple

from carpool_core.common.serialization import FrozenModel
from carpool_core.errors import CarpoolError
from carpool_core.identity.audit_events import PrivacyCharged
from carpool_core.privacy.accounting import ReleaseCost, get_release_cost
from carpool_core.privacy.ledger import PrivacyLedger, to_ranges
from carpool_core.privacy.parameters import PrivacyParameters
from carpool_core.timeseries.storage.released_days import ReleasedDays, open_released_days
from carpool_datasite.home import SiteHome

LEDGER_FILE = "privacy-ledger.json"


class RestoredDay(NamedTuple):
    """A day's generation in a restored backup, and the salt that its noise keeps."""

    generation: int
    salt: str


class LedgerState(FrozenModel):
    """The content of LEDGER_FILE."""

    version: Literal[1] = 1
    charges: tuple[PrivacyCharged, ...] = ()
    # Saved, but a crash may have kept them from the log. They count towards the cap, and allow no release.
    pending_charges: tuple[PrivacyCharged, ...] = ()
    # A restore rolls generations back. A new salt keeps later corrections from reusing the noise of lost ones.
    salt: str = ""
    restored_days: dict[str, dict[date, RestoredDay]] = {}

    def build_ledger(self) -> PrivacyLedger:
        """Return the ledger of everything that may have been logged."""
        return PrivacyLedger(self.charges + self.pending_charges)

    def get_salt(self, dataset: str, day: date, generation: int) -> str:
        """Return the salt of a day's noise, which a restore changes unless the backup holds that `generation`."""
        restored = self.restored_days.get(dataset, {}).get(day)
        return restored.salt if restored and restored.generation == generation else self.salt


def load_ledger_state(site: SiteHome) -> LedgerState:
    """Return the stored ledger, which is empty before the first charge."""
    return LedgerState.load_optional(site.root / LEDGER_FILE) or LedgerState()


def build_charge(
    dataset: str, release: str, days: Iterable[date], cost: ReleaseCost, reason: Literal["study", "restore"]
) -> PrivacyCharged:
    """Return the charge of `cost` to each of `days`."""
    rho, ranges = None if cost.rho == math.inf else cost.rho, to_ranges(days)
    return PrivacyCharged(
        dataset=dataset, release=release, days=ranges, reason=reason, rho=rho, threshold_delta=cost.threshold_delta
    )


def commit_charges(site: SiteHome, state: LedgerState, charges: Sequence[PrivacyCharged], study: str | None) -> None:
    """Save `state` with `charges`, and log them. The caller must hold the decision lock.

    After a crash at any point, the file holds every logged charge, and treats none as logged that is not.
    """
    pending = tuple(charge for charge in state.pending_charges if charge not in charges)
    state.replace(pending_charges=(*pending, *charges)).save(site.root / LEDGER_FILE)
    for charge in charges:
        site.log.append(charge, study)
    state.replace(charges=(*state.charges, *charges), pending_charges=pending).save(site.root / LEDGER_FILE)


def find_released_days(site: SiteHome, dataset: str, parameters: PrivacyParameters) -> ReleasedDays | None:
    """Return the days that the fleet of `dataset` has released with `parameters`; None if it is no fleet."""
    dataset_id = site.store.get_time_range(dataset).dataset.id
    return open_released_days(site.store.database, dataset_id, f"{parameters.epsilon!r} {parameters.delta!r}")


def list_reading_days(site: SiteHome, dataset: str) -> list[date]:
    """Return the local days on which `dataset` has a reading, in order."""
    return [coverage.day for coverage in site.store.get_coverage(dataset) if coverage.reading_count]


def load_parameters(site: SiteHome) -> PrivacyParameters:
    """Return the policy's privacy parameters, or the defaults if there is no valid policy."""
    try:
        return site.read_policy().pseudonymized.privacy
    except CarpoolError:
        return PrivacyParameters()


def charge_restore(site: SiteHome) -> int:
    """Charge every stored day one release, for what happened after the backup. Return the number of days charged.

    It takes the decision lock, so the caller must not hold it.
    """
    with site.lock_decisions():
        state, parameters, salt = load_ledger_state(site), load_parameters(site), secrets.token_hex(16)
        charges, restored_days, day_count = [], {}, 0
        for name in site.store.get_schemas():
            if (released := find_released_days(site, name, parameters)) is None:
                days, generations = list_reading_days(site, name), site.store.get_day_generations(name)
                restored_days[name] = {
                    day: RestoredDay(generation := generations.get(day, 0), state.get_salt(name, day, generation))
                    for day in days
                }
            else:  # a fleet's two datasets share one ledger
                days = released.list_point_days() if name == released.fleet.speeds.name else []
            if days:
                cost = get_release_cost(parameters, is_fleet=released is not None)
                charges.append(build_charge(name, secrets.token_hex(16), days, cost, "restore"))
                day_count += len(days)
        commit_charges(site, state.replace(salt=salt, restored_days=restored_days), charges, None)
    return day_count
