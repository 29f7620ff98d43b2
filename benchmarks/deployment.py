"""Overhead of a carpool deployment: python -m benchmarks.deployment [--sites N] [--relay folder] ...

Every party runs its real command in its own process, with no feature disabled. The model does no training.
Keys, cards, readings and policies (which auto-approve this model.py) exist before timing starts, and no
process is running. Then the relay, `site serve`, `study submit` and `study run` start.
"""

import argparse
import os
import re
import statistics
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Literal

from benchmarks.processes import ProcessManager, ProcessUsage
from carpool.simulation.inputs import SimulationOptions
from carpool.simulation.local_federation import LocalFederation
from carpool.simulation.partitioning import SensorPartition
from carpool.simulation.study_builder import build_draft
from carpool_auditor.log.parser import parse_entry
from carpool_core.identity.audit_events import CohortInvited
from carpool_core.study.bundle import CODE_FILE, SPEC_FILE, compute_sha256
from carpool_core.study.spec_writer import serialize_spec
from carpool_core.timeseries.synthetic import generate_synthetic_dataset
from carpool_core.transport.nats.admin.node_addresses import build_nodes
from carpool_core.transport.nats.admin.server_directory import RelayServerDirectory
from carpool_core.transport.relay_config import join_relay
from carpool_core.transport.relay_factory import read_address
from carpool_orchestrator.models import RoundResult
from carpool_orchestrator.study_store import OrchestratorStudyStore
from tests.support.commands import CLI_PATH
from tests.support.nats_servers import NATS_SERVER, find_free_ports

type RelayKind = Literal["folder", "nats"]

PARAMETER_COUNT = 51_212
_RELAY_ENVIRONMENT = {"GOGC": "400", "GOMEMLIMIT": "1GiB"}  # as in deploy/carpool-relay.service
# The update is noise, because an update of zeros might be cheaper to send than a real one.
IDLE_MODEL = """
import torch

def build(sensors, horizon, shapes):
    model = torch.nn.Module()
    model.weights = torch.nn.Parameter(torch.randn({parameters}) / 10)
    model.horizon = horizon
    return model

def train(model, batches, learning_rate):
    model.weights.data += torch.randn_like(model.weights) / 1000

def predict(model, inputs):
    return inputs["centre"].repeat(1, model.horizon)
"""
# The study never finishes, so that rounds are running while memory is measured.
IDLE_TRAINING_CONFIG = {"rounds": 4000, "patience": 4000, "local_steps": 1, "batch_size": 1, "validation_windows": 1}


@dataclass(frozen=True)
class DeploymentMetrics:
    """Latency, upload size and resource usage of one deployed run."""

    start_seconds: float  # to the end of the first round in which every site participated
    round_seconds: list[float]  # for each later round, from the end of the previous one
    upload_bytes: float  # total that one site sends in a round
    processes: list[ProcessUsage]  # sampled after the timed rounds, while later rounds run

    @property
    def pss_bytes(self) -> int:
        return sum(usage.pss_bytes for usage in self.processes)


def measure_deployment(
    sites: int = 8, parameters: int = PARAMETER_COUNT, rounds: int = 20, relay: RelayKind = "nats"
) -> DeploymentMetrics:
    """Run a deployment and time `rounds` rounds after the first. Each site needs about 0.5 GB of memory."""
    with tempfile.TemporaryDirectory() as temp_directory, ProcessManager(Path(temp_directory, "logs")) as processes:
        directory = Path(temp_directory)
        federation = set_up_federation(directory, sites, parameters)
        nats_config = _configure_nats_relay(federation, directory / "nats") if relay == "nats" else None

        start_time = time.time()
        if nats_config:
            processes.start("relay", NATS_SERVER, "-c", nats_config, env=os.environ | _RELAY_ENVIRONMENT)
        for site in federation.sites:
            processes.start(site.card.name, CLI_PATH, "site", "serve", "--home", site.root)
        home_option = "--home", federation.orchestrator.root
        processes.start("submit", CLI_PATH, "study", "submit", directory / "study", "--wait", 600, *home_option)
        processes.wait_for_exit("submit")
        (study_store,) = federation.orchestrator.list_study_stores()
        processes.start("orchestrator", CLI_PATH, "study", "run", study_store.digest, "--deadline", 600, *home_option)

        def get_full_rounds() -> list[RoundResult]:
            full_results = [result for result in study_store.load_run_state().rounds if result.survivors == sites]
            return full_results[: 1 + rounds] if len(full_results) > rounds else []

        timed_rounds = processes.wait_until(get_full_rounds, "the rounds")
        usage = processes.measure_usage()
        end_times = _get_round_end_times(study_store, timed_rounds)
    return DeploymentMetrics(
        start_seconds=end_times[0] - start_time,
        round_seconds=[later - earlier for earlier, later in pairwise(end_times)],
        upload_bytes=statistics.median(result.upload_bytes for result in timed_rounds[1:]),
        processes=usage,
    )


def set_up_federation(directory: Path, site_count: int, parameter_count: int) -> LocalFederation:
    """Create homes with two sensors per site, and an auto-approved idle study in `directory`/study."""
    synthetic, _ = generate_synthetic_dataset(0, days=8)
    table = synthetic.select_sensors([index % len(synthetic.sensor_ids) for index in range(2 * site_count)])
    table = replace(table, sensor_ids=tuple(f"loop-{index}" for index in range(2 * site_count)))
    partition = SensorPartition(
        {f"site-{index + 1:03}": [2 * index, 2 * index + 1] for index in range(site_count)}, "in pairs"
    )
    spec = build_draft(table, partition, SimulationOptions(strategy="all"), "idle").spec
    spec = spec.replace(training=spec.training.model_copy(update=IDLE_TRAINING_CONFIG))
    code = IDLE_MODEL.format(parameters=parameter_count).encode()
    (directory / "study").mkdir()
    (directory / "study" / CODE_FILE).write_bytes(code)
    (directory / "study" / SPEC_FILE).write_bytes(serialize_spec(spec))

    federation = LocalFederation.create(directory, table, partition, {"code.custom": True})
    for site in federation.sites:
        policy = site.policy_path.read_text().replace("approved = []", f'approved = ["{compute_sha256(code)}"]')
        site.set_policy(policy.encode(), "the benchmark's policy")
    return federation


def _configure_nats_relay(federation: LocalFederation, directory: Path) -> Path:
    """Configure a loopback NATS server with TLS, join every party, and return the config path."""
    server, parties = RelayServerDirectory(directory), [federation.orchestrator, *federation.sites]
    port, cluster_port = find_free_ports(2)
    server.create(build_nodes(["127.0.0.1"], [port], [cluster_port]))
    server.admit_parties([party.card for party in parties])
    for party in parties:
        join_relay(party, read_address(server.join_file))
    return server.config_files[0]


def _get_round_end_times(study_store: OrchestratorStudyStore, rounds: list[RoundResult]) -> list[float]:
    """Return each round's end in epoch seconds: the time of its `invited` entry plus its duration."""
    *lines, _partial_line = (study_store.orchestrator.root / "audit.jsonl").read_bytes().split(b"\n")
    start_times = {
        entry.event.round: entry.time.timestamp()
        for entry in map(parse_entry, lines)
        if isinstance(entry.event, CohortInvited)
    }
    return [start_times[result.number] + result.seconds for result in rounds]


def group_by_kind(processes: list[ProcessUsage]) -> dict[str, list[ProcessUsage]]:
    """Group `processes` by name, ignoring numeric suffixes."""
    groups = defaultdict(list)
    for usage in processes:
        groups[re.sub(r"-\d+", "", usage.name)].append(usage)
    return groups


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=8)
    parser.add_argument("--parameters", type=int, default=PARAMETER_COUNT)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--relay", choices=["nats", "folder"], default="nats")
    metrics = measure_deployment(**vars(parser.parse_args()))
    print(f"start to the end of round 1  {metrics.start_seconds:.1f} s")
    print(f"median round                 {statistics.median(metrics.round_seconds):.3f} s")
    print(f"upload a site and round      {metrics.upload_bytes / 1e3:,.0f} kB")
    print(f"PSS                          {metrics.pss_bytes / 1e6:,.0f} MB")
    for kind, group in group_by_kind(metrics.processes).items():
        megabytes, cpu_seconds = (
            sum(usage.pss_bytes for usage in group) / 1e6,
            sum(usage.cpu_seconds for usage in group),
        )
        print(f"  {len(group):3} {kind:22} {megabytes:6,.0f} MB {cpu_seconds:6.1f} s of CPU")


if __name__ == "__main__":
    main()
