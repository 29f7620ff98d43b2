"""Set-up time and memory of `carpool simulate` with many sites: python -m benchmarks.many_sites [SITES ...]

Every run splits the same 512 sensors, and has the default model and every default protection. The first round
begins once all sites have approved, loaded their readings and joined the epoch. A run stops there, except
with --finish, where it trains 2 rounds and builds every site's models.
"""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks.processes import ProcessManager
from benchmarks.synthetic_data import generate_large_site_dataset, write_csv_files
from tests.support.commands import CLI_PATH

SENSOR_COUNT = 512
_MEMORY_INTERVAL_SECONDS = 5


def measure_simulation(directory: Path, site_count: int, *, finish: bool) -> tuple[float, float, int]:
    """Return the seconds and the CPU seconds until the first round begins, and the highest PSS sampled from then."""
    arguments = "flow.csv", "--sensors", "sensors.csv", "--measure", "flow", "--sites", site_count, "--rounds", 2
    with tempfile.TemporaryDirectory() as output, ProcessManager(directory / "logs", timeout=3600) as processes:
        start_time = time.perf_counter()
        processes.start("simulation", CLI_PATH, "simulate", *arguments, "--out", output, cwd=directory)
        processes.wait_until(lambda: "] training" in processes.read_output("simulation"), "the first round")
        seconds, samples = time.perf_counter() - start_time, [processes.measure_usage()]

        def sample_until_finished() -> bool:
            time.sleep(_MEMORY_INTERVAL_SECONDS)
            samples.append(processes.measure_usage())
            return "Report: " in processes.read_output("simulation")

        if finish:
            processes.wait_until(sample_until_finished, "the report")
    peak_pss = max(sum(usage.pss_bytes for usage in sample) for sample in samples)
    return seconds, sum(usage.cpu_seconds for usage in samples[0]), peak_pss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sites", nargs="*", type=int, default=[64, 128, 256])
    parser.add_argument("--finish", action="store_true", help="run to the end, for the peak of memory")
    options = parser.parse_args()
    table, _ = generate_large_site_dataset(SENSOR_COUNT, days=28)
    with tempfile.TemporaryDirectory() as directory:
        write_csv_files(table.select_sensors(range(SENSOR_COUNT)), Path(directory))
        print(f"sites  first round  times {options.sites[0]:<4}       CPU        PSS")
        reference_seconds = None
        for site_count in options.sites:
            seconds, cpu_seconds, pss = measure_simulation(Path(directory), site_count, finish=options.finish)
            reference_seconds = reference_seconds or seconds
            ratio = seconds / reference_seconds
            print(f"{site_count:5} {seconds:10.1f} s {ratio:11.2f} {cpu_seconds:7.1f} s {pss / 1e9:7.2f} GB")


if __name__ == "__main__":
    main()
