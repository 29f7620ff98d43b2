"""Creates every party's home on one machine, then approves and runs a study."""

import asyncio
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from carpool.simulation.partitioning import SensorPartition
from carpool_core.common.atomic_io import write_atomic
from carpool_core.errors import CarpoolError
from carpool_core.syft_adapter.enrollment import create_home
from carpool_core.timeseries.table import ReadingTable
from carpool_core.transport.relay_address import FilesystemAddress
from carpool_core.transport.relay_config import join_relay
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_datasite.approval import decisions
from carpool_datasite.data.operations import import_readings
from carpool_datasite.home import SiteHome
from carpool_datasite.models.builder import wait_for_model
from carpool_datasite.models.results import load_results
from carpool_datasite.privacy.noise_key import seed_noise_key
from carpool_orchestrator.authoring.drafts import summarize_traceback
from carpool_orchestrator.connection import OrchestratorConnection
from carpool_orchestrator.coordination.progress import ProgressCallback
from carpool_orchestrator.home import OrchestratorHome
from carpool_orchestrator.models import RunActivity, RunState
from carpool_orchestrator.study_store import OrchestratorStudyStore
from carpool_orchestrator.workflows.study_runner import StudyRunner
from carpool_policy.agreements import render_agreement

ORCHESTRATOR_NAME = "orchestrator"
AGREEMENT_NAME = "city-consortium"
# Generous, because all sites share this machine's cores and a crashed site is detected immediately.
_STEP_TIMEOUT_SECONDS = 3600
_STALL_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class LocalFederation:
    """The homes of an orchestrator and its sites, connected through a filesystem relay."""

    orchestrator: OrchestratorHome
    sites: list[SiteHome]

    @classmethod
    def create(
        cls,
        output_directory: Path,
        table: ReadingTable,
        partition: SensorPartition,
        policy_overrides: Mapping[str, object] | None = None,
    ) -> Self:
        """Create the homes, as `init`, `trust`, `join`, `add-data` and `policy` would."""
        (relay_directory := output_directory.resolve() / "relay").mkdir()
        root, sites_directory = output_directory / ORCHESTRATOR_NAME, output_directory / "sites"
        orchestrator = OrchestratorHome(create_home(root, "orchestrator", ORCHESTRATOR_NAME).root)
        sites = [SiteHome(create_home(sites_directory / name, "site", name).root) for name in partition.sensors_by_site]
        parties = [orchestrator, *sites]
        for party in parties:
            party.trusted.add_cards([peer.card for peer in parties], source=orchestrator.trusted)
            relative_path = relay_directory.relative_to(party.root, walk_up=True)
            join_relay(party, FilesystemAddress(path=relay_directory), relative_path=relative_path)
        for site in sites:
            import_readings(site, table.measure, table.select_sensors(partition.sensors_by_site[site.card.name]))
            site.set_policy(render_agreement(AGREEMENT_NAME, site.card.name, {}, policy_overrides), AGREEMENT_NAME)
        return cls(orchestrator, sites)

    def seed_secrets(self, seed: int, digest: str) -> None:
        """Derive each site's noise key, and its sampling key for the study `digest`, from `seed`.

        That makes a simulation reproducible, and lets anyone who knows `seed` remove the noise.
        """
        for site in self.sites:
            seed_noise_key(site, hashlib.sha256(f"noise {seed} {site.card.name}".encode()).digest())
            sampling_key = hashlib.sha256(f"sampling {seed} {site.card.name}".encode()).digest()
            write_atomic(site.get_study_store(digest).sampling_key_path, sampling_key)

    async def wait_for_delivery(self, connection: OrchestratorConnection, store: OrchestratorStudyStore) -> None:
        """Wait until every site has received the study request."""
        await self._wait_until(connection, lambda: all(site.has_study(store.digest) for site in self.sites))

    async def approve_study(
        self, connection: OrchestratorConnection, store: OrchestratorStudyStore, sites: Sequence[SiteHome]
    ) -> None:
        """Approve the study at `sites` and wait until the orchestrator has received every approval."""
        for site in sites:
            decisions.approve_study(site, store.digest)  # the same call as `carpool site approve`
        await self._wait_until(connection, lambda: store.load_approvers() >= {site.card.id for site in sites})

    async def _wait_until(self, connection: OrchestratorConnection, condition: Callable[[], bool]) -> None:
        async with asyncio.timeout(_STEP_TIMEOUT_SECONDS):
            while not await connection.syft.wait_until(condition, 0.5):
                pass

    async def run_study(
        self, connection: OrchestratorConnection, store: OrchestratorStudyStore, on_progress: ProgressCallback
    ) -> RunState:
        """Run the study and return its final state; raise CarpoolError if it fails or stalls."""
        stall_timeout, last_activity = asyncio.timeout(None), RunActivity()

        def check_progress(run: RunState, activity: RunActivity) -> None:
            nonlocal last_activity
            if activity.stuck != last_activity.stuck:  # no owner will intervene in a blocked simulation
                deadline = asyncio.get_running_loop().time() + _STALL_TIMEOUT_SECONDS
                stall_timeout.reschedule(deadline if activity.stuck else None)
            last_activity = activity
            on_progress(run, activity)

        try:
            async with stall_timeout:
                await StudyRunner(connection, store, _STEP_TIMEOUT_SECONDS, check_progress).run_study()
        except CarpoolError, TimeoutError:
            self._raise_worker_failure(store)
            if stall_timeout.expired():
                cause = f"The study is {last_activity.summary}"
                raise CarpoolError(cause, "Use fewer sites or more readings") from None
            raise
        return store.load_run_state()

    async def wait_for_models(self, store: OrchestratorStudyStore, fork_server: ForkServerClient) -> None:
        """Wait until every site has built its own model; raise CarpoolError if one has failed to."""
        for site in self.sites:
            await wait_for_model(site, site_store := site.get_study_store(store.digest), fork_server)
            if not site_store.model_path.exists():
                self._raise_worker_failure(store)
                cause = load_results(site_store).failure or site_store.load_progress().last_error
                raise CarpoolError(f"At {site.card.name} no model was built: {cause}", "Check the readings")

    def _raise_worker_failure(self, store: OrchestratorStudyStore) -> None:
        """Raise CarpoolError with any site's worker output; one user owns all simulated sites."""
        for site in self.sites:
            site_store = site.get_study_store(store.digest)
            if (path := site_store.worker_output_path).exists():
                cause = load_results(site_store).failure or site_store.load_progress().last_error
                detail = f"{cause} ({summarize_traceback(path.read_text())})"
                raise CarpoolError(f"At {site.card.name}: {detail}", f"The full output is in {path}") from None
