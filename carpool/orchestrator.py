"""The operator's API: `carpool study` from Python."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pandas as pd

from carpool.event_loop import AnyPath, run_sync, to_path
from carpool.frames import build_frame
from carpool.party import Party
from carpool.progress import Progress, ProgressCallback, open_progress_callback, print_note
from carpool.results import DryRun, Status
from carpool_core.common.text import escape_control_characters
from carpool_core.common.time import to_datetime_index
from carpool_core.errors import CarpoolError
from carpool_core.worker.host.model_server import run_with_fork_server
from carpool_orchestrator import comparison, operations, retraining, site_listing
from carpool_orchestrator.authoring.drafts import AuthorCodeError, StudyDraft, create_draft
from carpool_orchestrator.authoring.dry_run import run_dry_run
from carpool_orchestrator.home import OrchestratorHome, sort_by_submission
from carpool_orchestrator.job_supervisor import Job, run_job
from carpool_orchestrator.mlflow_logging import MlflowLogger
from carpool_orchestrator.models import RunActivity, RunState
from carpool_orchestrator.report import write_study_report
from carpool_orchestrator.status import export_model, get_status
from carpool_orchestrator.study_store import OrchestratorStudyStore


class Orchestrator(Party):
    """An orchestrator's home.

    `study` is a study's name or a prefix of its digest. `wait` is the timeout in seconds for the sites' answers;
    after it, or if the relay is unreachable, a method uses what was last received. `deadline` is the timeout of each
    protocol step, and `timeout` that of the whole call. `watch` gets each Progress in place of the progress bar.
    """

    _role = "orchestrator"

    def _open_home(self, wait: float = 0) -> OrchestratorHome:
        home = OrchestratorHome(self.home)
        run_sync(operations.refresh_sites(home, wait, print_note))
        return home

    def _find_study(self, study: str) -> OrchestratorStudyStore:
        return OrchestratorHome(self.home).find_study_store(study)

    def list_sites(self, *, wait: float = 3) -> pd.DataFrame:
        """Return a row for each trusted site: whether it has `answered`, and the names of its `datasets`."""
        sites = site_listing.list_sites(self._open_home(wait))
        records = (vars(site) | {"datasets": list(site.datasets)} for site in sites)
        return build_frame(records, ["name", "fingerprint", "answered", "datasets", "last_heard"])

    def list_datasets(self, *, wait: float = 3) -> pd.DataFrame:
        """Return a row for each site and dataset that it lists. `interval` is in seconds."""
        records = (
            {"site": site.name, "dataset": dataset, **dict(summary)}
            for site in site_listing.list_sites(self._open_home(wait))
            for dataset, summary in site.datasets.items()
        )
        frame = build_frame(records, ["site", "dataset", "measure", "unit", "interval", "first_day", "last_day"])
        return frame.astype(dict.fromkeys(("first_day", "last_day"), "datetime64[s]"))

    def load_mock(self, site: str, dataset: str, *, wait: float = 3) -> pd.DataFrame:
        """Return the synthetic readings that `site` published for `dataset`: a row per time, a column per sensor."""
        table = operations.load_mock(self._open_home(wait), site, dataset)
        times = to_datetime_index(table.times, table.timezone).rename("timestamp")
        return pd.DataFrame(table.values, times, pd.Index(table.sensor_ids, name="sensor_id"))

    def create_study(
        self,
        directory: AnyPath,
        *,
        template: str | None = None,
        dataset: str | None = None,
        horizon: int | None = None,
        rounds: int | None = None,
        start_from: str | None = None,
        holidays: str | None = None,
        wait: float = 3,
    ) -> Path:
        """Write a study into the unused `directory`, filled in from the sites' listings, and return its path."""
        home, path = self._open_home(wait), to_path(directory)
        create_draft(home, path, template, dataset, horizon, rounds, start_from, holidays=holidays)
        return path

    def try_study(self, directory: AnyPath, *, rounds: int = 3, wait: float = 3) -> DryRun:
        """Train the study in `directory` on the sites' mock datasets, on this machine."""
        _check_range("rounds", rounds, 1, 1000)
        draft, home = StudyDraft.from_directory(to_path(directory)), self._open_home(wait)
        print_note("Training on the mock datasets")
        dry_run = partial(run_dry_run, home, draft, round_count=rounds, on_output=partial(print, end=""))
        try:
            return DryRun(**vars(run_sync(run_with_fork_server(dry_run))))
        except AuthorCodeError as error:
            error.add_note(escape_control_characters(error.traceback, allowed="\n\t"))
            raise

    def submit_study(self, directory: AnyPath, *, wait: float = 10) -> str:
        """Ask the sites to approve the study in `directory`, and return its digest."""
        store = run_sync(operations.submit_directory(self._open_home(), to_path(directory), wait, print_note))
        if names := operations.list_unsent_names(store):
            print_note(f"{store} has not reached {', '.join(names)} yet. get_status and run_study send it again.")
        return store.digest

    def list_studies(self) -> pd.DataFrame:
        """Return a row for each submitted study, oldest first. `test_mae` is the shared model's released error."""
        records = (
            vars(status) | {"test_mae": status.test["federated"].mae if "federated" in status.test else None}
            for status in map(get_status, sort_by_submission(self._open_home().list_study_stores()))
        )
        return build_frame(
            records, ["digest", "name", "state", "rounds", "most_rounds", "validation_error", "test_mae"]
        )

    def get_status(self, study: str, *, wait: float = 3) -> Status:
        """Return the study's state, each site's answer and the released errors."""
        return Status(**vars(run_sync(operations.refresh_status(self._find_study(study), wait, print_note))))

    def run_study(
        self,
        study: str,
        *,
        deadline: float = 60,
        timeout: float | None = None,
        mlflow: str | None = None,
        watch: ProgressCallback | None = None,
    ) -> Status:
        """Train with the sites that have approved, to the end. After an interrupt or a timeout, another call resumes.

        `mlflow` is a tracking URI that gets the spec and the released figures.
        """
        store = self._find_study(study)
        logger = MlflowLogger(mlflow, store) if mlflow else None
        _run_job(store, "run", deadline, watch, timeout)
        if logger:
            print_note(f"MLflow run: {logger.log_study()}")
        return Status(**vars(get_status(store)))

    def retrain_study(
        self,
        study: str,
        *,
        deadline: float = 60,
        timeout: float | None = None,
        wait: float = 10,
        watch: ProgressCallback | None = None,
    ) -> Status:
        """Submit and run a renewal on the sites' new days, from the last model. Raise NoNewDataError without any."""
        store = self._find_study(study)
        with _prepare_job(store, "run", deadline, watch) as on_progress:
            job = retraining.retrain_study(store, deadline, on_progress, sync_timeout=wait, timeout=timeout)
            return Status(**vars(get_status(run_sync(job))))

    def tune_study(self, study: str, *, deadline: float = 60, watch: ProgressCallback | None = None) -> pd.DataFrame:
        """Search the approved ranges, and return a row for each trial, best first. `run_study` then uses the best."""
        trials = _run_job(self._find_study(study), "tune", deadline, watch).ranked_trials
        return pd.DataFrame([{"validation_error": trial.validation_error, **trial.settings} for trial in trials])

    def close_study(self, study: str, *, deadline: float = 60, watch: ProgressCallback | None = None) -> Status:
        """End the study. Each site keeps the model as it is; a late site's receipt arrives with a later status."""
        _run_job(store := self._find_study(study), "close", deadline, watch)
        return Status(**vars(get_status(store)))

    def compare_studies(self, first: str, second: str) -> pd.DataFrame:
        """Return a column for each study, and a row for each spec key that differs and each released figure."""
        stores = self._find_study(first), self._find_study(second)
        result = comparison.compare_studies(*stores)
        if not result.is_same_test:
            print_note("The studies differ in their data, periods or sites, so their errors are not comparable.")
        rows = {key: pair for key, pair in result.spec.items() if pair[0] != pair[1]} | result.figures
        return pd.DataFrame(list(rows.values()), index=list(rows), columns=list(map(str, stores)))

    def save_model(self, study: str, out: AnyPath) -> Path:
        """Write the final weights to the new file `out`, if every member's policy releases them. Return its path."""
        export_model(self._find_study(study), path := to_path(out))
        return path

    def write_report(self, study: str, out: AnyPath) -> Path:
        """Write an HTML page of all that the sites released about the study, and return its path."""
        write_study_report(self._find_study(study), path := to_path(out))
        return path


def _run_job(
    store: OrchestratorStudyStore,
    job: Job,
    deadline: float,
    watch: ProgressCallback | None,
    timeout: float | None = None,
) -> RunState:
    with _prepare_job(store, job, deadline, watch) as on_progress:
        return run_sync(run_job(store, job, deadline, on_progress, timeout=timeout))


@contextmanager
def _prepare_job(
    store: OrchestratorStudyStore, job: Job, deadline: float, watch: ProgressCallback | None
) -> Iterator[Callable[[RunState, RunActivity], None]]:
    """Check `deadline`, and yield a callback that passes the job's progress to `watch` or a progress bar."""
    _check_range("deadline", deadline, 0.1, 86_400)
    with open_progress_callback(watch) as callback:
        yield lambda run, activity: callback(Progress(*operations.get_job_progress(store, job, run, activity)))


def _check_range(name: str, value: float, minimum: float, maximum: float) -> None:
    if not minimum <= value <= maximum:
        raise CarpoolError(f"{name}={value} is out of range", f"Give {minimum} to {maximum}")
