"""python -m benchmarks.peers [SYSTEM ...]: without arguments, run all systems and write the results file."""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

import psutil

from benchmarks import peers
from benchmarks.deployment import PARAMETER_COUNT
from benchmarks.peers import trial
from benchmarks.peers.environments import FLOWER, NVFLARE, ROOT, get_versions
from benchmarks.peers.trial import SYSTEMS, Samples, Workload
from carpool.api import DEMO_ROUNDS
from carpool_cli.runtime import install_signal_handlers
from carpool_core.common.atomic_io import write_atomic
from tests.support.nats_servers import NATS_SERVER

RESULTS_PATH = ROOT / "benchmarks" / "results" / "peers.json"
# Name -> (metric, numerator system, denominator system); each ratio is of medians.
RATIOS = {
    "round_vs_nvflare_he": ("round_seconds", "nvflare_he", "carpool"),
    "round_vs_nvflare_plain": ("round_seconds", "nvflare_plain", "carpool"),
    "start_vs_nvflare_he": ("start_seconds", "nvflare_he", "carpool"),
    "memory_vs_nvflare_he": ("pss_bytes", "nvflare_he", "carpool"),
    "upload_vs_nvflare_he": ("upload_bytes", "nvflare_he", "carpool"),
    "simulate_vs_flower": ("whole_seconds", "flower_simulate", "carpool_simulate"),
    "simulate_untrained_vs_flower": ("whole_seconds", "flower_idle", "carpool_idle"),
    "no_framework_vs_flower": ("whole_seconds", "flower_simulate", "no_framework"),
}
# These yield one sample per run. Each group is repeated together, because a machine's speed drifts.
_REPEATED_GROUPS = (
    ("carpool", "nvflare_he"),
    ("carpool_simulate", "flower_simulate", "no_framework"),
    ("carpool_idle", "flower_idle"),
)
_MAX_REPEATS = 4


def prepare_environments(systems: list[str]) -> dict[str, dict[str, str]]:
    """Install the environments that `systems` need, and return their package versions."""
    package_versions = {"carpool": get_versions(Path(sys.executable), "carpool", "syft", "tenseal")}
    package_versions["carpool"]["nats-server"] = subprocess.check_output([NATS_SERVER, "-v"], text=True).split()[-1]
    for environment in (NVFLARE, FLOWER):
        if any(system.startswith(environment.name) for system in systems):
            print(f"Bringing {environment.directory.relative_to(ROOT)} up to date", file=sys.stderr)
            environment.install()
            package_versions[environment.name] = get_versions(environment.python, *environment.reported_packages)
    if len({packages["torch"] for packages in package_versions.values()}) > 1:
        raise SystemExit(f"The builds of torch differ, so memory cannot be compared: {package_versions}")
    return package_versions


def run_systems(systems: list[str], workload: Workload, time_budget: float) -> dict[str, Samples]:
    """Run each system once, then repeat groups that fit in `time_budget` seconds."""
    deadline, durations = time.monotonic() + time_budget, {}
    samples: dict[str, Samples] = {system: defaultdict(list) for system in systems}

    def run_system(system: str) -> None:
        start_time = time.monotonic()
        for name, values in trial.run_trial(system, workload).items():
            samples[system][name] += values
        durations[system] = time.monotonic() - start_time
        print(f"Ran {system} in {durations[system]:.0f} s", file=sys.stderr)

    for system in systems:
        run_system(system)
    try:
        for group in _REPEATED_GROUPS * _MAX_REPEATS:
            selected = [system for system in group if system in systems]
            if time.monotonic() + sum(durations[system] for system in selected) < deadline:
                for system in selected:
                    run_system(system)
    except SystemExit as failure:
        print(f"{failure}\nThe figures are those of the runs before it.", file=sys.stderr)
    return samples


def summarize_samples(values: list[float]) -> dict[str, float]:
    """Return the median, minimum, maximum and count of `values`."""
    stats = {"median": statistics.median(values), "min": min(values), "max": max(values)}
    return {name: round(value, 4) for name, value in stats.items()} | {"samples": len(values)}


def compute_ratios(samples: dict[str, Samples]) -> dict[str, float]:
    """Return each ratio in RATIOS for which both systems have samples."""
    return {
        key: round(statistics.median(samples[numerator][metric]) / statistics.median(samples[denominator][metric]), 2)
        for key, (metric, numerator, denominator) in RATIOS.items()
        if numerator in samples and denominator in samples
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=peers.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("systems", nargs="*", choices=SYSTEMS)
    parser.add_argument("--rounds", type=int, default=20, help="timed in each deployed run")
    parser.add_argument("--simulated-rounds", type=int, default=DEMO_ROUNDS)
    parser.add_argument("--minutes", type=float, default=10, help="no repeat starts that would end later")
    options = parser.parse_args()
    systems = options.systems or list(SYSTEMS)
    workload = Workload(8, PARAMETER_COUNT, options.rounds, options.simulated_rounds)

    install_signal_handlers()
    package_versions = prepare_environments(systems)
    samples = run_systems(systems, workload, 60 * options.minutes)
    results = {
        "version": 1,
        "date": datetime.now(UTC).date().isoformat(),
        "machine": {
            "architecture": platform.machine(),
            "cores": os.process_cpu_count(),
            "memory_gb": round(psutil.virtual_memory().total / 1e9),
        },
        "work": asdict(workload),
        "versions": package_versions,
        "systems": {
            system: {name: summarize_samples(values) for name, values in metrics.items()}
            for system, metrics in samples.items()
        },
        "ratios": compute_ratios(samples),
    }
    for system, metrics in results["systems"].items():
        for name, stats in metrics.items():
            print(f"{system:17}{name:14}{stats['median']:>18,} ({stats['min']:,} to {stats['max']:,})")
    for key, ratio in results["ratios"].items():
        print(f"{key:31}{ratio:18}")
    if not options.systems:
        RESULTS_PATH.parent.mkdir(exist_ok=True)
        write_atomic(RESULTS_PATH, f"{json.dumps(results, indent=2)}\n".encode())
        print(f"Wrote {RESULTS_PATH.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
