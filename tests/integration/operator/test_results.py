"""`study list`, `compare`, `run --mlflow` and the output of `try`."""

import json
import sqlite3
import sys
from contextlib import closing

import pytest

from carpool_core.errors import CarpoolError
from carpool_core.study.bundle import Study
from carpool_core.study.spec_writer import serialize_spec
from carpool_orchestrator.home import OrchestratorHome
from carpool_orchestrator.mlflow_logging import MlflowLogger
from tests.support.commands import run_cli
from tests.support.federation import SMALL_MODEL


@pytest.fixture
def store(finished_study_directory):
    return OrchestratorHome(finished_study_directory / "orchestrator").find_study_store("trial")


def test_list_and_compare_show_the_released_error(store):
    home, run = store.orchestrator, store.load_run_state()
    spec = store.spec.replace(name="other", seed=7, start_from=store.digest)
    home.submit_study(Study(store.study.code_file, serialize_spec(spec), run.state), None)
    assert f"{run.last_validation_error:g}" in run_cli("study", "list", home=home.root).stdout
    comparison = json.loads(run_cli("study", "compare", "trial", "other", "--json", home=home.root).stdout)
    assert comparison["spec"]["seed"] == [0, 7]
    assert comparison["figures"]["validation_error"] == [run.last_validation_error, None]
    text = run_cli("study", "compare", "trial", "other", home=home.root).stdout
    assert "seed" in text
    assert "purpose" not in text

    result = run_cli("study", "run", "other", "--timeout", "1", home=home.root, check=False)
    assert result.returncode == 4
    assert "resumes it" in result.stderr


def test_mlflow_gets_each_study_once(store, tmp_path):
    for _ in range(2):
        run_cli(
            "study",
            "run",
            "trial",
            "--mlflow",
            f"sqlite:///{tmp_path}/mlflow.db",
            home=store.orchestrator.root,
            cwd=tmp_path,
        )
    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as database:
        errors = database.execute("SELECT value FROM metrics WHERE key = 'validation_error' ORDER BY step").fetchall()
        rounds = database.execute("SELECT value FROM params WHERE key = 'training.rounds'").fetchall()
    assert [error for (error,) in errors] == store.load_run_state().validation_errors != []
    assert rounds == [("3",)]


def test_missing_mlflow_error_names_the_package_to_install(store, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    for name in ("MLFLOW_DISABLE_TELEMETRY", "MLFLOW_ALLOW_FILE_STORE"):
        monkeypatch.setenv(name, "true")  # so that the defaults of MlflowLogger do not leak into other tests
    with pytest.raises(CarpoolError, match="mlflow-skinny"):
        MlflowLogger(str(tmp_path), store)


def test_try_shows_output_and_traceback(store, tmp_path):
    code = SMALL_MODEL.replace("    optimizer = ", "    print('training \\x1b[2J')\n    1 / 0\n    optimizer = ")
    (tmp_path / "model.py").write_text(code)
    (tmp_path / "study.toml").write_bytes(store.study.spec_file)
    result = run_cli("study", "try", tmp_path, "--wait", "0", home=store.orchestrator.root, check=False)
    assert result.returncode == 1
    assert "training " in result.stdout
    assert "\x1b" not in result.stdout
    assert "Traceback (most recent call last)" in result.stderr
    assert "ZeroDivisionError" in result.stderr.splitlines()[-1]
