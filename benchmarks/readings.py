"""Time to check and store a tidy CSV file, compared with `pandas.read_csv` of the same file.

Each job runs in a new process to isolate its peak memory. Times exclude imports.
"""

import argparse
import gzip
import multiprocessing
import resource
import sqlite3
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.options import ReadOptions
from carpool_core.timeseries.importers.readings import read_readings
from carpool_core.timeseries.storage.batches import Reading
from carpool_core.timeseries.storage.datasets import DatasetSchema
from carpool_core.timeseries.storage.devices import DeviceRepository
from carpool_core.timeseries.storage.store import ReadingStore

SENSOR_COUNT = 200
READ_OPTIONS = ReadOptions(measure="speed", unit="km/h")


class JobMetrics(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float


def write_tidy_csv(path: Path, reading_count: int, layout: str) -> None:
    """Write 5-minute speeds with one decimal place and 2% missing, in the "wide" or "long" `layout`."""
    rng = np.random.default_rng(0)
    row_count = reading_count // SENSOR_COUNT
    times = np.datetime64("2024-01-01T00:00:00") + np.arange(row_count) * np.timedelta64(300, "s")
    speeds = rng.integers(50, 1200, (row_count, SENSOR_COUNT)) / 10
    speeds[rng.random(speeds.shape) < 0.02] = np.nan
    sensor_ids = [f"S{number:04}" for number in range(SENSOR_COUNT)]
    if layout == "wide":
        columns = {"timestamp": times, **dict(zip(sensor_ids, speeds.T, strict=True))}
    else:
        columns = {
            "timestamp": times.repeat(SENSOR_COUNT),
            "sensor_id": np.tile(sensor_ids, row_count),
            "speed": speeds.ravel(),
        }
    table = pa.table({name: pa.array(cells, from_pandas=True) for name, cells in columns.items()})
    pyarrow.csv.write_csv(table, path, pyarrow.csv.WriteOptions(quoting_style="none"))


def read_baseline(path: Path) -> None:
    pd.read_csv(path)


def check_file(path: Path) -> None:
    read_readings([path], READ_OPTIONS).format_summary()


def check_and_store(path: Path) -> None:
    with (
        tempfile.TemporaryDirectory(dir=path.parent) as directory,
        ReadingStore(Path(directory, "readings.db")) as store,
    ):
        store.add_table("roads", read_readings([path], READ_OPTIONS).table)


JOBS = {"bare": read_baseline, "check": check_file, "check_and_store": check_and_store}


def expect_rejection(path: Path) -> None:
    """Raise AssertionError unless checking `path` raises CarpoolError."""
    with suppress(CarpoolError):
        check_file(path)
        raise AssertionError("the archive was accepted")


def measure_job(job: Callable[[Path], None], path: Path) -> JobMetrics:
    """Return the wall time and CPU time of `job(path)`, and the process's peak RSS."""
    start_time, start_cpu = time.perf_counter(), time.process_time()
    job(path)
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return JobMetrics(time.perf_counter() - start_time, time.process_time() - start_cpu, peak_megabytes)


def run_in_subprocess[T](job: Callable[..., T], *arguments: object) -> T:
    """Return `job(*arguments)`, computed in a newly spawned process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(job, *arguments).result()


def time_batch_writes(directory: Path, batch_count: int = 30) -> tuple[float, float]:
    """Return the median seconds to commit 1,000 device readings to the store, and to a plain SQLite table."""
    sensors = [f"S{number:04}" for number in range(50)]
    durations = []
    with ReadingStore(directory / "devices.db") as store, closing(sqlite3.connect(directory / "bare.db")) as database:
        devices = DeviceRepository(store)
        token = devices.add_roadside(
            "unit", "roads", dict.fromkeys(sensors), DatasetSchema("flow", "vehicles", 300, "UTC")
        )
        database.execute("CREATE TABLE readings (sensor, time, value)")
        for batch_index in range(batch_count):
            times = [
                datetime(2024, 1, 1, tzinfo=UTC) + timedelta(minutes=5 * (20 * batch_index + step))
                for step in range(20)
            ]
            batch = [Reading(sensor, timestamp, 12.0) for timestamp in times for sensor in sensors]
            start_time = time.perf_counter()
            devices.append_readings(token, batch)
            store_end = time.perf_counter()
            with database:
                database.executemany(
                    "INSERT INTO readings VALUES (?, ?, ?)", [(s, t.timestamp(), v) for s, t, v in batch]
                )
            durations.append((store_end - start_time, time.perf_counter() - store_end))
    store_time, sqlite_time = np.median(durations, axis=0)
    return store_time, sqlite_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--repeats", type=int, default=3, help="the fastest run counts")
    arguments = parser.parse_args()
    print("layout readings job              wall s   CPU s  x bare wall  x bare CPU  CPU s/million  peak MB")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "readings.csv")
        for layout in ("wide", "long"):
            for millions in arguments.millions:
                run_in_subprocess(write_tidy_csv, path, millions * 10**6, layout)
                # Interleave the jobs, so that background load affects all of them equally.
                repeats = [
                    [run_in_subprocess(measure_job, job, path) for job in JOBS.values()]
                    for _ in range(arguments.repeats)
                ]
                metrics_by_job = {name: min(runs) for name, *runs in zip(JOBS, *repeats, strict=True)}
                baseline = metrics_by_job["bare"]
                for name, (wall_seconds, cpu_seconds, peak_megabytes) in metrics_by_job.items():
                    print(
                        f"{layout:<6} {millions:>6} M {name:<15} {wall_seconds:7.2f} {cpu_seconds:7.2f} "
                        f"{wall_seconds / baseline.wall_seconds:12.2f} {cpu_seconds / baseline.cpu_seconds:11.2f} "
                        f"{cpu_seconds / millions:14.3f} {peak_megabytes:8.0f}"
                    )
        store_time, sqlite_time = time_batch_writes(Path(directory))
        ratio = store_time / sqlite_time
        print(f"A batch of 1,000 is on disk in {store_time * 1000:.1f} ms, {ratio:.2f} x a bare SQLite commit")
        path.write_bytes(gzip.compress(b"0" * 2**20) * 2048)
        metrics = run_in_subprocess(measure_job, expect_rejection, path)
        print(
            f"A {path.stat().st_size / 2**20:.0f} MiB gzip of 2 GiB is refused "
            f"in {metrics.cpu_seconds:.2f} CPU s and {metrics.peak_megabytes:.0f} MB"
        )


if __name__ == "__main__":
    main()
