"""The operator's actions that contact the sites, shared by `carpool study` and `carpool.Orchestrator`."""

from collections.abc import Callable
from pathlib import Path

from carpool_core.common.text import format_list
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.table import ReadingTable
from carpool_core.transport.relay_config import load_relay_address
from carpool_orchestrator.connection import sync_with_sites
from carpool_orchestrator.home import OrchestratorHome
from carpool_orchestrator.job_supervisor import Job
from carpool_orchestrator.models import RunActivity, RunState
from carpool_orchestrator.status import StudyStatus, get_status
from carpool_orchestrator.study_store import OrchestratorStudyStore

type WarningCallback = Callable[[str], None]


async def refresh_sites(
    home: OrchestratorHome,
    timeout: float,
    warn: WarningCallback,
    submitted: OrchestratorStudyStore | None = None,
    closed: OrchestratorStudyStore | None = None,
) -> None:
    """Sync for up to `timeout` seconds. If the relay is unreachable, call `warn` and keep the stored state."""
    try:
        if timeout or submitted:
            await sync_with_sites(home, timeout, submitted, closed)
    except CarpoolError as error:
        warn(f"This is what was last heard from the sites. {error}")


async def submit_directory(
    home: OrchestratorHome, directory: Path, timeout: float, warn: WarningCallback
) -> OrchestratorStudyStore:
    """Record the study in `directory`, and send it to its sites for up to `timeout` seconds."""
    from carpool_core.syft_adapter.channel import preload_syft
    from carpool_core.worker.host.model_server import open_fork_server
    from carpool_orchestrator.authoring.drafts import StudyDraft

    draft = StudyDraft.from_directory(directory)
    load_relay_address(home)
    async with open_fork_server() as fork_server:
        await preload_syft()  # while the fork server imports torch
        store = await draft.submit(home, fork_server)
    await refresh_sites(home, timeout, warn, store)
    return store


def list_unsent_names(store: OrchestratorStudyStore) -> list[str]:
    """Return the names of the invited sites that have not received the study."""
    return [name for site, name in store.load_invited_names().items() if not store.is_delivered_to([site])]


async def refresh_status(store: OrchestratorStudyStore, timeout: float, warn: WarningCallback) -> StudyStatus:
    """Return the study's status, after a sync unless it is closed and every receipt has arrived."""
    responses, is_closed = store.load_responses().by_site.values(), store.load_run_state().phase == "closed"
    if not is_closed or not all(response.receipt for response in responses):
        await refresh_sites(store.orchestrator, timeout, warn, closed=store if is_closed else None)
    return get_status(store)


def get_job_progress(
    store: OrchestratorStudyStore, job: Job, run: RunState, activity: RunActivity
) -> tuple[str, int, int | None, float | None]:
    """Return the activity, the completed and the maximum number of rounds or trials, and the validation error."""
    if job == "tune" and (ranges := store.spec.ranges):
        return activity.summary, len(run.trials), ranges.trials, None
    total = store.spec.training.rounds if store.spec.has_model else None
    return activity.summary, run.round_count, total, run.last_validation_error


def load_mock(home: OrchestratorHome, site: str, dataset: str) -> ReadingTable:
    """Return the mock of `dataset` from the site named `site`. Raise CarpoolError if it is not listed."""
    from carpool_orchestrator.authoring.dry_run import read_mock

    listings = {(home.trusted.get_name(entry.site), entry.dataset): entry for entry in home.load_catalog().datasets}
    if not (listing := listings.get((site, dataset))):
        choices = format_list([f"{name} at {owner}" for owner, name in sorted(listings)], limit=10)
        remedy = f"Choose from {choices}" if listings else "A site lists its datasets while it serves"
        raise CarpoolError(f"{site!r} lists no dataset called {dataset!r}", remedy)
    return read_mock(home.get_mock_directory(listing.site, dataset), listing.summary.measure, listing.summary.unit)
