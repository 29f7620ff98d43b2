import json
import os
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import psutil
import pytest

import carpool as api
from carpool.simulation import local_federation
from carpool.simulation.partitioning import partition_by_position
from carpool.simulation.sample_data import write_table
from carpool_core.common.atomic_io import is_fsync_enabled
from carpool_core.timeseries.synthetic import generate_synthetic_dataset
from tests.support.commands import CLI_PATH, run_cli, run_cli_expecting_error
from tests.support.federation import build_small_dataset

HORIZON = 4
SIMULATE_SCRIPT = """
import json
import carpool

updates = []
carpool.simulate("flow.csv", measure="flow", out="run", sites=3, rounds=2, watch=updates.append)
assert all(isinstance(update, carpool.Progress) for update in updates)
print(json.dumps([update._asdict() for update in updates]))
"""


@pytest.fixture
def data_directory(tmp_path):
    """CSV files with gaps (global and at one site), a late sensor, an empty sensor and one at (0, 0)."""
    table, _ = build_small_dataset(site_count=4)
    values, positions = table.values.copy(), table.positions.copy()
    values[700:703] = values[730:740, :7] = values[:690, 3] = values[:, 4] = np.nan
    positions[5] = 0
    write_table(replace(table, values=values, positions=positions), tmp_path)
    return tmp_path


def build_arguments(directory, *extra_arguments):
    inputs = [directory / "flow.csv", "--sensors", directory / "sensors.csv", "--measure", "flow"]
    return ["simulate", *inputs, "--out", directory / "run", *extra_arguments]


def test_gru_simulation_metrics_match_saved_forecasts(data_directory):
    run_cli("study", "new", data_directory / "mine", "--template", "gru", "--rounds", "2", cwd=data_directory)
    spec_path = data_directory / "mine/study.toml"
    spec_path.write_text(spec_path.read_text().replace("fine_tune_steps = ", "fine_tune_steps = 2 # "))
    process = run_cli(
        *build_arguments(
            data_directory, "--sites", "3", "--study", data_directory / "mine", "--save-forecasts", "--compare"
        )
    )

    metrics = json.loads((data_directory / "run/metrics.json").read_text())
    table = pd.read_csv(data_directory / "flow.csv", index_col=0, parse_dates=True).dropna(how="all")
    forecasts = pd.read_parquet(data_directory / "run/test_forecasts.parquet")
    assert list(forecasts) == ["origin", "sensor_id", "h1", "h2", "h3", "h4"]
    forecasts = forecasts.set_index(["origin", "sensor_id"])
    assert forecasts.index.is_unique
    assert np.isfinite(forecasts.to_numpy()).all()

    test_rows, errors, persistence_errors = table.iloc[len(table) * 8 // 10 :], [], []
    for step in range(1, HORIZON + 1):
        targets = test_rows.set_axis(test_rows.index - pd.Timedelta(minutes=15 * step))
        targets = targets[targets.index.isin(table.index)]
        errors += (
            (forecasts[f"h{step}"].unstack().loc[targets.index, targets.columns] - targets).stack().dropna().tolist()
        )
        persistence_errors += (table.ffill().loc[targets.index] - targets).stack().dropna().tolist()
    scores = metrics["test"]
    assert scores["federated"]["scored"] == len(errors)
    assert scores["federated"]["mae"] == pytest.approx(np.abs(errors).mean())
    assert scores["federated"]["rmse"] == pytest.approx(np.sqrt(np.square(errors).mean()))
    assert scores["persistence"]["mae"] == pytest.approx(np.abs(persistence_errors).mean(), rel=0.02)
    assert scores.keys() == {"federated", "persistence", "seasonal", "local", "pooled"}

    assert metrics["rounds"] == 2
    assert 3 * metrics["parameters"] < metrics["upload_bytes"] <= 4 * metrics["parameters"] + 32_000
    stored_paths = [path for party in ("orchestrator", "relay") for path in (data_directory / "run" / party).rglob("*")]
    assert sum(path.stat().st_size for path in stored_paths if path.name != "audit.jsonl") < 3_000_000
    assert b"nn.GRU" in next((data_directory / "run/orchestrator/studies").glob("*/model.py")).read_bytes()
    assert all(text in process.stdout for text in ("last value", "usual value", "MAE alone", "no position"))
    assert "validation error" in process.stderr
    assert "<svg" in (data_directory / "run/report.html").read_text()
    run_cli("audit", "verify", data_directory / "run")


def test_simulate_reports_progress_and_ignores_user_modules_in_working_directory(data_directory):
    for name in ("policies", "orchestrator", "cli", "datasites"):
        (data_directory / f"{name}.py").write_text(f"raise RuntimeError('carpool imported the user module {name}')\n")
    # `python -c` puts the working directory first on sys.path, as a notebook does.
    process = subprocess.run(
        [sys.executable, "-c", SIMULATE_SCRIPT], cwd=data_directory, capture_output=True, text=True, check=False
    )

    assert process.returncode == 0, process.stderr
    updates, metrics = json.loads(process.stdout), json.loads((data_directory / "run/metrics.json").read_text())
    assert (updates[0]["doing"], updates[-1]["doing"]) == ("reading the table", "writing the report")
    training_updates = [update for update in updates if update["doing"] == "training"]
    assert {(update["round"], update["rounds"]) for update in training_updates} == {(0, 2), (1, 2), (2, 2)}
    assert updates[-1]["validation_error"] == metrics["validation_mae"][-1]


async def test_blocked_simulation_stops_with_error(federation, monkeypatch):
    monkeypatch.setattr(local_federation, "_STALL_TIMEOUT_SECONDS", 0.5)
    async with federation.serve():
        store = await federation.submit_and_approve(approvers=federation.sites[:2])
        with pytest.raises(api.CarpoolError, match=r"The study is waiting for more sites \(.*cedar"):
            await federation.local_federation.run_study(federation.connection, store, lambda run, activity: None)


def test_invalid_input_is_rejected_before_writing_output(data_directory):
    (data_directory / "used").mkdir()
    (data_directory / "used/keep").write_text("mine")
    run_cli("study", "new", data_directory / "broken", cwd=data_directory)
    (data_directory / "broken/model.py").write_text("import torch\n\nundefined_name\n")
    defaults = {"sensors": data_directory / "sensors.csv", "measure": "flow", "out": data_directory / "run", "sites": 3}
    for overrides, expected in [
        ({"sites": 2}, "from 3 to"),
        ({"sites": 10}, r"more sites \(10\) than sensors"),
        ({"horizon": 100}, "too little history"),
        ({"horizon": 0}, "horizon"),
        ({"rounds": 0}, "rounds"),
        ({"rounds": 9999}, "fewer --rounds"),
        ({"seed": -1}, "out of range"),
        ({"sensors": data_directory / "absent.csv"}, "absent.csv"),
        ({"study": data_directory / "used"}, "has no study.toml"),
        ({"study": data_directory / "broken"}, "line 3: NameError"),
        ({"out": data_directory / "used"}, "already in use"),
        ({"out": data_directory / "flow.csv"}, "already in use"),
    ]:
        with pytest.raises(api.CarpoolError, match=expected):
            api.simulate(data_directory / "flow.csv", **defaults | overrides)
    assert "nothing.csv" in run_cli_expecting_error(
        "simulate", data_directory / "nothing.csv", "--out", data_directory / "run"
    )
    assert not (data_directory / "run").exists()
    assert [path.name for path in (data_directory / "used").iterdir()] == ["keep"]


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_run_leaves_no_child_processes(data_directory, stop_signal):
    command = [CLI_PATH, *map(str, build_arguments(data_directory, "--sites", "3"))]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        next(line for line in process.stderr if "training" in line)
        descendants = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, stop_signal)
        stderr = process.stderr.read()

    assert len(descendants) >= 5
    assert process.returncode == (130 if stop_signal is signal.SIGINT else -9)
    assert "Traceback" not in stderr
    _, alive = psutil.wait_procs(descendants, timeout=20)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []


def test_sensors_with_identical_coordinates_are_partitioned_evenly():
    table = generate_synthetic_dataset(days=7)[0]
    partition = partition_by_position(replace(table, positions=np.ones_like(table.positions)), 8, 0)
    assert sorted(sensor for columns in partition.sensors_by_site.values() for sensor in columns) == list(
        range(len(table.sensor_ids))
    )
    assert {len(columns) for columns in partition.sensors_by_site.values()} == {7}
    assert "too few have distinct positions" in partition.description


def test_demo_labels_synthetic_data_and_uses_new_directory(tmp_path):
    (tmp_path / "carpool-demo").mkdir()
    output = run_cli("demo", cwd=tmp_path).stdout

    assert not any((tmp_path / "carpool-demo").iterdir())
    scores = json.loads((tmp_path / "carpool-demo-2/metrics.json").read_text())["test"]
    assert scores["federated"]["mae"] < 0.8 * min(scores["persistence"]["mae"], scores["seasonal"]["mae"])
    assert all(text in output for text in ("made up", "Who approved what", "What each party could see"))
    requests_json = run_cli("site", "requests", "--json", home=tmp_path / "carpool-demo-2/sites/city-cabs").stdout
    assert [request["name"] for request in json.loads(requests_json)] == ["demo-gru"]


def test_watch_callback_runs_with_fsync_enabled(tmp_path):
    class CallbackReached(Exception):
        pass

    def raise_fsync_state(_):
        raise CallbackReached(is_fsync_enabled())

    with pytest.raises(CallbackReached, match="True"):
        api.demo(tmp_path / "run", watch=raise_fsync_state)
