"""End-to-end time of the commands on a small and a large site, relative to `carpool --help`.

The parties have finished a study with a tiny model, and none is serving. Each pass runs COMMANDS on a new
copy of their homes, and the fastest pass is reported. The `deployment` benchmark covers commands that wait
for another party, and `forecast` covers forecasts from a serving site.
"""

import argparse
import asyncio
import resource
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.synthetic_data import fill_log, generate_large_site_dataset
from carpool.simulation.local_federation import LocalFederation
from carpool.simulation.sample_data import write_table
from carpool_core.timeseries.synthetic import CENTER, START_TIMESTAMP
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_core.worker.host.trainer import EXECUTOR_MODULE
from carpool_datasite.home import SiteHome
from tests.support.commands import CLI_PATH, build_environment
from tests.support.federation import FederationFixture


class SiteSize(NamedTuple):
    """Data volumes of the site named `large`."""

    sensors: int
    days: int
    entries: int  # in the site's log
    points: int  # in a file of GPS points


class Timing(NamedTuple):
    wall_seconds: float
    cpu_seconds: float


SIZES = {"small": SiteSize(10, 14, 0, 2_000), "large": SiteSize(2_000, 60, 20_000, 500_000)}
HELP = "--help"
# Commands by the home directory that they run in.
COMMANDS = {
    "new": [
        HELP,
        'python -c "import typer, typer.rich_utils"',
        "init site newcomer",
        "card",
        "trust orchestrator/card.json sites/large/card.json",
        "untrust large",
        "join relay",
        "relay init --dir nats",
        "relay add sites/large/card.json --dir nats",
        "relay list --dir nats",
        "relay renew --dir nats",
        "relay remove large --dir nats",
        "data sample city",
        "data check flow.csv --measure flow",
        "site add-data flow.csv --sensors sensors.csv --measure flow",
        "site policy --use city-consortium",
        "site add-points trips.csv --fleet cabs",
        "site erase --device cab-1 --yes",
    ],
    "orchestrator": [
        "study list",
        "study sites --wait 0",
        "study new next --wait 0",
        "study try next --rounds 1 --wait 0",
        "study status trial --wait 0",
        "study report trial --out trial.html",
        "study compare trial trial",
        "study close first",
    ],
    "sites/large": [
        "site datasets",
        "site policy",
        "site requests --all",
        "site review first",
        "site approve first",
        "site deny second",
        "site results",
        "status",
        "site models",
        "site promote trial",
        "site evaluate",
        "site privacy",
        "site sharing",
        "site token add dashboard",
        "site token list",
        "site token remove dashboard",
        "site sensors",
        "site forecast --as-of latest",
        "site forecast --as-of latest --sensor loop-0",
        'python -c "from carpool import forecast"',
        """python -c "import carpool; carpool.forecast('sites/large', as_of='latest')" """,
        "site device add unit --sensor loop-0",
        "site device list",
        "site device remove unit",
        "backup large.backup",
        "restore large.backup --home restored",
        "confirm-clock",
        "site erase --sensor loop-1 --yes",
        "site revoke trial",
        "audit log",
        "audit log --last 20",
        "audit log --kind granted",
        "audit log --json",
        "audit export --out exported",
        "audit verify exported --partial",
        "audit report exported --partial",
        "rotate-keys",
    ],
}


async def build_federation(directory: Path, size: SiteSize) -> None:
    """Create homes with one finished study and two pending requests, and the CSV inputs, in `directory`."""
    table, partition = generate_large_site_dataset(size.sensors, size.days)
    fork_server = await ForkServerClient.start(EXECUTOR_MODULE)
    try:
        async with FederationFixture(
            LocalFederation.create(directory, table, partition, {"code.custom": True}),
            table,
            partition,
            fork_server.fileno(),
        ).serve() as federation:
            await federation.run_study(await federation.submit_and_approve(), timeout=200)
            for name in ("first", "second"):
                await federation.submit_study(name=name)
    finally:
        await fork_server.close()
    await fill_log(SiteHome(directory / "sites" / "large"), size.entries)
    write_table(table.select_sensors(partition.sensors_by_site["large"]), directory)
    _write_trips(directory / "trips.csv", size.points)


def _write_trips(path: Path, point_count: int) -> None:
    """Write random walks from the city center, with 500 points per vehicle at 30-second intervals."""
    coordinates = CENTER + np.random.default_rng(0).normal(0, 0.001, (point_count // 500, 500, 2)).cumsum(axis=1)
    vehicle_indices, step_indices = np.divmod(np.arange(point_count), 500)
    trips = pd.DataFrame(coordinates.reshape(-1, 2).round(6), columns=["latitude", "longitude"])
    trips["vehicle"] = [f"cab-{number}" for number in vehicle_indices]
    trips["time"] = (START_TIMESTAMP + 30 * step_indices).astype("datetime64[s]")
    trips.to_csv(path, index=False)


def time_command(command: str, home: str, directory: Path) -> Timing:
    """Return the wall and CPU time of `command`; exit if it fails."""

    def get_child_cpu_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    argv = shlex.split(command)
    argv = [sys.executable, *argv[1:]] if argv[0] == "python" else [CLI_PATH, *argv]
    start_time, start_cpu = time.perf_counter(), get_child_cpu_seconds()
    environment = build_environment(home) | {"CARPOOL_BACKUP_PASSPHRASE": "a passphrase for the benchmark"}
    process = subprocess.run(argv, cwd=directory, env=environment, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(f"{command} failed: {process.stderr}")
    return Timing(time.perf_counter() - start_time, get_child_cpu_seconds() - start_cpu)


def time_all_commands(base_directory: Path) -> dict[str, Timing]:
    """Time every command on a temporary copy of `base_directory`."""
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = shutil.copytree(
            base_directory, Path(temp_directory, "copy"), ignore=shutil.ignore_patterns("doorbell")
        )
        return {command: time_command(command, home, directory) for home in COMMANDS for command in COMMANDS[home]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--passes", type=int, default=1)
    parser.add_argument("--directory", type=Path, help="build the parties here, or use those that are here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        for name in options.sizes:
            if not (base_directory := (options.directory or Path(temp_directory)) / name).exists():
                base_directory.mkdir(parents=True)
                asyncio.run(build_federation(base_directory, SIZES[name]))
            passes = [time_all_commands(base_directory) for _ in range(options.passes)]
            timings = {command: min(pass_timings[command] for pass_timings in passes) for command in passes[0]}
            print(f"{name}: {SIZES[name]}\n{'wall s':>7}{'CPU s':>7}{'x --help':>10}")
            for command, timing in timings.items():
                ratio = timing.wall_seconds / timings[HELP].wall_seconds
                print(f"{timing.wall_seconds:7.2f}{timing.cpu_seconds:7.2f}{ratio:10.1f}  {command}")


if __name__ == "__main__":
    main()
