"""The trusted sites: what they list, and when each was last heard."""

import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from carpool_core.common.atomic_io import write_atomic
from carpool_core.common.serialization import FrozenModel, PartyId
from carpool_core.errors import CarpoolError
from carpool_core.study.dataset_summary import DatasetSummary
from carpool_orchestrator.home import OrchestratorHome

_SAVE_INTERVAL_SECONDS = 5


class _StoredTimes(FrozenModel):
    version: Literal[1] = 1
    by_site: dict[PartyId, datetime] = {}


class LastHeardTimes:
    """When a message from each party was last received. Only the holder of the home's lock records them."""

    def __init__(self, home: OrchestratorHome) -> None:
        self._path, self._is_changed, self._next_save_at = home.root / "last-heard.json", False, 0.0
        self.by_site: dict[str, datetime] = {}
        with suppress(CarpoolError):  # absent, or lost in a power failure: the file is not synced
            self.by_site = _StoredTimes.load(self._path).by_site

    def record_message(self, site: str) -> None:
        """Set the time of `site` to now. It is saved at most once per _SAVE_INTERVAL_SECONDS."""
        self.by_site[site], self._is_changed = datetime.now(UTC), True
        if time.monotonic() >= self._next_save_at:
            self.save()

    def save(self) -> None:
        """Write the times if they have changed."""
        if self._is_changed:
            write_atomic(self._path, _StoredTimes(by_site=self.by_site).to_json(), durable=False)
            self._is_changed, self._next_save_at = False, time.monotonic() + _SAVE_INTERVAL_SECONDS


@dataclass(frozen=True)
class SiteListing:
    """One site in `study sites`. The field names are `--json` keys."""

    name: str
    fingerprint: str
    answered: bool
    datasets: dict[str, DatasetSummary]
    last_heard: datetime | None


def list_sites(home: OrchestratorHome) -> list[SiteListing]:
    """Return the trusted sites by name, as of the last sync."""
    catalog, last_heard = home.load_catalog(), LastHeardTimes(home).by_site
    return [
        SiteListing(
            name=card.name,
            fingerprint=card.fingerprint,
            answered=card.id in catalog.peered,
            datasets={listing.dataset: listing.summary for listing in catalog.datasets if listing.site == card.id},
            last_heard=last_heard.get(card.id),
        )
        for card in sorted(home.trusted.load_cards().values(), key=lambda card: card.name)
        if card.role == "site"
    ]
