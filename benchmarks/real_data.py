"""Loading and simulation of the public datasets."""

import argparse
import asyncio
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from carpool import ReadOptions, Simulation
from carpool.simulation.inputs import SimulationInput, SimulationOptions
from carpool.simulation.partitioning import SensorPartition, partition_by_position
from carpool.simulation.runner import run_simulation
from carpool_core.timeseries.importers.readings import read_readings
from carpool_core.timeseries.table import ReadingTable

MEASURES = {"pemsd7m": "speed", "boroondara": "flow", "lisbon": "flow", "small-counts": "flow"}
SITE_COUNTS = {"pemsd7m": 8, "boroondara": 8, "lisbon": 4, "small-counts": 8}
SET_OPTIONS = {
    "pemsd7m": SimulationOptions(),
    "boroondara": SimulationOptions(),
    "lisbon": SimulationOptions(horizon=4, holidays="PT"),
    "small-counts": SimulationOptions(),
}
_SMALL_COUNTS_RATE = 0.05


def build_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the --data and --set options."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="holds a directory for each set")
    parser.add_argument("--set", choices=list(MEASURES), default="boroondara")
    return parser


def read_dataset(data_directory: Path, name: str) -> ReadingTable:
    """Read the dataset `name`, a key of MEASURES, with its sensor coordinates.

    `small-counts` is Boroondara with each vehicle kept with probability `_SMALL_COUNTS_RATE`.
    """
    if name == "small-counts":
        table = read_dataset(data_directory, "boroondara")
        counts = np.random.default_rng(0).binomial(np.nan_to_num(table.values).astype(np.int64), _SMALL_COUNTS_RATE)
        return replace(table, values=np.where(np.isnan(table.values), table.values, counts).astype(np.float32))
    measure = MEASURES[name]
    options = ReadOptions(measure=measure, unit="mph" if name == "pemsd7m" else None)
    return read_readings(
        [data_directory / name / f"{measure}.csv.gz"], options, sensors_path=data_directory / name / "sensors.csv"
    ).table


@contextmanager
def simulate_table(
    table: ReadingTable, options: SimulationOptions, site_count: int = 8, partition: SensorPartition | None = None
) -> Iterator[Simulation]:
    """Yield a simulation of `table` with real encryption; its homes are deleted when the block exits."""
    simulation_input = SimulationInput(table, partition or partition_by_position(table, site_count, options.seed or 0))
    with tempfile.TemporaryDirectory() as temp_directory:
        yield asyncio.run(
            run_simulation(lambda: simulation_input, Path(temp_directory), options, lambda progress: None)
        )
