"""NVFlare, provisioned and started as in production, and measured as `deployment` measures carpool."""

import json
import os
import re
import statistics
import tempfile
import time
from datetime import datetime
from itertools import pairwise
from pathlib import Path

from benchmarks.deployment import DeploymentMetrics
from benchmarks.peers.environments import NVFLARE
from benchmarks.processes import ProcessManager

_JOB_DIRECTORY = Path(__file__).with_name("nvflare_job")
_SERVER, _ADMIN = "localhost", "admin@example.org"


def measure_deployment(site_count: int, parameter_count: int, round_count: int, encrypted: bool) -> DeploymentMetrics:
    """Run an NVFlare deployment and time `round_count` rounds after the first; `encrypted` enables HE."""
    site_names = [f"site-{number}" for number in range(1, site_count + 1)]
    env = os.environ | {"PATH": os.pathsep.join([str(NVFLARE.python.parent), os.environ["PATH"]])}
    with tempfile.TemporaryDirectory() as temp_directory, ProcessManager(Path(temp_directory, "logs")) as processes:
        kit_directory = _provision_kits(processes, Path(temp_directory), site_names, encrypted)

        def start_party(name: str) -> None:
            """Run sub_start.sh directly, because start.sh first sleeps for five seconds."""
            processes.start(name, "bash", kit_directory / name / "startup" / "sub_start.sh", "--once", env=env)

        def get_round_end_times() -> list[float]:
            log = processes.read_output(_SERVER)
            if "Server runner finished" in log:
                raise SystemExit(f"{log[-5000:]}\nNVFlare's job ended early")
            end_times = _parse_round_start_times(log)[1:]  # a round ends as the next one starts
            return end_times[: 1 + round_count] if len(end_times) > round_count else []

        start_time = time.time()
        start_party(_SERVER)
        job_arguments = site_count, parameter_count, "he" if encrypted else "plain", kit_directory / _ADMIN
        processes.start("submit", NVFLARE.python, _JOB_DIRECTORY / "submit.py", *job_arguments, cwd=_JOB_DIRECTORY)
        # Start the server first: a site that cannot connect waits several seconds before retrying.
        processes.wait_until(lambda: "Server started" in processes.read_output(_SERVER), "the server")
        for name in site_names:
            start_party(name)
        processes.wait_for_exit("submit")
        end_times = processes.wait_until(get_round_end_times, "the rounds")
        usage = processes.measure_usage()
        upload_sizes = [re.findall(r"upload of (\d+) bytes", processes.read_output(name))[0] for name in site_names]
    return DeploymentMetrics(
        start_seconds=end_times[0] - start_time,
        round_seconds=[later - earlier for earlier, later in pairwise(end_times)],
        upload_bytes=statistics.median(map(int, upload_sizes)),
        processes=usage,
    )


def _parse_round_start_times(log: str) -> list[float]:
    start_times, time_match = [], None
    for line in log.splitlines():  # the unencrypted workflow logs the message one line after its timestamp
        time_match = re.search(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3}", line) or time_match
        if time_match and re.search(r"Round \d+ started", line):
            start_times.append(datetime.fromisoformat(time_match[0]).timestamp())
    return start_times


def _provision_kits(processes: ProcessManager, directory: Path, site_names: list[str], encrypted: bool) -> Path:
    """Provision the project, and return the directory that holds each party's startup kit."""
    builders = ["workspace.WorkspaceBuilder", "static_file.StaticFileBuilder", "cert.CertBuilder"]
    builders += ["he.HEBuilder"] * encrypted + ["signature.SignatureBuilder"]
    project = {
        "api_version": 3,
        "name": "peers",
        "description": "A benchmark",
        "participants": [
            {"name": _SERVER, "type": "server", "org": "city", "fed_learn_port": 8002},
            {"name": _ADMIN, "type": "admin", "org": "city", "role": "project_admin"},
            *({"name": name, "type": "client", "org": "city"} for name in site_names),
        ],
        "builders": [{"path": f"nvflare.lighter.impl.{builder}"} for builder in builders],
    }
    (directory / "project.yml").write_text(json.dumps(project))
    command = NVFLARE.python.with_name("nvflare"), "provision", "-p", "project.yml", "-w", "kits"
    processes.start("provision", *command, cwd=directory)
    processes.wait_for_exit("provision")

    kit_directory = directory / "kits" / "peers" / "prod_00"
    defaults_path = kit_directory / _SERVER / "local" / "resources.json.default"
    # Relocate the job store, which would otherwise persist and make the next server resume these jobs.
    defaults_path.with_suffix("").write_text(defaults_path.read_text().replace("/tmp/nvflare", str(directory)))
    return kit_directory
