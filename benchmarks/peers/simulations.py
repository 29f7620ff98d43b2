"""End-to-end times of `carpool simulate`, Flower's simulator, and the same steps with no framework."""

import json
import os
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np

from benchmarks.deployment import IDLE_MODEL, IDLE_TRAINING_CONFIG, PARAMETER_COUNT
from benchmarks.peers.environments import FLOWER, ROOT
from benchmarks.processes import ProcessManager
from benchmarks.synthetic_data import write_csv_files
from carpool.simulation.inputs import SimulationOptions
from carpool.simulation.partitioning import SensorPartition, partition_by_position
from carpool.simulation.study_builder import build_draft
from carpool_core.study.bundle import CODE_FILE, SPEC_FILE
from carpool_core.study.spec import StudySpec
from carpool_core.study.spec_writer import serialize_spec
from carpool_core.study.task_builder import build_task
from carpool_core.timeseries.synthetic import generate_synthetic_dataset
from carpool_core.timeseries.table import ReadingTable
from tests.support.commands import CLI_PATH


def measure_carpool(site_count: int, round_count: int, *, idle: bool) -> dict[str, list[float]]:
    """Time `carpool simulate` on the demo dataset; `idle` selects the model that does no training."""
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        table, _, _ = _write_study(directory, site_count, round_count, idle)
        write_csv_files(table, directory)
        data_arguments = "flow.csv", "--sensors", "sensors.csv", "--measure", "flow"
        seconds = _time_command(
            directory, CLI_PATH, "simulate", *data_arguments, "--sites", site_count, "--study", ".", "--out", "run"
        )
        metrics = json.loads((directory / "run" / "metrics.json").read_text())
    return _build_samples(seconds, metrics["rounds"], metrics["test"]["federated"]["mae"])


def measure_flower(site_count: int, round_count: int, *, idle: bool) -> dict[str, list[float]]:
    """Time the same study in Flower's simulator."""
    return _measure_plaintext_study(FLOWER.python, "benchmarks.peers.flower_app.server", site_count, round_count, idle)


def measure_no_framework(site_count: int, round_count: int) -> dict[str, list[float]]:
    """Time the same study in a plain process pool."""
    return _measure_plaintext_study(
        Path(sys.executable), "benchmarks.peers.no_framework", site_count, round_count, idle=False
    )


def _measure_plaintext_study(
    python: Path, module: str, site_count: int, round_count: int, idle: bool
) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        table, partition, spec = _write_study(directory, site_count, round_count, idle)
        for index, sensors in enumerate(partition.sensors_by_site.values()):
            site_table = table.select_sensors(sensors)
            np.savez(
                directory / f"site-{index}.npz",
                times=site_table.times,
                values=site_table.values,
                positions=site_table.positions,
            )
        task = asdict(build_task(spec, None)) | {"training_config": spec.training.model_dump()}
        del task["sampling_key"]  # bytes, and empty here
        (directory / "task.json").write_text(json.dumps(task))

        seconds = _time_command(directory, python, "-m", module, directory, site_count)
        metrics = json.loads((directory / "metrics.json").read_text())
    return _build_samples(seconds, metrics["rounds"], metrics["mae"])


def _write_study(
    directory: Path, site_count: int, round_count: int, idle: bool
) -> tuple[ReadingTable, SensorPartition, StudySpec]:
    """Write the default study without early stopping; `idle` selects the model that does no training."""
    table, _ = generate_synthetic_dataset(0)
    partition = partition_by_position(table, site_count, 0)
    draft = build_draft(table, partition, SimulationOptions(rounds=round_count), "peers")
    overrides = (IDLE_TRAINING_CONFIG if idle else {}) | {"rounds": round_count, "patience": round_count}
    overrides["local_baseline"] = False  # Flower's run has none
    spec = draft.spec.replace(training=draft.spec.training.model_copy(update=overrides))
    (directory / CODE_FILE).write_text(IDLE_MODEL.format(parameters=PARAMETER_COUNT) if idle else draft.code)
    (directory / SPEC_FILE).write_bytes(serialize_spec(spec))
    return table, partition, spec


def _time_command(directory: Path, *command: object) -> float:
    with ProcessManager(directory / "logs") as processes:
        start_time = time.perf_counter()
        processes.start("simulation", *command, env=os.environ | {"PYTHONPATH": str(ROOT)}, cwd=directory)
        processes.wait_for_exit("simulation")
        return time.perf_counter() - start_time


def _build_samples(seconds: float, round_count: int, mae: float) -> dict[str, list[float]]:
    """Include the round count and MAE, which show that all systems ran the same workload."""
    return {"whole_seconds": [seconds], "rounds": [round_count], "test_mae": [mae]}
