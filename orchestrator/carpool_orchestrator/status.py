"""Study status and model export."""

from dataclasses import dataclass
from pathlib import Path

from carpool_core.errors import CarpoolError
from carpool_core.forecasting.metrics import ErrorMetrics
from carpool_core.queries.statistics import PooledStatistics
from carpool_orchestrator.job_supervisor import get_requested_job, load_activity
from carpool_orchestrator.models import Settings, SiteResponse
from carpool_orchestrator.study_store import OrchestratorStudyStore


@dataclass(frozen=True)
class SiteStatus:
    """One site's decision and what the study awaits from it. The field names are `--json` keys."""

    name: str
    status: str
    reason: str  # free text from the owner
    waiting_for: str


@dataclass(frozen=True)
class StudyStatus:
    """The output of `study status`. The field names are `--json` keys."""

    digest: str
    name: str
    state: str
    rounds: int
    most_rounds: int
    validation_error: float | None
    scaled_down: int
    weights_cut: list[str]
    tuned: Settings
    sites: list[SiteStatus]
    test: dict[str, ErrorMetrics]
    statistics: PooledStatistics | None = None


def get_status(store: OrchestratorStudyStore) -> StudyStatus:
    """Build the status from the study's files, without contacting the sites."""
    run, responses = store.load_run_state(), store.load_responses().by_site
    state, waiting_for = "paused" if run.rounds or run.phase == "closing" else "submitted", {}
    if run.has_diverged:
        state = f"{state}: {run.ending}"
    if get_requested_job(store):
        activity = load_activity(store)
        state, waiting_for = activity.description, activity.waiting_for
    sites = []
    for site, name in store.load_invited_names().items():
        response = responses.get(site, SiteResponse(status="not delivered"))
        sites.append(SiteStatus(name, response.status, response.reason, waiting_for.get(name, "")))
    return StudyStatus(
        digest=store.digest,
        name=store.spec.name,
        state=f"closed: {run.ending}" if run.phase == "closed" else state,
        rounds=run.round_count,
        most_rounds=store.spec.training.rounds if store.spec.has_model else 0,
        validation_error=run.last_validation_error,
        scaled_down=run.scaled_down,
        weights_cut=run.weights_cut,
        tuned=run.tuned_settings,
        sites=sites,
        test=run.test,
        statistics=run.statistics,
    )


def export_model(store: OrchestratorStudyStore, output_path: Path) -> None:
    """Copy the final model to `output_path`, which must not exist.

    Raise CarpoolError if there is none: sites send it at the end of a run, if every member releases it.
    """
    if not store.spec.has_model:
        raise CarpoolError(f"{store} is a statistics study, which has no model", "See `carpool study status`")
    if not store.model_path.exists():
        if withholding_sites := store.list_withholding_sites("model"):
            raise CarpoolError(
                f"The model of {store} is not released by {', '.join(withholding_sites)}",
                "Each member's policy needs `model = true` under [release] before the study ends",
            )
        if store.load_run_state().phase == "closed":
            raise CarpoolError(f"{store} ended without a site sending its model", "Run a new study to its end")
        raise CarpoolError(f"{store} has no final model yet", "Finish it with `carpool study run`")
    with output_path.open("xb") as file:
        file.write(store.model_path.read_bytes())
