"""A party's connection: the home's process lock, the relay and the wakeup pipe."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from carpool_core.common.task_group import run_in_background
from carpool_core.identity.home import PartyHome
from carpool_core.identity.rollback_detection import require_no_rollback
from carpool_core.transport.card_updates import announce_card, repeat_announcements
from carpool_core.transport.messenger import Messenger
from carpool_core.transport.relay import Relay
from carpool_core.transport.relay_config import load_relay_address
from carpool_core.transport.relay_factory import connect_relay

type RelayConnector = Callable[[PartyHome, bool], Awaitable[Relay]]


async def connect_home(home: PartyHome, wait: bool) -> Relay:
    """Connect to the relay that `home` has joined. With `wait`, retry until a server accepts the login."""
    return await connect_relay(load_relay_address(home), home.card.id, home.keys.relay_login, wait=wait)


async def check_relay(home: PartyHome) -> None:
    """Connect once, which creates this party's mailbox. Raise CarpoolError if the relay is unusable."""
    await (await connect_home(home, False)).close()


@asynccontextmanager
async def open_connection(
    home: PartyHome, connect: RelayConnector, *, wait: bool
) -> AsyncIterator[tuple[Messenger, asyncio.Event]]:
    """Lock `home`, connect to its relay, and yield a messenger and a wakeup event.

    The event is set when another process records a decision, and after the relay reconnects.
    """
    with home.lock_process(), home.wakeup_pipe.listen() as wakeup_fd:
        home.log.get_head()  # fail early if the log is not writable
        require_no_rollback(home.root)
        relay = await connect(home, wait)
        messenger, wakeup_event = Messenger(home, relay), asyncio.Event()

        def on_reconnect() -> None:
            messenger.record_reconnect()
            wakeup_event.set()

        def on_wakeup() -> None:
            os.read(wakeup_fd, 65_536)
            wakeup_event.set()

        relay.on_reconnect = on_reconnect
        loop = asyncio.get_running_loop()
        loop.add_reader(wakeup_fd, on_wakeup)
        try:
            await announce_card(home, relay)  # before any packet that the new key signs
            async with run_in_background(repeat_announcements(home, relay)):
                yield messenger, wakeup_event
        finally:
            loop.remove_reader(wakeup_fd)
            await messenger.close()
