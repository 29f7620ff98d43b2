"""Run, tune and close studies from concurrent commands.

One process holds the home's lock. Each command writes a job request to the study's directory, and the lock
holder runs that job while the command is alive. When the lock holder exits, another command takes over.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Literal

from carpool_core.common.serialization import FrozenModel
from carpool_core.common.task_group import run_in_background
from carpool_core.common.text import format_count, format_list
from carpool_core.errors import AuditLogWriteError, CarpoolError
from carpool_core.identity.home import HomeLockedError
from carpool_core.transport.connection import RelayConnector, connect_home
from carpool_orchestrator.connection import OrchestratorConnection
from carpool_orchestrator.coordination.progress import ProgressCallback
from carpool_orchestrator.home import OrchestratorHome
from carpool_orchestrator.job_errors import JobTimeoutError, TooFewSitesError
from carpool_orchestrator.models import RunActivity, RunState
from carpool_orchestrator.study_store import OrchestratorStudyStore
from carpool_orchestrator.workflows.study_runner import StudyRunner
from carpool_orchestrator.workflows.tuning import get_search_space, tune_hyperparameters

type Job = Literal["close", "tune", "run"]

_JOBS_BY_PRIORITY: dict[Job, Callable[[StudyRunner], Awaitable[None]]] = {
    "close": StudyRunner.close_study,
    "tune": tune_hyperparameters,
    "run": StudyRunner.run_study,
}
_POLL_INTERVAL_SECONDS = 0.2
_REJECTION_GRACE_SECONDS = 10  # a later approval may still be in the mailbox


class _JobRequest(FrozenModel):
    version: Literal[1] = 1
    deadline: float  # seconds per protocol step


def get_requested_job(store: OrchestratorStudyStore) -> Job | None:
    """Return the highest-priority job that a running command requests, or None."""
    return next((job for job in _JOBS_BY_PRIORITY if store.get_job_pipe(job).has_listener()), None)


def load_activity(store: OrchestratorStudyStore) -> RunActivity:
    """Return the saved activity, or the default if it is missing or invalid."""
    with suppress(CarpoolError):
        return RunActivity.load(store.activity_path)
    return RunActivity()


def _is_done(store: OrchestratorStudyStore, run_state: RunState, job: Job) -> bool:
    ranges = store.spec.ranges
    is_tuned = ranges is not None and len(run_state.trials) >= ranges.trials
    return run_state.phase == "closed" or (job == "tune" and is_tuned)


async def run_job(
    store: OrchestratorStudyStore,
    job: Job,
    step_timeout: float,
    on_progress: ProgressCallback,
    connect: RelayConnector = connect_home,
    *,
    timeout: float | None = None,
    start_time: float | None = None,
) -> RunState:
    """Request `job`, wait for it and return the final run state. Both timeouts are in seconds.

    Raise JobTimeoutError once `timeout` has passed since `start_time` (monotonic; by default now), TooFewSitesError
    if rejections leave no cohort, and CarpoolError if the job fails or a conflicting job is running.
    """
    deadline = math.inf if timeout is None else (start_time or time.monotonic()) + timeout
    if job == "tune":
        get_search_space(store)
    if _is_done(store, run_state := store.load_run_state(), job):
        return run_state
    if (active_job := get_requested_job(store)) and (job != "close" or active_job == "close"):
        raise CarpoolError(f"`carpool study {active_job}` is already running for {store}", "See `carpool study status`")
    _JobRequest(deadline=step_timeout).save(store.job_request_path)
    store.activity_path.unlink(missing_ok=True)
    with store.get_job_pipe(job).listen():
        async with run_in_background(_supervise_when_unlocked(store.orchestrator, connect)):
            if final_state := await _poll_progress(store, job, on_progress, deadline):
                return final_state
            activity = load_activity(store)
    waiting = activity.summary if activity != RunActivity() else "connecting to the relay"
    raise JobTimeoutError(
        f"Timed out after {timeout:g} s, while {store} was {waiting}",
        f"Its progress is saved: `carpool study {job} {store.digest[:12]}` resumes it",
    )


async def _poll_progress(
    store: OrchestratorStudyStore, job: Job, on_progress: ProgressCallback, deadline: float
) -> RunState | None:
    """Poll the study's files until `job` is done, since another process may run it. Return None at `deadline`."""
    run_state, version, check_at = store.load_run_state(), None, time.monotonic() + _REJECTION_GRACE_SECONDS
    while True:
        stat_result = store.run_state_path.stat()
        if version != (version := (stat_result.st_mtime_ns, stat_result.st_size)):
            run_state = store.load_run_state()
        if (activity := load_activity(store)).failure:
            raise CarpoolError(*activity.failure)
        on_progress(run_state, activity)
        if _is_done(store, run_state, job):
            return run_state
        if activity.stuck and (now := time.monotonic()) >= min(check_at, deadline):
            _check_rejections(store, activity)
            check_at = now + 1
        if time.monotonic() >= deadline:
            return None
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)


def _check_rejections(store: OrchestratorStudyStore, activity: RunActivity) -> None:
    """Raise TooFewSitesError if the invited sites that have not rejected the study cannot form a cohort."""
    names, responses, epoch_config = (
        store.load_invited_names(),
        store.load_responses().by_site,
        store.load_epoch_config(),
    )
    rejections = {
        site: f"{name} has {responses[site].status} it"
        for site, name in names.items()
        if site in responses and responses[site].status in ("denied", "revoked") and name in activity.waiting_for
    }
    parameters = epoch_config.parameters_by_site if epoch_config else {}
    idle = {site for site in parameters if not parameters[site].samples}
    site_count, min_size = len(names.keys() - rejections - idle), store.spec.get_min_cohort_size(idle_count=len(idle))
    if rejections and site_count < min_size:
        raise TooFewSitesError(
            f"{store} has {format_count(site_count, 'site')} left, and selection.min_cohort_size is {min_size}: "
            f"{format_list(rejections.values(), limit=5)}",
            "Run it again once an owner has approved it, or end it with `carpool study close`",
        )


async def _supervise_when_unlocked(home: OrchestratorHome, connect: RelayConnector) -> None:
    while True:
        with suppress(HomeLockedError):
            async with (
                OrchestratorConnection.open(home, connect, wait=True) as connection,
                run_in_background() as tasks,
            ):
                await _supervise_jobs(home, connection, tasks)
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)


async def _supervise_jobs(home: OrchestratorHome, connection: OrchestratorConnection, tasks: asyncio.TaskGroup) -> None:
    active_jobs: dict[OrchestratorStudyStore, tuple[Job, asyncio.Task[None]]] = {}
    while True:
        for store in home.list_study_stores():
            job = get_requested_job(store)
            if store in active_jobs and active_jobs[store][0] != job:
                _, task = active_jobs.pop(store)
                task.cancel()
                await asyncio.wait([task])
            if job and store not in active_jobs:
                active_jobs[store] = job, tasks.create_task(_execute_job(connection, store, job))
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)


async def _execute_job(connection: OrchestratorConnection, store: OrchestratorStudyStore, job: Job) -> None:
    try:
        if not _is_done(store, store.load_run_state(), job):
            runner = StudyRunner(connection, store, _JobRequest.load(store.job_request_path).deadline)
            await _JOBS_BY_PRIORITY[job](runner)
    except AuditLogWriteError:
        raise
    except CarpoolError as error:  # saved for the requesting command, which may be another process
        RunActivity(description="stopped", failure=(error.cause, error.remedy)).save(store.activity_path)
