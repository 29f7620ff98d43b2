"""The partner's stored copies: the newest update of each owner, in a directory that backups skip."""

import time
from pathlib import Path
from typing import Literal

from carpool_core.common.atomic_io import fsync_directory
from carpool_core.common.serialization import FrozenModel
from carpool_core.errors import CarpoolError
from carpool_core.identity.party_certificate import PartyCertificate
from carpool_datasite.home import SiteHome
from carpool_datasite.sharing.messages import COPY_LIFETIME_SECONDS, RandomId, SharedDatasets
from carpool_policy.schema import SharingPolicy
from carpool_policy.sharing import is_accepted_sender

COPY_DIRECTORY = "partner-forecasts"


class CopyHeader(FrozenModel):
    """The share and nonce of a stored update, and when it was made, in epoch seconds."""

    share: RandomId
    nonce: RandomId
    made_at: int

    @property
    def is_expired(self) -> bool:
        """Whether the copy is older than COPY_LIFETIME_SECONDS."""
        return time.time() >= self.made_at + COPY_LIFETIME_SECONDS


class ForecastCopy(FrozenModel):
    """One owner's newest update."""

    version: Literal[1] = 1
    header: CopyHeader
    datasets: SharedDatasets

    @property
    def sensor_count(self) -> int:
        """The number of positions in all datasets."""
        return sum(len(dataset.get_positions()) for dataset in self.datasets)


def get_copy_path(site: SiteHome, owner: str) -> Path:
    """Return the file for the copy from the party with id `owner`."""
    return site.root / COPY_DIRECTORY / f"{owner}.json"


def list_copy_owners(site: SiteHome) -> list[str]:
    """Return the party id of each stored copy, usable or not."""
    return sorted(path.stem for path in (site.root / COPY_DIRECTORY).glob("[0-9a-f]*.json"))


def load_copy(site: SiteHome, owner: str) -> ForecastCopy | None:
    """Return the copy from `owner`, or None if it is absent or damaged: the owner sends it again."""
    try:
        return ForecastCopy.load(get_copy_path(site, owner))
    except CarpoolError:
        return None


def delete_copy(site: SiteHome, owner: str) -> None:
    """Delete the copy from `owner` durably. Its directory must exist."""
    (path := get_copy_path(site, owner)).unlink(missing_ok=True)
    fsync_directory(path.parent)


def delete_drafts(site: SiteHome) -> None:
    """Delete the temporary files of writes that a crash interrupted, which a withdrawal would leave behind."""
    for path in (site.root / COPY_DIRECTORY).glob(".draft-*"):
        path.unlink()


def list_accepted_owners(site: SiteHome) -> dict[str, PartyCertificate]:
    """Return the trusted sites that `sharing.accept_from` allows, by id; none if the policy is invalid."""
    try:
        sharing = site.read_policy().original.sharing if site.policy_path.exists() else SharingPolicy()
    except CarpoolError:
        return {}
    return {party: card for party, card in site.trusted.load_cards().items() if is_accepted_sender(sharing, card)}


def load_usable_copies(site: SiteHome) -> dict[str, ForecastCopy]:
    """Return the unexpired copies of accepted owners, by the owner's name."""
    if not (owners := list_copy_owners(site)):
        return {}
    accepted = list_accepted_owners(site)
    copies = {accepted[owner].name: load_copy(site, owner) for owner in owners if owner in accepted}
    return {name: copy for name, copy in sorted(copies.items()) if copy and not copy.header.is_expired}
