from unittest.mock import AsyncMock, Mock

from carpool_core.syft_adapter.channel import SyftChannel
from carpool_core.transport.messages import SyftPayload
from carpool_core.transport.messenger import InboundMessage


async def test_queue_drops_messages_beyond_its_byte_limit():
    channel, acknowledgements = SyftChannel(Mock(), Mock(), Mock(), Mock()), [AsyncMock() for _ in range(17)]
    for acknowledge in acknowledgements:
        await channel.receive(InboundMessage("peer", "study", SyftPayload(payload=b""), 16_000_000, acknowledge))
    assert [acknowledge.called for acknowledge in acknowledgements] == [False] * 16 + [True]
