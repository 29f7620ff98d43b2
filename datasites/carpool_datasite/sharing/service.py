"""Runs both sides of forecast sharing in a serving site."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from carpool_core.common.task_group import run_in_background
from carpool_core.errors import AuditLogWriteError
from carpool_core.transport.messenger import InboundMessage, Messenger
from carpool_datasite.home import SiteHome
from carpool_datasite.sharing.messages import ForecastsRequest, ForecastsUpdate, ShareOffer, ShareWithdrawal
from carpool_datasite.sharing.publisher import ForecastFunction, ForecastPublisher
from carpool_datasite.sharing.subscriber import ForecastSubscriber

log = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 1.0
_RETRY_SECONDS = 30


class SharingService:
    """Sends this site's forecasts to its partners, and stores theirs."""

    def __init__(self, site: SiteHome, messenger: Messenger, compute_forecast: ForecastFunction) -> None:
        self._messenger = messenger
        self._publisher = ForecastPublisher(site, messenger, compute_forecast)
        self._subscriber = ForecastSubscriber(site, messenger)

    async def run(self) -> None:
        """Run until canceled. Only a failure of the audit log ends it."""
        async with run_in_background(_poll_forever(self._subscriber.renew_requests)):
            await _poll_forever(self._publisher.publish)

    def handle_message(self, inbound: InboundMessage) -> bool:
        """Apply `inbound` if it is about forecast sharing, and return whether it is. Only sites are heeded."""
        message, card = inbound.message, self._messenger.trusted_parties.get(inbound.sender)
        if not isinstance(message, ForecastsRequest | ShareOffer | ForecastsUpdate | ShareWithdrawal):
            return False
        if card is None or card.role != "site":
            return True
        if isinstance(message, ForecastsRequest):
            self._publisher.handle_request(card.id, message)
            return True
        try:
            self._subscriber.handle_message(card.id, message)
        except OSError as error:
            log.error("The forecasts from %s could not be stored or deleted: %s", card.name, error.strerror)
        return True


async def _poll_forever(function: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await function()
        except AuditLogWriteError:
            raise
        except Exception:  # studies and the site's own forecasts must continue
            log.exception("Forecast sharing failed, and is retried in %d seconds", _RETRY_SECONDS)
            await asyncio.sleep(_RETRY_SECONDS)
        await asyncio.sleep(POLL_INTERVAL_SECONDS)
