"""One run of one system, in separate Linux network and PID namespaces.

NVFlare and Ray listen on every interface and probe for addresses, so the namespace has only loopback. The
trial is PID 1, so the kernel kills all other processes in the namespace whenever it exits.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from benchmarks import deployment
from benchmarks.peers import nvflare_deployment, simulations
from benchmarks.peers.environments import ROOT

_UNSHARE_COMMAND = ("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "--kill-child")
_ENVIRONMENT = {
    # Processes outnumber cores, so additional threads only slow each system down.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any OS: use loopback, and probe for no other address
}

type Samples = dict[str, list[float]]


@dataclass(frozen=True)
class Workload:
    """The benchmark's size. The field names are keys in the results file."""

    sites: int
    parameters: int
    timed_rounds: int
    simulated_rounds: int


def _to_samples(metrics: deployment.DeploymentMetrics) -> Samples:
    return {
        "start_seconds": [metrics.start_seconds],
        "round_seconds": metrics.round_seconds,
        "pss_bytes": [metrics.pss_bytes],
        "upload_bytes": [metrics.upload_bytes],
        "processes": [len(metrics.processes)],
        "cpu_seconds": [sum(usage.cpu_seconds for usage in metrics.processes)],
    }


def _measure_nvflare(workload: Workload, *, encrypted: bool) -> Samples:
    return _to_samples(
        nvflare_deployment.measure_deployment(workload.sites, workload.parameters, workload.timed_rounds, encrypted)
    )


SYSTEMS: dict[str, Callable[[Workload], Samples]] = {
    "carpool": lambda workload: _to_samples(
        deployment.measure_deployment(workload.sites, workload.parameters, workload.timed_rounds)
    ),
    "nvflare_he": lambda workload: _measure_nvflare(workload, encrypted=True),
    "nvflare_plain": lambda workload: _measure_nvflare(workload, encrypted=False),
    "carpool_simulate": lambda workload: simulations.measure_carpool(
        workload.sites, workload.simulated_rounds, idle=False
    ),
    "flower_simulate": lambda workload: simulations.measure_flower(
        workload.sites, workload.simulated_rounds, idle=False
    ),
    "no_framework": lambda workload: simulations.measure_no_framework(workload.sites, workload.simulated_rounds),
    "carpool_idle": lambda workload: simulations.measure_carpool(workload.sites, workload.simulated_rounds, idle=True),
    "flower_idle": lambda workload: simulations.measure_flower(workload.sites, workload.simulated_rounds, idle=True),
}


def run_trial(system: str, workload: Workload) -> Samples:
    """Run `system` in new namespaces and return its samples by metric; exit if it fails."""
    with tempfile.TemporaryDirectory() as temp_directory:
        process = subprocess.run(
            [*_UNSHARE_COMMAND, sys.executable, "-m", __name__, system, json.dumps(asdict(workload))],
            # Files that the system leaves behind are deleted with the temporary directory.
            env=os.environ | _ENVIRONMENT | {"TMPDIR": temp_directory, "HOME": temp_directory},
            cwd=ROOT,
            stdout=subprocess.PIPE,
            check=False,
        )
    if process.returncode:
        raise SystemExit(f"The trial of {system} failed")
    return json.loads(process.stdout)


def _run_in_namespace(system: str, workload: dict[str, Any]) -> None:
    search_path = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
    if os.getpid() != 1:
        raise SystemExit("Run `python -m benchmarks.peers`, which gives each trial its own network")
    subprocess.run(["ip", "link", "set", "lo", "up"], env={"PATH": search_path}, check=True)
    print(json.dumps(SYSTEMS[system](Workload(**workload))))


if __name__ == "__main__":
    _run_in_namespace(sys.argv[1], json.loads(sys.argv[2]))
