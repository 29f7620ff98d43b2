"""Peak memory of a site with 2,000 sensors and a year of 15-minute readings. The limit is 4 GB.

Three real sites serve, and the real commands submit and run a study of the shipped model. The RSS of the
large site's process, fork server and workers is sampled throughout.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.processes import ProcessManager
from benchmarks.synthetic_data import generate_large_site_dataset
from carpool.simulation.inputs import SimulationOptions
from carpool.simulation.local_federation import LocalFederation
from carpool.simulation.study_builder import build_draft
from carpool_core.common.time import DAY, to_datetime
from carpool_core.study.bundle import CODE_FILE, SPEC_FILE
from carpool_core.study.spec_writer import serialize_spec
from carpool_core.study.templates import read_template
from carpool_datasite.approval import decisions
from carpool_datasite.home import SiteHome
from carpool_datasite.models.results import load_test_errors
from carpool_orchestrator.home import OrchestratorHome
from tests.support.commands import CLI_PATH


def set_up_federation(directory: Path, sensor_count: int, days: int, test_days: int, round_count: int) -> None:
    """Create the homes, and an LSTM study whose test period is the last `test_days` days."""
    table, partition = generate_large_site_dataset(sensor_count, days)
    LocalFederation.create(directory, table, partition)
    spec = build_draft(table, partition, SimulationOptions(rounds=round_count), "large").spec
    test_from = to_datetime(table.times[-1] - test_days * DAY, None)
    spec = spec.replace(data=spec.data.replace(test_from=test_from))
    (directory / "study").mkdir()
    (directory / "study" / CODE_FILE).write_bytes(read_template("lstm"))
    (directory / "study" / SPEC_FILE).write_bytes(serialize_spec(spec))


def get_rss_bytes(site_process: psutil.Process) -> tuple[int, int]:
    """Return the RSS of `site_process` and the total RSS of its descendants; shared pages count twice."""
    descendant_rss = 0
    for process in site_process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            descendant_rss += process.memory_info().rss
    return site_process.memory_info().rss, descendant_rss


def measure_study(directory: Path, round_count: int, processes: ProcessManager) -> None:
    """Run the study, and print the duration and the large site's peak RSS for each phase."""
    sites, orchestrator = (
        [SiteHome(home) for home in sorted((directory / "sites").iterdir())],
        OrchestratorHome(directory / "orchestrator"),
    )
    for site in sites:
        processes.start(site.card.name, CLI_PATH, "site", "serve", "--home", site.root)
    large_site = sites[0]
    (server,) = (child for child in psutil.Process().children() if str(large_site.root) in child.cmdline())

    def measure_phase(name: str, is_complete: Callable[[], object]) -> None:
        start_time, samples = time.monotonic(), []
        processes.wait_until(lambda: samples.append(get_rss_bytes(server)) or is_complete(), name)
        site_gb, workers_gb = (size / 1e9 for size in max(samples, key=sum))
        print(
            f"{name:<34}{time.monotonic() - start_time:6.0f}{site_gb:7.2f}{workers_gb:9.2f}{site_gb + workers_gb:7.2f}",
            flush=True,
        )

    print(f"{'peak RSS in GB':<34}{'s':>6}{'site':>7}{'workers':>9}{'all':>7}")
    processes.start(
        "submit", CLI_PATH, "study", "submit", directory / "study", "--wait", 120, "--home", orchestrator.root
    )
    measure_phase("listing, and taking the request", lambda: all(site.list_study_stores() for site in sites))
    processes.wait_for_exit("submit")
    (study_store,) = orchestrator.list_study_stores()
    for site in sites:
        decisions.approve_study(site, study_store.digest)
    site_store = large_site.get_study_store(study_store.digest)
    processes.start("run", CLI_PATH, "study", "run", study_store.digest, "--deadline", 600, "--home", orchestrator.root)
    measure_phase("snapshot, and the first round", lambda: study_store.load_run_state().rounds)
    measure_phase("the other rounds", lambda: len(study_store.load_run_state().rounds) >= round_count)
    measure_phase("the pooled test errors", site_store.load_receipt)
    processes.wait_for_exit("run")
    measure_phase("its own model and the baseline", site_store.model_path.exists)
    measure_phase("getting ready to forecast", site_store.coverage_path.exists)
    progress, errors = site_store.load_progress(), load_test_errors(site_store)
    print(f"It applied {progress.rounds} rounds; its test MAE is {errors['federated'].mae:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sensors", type=int, default=2000)
    parser.add_argument("--days", type=int, default=365)
    parser.add_argument("--test-days", type=int, default=1, help="scoring takes long, and is done in pieces")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        ProcessManager(Path(temp_directory, "logs"), 3600) as processes,
    ):
        set_up_federation(Path(temp_directory), options.sensors, options.days, options.test_days, options.rounds)
        measure_study(Path(temp_directory), options.rounds, processes)


if __name__ == "__main__":
    main()
