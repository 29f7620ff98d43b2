"""Response time of each console page, with 100,000 log entries and 1,000 sensors.

The site has finished a real study with the shipped model, and has one pending request. Its log is filled with
signed forecast entries, each of which verification re-evaluates against the policy. `carpool site console`
serves the pages; `site serve` is not running. Each page is requested once during log verification and several
times afterwards. CPU time is that of the console process, per later request.
"""

import argparse
import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

from benchmarks.synthetic_data import fill_log, generate_large_site_dataset
from carpool.simulation.inputs import SimulationInput, SimulationOptions
from carpool.simulation.runner import run_simulation
from carpool_core.study.spec_writer import serialize_spec
from carpool_core.study.templates import read_template
from carpool_datasite.home import SiteHome
from carpool_orchestrator.authoring.drafts import StudyDraft

TARGET_MS, REQUEST_COUNT = 300, 7


async def build_site(output_directory: Path, sensor_count: int, entry_count: int) -> None:
    """Simulate a study, submit a second one, and fill the large site's log to `entry_count` entries."""
    table, partition = generate_large_site_dataset(sensor_count, days=28)
    await run_simulation(
        lambda: SimulationInput(table, partition, is_synthetic=True),
        output_directory,
        SimulationOptions(rounds=1, strategy="all"),
        lambda progress: None,
        lambda first_study: StudyDraft(read_template("gru"), serialize_spec(first_study.spec.replace(name="waiting"))),
    )
    await fill_log(SiteHome(output_directory / "sites" / "large"), entry_count)


def get_page_paths(site: SiteHome) -> dict[str, str]:
    """Return the URL path of each benchmarked page, by label."""
    finished_digest, pending_digest, *_ = (study_store.digest for study_store in site.list_study_stores())
    return {
        "inbox": "",
        "request": f"requests/{pending_digest}",
        "studies": "studies",
        "study": f"studies/{finished_digest}",
        "data": "data",
        "add a file": "data/add",
        "erase": "data/erase",
        "models": "models",
        "partners": "partners",
        "privacy": "privacy",
        "policy": "policy",
        "edit the policy": "policy/edit",
        "audit": "audit",
        "audit, a rare kind": "audit?kind=granted",
        "audit, a rare study": f"audit?study={pending_digest}",
        "audit, an empty period": "audit?until=2000-01-01",
        "map": "forecast",
        "forecast": "forecast?sensor=loop-1",
    }


def measure_pages(site: SiteHome, client: httpx.Client, console: psutil.Process) -> None:
    """Print each page's response times and CPU time in milliseconds."""

    def time_request(path: str) -> float:
        request_start = time.perf_counter()
        client.get(path).raise_for_status()
        return 1000 * (time.perf_counter() - request_start)

    start_time, pages = time.perf_counter(), get_page_paths(site)
    time_request("audit")  # starts the verification
    first_ms = {name: time_request(path) for name, path in pages.items()}
    time_request(pages["forecast"] + "&wait=1")
    print(f"The first forecast, which starts the worker, came after {time.perf_counter() - start_time:.1f} s")
    while "The log verifies" not in (page := client.get("audit").text):
        if "does not verify" in page:
            raise SystemExit("A valid log failed verification")
        time.sleep(0.5)
    print(f"The log had been verified after {time.perf_counter() - start_time:.1f} s")

    pages["forecast"] += "&wait=1"  # wait for the forecast instead of timing the placeholder page
    print(f"{'ms':<24}{'first':>8}{'median':>8}{'worst':>8}{'CPU':>8}{f'worst / {TARGET_MS}':>14}")
    for name, path in pages.items():
        start_cpu = sum(console.cpu_times()[:2])
        later_ms = [time_request(path) for _ in range(REQUEST_COUNT)]
        cpu_ms = 1000 * (sum(console.cpu_times()[:2]) - start_cpu) / REQUEST_COUNT
        columns = "".join(
            f"{value:8.0f}" for value in (first_ms[name], statistics.median(later_ms), max(later_ms), cpu_ms)
        )
        print(f"{name:<24}{columns}{max(first_ms[name], *later_ms) / TARGET_MS:14.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=100_000)
    parser.add_argument("--sensors", type=int, default=1000)
    parser.add_argument("--directory", type=Path, help="build the site here, or use the one that is here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        output_directory = arguments.directory or Path(temp_directory, "run")
        if not output_directory.exists():
            asyncio.run(build_site(output_directory, arguments.sensors, arguments.entries))
        site = SiteHome(output_directory / "sites" / "large")
        (dataset,) = site.store.list_datasets()
        print(f"{site.log.get_head().index + 1:,} entries, {dataset.sensors:,} sensors, {dataset.readings:,} readings")
        command = [Path(sys.executable).with_name("carpool"), "site", "console", "--home", site.root]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert process.stdout
                login_url = process.stdout.readline().strip()
                with httpx.Client(base_url=login_url.partition("?")[0], trust_env=False, timeout=600) as client:
                    client.get(login_url)
                    measure_pages(site, client, psutil.Process(process.pid))
            finally:
                process.terminate()


if __name__ == "__main__":
    main()
