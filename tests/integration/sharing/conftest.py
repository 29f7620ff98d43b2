import asyncio
import os
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import pytest
import tomlkit

from carpool_core.common.task_group import run_in_background
from carpool_core.transport.connection import connect_home
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_datasite import service
from carpool_datasite.data.operations import import_readings
from carpool_datasite.home import SiteHome
from carpool_datasite.sharing.copies import load_copy
from carpool_orchestrator.home import OrchestratorHome
from tests.integration.ingestion.http_helpers import join_private_relay
from tests.support.federation import wait_until
from tests.support.relay_interceptor import RelayInterceptor


@dataclass
class SitePair:
    """`owner` (birch, three sensors) and `partner` (alder, two), each with a model, and their servers."""

    owner: SiteHome
    partner: SiteHome
    interceptor: RelayInterceptor
    fork_server_fd: int
    servers: dict = field(default_factory=dict)

    @property
    def table(self):
        return self.owner.store.load("flow")

    def set_sharing(self, site=None, **keys):
        """Set `keys` under [sharing] in the policy of `site`, by default the owner."""
        site = site or self.owner
        document = tomlkit.parse(site.policy_path.read_text())
        document["sharing"].update(keys)
        site.set_policy(tomlkit.dumps(document).encode(), "a test's policy")

    def add_readings(self):
        """Append one step of readings at the owner."""
        table = self.table
        import_readings(
            self.owner, "flow", replace(table, times=table.times[-1:] + table.interval, values=table.values[-1:])
        )

    async def deliver_packet(self, packet):
        """Put `packet` in the partner's mailbox, as a relay that replays it would."""
        relay = await connect_home(self.owner, False)
        await relay.send(self.partner.card.id, packet)
        await relay.close()

    def list_mailbox(self):
        return list((self.owner.root.parent / "relay" / "mail" / self.partner.card.id).glob("[0-9a-f]*"))

    def load_copy(self):
        return load_copy(self.partner, self.owner.card.id)

    @asynccontextmanager
    async def serve(self):
        """Share the owner's first two sensors, serve both sites, and wait for the first copy."""
        self.set_sharing(partners=["alder"], sensors=list(self.table.sensor_ids[:2]))
        self.fork_server = ForkServerClient.attach(os.dup(self.fork_server_fd))
        try:
            async with run_in_background() as self.tasks:
                await self.start_site(self.owner)
                await self.start_site(self.partner)
                yield await wait_until(self.load_copy)
        finally:
            await self.fork_server.close()

    async def start_site(self, site):
        ready = asyncio.Event()
        server = service.run_site_service(SiteHome(site.root), self.fork_server, on_ready=ready.set)
        self.servers[site.root] = self.tasks.create_task(server)
        await ready.wait()

    async def stop_site(self, site):
        (server := self.servers.pop(site.root)).cancel()
        await asyncio.wait([server])


@pytest.fixture
def pair(finished_study_directory, fork_server_fd, monkeypatch):
    """Two sites on a relay of their own, with short intervals between updates."""
    sites = [SiteHome(path) for path in sorted((finished_study_directory / "sites").iterdir())]
    for site in sites:
        join_private_relay(site)
    orchestrator = OrchestratorHome(finished_study_directory / "orchestrator")
    interceptor = RelayInterceptor(SimpleNamespace(orchestrator=orchestrator, sites=sites))
    monkeypatch.setattr(service, "connect_home", interceptor.connect)
    for name in (
        "service.POLL_INTERVAL_SECONDS",
        "publisher.MIN_UPDATE_INTERVAL_SECONDS",
        "subscriber.MIN_REQUEST_INTERVAL_SECONDS",
    ):
        monkeypatch.setattr(f"carpool_datasite.sharing.{name}", 0.05)
    return SitePair(sites[1], sites[0], interceptor, fork_server_fd)
