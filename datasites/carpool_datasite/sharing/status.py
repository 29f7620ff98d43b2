"""A summary of forecast sharing for the site's owner."""

import time

from carpool_core.common.serialization import FrozenModel
from carpool_core.common.text import format_list
from carpool_datasite.home import SiteHome
from carpool_datasite.inference.sensor_selection import list_stored_sensors
from carpool_datasite.sharing.copies import load_usable_copies
from carpool_datasite.sharing.permissions import SharingPermission, check_sharing


class OutgoingForecasts(FrozenModel):
    """`partner` may be sent the forecasts of this many `sensors` of `dataset`."""

    partner: str
    dataset: str
    sensors: int


class IncomingForecasts(FrozenModel):
    """A usable copy from `owner`, with its number of `sensors`."""

    owner: str
    sensors: int
    age_seconds: int


class SharingStatus(FrozenModel):
    """What the site shares while it serves, what it holds, and why anything in [sharing] has no effect."""

    outgoing: tuple[OutgoingForecasts, ...]
    incoming: tuple[IncomingForecasts, ...]
    problems: tuple[str, ...]


def get_sharing_status(site: SiteHome) -> SharingStatus:
    """Return the status; raise CarpoolError if the policy is invalid. The caller must not hold the decision lock."""
    if site.policy_path.exists():
        site.read_policy()
    with site.lock_decisions():
        permission = check_sharing(site)
    outgoing = tuple(
        OutgoingForecasts(partner=card.name, dataset=item.scope.dataset, sensors=len(item.scope.sensors))
        for card in sorted(permission.recipients.values(), key=lambda card: card.name)
        for item in permission.datasets
    )
    now = int(time.time())
    incoming = tuple(
        IncomingForecasts(owner=name, sensors=copy.sensor_count, age_seconds=max(0, now - copy.header.made_at))
        for name, copy in load_usable_copies(site).items()
    )
    problems = (*permission.problems, *_list_sensor_problems(site, permission))
    return SharingStatus(outgoing=outgoing, incoming=incoming, problems=problems)


def _list_sensor_problems(site: SiteHome, permission: SharingPermission) -> list[str]:
    if not permission.datasets:
        return []
    shared = {(item.scope.dataset, sensor) for item in permission.datasets for sensor in item.scope.sensors}
    sensors = [item for item in list_stored_sensors(site) if (item.dataset, site.keys.pseudonymize(item.id)) in shared]
    listed = permission.datasets[0].authorization.policy.original.sharing.sensors
    ids_by_problem = {
        "No active model may forecast": set() if listed == "all" else set(listed) - {sensor.id for sensor in sensors},
        "No position is stored, so nothing is sent, for": {sensor.id for sensor in sensors if sensor.latitude is None},
    }
    return [f"{text} {format_list(map(repr, sorted(ids)), limit=8)}" for text, ids in ids_by_problem.items() if ids]
