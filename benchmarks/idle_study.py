"""Rounds without training, with sites hosted in one process per core as in `simulate`."""

import asyncio
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.deployment import set_up_federation
from carpool.simulation.site_processes import start_site_processes
from carpool_core.study.messages import get_initial_state_id
from carpool_core.transport.relay_config import join_relay
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_orchestrator.authoring.drafts import StudyDraft
from carpool_orchestrator.connection import OrchestratorConnection
from carpool_orchestrator.workflows.study_runner import StudyRunner
from tests.support.nats_servers import NatsServers, run_delay_proxy


@dataclass(frozen=True)
class RoundMetrics:
    """Per-round measurements; CPU times are means in seconds."""

    seconds: float  # median, like `step_seconds`
    step_seconds: dict[str, float]
    orchestrator_cpu: float
    site_cpu: float  # for one site, excluding its worker
    upload_bytes: int
    rss_growth_bytes: int  # the orchestrator's peak RSS during the rounds, minus its RSS before them


async def measure_idle_rounds(
    fork_server: ForkServerClient,
    site_count: int,
    parameter_count: int,
    round_count: int,
    relay: str = "folder",
    delay: float = 0,
) -> RoundMetrics:
    """Time `round_count` rounds after one warm-up round. `delay` is one-way NATS latency in seconds."""
    async with AsyncExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        federation = set_up_federation(directory, site_count, parameter_count)
        if relay == "nats":
            parties, servers = (
                [federation.orchestrator, *federation.sites],
                stack.enter_context(NatsServers(directory / "nats")),
            )
            servers.directory.admit_parties([party.card for party in parties])
            address = servers.start().address
            address = await stack.enter_async_context(run_delay_proxy(address, delay)) if delay else address
            for party in parties:
                join_relay(party, address)
        study_store = await StudyDraft.from_directory(directory / "study").submit(federation.orchestrator, fork_server)
        serve_homes = await stack.enter_async_context(start_site_processes(fork_server))
        serve_homes([site.root for site in federation.sites])
        connection = await stack.enter_async_context(OrchestratorConnection.open(federation.orchestrator))
        await federation.wait_for_delivery(connection, study_store)
        await federation.approve_study(connection, study_store, federation.sites)
        runner = StudyRunner(connection, study_store, 3600)
        await stack.enter_async_context(runner.dispatcher.subscribe())
        await runner.aggregator.wait_for_sites()
        return await _time_rounds(runner, site_count, round_count)


async def _time_rounds(runner: StudyRunner, site_count: int, round_count: int) -> RoundMetrics:
    process, collect_responses, step_seconds = (
        psutil.Process(),
        runner.dispatcher.collect_responses,
        defaultdict(list),
    )
    hosts = [
        child for child in process.children(recursive=True) if "carpool.simulation.site_processes" in child.cmdline()
    ]
    peak_rss = initial_rss = process.memory_info().rss

    async def time_requests(batch, *arguments):
        start_time = time.perf_counter()
        await collect_responses(batch, *arguments)
        step_seconds[batch.step].append(time.perf_counter() - start_time)
        return batch

    async def monitor_memory() -> None:
        nonlocal peak_rss
        while True:
            peak_rss = max(peak_rss, process.memory_info().rss)
            await asyncio.sleep(0.05)

    monitor_task = asyncio.create_task(monitor_memory())
    completed = await runner.training.run_round(get_initial_state_id(runner.store.digest), {}, has_next=True)
    runner.dispatcher.collect_responses = time_requests
    start_cpu, start_host_cpu = time.process_time(), sum(sum(host.cpu_times()[:2]) for host in hosts)
    results = []
    for _ in range(round_count):
        completed = await runner.training.run_round(completed.state, {}, has_next=True)
        assert completed and completed.result.survivors == site_count
        results.append(completed.result)
    monitor_task.cancel()
    return RoundMetrics(
        seconds=statistics.median(result.seconds for result in results),
        step_seconds={step: statistics.median(seconds) for step, seconds in step_seconds.items()},
        orchestrator_cpu=(time.process_time() - start_cpu) / round_count,
        site_cpu=(sum(sum(host.cpu_times()[:2]) for host in hosts) - start_host_cpu) / round_count / site_count,
        upload_bytes=results[-1].upload_bytes,
        rss_growth_bytes=peak_rss - initial_rss,
    )
