"""A federation of real parties in one process, with a model that trains quickly."""

import asyncio
import json
import math
import os
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace

from carpool.simulation.inputs import SimulationOptions
from carpool.simulation.local_federation import LocalFederation
from carpool.simulation.partitioning import SensorPartition
from carpool.simulation.study_builder import build_draft
from carpool_core.common.task_group import run_in_background
from carpool_core.study.spec import StudySpec
from carpool_core.study.spec_writer import serialize_spec
from carpool_core.timeseries.synthetic import generate_synthetic_dataset
from carpool_core.transport.connection import connect_home
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_datasite.home import SiteHome
from carpool_datasite.message_router import serve_studies
from carpool_datasite.models.builder import wait_for_model
from carpool_orchestrator.authoring.drafts import StudyDraft
from carpool_orchestrator.connection import OrchestratorConnection
from carpool_orchestrator.workflows.study_runner import StudyRunner

SMALL_MODEL = """
import torch

def build(sensors, horizon, shapes):
    return torch.nn.Linear(shapes["recent"][0], horizon)

def predict(model, inputs):
    return inputs["centre"] + inputs["scale"] * model(inputs["recent"])

def train(model, batches, learning_rate):
    optimizer = torch.optim.Adam(model.parameters(), 10 * learning_rate)
    for inputs, targets in batches:
        observed = ~targets.isnan()
        loss = ((predict(model, inputs) - targets.nan_to_num()).abs() * observed).sum() / observed.sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""

FAST_TRAINING = {"rounds": 3, "local_steps": 2, "batch_size": 32, "validation_windows": 32, "fine_tune_steps": 2}
NO_NOISE = {"privacy.epsilon": math.inf, "privacy.total_epsilon": math.inf}
SITE_NAMES = ("alder", "birch", "cedar", "dogwood", "elm", "fir", "ginkgo", "hazel")


def build_small_dataset(site_count=4, day_count=8):
    """Return a synthetic table and its partition into sites of 2, 3, 2, 3 ... sensors."""
    table, _ = generate_synthetic_dataset(0, days=day_count)
    sensors, offset = {}, 0
    for index, name in enumerate(SITE_NAMES[:site_count]):
        sensors[name] = list(range(offset, offset := offset + 2 + index % 2))
    return table.select_sensors(range(offset)), SensorPartition(sensors, "for a test")


def build_fast_draft(table, partition, code=SMALL_MODEL, training=(), **changes):
    """Return a draft named `trial`. `training` overrides FAST_TRAINING; `changes` override spec fields."""
    fields = build_draft(table, partition, SimulationOptions(strategy="all"), "trial").spec.model_dump()
    fields["training"] |= FAST_TRAINING | dict(training)
    return StudyDraft(code.encode(), serialize_spec(StudySpec.model_validate(fields | changes)))


def read_log_entries(home, *kinds):
    """Return the audit-log entries of `kinds`, or all entries if no kind is given."""
    log_entries = map(json.loads, (home.root / "audit.jsonl").read_bytes().splitlines())
    return [entry for entry in log_entries if not kinds or entry["kind"] in kinds]


def edit_policy(site, old, new):
    """Replace the first `old` with `new` in the site's policy text and activate the result."""
    text = site.policy_path.read_text()
    assert old in text
    site.set_policy(text.replace(old, new, 1).encode(), "a test's policy")


async def wait_until(condition, timeout=60):
    """Poll `condition` and return its first truthy result. Raise TimeoutError after `timeout` seconds."""
    async with asyncio.timeout(timeout):
        while not (result := condition()):
            await asyncio.sleep(0.01)
    return result


@dataclass
class FederationFixture:
    """An orchestrator and its sites. `connect` can wrap each party's relay to record or alter packets."""

    local_federation: LocalFederation
    table: object
    partition: SensorPartition
    fork_server_fd: int
    connect: object = connect_home
    is_seeded: bool = True  # derive the sites' noise and samples from a fixed seed

    @classmethod
    def build(
        cls, directory, fork_server_fd, site_count=4, transform_table=lambda table: table, day_count=8, policy=()
    ):
        """Create the homes in `directory`, applying `transform_table` to the readings first.

        `policy` overrides keys of the agreement. Sites release test errors only from about 24 days.
        """
        table, partition = build_small_dataset(site_count, day_count)
        table, overrides = transform_table(table), {"code.custom": True} | dict(policy)
        return cls(LocalFederation.create(directory, table, partition, overrides), table, partition, fork_server_fd)

    @property
    def orchestrator(self):
        return self.local_federation.orchestrator

    @property
    def sites(self):
        return self.local_federation.sites

    def with_connector(self, connect):
        """Return a copy whose parties connect through `connect`."""
        return replace(self, connect=connect)

    @asynccontextmanager
    async def serve(self, connect_orchestrator=True):
        """Serve every site, and by default connect the orchestrator, for the duration of the block."""
        async with asyncio.timeout(240), AsyncExitStack() as stack:
            self.fork_server = ForkServerClient.attach(os.dup(self.fork_server_fd))
            stack.push_async_callback(self.fork_server.close)
            self._tasks, self._servers = await stack.enter_async_context(run_in_background()), {}
            for site in self.sites:
                self.start_site(site)
            if connect_orchestrator:
                self.connection = await stack.enter_async_context(
                    OrchestratorConnection.open(self.orchestrator, self.connect)
                )
            yield self

    def start_site(self, site):
        """Serve `site` from its files alone, as after a restart."""
        self._servers[site.root] = self._tasks.create_task(
            serve_studies(SiteHome(site.root), self.fork_server, connect=self.connect)
        )

    async def stop_site(self, site):
        """Cancel the site's server and wait for it to exit."""
        server = self._servers.pop(site.root)
        server.cancel()
        await asyncio.wait([server])

    async def submit_study(self, **changes):
        """Submit a fast draft with `changes`, deliver it, and return the orchestrator's study store."""
        draft = build_fast_draft(self.table, self.partition, **changes)
        store = await draft.submit(self.orchestrator, self.fork_server)
        if self.is_seeded:
            self.local_federation.seed_secrets(0, store.digest)
        await self.local_federation.wait_for_delivery(self.connection, store)
        return store

    async def submit_and_approve(self, approvers=None, **changes):
        """Submit a study and approve it at `approvers` (default: every site)."""
        store = await self.submit_study(**changes)
        approvers = self.sites if approvers is None else approvers
        await self.local_federation.approve_study(self.connection, store, approvers)
        return store

    async def run_study(self, store, timeout=30):
        """Run the study to completion, wait for the sites' own models, and return its final run state."""
        await StudyRunner(self.connection, store, timeout).run_study()
        for site in self.sites:
            await wait_for_model(site, site.get_study_store(store.digest), self.fork_server)
        return store.load_run_state()

    def get_finalized_states(self, store):
        """Return each site's finalized state digest, or None for a site without one."""
        return [site.get_study_store(store.digest).load_progress().finalized_state for site in self.sites]
