"""Log a study's spec and released figures to MLflow, which is an optional dependency."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

from carpool_core.errors import CarpoolError
from carpool_core.study.bundle import abbreviate_digest
from carpool_orchestrator.comparison import get_released_figures, get_settings
from carpool_orchestrator.study_store import OrchestratorStudyStore

_DIGEST_TAG = "carpool.digest"


class MlflowLogger:
    """One study's run in the experiment of the study's name. Every call blocks, and raises CarpoolError on failure."""

    def __init__(self, uri: str, store: OrchestratorStudyStore) -> None:
        """Open the experiment, so that a missing library or a wrong `uri` shows before training."""
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # contact no host but that of `uri`
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # else `uri` cannot be a directory
        try:
            from mlflow import MlflowClient
        except ImportError:
            # Do not suggest carpool[mlflow]: on PyPI, that name is an unrelated package.
            remedy = "Install the package mlflow-skinny in carpool's virtual environment"
            raise CarpoolError("MLflow is not installed", remedy) from None
        self._store = store
        with _translate_errors("Check the URI"):
            self._client = client = MlflowClient(uri)
            experiment = client.get_experiment_by_name(store.spec.name)
            self._experiment_id = experiment.experiment_id if experiment else client.create_experiment(store.spec.name)

    def log_study(self) -> str:
        """Log the closed study unless it is already logged, and return the run's id."""
        from mlflow.entities import Metric, Param

        client, store, timestamp = self._client, self._store, int(time.time() * 1000)
        figures = get_released_figures(store)
        metrics = [Metric(key, value, timestamp, 0) for key, value in figures.items() if key != "validation_error"]
        for step, result in enumerate(store.load_run_state().rounds, 1):
            series = {"validation_error": result.validation_error, "step_size": result.step_size}
            metrics += [Metric(key, value, timestamp, step) for key, value in series.items() if value is not None]
        parameters = [Param(key, str(value)) for key, value in get_settings(store).items()]
        with _translate_errors("The study is saved; run the command again to log it"):
            query = f"tags.`{_DIGEST_TAG}` = '{store.digest}' and attributes.status = 'FINISHED'"
            if runs := client.search_runs([self._experiment_id], query):
                return str(runs[0].info.run_id)
            name = f"{store.spec.name}-{abbreviate_digest(store.digest)}"
            run_id = client.create_run(self._experiment_id, tags={_DIGEST_TAG: store.digest}, run_name=name).info.run_id
            client.log_batch(run_id, metrics, parameters)
            client.set_terminated(run_id)
        return str(run_id)


@contextmanager
def _translate_errors(remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each kind of store raises its own library's errors
        detail = re.sub(r"//[^/\s]*@", "//", " ".join(str(error).split()))  # without a URI's password
        raise CarpoolError(f"MLflow failed: {detail:.500}", remedy) from None
