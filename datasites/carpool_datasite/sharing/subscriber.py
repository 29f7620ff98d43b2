"""The partner's side: requests updates, stores the newest, and deletes it when it is withdrawn."""

import math
import secrets
import time
from collections import defaultdict
from dataclasses import dataclass

from carpool_core.identity.audit_events.sharing import PartnerForecastsDeleted, PartnerForecastsStored
from carpool_core.transport.envelope import NO_STUDY
from carpool_core.transport.messenger import Messenger
from carpool_datasite.home import SiteHome
from carpool_datasite.sharing import copies
from carpool_datasite.sharing.copies import CopyHeader, ForecastCopy
from carpool_datasite.sharing.messages import ForecastsRequest, ForecastsUpdate, ShareOffer, ShareWithdrawal

MIN_REQUEST_INTERVAL_SECONDS = 5  # each accepted update needs a request, so this limits an owner's rate too


@dataclass
class _Subscription:
    """The state of one owner's sharing. A restart forgets `pending`, which invalidates the updates in the mailbox."""

    stored: CopyHeader | None = None
    due_share: str | None = None  # the share to request next
    pending: ForecastsRequest | None = None
    requested_at: float = -math.inf


class ForecastSubscriber:
    """Maintains the copies in the home. Only the serving process writes them."""

    def __init__(self, site: SiteHome, messenger: Messenger) -> None:
        self._site, self._messenger = site, messenger
        self._subscriptions = defaultdict[str, _Subscription](_Subscription)
        self._reconnect_count = messenger.reconnect_count
        copies.delete_drafts(site)
        for owner in copies.list_copy_owners(site):
            if copy := copies.load_copy(site, owner):
                self._subscriptions[owner] = _Subscription(copy.header, copy.header.share)
            else:
                copies.delete_copy(site, owner)

    def handle_message(self, owner: str, message: ShareOffer | ForecastsUpdate | ShareWithdrawal) -> None:
        """Apply a message from the trusted site `owner`. An update is stored only if it answers the last request."""
        subscription = self._subscriptions[owner]
        pending = subscription.pending
        if isinstance(message, ShareWithdrawal):
            if pending and pending.share == message.share:
                subscription.pending = None
            if subscription.due_share == message.share:
                subscription.due_share = None
            if subscription.stored and subscription.stored.share == message.share:
                self._delete_copy(owner, "its owner withdrew it")
            return
        subscription.due_share = subscription.due_share or message.share
        if isinstance(message, ShareOffer):
            subscription.due_share = message.share
        elif pending and (pending.share, pending.nonce) == (message.share, message.nonce):
            subscription.pending = None
            self._store_update(owner, message)

    async def renew_requests(self) -> None:
        """Delete the copies that have expired or are no longer accepted, and send the requests that are due."""
        accepted = copies.list_accepted_owners(self._site) if self._subscriptions else {}
        has_reconnected = self._reconnect_count != self._messenger.reconnect_count
        self._reconnect_count = self._messenger.reconnect_count
        for owner, subscription in list(self._subscriptions.items()):
            if (pending := subscription.pending) and (has_reconnected or owner not in accepted):
                subscription.due_share = subscription.due_share or pending.share
            if owner not in accepted:
                subscription.pending = None
                self._delete_copy(owner, "its owner is not trusted or not accepted")
                continue
            if subscription.stored and subscription.stored.is_expired:
                self._delete_copy(owner, "it expired")
            if subscription.due_share and time.monotonic() >= subscription.requested_at + MIN_REQUEST_INTERVAL_SECONDS:
                await self._send_request(owner, subscription.due_share)

    async def _send_request(self, owner: str, share: str) -> None:
        subscription = self._subscriptions[owner]
        pending, stored = subscription.pending, subscription.stored
        # A repeated request keeps its nonce, because an update may be in transit.
        nonce = pending.nonce if pending and pending.share == share else secrets.token_hex(16)
        subscription.pending = ForecastsRequest(share=share, nonce=nonce, stored_nonce=stored.nonce if stored else None)
        subscription.due_share, subscription.requested_at = None, time.monotonic()
        await self._messenger.send(owner, NO_STUDY, subscription.pending)

    def _store_update(self, owner: str, update: ForecastsUpdate) -> None:
        subscription = self._subscriptions[owner]
        # An owner's fast clock must not extend the copy's lifetime.
        header = CopyHeader(share=update.share, nonce=update.nonce, made_at=min(update.made_at, int(time.time())))
        if header.is_expired or owner not in copies.list_accepted_owners(self._site):
            return
        copy = ForecastCopy(header=header, datasets=update.datasets)
        if subscription.stored is None or subscription.stored.share != update.share:
            self._delete_copy(owner, "a new share replaces it")
            self._site.log.append(PartnerForecastsStored(owner=owner, share=update.share, sensors=copy.sensor_count))
        subscription.stored = header
        copy.save(copies.get_copy_path(self._site, owner))

    def _delete_copy(self, owner: str, reason: str) -> None:
        if stored := self._subscriptions[owner].stored:
            copies.delete_copy(self._site, owner)
            self._subscriptions[owner].stored = None
            self._site.log.append(PartnerForecastsDeleted(owner=owner, share=stored.share, reason=reason))
