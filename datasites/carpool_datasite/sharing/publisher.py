"""The owner's side: sends offers, updates and withdrawals. Forecasts leave a site only here."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import cache, partial

from carpool_core.errors import AuditLogWriteError, CarpoolError
from carpool_core.transport.envelope import NO_STUDY
from carpool_core.transport.messages import Message, RequestRefusedError
from carpool_core.transport.messenger import Messenger, OutboundMessage
from carpool_datasite.data.snapshot import DataAccess
from carpool_datasite.home import SiteHome
from carpool_datasite.inference.request import ForecastRequest
from carpool_datasite.inference.response import Forecast
from carpool_datasite.sharing.encoding import encode_dataset
from carpool_datasite.sharing.messages import (
    ForecastsRequest,
    ForecastsUpdate,
    SharedDataset,
    ShareOffer,
    ShareWithdrawal,
)
from carpool_datasite.sharing.permissions import (
    DatasetPermission,
    Share,
    SharingPermission,
    check_sharing,
    update_shares,
)
from carpool_datasite.study_store import SiteStudyStore

MIN_UPDATE_INTERVAL_SECONDS = 10
_RECOMPUTE_INTERVAL_SECONDS = 60  # the current step advances without new readings
_RENEWAL_INTERVAL_SECONDS = 900  # for forecasts that have not changed
_MIN_RESEND_SECONDS, _MAX_RESEND_SECONDS = 15, 300

type ForecastFunction = Callable[[SiteStudyStore, ForecastRequest], Awaitable[tuple[Forecast, DataAccess]]]

_warn_once = cache(partial(logging.getLogger(__name__).warning, "Sharing forecasts: %s"))


@dataclass
class _ShareState:
    """What the owner knows of one share while it serves. Times are monotonic."""

    request: ForecastsRequest | None = None  # not yet answered
    sent: ForecastsUpdate | None = None
    sent_at: float = -math.inf
    logged_key: object = None
    notice: OutboundMessage | None = None  # resent as the same packets, which a mailbox stores once
    notice_key: object = None
    resend_at: float = -math.inf
    resend_seconds: float = _MIN_RESEND_SECONDS


@dataclass
class ForecastPublisher:
    """Keeps each partner's copy in line with the grants, the policy and the readings."""

    site: SiteHome
    messenger: Messenger
    compute_forecast: ForecastFunction
    _shares: tuple[Share, ...] = ()
    _states: dict[str, _ShareState] = field(default_factory=dict)  # by share id
    _unknown_shares: dict[str, str] = field(default_factory=dict)  # by partner: a share id that it must delete
    _datasets: tuple[SharedDataset, ...] = ()
    _computed_key: tuple[str, int] = ("", 0)  # permission digest and store revision
    _computed_at: float = -math.inf

    def handle_request(self, partner: str, request: ForecastsRequest) -> None:
        """Store `request` for the next call of `publish`, replacing any earlier one."""
        if any(
            (share.id, share.card.id, share.withdrawn_at) == (request.share, partner, None) for share in self._shares
        ):
            self._states[request.share].request = request
        else:
            self._unknown_shares[partner] = request.share

    async def publish(self) -> None:
        """Send the withdrawals, offers and updates that are due."""
        permission = await self._refresh_shares()
        for problem in permission.problems:
            _warn_once(problem)
        open_shares = [share for share in self._shares if share.withdrawn_at is None]
        while self._unknown_shares:
            partner, share_id = self._unknown_shares.popitem()
            if all(share.id != share_id for share in open_shares):
                await self.messenger.send(partner, NO_STUDY, ShareWithdrawal(share=share_id))
        for share in self._shares:
            if share.withdrawn_at is not None:
                await self._send_notice(share, ShareWithdrawal(share=share.id))
            elif self._states[share.id].request is None:
                await self._send_notice(share, ShareOffer(share=share.id))
        earliest = time.monotonic() - MIN_UPDATE_INTERVAL_SECONDS
        ready = [
            share for share in open_shares if (state := self._states[share.id]).request and state.sent_at <= earliest
        ]
        if ready:
            await self._update_forecasts(permission)
        for share in ready:
            await self._send_update(share)

    async def _refresh_shares(self) -> SharingPermission:
        def check_and_update() -> tuple[SharingPermission, tuple[Share, ...]]:
            with self.site.lock_decisions():
                return (permission := check_sharing(self.site)), update_shares(self.site, permission)

        permission, self._shares = await asyncio.to_thread(check_and_update)
        self._states = {share.id: self._states.get(share.id) or _ShareState() for share in self._shares}
        if permission.digest != self._computed_key[0]:  # an erasure must leave no forecast in memory
            self._datasets, self._computed_at = (), -math.inf
        return permission

    async def _send_notice(self, share: Share, message: Message) -> None:
        """Send `message` now if it is new or the relay has reconnected, and else with exponential backoff."""
        state, now = self._states[share.id], time.monotonic()
        key = message, share.card, self.messenger.reconnect_count
        if state.notice is None or state.notice_key != key:
            state.notice, state.notice_key = self.messenger.encrypt_notice(share.card, message), key
            state.resend_at, state.resend_seconds, state.sent = now, _MIN_RESEND_SECONDS, None
        if now >= state.resend_at:
            state.resend_at = now + state.resend_seconds
            state.resend_seconds = min(2 * state.resend_seconds, _MAX_RESEND_SECONDS)
            await self.messenger.send_packets(state.notice)

    async def _update_forecasts(self, permission: SharingPermission) -> None:
        key, age = (permission.digest, self.site.store.get_revision()), time.monotonic() - self._computed_at
        if age >= (_RECOMPUTE_INTERVAL_SECONDS if key == self._computed_key else MIN_UPDATE_INTERVAL_SECONDS):
            datasets = [await self._compute_dataset(item) for item in permission.datasets]
            self._datasets, self._computed_key = tuple(filter(None, datasets)), key
            self._computed_at = time.monotonic()

    async def _compute_dataset(self, item: DatasetPermission) -> SharedDataset | None:
        store, pseudonymize = self.site.get_study_store(item.authorization.study.digest), self.site.keys.pseudonymize
        shared = set(item.scope.sensors)
        try:
            current, _ = await self.compute_forecast(store, ForecastRequest())
            latest, _ = await self.compute_forecast(store, ForecastRequest(as_of="latest"))
            return await asyncio.to_thread(encode_dataset, current, latest, lambda name: pseudonymize(name) in shared)
        except AuditLogWriteError:
            raise
        except (RequestRefusedError, CarpoolError, ValueError) as error:
            _warn_once(f"{item.scope.dataset} is not sent: {error}")
            return None

    async def _send_update(self, share: Share) -> None:
        state = self._states[share.id]
        if (request := state.request) is None or not self._datasets:
            return
        is_stored = state.sent and (state.sent.nonce, state.sent.datasets) == (request.stored_nonce, self._datasets)
        if is_stored and time.monotonic() < state.sent_at + _RENEWAL_INTERVAL_SECONDS:
            return
        if await asyncio.to_thread(self._authorize_and_log, share, state):
            made_at = round(time.time() - (time.monotonic() - self._computed_at))
            update = ForecastsUpdate(share=share.id, nonce=request.nonce, made_at=made_at, datasets=self._datasets)
            state.request, state.sent, state.sent_at = None, update, time.monotonic()
            state.resend_at, state.resend_seconds = state.sent_at + _MIN_RESEND_SECONDS, _MIN_RESEND_SECONDS
            await self.messenger.send(share.card.id, NO_STUDY, update)

    def _authorize_and_log(self, share: Share, state: _ShareState) -> bool:
        """Return whether the computed forecasts may still go to `share`. Log once per day, policy and sensor list."""
        with self.site.lock_decisions():
            permission = check_sharing(self.site)
            digests = {permission.digest, share.permission, self._computed_key[0]}
            if share.card.id not in permission.recipients or len(digests) > 1:
                return False
            checked = permission.datasets[0].authorization
            key = checked.policy.digest, checked.policy_context.today, [item.scope for item in permission.datasets]
            if key != state.logged_key:
                permission.log_share(share)
                state.logged_key = key
            return True
