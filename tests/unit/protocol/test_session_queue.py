import asyncio
from unittest.mock import AsyncMock, Mock

from carpool_core.common.task_group import run_in_background
from carpool_core.study.messages import ReadinessRequest
from carpool_core.transport.messages import MAX_LARGE_MESSAGE_BYTES
from carpool_core.transport.messenger import InboundMessage
from carpool_datasite.protocol.session import StudySession


async def test_queue_is_limited_by_bytes_and_accepts_messages_again_once_drained():
    session = StudySession(Mock(release_resources=AsyncMock()), Mock(), lambda: None)

    async def enqueue_message(size):
        """Return an event that is set when the message is acknowledged."""
        acknowledged = asyncio.Event()
        acknowledge = AsyncMock(side_effect=acknowledged.set)
        await session.enqueue_message(InboundMessage("peer", "study", ReadinessRequest(), size, acknowledge))
        return acknowledged

    large_size = MAX_LARGE_MESSAGE_BYTES - 1000
    events = [await enqueue_message(size) for size in (large_size, large_size, large_size, 500)]
    assert [event.is_set() for event in events] == [False, False, True, False]
    async with run_in_background(session.run()):
        await asyncio.wait_for(events[-1].wait(), 10)
    assert not (await enqueue_message(large_size)).is_set()
