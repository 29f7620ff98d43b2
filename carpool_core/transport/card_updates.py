"""Distribution of successor cards after a key rotation.

A card is public and authenticates itself, so its packet is not encrypted: two parties that have both rotated
could not otherwise reach each other. The packets are identical, so a mailbox holds at most one from each party.
"""

import asyncio
import time
from collections.abc import Mapping

from carpool_core.errors import AuditLogWriteError
from carpool_core.identity.home import PartyHome
from carpool_core.identity.party_certificate import MAX_CARD_BYTES, PartyCertificate
from carpool_core.transport.envelope import InvalidPacketError, get_claimed_sender
from carpool_core.transport.relay import Relay

_PREFIX = b"card"
_ANNOUNCEMENT_INTERVAL_SECONDS = 300
_MIN_REPLY_INTERVAL_SECONDS = 10  # per peer, because the relay can replay the packets that cause a reply


def is_card_packet(packet: bytes) -> bool:
    """Return whether `packet` claims to hold a card."""
    return packet.startswith(_PREFIX)


async def announce_card(home: PartyHome, relay: Relay) -> None:
    """If the party has rotated its keys, send its card to every trusted party that has a mailbox."""
    if home.card.generation:
        packet = _PREFIX + home.card.to_json()
        for peer in home.trusted.load_cards().values():
            if peer.role != "auditor":
                await relay.send(peer.id, packet)


async def repeat_announcements(home: PartyHome, relay: Relay) -> None:
    """Announce the card periodically, for a peer that was restored or has only now trusted an earlier card."""
    while home.card.generation:
        await asyncio.sleep(_ANNOUNCEMENT_INTERVAL_SECONDS)
        await announce_card(home, relay)


class CardUpdater:
    """Follows the successor cards that arrive for `home`, and corrects peers that use an outdated card."""

    def __init__(self, home: PartyHome, relay: Relay) -> None:
        self._home, self._relay = home, relay
        self._next_reply_at: dict[tuple[str, str], float] = {}

    def process_packet(self, packet: bytes, trusted_parties: Mapping[str, PartyCertificate]) -> bool:
        """Follow the card in `packet` if it succeeds a trusted one, and return whether it did.

        Raise InvalidPacketError if it is malformed or needs the owner's trust, and AuditLogWriteError if it
        descends from this party's own card, which only the holder of its key can cause.
        """
        try:
            card = PartyCertificate.model_validate_json(packet[len(_PREFIX) : len(_PREFIX) + MAX_CARD_BYTES])
        except ValueError:
            raise InvalidPacketError("a malformed card") from None
        if card.descends_from(self._home.card):
            raise AuditLogWriteError(
                f"The keys in {self._home.root} were replaced elsewhere: a partner holds a later card that they signed",
                "Restore a backup from after that rotation. If there is none, or you made no such rotation, "
                "run `carpool rotate-keys --stolen`",
            )
        known = trusted_parties.get(card.id)
        if known is None or known == card or known.descends_from(card):
            return False
        if not card.is_successor_of(known):
            raise InvalidPacketError(f"a card for {known.name} that does not succeed the trusted one")
        return self._home.trusted.follow_successor(card)

    async def send_own_card(self, recipient: str) -> None:
        """Send this party's card to a peer that encrypted a packet to an earlier one."""
        await self._send_card(recipient, self._home.card)

    async def return_card(self, invalid_packet: bytes, trusted_parties: Mapping[str, PartyCertificate]) -> None:
        """Send the claimed sender of `invalid_packet` its own card, in case it was restored with earlier keys."""
        if card := trusted_parties.get(get_claimed_sender(invalid_packet)):
            await self._send_card(card.id, card)

    async def _send_card(self, recipient: str, card: PartyCertificate) -> None:
        if card.generation and time.monotonic() >= self._next_reply_at.get((recipient, card.id), 0):
            self._next_reply_at[recipient, card.id] = time.monotonic() + _MIN_REPLY_INTERVAL_SECONDS
            await self._relay.send(recipient, _PREFIX + card.to_json())
