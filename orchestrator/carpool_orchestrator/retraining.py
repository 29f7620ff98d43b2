"""Renew a study on the days that its sites have listed since, starting from its last model."""

import asyncio
import time
from datetime import UTC, date, datetime, timedelta

from carpool_core.errors import CarpoolError
from carpool_core.study.bundle import Study
from carpool_core.study.spec import StudySpec
from carpool_core.study.spec_writer import serialize_spec
from carpool_orchestrator.connection import sync_with_sites
from carpool_orchestrator.coordination.progress import ProgressCallback
from carpool_orchestrator.home import sort_by_submission
from carpool_orchestrator.job_errors import JobTimeoutError, NoNewDataError, TrainingFailedError
from carpool_orchestrator.job_supervisor import run_job
from carpool_orchestrator.study_store import OrchestratorStudyStore


async def retrain_study(
    store: OrchestratorStudyStore,
    step_timeout: float,
    on_progress: ProgressCallback,
    *,
    sync_timeout: float = 10,
    timeout: float | None = None,
) -> OrchestratorStudyStore:
    """Submit and run the next renewal of `store`, or resume its latest if that is unfinished. Return the renewal.

    All timeouts are in seconds: per protocol step, for the sites' listings, and for the whole call.
    Raise NoNewDataError, JobTimeoutError, TrainingFailedError, or CarpoolError for any other failure.
    """
    start_time, home = time.monotonic(), store.orchestrator
    renewals = sort_by_submission(
        other for other in home.list_study_stores() if other.study.terms_digest == store.study.terms_digest
    )
    if (renewal := renewals[-1]).load_run_state().phase == "closed":
        base = next((other for other in reversed(renewals) if other.load_run_state().has_model), None)
        if base is None:
            raise CarpoolError(f"{store} has no model to start from", "Submit a new study")
        try:
            async with asyncio.timeout(timeout):
                await sync_with_sites(home, sync_timeout)
        except TimeoutError:
            cause = f"Timed out after {timeout:g} s, waiting for the sites' listings"
            raise JobTimeoutError(cause, "Nothing was submitted; run the command again") from None
        renewal = submit_retrain(base)
    run = await run_job(renewal, "run", step_timeout, on_progress, timeout=timeout, start_time=start_time)
    if not run.has_model and renewal.spec.has_model:
        remedy = "The next retrain starts from the last study that did not fail"
        raise TrainingFailedError(f"{renewal} ended without a usable model: {run.ending}", remedy)
    return renewal


def submit_retrain(base: OrchestratorStudyStore) -> OrchestratorStudyStore:
    """Record a renewal of the finished `base` that starts from its model and keeps its tuned settings.

    Every date moves by the number of days that the sites have listed since. Raise NoNewDataError if that is 0.
    """
    spec, run, listed_day = base.spec, base.load_run_state(), base.get_last_listed_day()
    if listed_day is None:
        cause = f"No site of {base} lists any day of {spec.data.dataset}"
        raise CarpoolError(cause, "See `carpool study sites`; a site lists its datasets while it serves")
    if (shift := listed_day - (last_day := _get_last_used_day(spec, run.last_listed_day))).days <= 0:
        cause = f"There are no new days: {base} used readings up to {last_day}, and its sites list up to {listed_day}"
        raise NoNewDataError(cause, "Retrain when more than half of the sites have added readings")
    dates = {key: value + shift for key, value in spec.data if isinstance(value, datetime)}
    lifetime = max(spec.expires - run.submitted.date(), timedelta(days=1))
    expires = date.fromordinal(min(datetime.now(UTC).toordinal() + lifetime.days, date.max.toordinal()))
    renewed_spec = spec.replace(data=spec.data.replace(**dates), expires=expires, start_from=base.digest)
    study = Study(base.study.code_file, serialize_spec(renewed_spec), run.state)
    if base.orchestrator.has_study(study.digest):
        cause = f"Today's retrain of {base} on these days has already ended without a usable model"
        raise TrainingFailedError(cause, "See `carpool study list`, and retrain on a later day")
    return base.orchestrator.submit_study(study, None, trials=run.trials)


def _get_last_used_day(spec: StudySpec, listed_day: date | None) -> date:
    """Return the last day of the study's readings. `listed_day` is None if the study did not record it."""
    data = spec.data
    known_days = [day for day in (listed_day, data.end and (data.end - timedelta(seconds=1)).date()) if day]
    # `study new` makes the test period twice as long as the validation period, and rounds both to hours.
    estimate = data.test_from + 2 * (data.test_from - data.validation_from) - timedelta(hours=4)
    return min(known_days, default=estimate.date())
