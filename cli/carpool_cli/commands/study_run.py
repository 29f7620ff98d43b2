"""`carpool study`: run, retrain, tune, close and report."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from carpool_cli import runtime
from carpool_cli.command_group import CommandGroup
from carpool_cli.commands import study_results
from carpool_cli.commands.study import WaitOption
from carpool_cli.commands.study_results import print_study_status
from carpool_cli.options import DEFAULT_HOME, HomeOption, JsonOption, StudyArgument, build_option, open_orchestrator
from carpool_cli.output import print_json, print_result, print_status_line, print_table

if TYPE_CHECKING:
    from carpool_orchestrator.coordination.progress import ProgressCallback
    from carpool_orchestrator.job_supervisor import Job
    from carpool_orchestrator.models import RunState
    from carpool_orchestrator.study_store import OrchestratorStudyStore


app = CommandGroup()
app.add_typer(study_results.app)

STEP_TIMEOUT = 60  # seconds
DeadlineOption = Annotated[float, build_option("SECONDS", "How long each step waits for a site.", min=0.1, max=86_400)]
TimeoutOption = Annotated[float | None, build_option("SECONDS", "Exit with 4 after this long in all.", "none", min=0)]


@contextmanager
def _show_progress(store: OrchestratorStudyStore, job: Job) -> Iterator[ProgressCallback]:
    """Yield a callback that draws the progress of `job`. On a JobError, print it and exit with its code."""
    from carpool_orchestrator.job_errors import JobError
    from carpool_orchestrator.operations import get_job_progress

    runtime.configure_logging()
    try:
        with runtime.open_progress_bar() as report_progress:
            yield lambda run, activity: report_progress(*get_job_progress(store, job, run, activity))
    except JobError as error:
        print_status_line(f"carpool: {error}")
        raise typer.Exit(error.exit_code) from None


def _run_job_with_progress(
    store: OrchestratorStudyStore, job: Job, step_timeout: float, timeout: float | None = None
) -> RunState:
    from carpool_orchestrator.job_supervisor import run_job

    with _show_progress(store, job) as on_progress:
        return runtime.run_coroutine(run_job(store, job, step_timeout, on_progress, timeout=timeout))


@app.add_command("run", example="carpool study run rush-hour")
def run_study(
    study: StudyArgument,
    deadline: DeadlineOption = STEP_TIMEOUT,
    timeout: TimeoutOption = None,
    mlflow: Annotated[str | None, build_option("URI", "Log the spec and the released figures to MLflow.")] = None,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Train with the sites that have approved, to the end. Started again, it resumes."""
    from carpool_orchestrator.mlflow_logging import MlflowLogger
    from carpool_orchestrator.status import get_status

    store = open_orchestrator(home).find_study_store(study)
    logger = MlflowLogger(mlflow, store) if mlflow else None
    _run_job_with_progress(store, "run", deadline, timeout)
    print_study_status(get_status(store))
    if logger:
        print_status_line(f"MLflow run: {logger.log_study()}")


@app.add_command("retrain", example="carpool study retrain rush-hour --timeout 7200")
def retrain_study(
    study: StudyArgument,
    deadline: DeadlineOption = STEP_TIMEOUT,
    timeout: TimeoutOption = None,
    wait: WaitOption = 10,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Move a study's dates forward, and train on from its last model. Exits with 3 if there are no new days."""
    from carpool_orchestrator import retraining
    from carpool_orchestrator.status import get_status

    store = open_orchestrator(home).find_study_store(study)
    with _show_progress(store, "run") as on_progress:
        job = retraining.retrain_study(store, deadline, on_progress, sync_timeout=wait, timeout=timeout)
        renewal = runtime.run_coroutine(job)
    print_study_status(get_status(renewal))


@app.add_command("tune", example="carpool study tune rush-hour")
def tune_study(
    study: StudyArgument,
    as_json: JsonOption = False,
    deadline: DeadlineOption = STEP_TIMEOUT,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Search the ranges that the owners approved. `study run` then uses the best settings."""
    ranked = _run_job_with_progress(open_orchestrator(home).find_study_store(study), "tune", deadline).ranked_trials
    names = list(ranked[0].settings) if ranked else []
    if as_json:
        print_json([trial.model_dump() for trial in ranked])
        return
    rows = [
        ("diverged" if error is None else f"{error:.4g}", *(f"{trial.settings[name]:.4g}" for name in names))
        for trial in ranked
        for error in [trial.validation_error]
    ]
    print_table(["validation error", *names], rows, numeric_columns=["validation error", *names])


@app.add_command("close", example="carpool study close rush-hour")
def close_study(study: StudyArgument, deadline: DeadlineOption = STEP_TIMEOUT, home: HomeOption = DEFAULT_HOME) -> None:
    """End a study now. Each site keeps the model as it stands. `study status` collects any late receipts."""
    _run_job_with_progress(store := open_orchestrator(home).find_study_store(study), "close", deadline)
    print_result(f"Closed {store}")


@app.add_command("report", example="carpool study report rush-hour --out rush-hour.html")
def generate_report(
    study: StudyArgument,
    out: Annotated[Path | None, build_option("FILE", "Where to write it.", "NAME-DIGEST.html")] = None,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Write a page with all that the sites' policies released about a study."""
    from carpool_core.study.bundle import abbreviate_digest
    from carpool_orchestrator.report import write_study_report

    store = open_orchestrator(home).find_study_store(study)
    out = out or Path(f"{store.study.spec.name}-{abbreviate_digest(store.digest)}.html")
    write_study_report(store, out)
    print_result(f"Report: {out}")
