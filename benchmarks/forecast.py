"""End-to-end time of `carpool site forecast` for one sensor, relative to `carpool --help`.

The site is copied from a finished `carpool demo`, then given more sensors and 60 days of readings up to now.
New readings arrive through the device ingestion API.
"""

import argparse
import json
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import numpy as np
import psutil

from carpool import demo
from carpool_core.common.time import DAY, to_datetime, to_seconds
from carpool_core.timeseries.storage.batches import Reading
from carpool_core.timeseries.storage.devices import MAX_BATCH_SIZE, DeviceRepository
from carpool_core.timeseries.storage.store import ErasureFilter
from carpool_datasite.data import operations
from carpool_datasite.home import SiteHome
from carpool_datasite.ingestion import registry
from tests.integration.ingestion.http_helpers import join_private_relay, send_http_request
from tests.support.commands import CLI_PATH

HISTORY_DAYS = 60


def populate_site(
    site: SiteHome, sensor_count: int, from_devices: bool, withheld_count: int
) -> tuple[str, list[Reading]]:
    """Replace the site's readings; return a device token and the first sensor's withheld latest readings."""
    table = site.store.load("flow")
    step_count, sensor_ids = (
        HISTORY_DAYS * DAY // table.interval,
        tuple(f"S{number}" for number in range(sensor_count)),
    )
    now = to_seconds(datetime.now(), None) // table.interval * table.interval
    times = now - table.interval * np.arange(step_count + withheld_count, 0, -1)
    columns = np.arange(sensor_count) % len(table.sensor_ids)
    values = np.nan_to_num(table.values)[np.arange(len(times)) % len(table.times)][:, columns]
    operations.erase_readings(site, ErasureFilter(dataset="flow"))
    imported_count = 1 if from_devices else step_count
    imported = replace(
        table,
        times=times[:imported_count],
        values=values[:imported_count],
        sensor_ids=sensor_ids,
        positions=table.positions[columns],
    )
    operations.import_readings(site, "flow", imported)
    token = registry.add_roadside(site, "unit", "flow", dict.fromkeys(sensor_ids), registry.DatasetOverrides())
    timestamps, rows_per_batch = (
        [to_datetime(seconds, None) for seconds in times],
        max(1, MAX_BATCH_SIZE // sensor_count),
    )
    for first_row in range(imported_count, step_count, rows_per_batch):
        rows = range(first_row, min(first_row + rows_per_batch, step_count))
        batch = [
            Reading(sensor_id, timestamps[row], value)
            for row in rows
            for sensor_id, value in zip(sensor_ids, values[row], strict=True)
        ]
        DeviceRepository(site.store).append_readings(token, batch)
    return token, [
        Reading(sensor_ids[0], timestamps[row], values[row, 0].item()) for row in range(step_count, len(times))
    ]


def time_command(*arguments: object, server: psutil.Process | None = None) -> tuple[float, float, str]:
    """Run carpool; return wall seconds, CPU seconds (including `server` and its workers) and stdout."""

    def get_cpu_seconds() -> float:
        server_processes = [server, *server.children(recursive=True)] if server else []
        return sum(psutil.Process().cpu_times()[2:4]) + sum(sum(child.cpu_times()[:4]) for child in server_processes)

    start_time, start_cpu = time.perf_counter(), get_cpu_seconds()
    process = subprocess.run([CLI_PATH, *map(str, arguments)], capture_output=True, text=True, check=True)
    return time.perf_counter() - start_time, get_cpu_seconds() - start_cpu, process.stdout


def measure_forecast(source: Path, directory: Path, sensor_count: int, from_devices: bool, repeat_count: int) -> None:
    """Print forecast times for a copy of the home `source`: serving, after a new reading, and offline."""
    site = SiteHome(shutil.copytree(source, directory / "home"))
    join_private_relay(site)
    token, new_readings = populate_site(site, sensor_count, from_devices, repeat_count)
    forecast_arguments = ("site", "forecast", "--sensor", "S0", "--as-of", "latest", "--json", "--home", site.root)

    runs = {"--help": [time_command("--help") for _ in range(repeat_count)]}
    serve_command = [CLI_PATH, "site", "serve", "--intake", "0", "--home", site.root]
    with subprocess.Popen(serve_command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://[\d.:]+", process.stderr.readline())[0]
            process.stderr.readline()
            server = psutil.Process(process.pid)
            time_command(*forecast_arguments)
            runs["serving"], runs["fresh reading"] = (
                [time_command(*forecast_arguments, server=server) for _ in range(repeat_count)],
                [],
            )
            for reading in new_readings:
                payload = {"sensor": reading.sensor, "time": reading.time.isoformat(), "value": reading.value}
                assert send_http_request(f"{url}/v1/readings", token, {"readings": [payload]}).json["new"] == 1
                runs["fresh reading"].append(run := time_command(*forecast_arguments, server=server))
                assert json.loads(run[2])["as_of"] == reading.time.isoformat()
        finally:
            process.terminate()
    runs["no server"] = [time_command(*forecast_arguments)]

    print(f"{sensor_count:,} sensors, readings from {'devices' if from_devices else 'files'}")
    help_seconds = statistics.median(sample[0] for sample in runs["--help"])
    for name, samples in runs.items():
        wall_seconds, cpu_seconds = (statistics.median(sample[index] for sample in samples) for index in (0, 1))
        print(
            f"  {name:<14}{wall_seconds:6.2f} s  {wall_seconds / help_seconds:5.1f} x --help   CPU {cpu_seconds:5.2f} s"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("demo", type=Path, nargs="?", help="a directory made by `carpool demo`, to save time")
    parser.add_argument("--sensors", type=int, nargs="+", default=[30, 250, 2000])
    parser.add_argument("--from-devices", action="store_true")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as demo_directory:
        source = (options.demo or demo(demo_directory).out) / "sites" / "north-roads"
        for sensor_count in options.sensors:
            with tempfile.TemporaryDirectory() as temp_directory:
                measure_forecast(source, Path(temp_directory), sensor_count, options.from_devices, options.repeats)
