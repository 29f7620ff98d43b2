"""Simulations whose output directories are kept, so that several benchmarks can score one run."""

import argparse
import asyncio
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from benchmarks.real_data import SET_OPTIONS, SITE_COUNTS, build_parser, read_dataset
from carpool.simulation.inputs import SimulationInput, SimulationOptions
from carpool.simulation.partitioning import SensorPartition, partition_by_position
from carpool.simulation.runner import run_simulation
from carpool_core.common.arrays import BoolArray, FloatArray, IntArray
from carpool_core.forecasting.metrics import compute_error_sums, compute_split_times
from carpool_core.timeseries.table import ReadingTable

_FORECASTS_FILE = "test_forecasts.parquet"


def build_run_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the options of `RunStore.open`."""
    parser = build_parser(description)
    parser.add_argument("--runs", type=Path, help="keep simulations here, and reuse those that it holds")
    parser.add_argument("--rounds", type=int, help="fewer rounds, to check the benchmark itself")
    return parser


@dataclass(frozen=True)
class SavedRun:
    """The output directory of `carpool simulate --save-forecasts`."""

    directory: Path

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The contents of metrics.json."""
        return json.loads((self.directory / "metrics.json").read_text())

    @property
    def site_homes(self) -> list[Path]:
        """The home of each site."""
        return [self.directory / "sites" / name for name in self.metrics["sites"]]

    def load_forecasts(self) -> tuple[IntArray, FloatArray]:
        """Return the test origins in epoch seconds, and the forecasts as [origin, sensor, step]."""
        frame = pd.read_parquet(self.directory / _FORECASTS_FILE)
        origins = np.unique(pd.DatetimeIndex(frame.pop("origin")).as_unit("s").asi8)
        forecasts = frame.drop(columns="sensor_id").to_numpy(np.float32)
        return origins, forecasts.reshape(len(origins), -1, forecasts.shape[1])

    def compute_mae(self, table: ReadingTable, is_scored: BoolArray) -> float | None:
        """Return the test MAE on the readings of `table` in the mask `is_scored`."""
        scored = replace(table, values=np.where(is_scored, table.values, np.float32("nan")))
        return compute_error_sums(scored, *self.load_forecasts(), compute_split_times(table.times)[1], None).mae


@dataclass(frozen=True)
class RunStore:
    """The runs of one dataset, in `directory`/`name` and `directory`/`name`-VARIANT."""

    directory: Path
    name: str
    table: ReadingTable
    options: SimulationOptions

    @classmethod
    @contextmanager
    def open(cls, arguments: argparse.Namespace, name: str) -> Iterator[Self]:
        """Yield the store of dataset `name`. Without --runs, it is deleted when the block exits."""
        options = replace(SET_OPTIONS[name], rounds=arguments.rounds, save_forecasts=True)
        with tempfile.TemporaryDirectory() as temporary_directory:
            yield cls(arguments.runs or Path(temporary_directory), name, read_dataset(arguments.data, name), options)

    @cached_property
    def partition(self) -> SensorPartition:
        """The sensors of each site, as `carpool simulate` assigns them."""
        return partition_by_position(self.table, SITE_COUNTS[self.name], 0)

    def get_run(self, variant: str = "", table: ReadingTable | None = None) -> SavedRun:
        """Return the run `variant`, simulating `table` (by default the dataset) first if it is not saved."""
        rounds_label = self.options.rounds and f"{self.options.rounds}-rounds"
        directory = self.directory / "-".join(filter(None, [self.name, variant, rounds_label]))
        if not directory.exists():
            shutil.rmtree(partial_directory := directory.with_name(f"{directory.name}.partial"), ignore_errors=True)
            inputs = SimulationInput(table or self.table, self.partition)
            asyncio.run(run_simulation(lambda: inputs, partial_directory, self.options, lambda progress: None))
            partial_directory.rename(directory)
        return SavedRun(directory)
