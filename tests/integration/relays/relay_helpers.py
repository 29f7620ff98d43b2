"""Helpers shared by the relay tests."""

import asyncio
import contextlib
from dataclasses import dataclass

from carpool_core.identity.keys import PrivateKeys
from carpool_core.identity.party_certificate import PartyCertificate
from carpool_core.transport.relay_factory import connect_relay


@dataclass
class Party:
    """A card and the relay login seed that belongs to it."""

    card: PartyCertificate
    seed: bytes

    @classmethod
    def from_name(cls, name):
        keys = PrivateKeys.generate()
        return cls(PartyCertificate.issue(name, "site", keys), keys.relay_login)

    @property
    def id(self):
        return self.card.id

    @contextlib.asynccontextmanager
    async def connect(self, address, **options):
        """Yield this party's relay at `address`, and close it afterwards."""
        relay = await connect_relay(address, self.id, self.seed, **options)
        try:
            yield relay
        finally:
            await relay.close()


async def collect_packets(deliveries, count=1):
    """Acknowledge and return the next `count` packets, waiting up to 30 seconds for each."""
    packets = []
    for _ in range(count):
        delivery = await asyncio.wait_for(anext(deliveries), 30)
        await delivery.acknowledge()
        packets.append(delivery.packet)
    return packets


async def resend_until_received(sender, recipient, deliveries, packet):
    """Resend `packet` every 0.1 seconds until it appears in `deliveries`, discarding other packets."""

    async def resend_packet():
        while True:
            await sender.send(recipient.id, packet)
            await asyncio.sleep(0.1)

    resend_task = asyncio.create_task(resend_packet())
    try:
        async for delivery in deliveries:
            await delivery.acknowledge()
            if delivery.packet == packet:
                return
        raise AssertionError(f"deliveries ended before packet {packet!r} arrived")
    finally:
        resend_task.cancel()
