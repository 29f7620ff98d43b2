"""K-means selection against random selection, in two cases where it should matter.

motorways: 4 synthetic motorway sites among 20 urban sites of Boroondara, with `representative`.
district:  the 20 urban sites alone, with `region` for the district around the westernmost one.

Cohorts are real draws. To fit in minutes, training is short and in plaintext, on true readings, and the shared
model is scored without fine-tuning on a sample of the test period. Strategies share each seed's weights and batches.
"""

import asyncio
import hashlib
from collections import defaultdict
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.real_data import build_parser, read_dataset
from carpool.simulation.inputs import SimulationOptions
from carpool.simulation.partitioning import SensorPartition, partition_by_position
from carpool.simulation.study_builder import build_draft
from carpool_core.common.time import DAY, to_local_seconds
from carpool_core.forecasting import kmeans
from carpool_core.forecasting.metrics import ErrorSums, find_test_origins
from carpool_core.forecasting.task import ForecastTask
from carpool_core.forecasting.training.global_state import GlobalModelState
from carpool_core.secure_aggregation.participants import Candidate, ClusterPoint, CohortPool, ParticipantParameters
from carpool_core.secure_aggregation.release_limits import ReleaseLimits
from carpool_core.study.cohorts import CohortPlan
from carpool_core.study.spec import SelectionConfig, StudySpec
from carpool_core.study.task_builder import build_task
from carpool_core.timeseries.synthetic import generate_correlated_noise
from carpool_core.timeseries.table import ReadingTable
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_core.worker.host.trainer import EXECUTOR_MODULE, LocalTrainer, build_initial_weights
from carpool_datasite.data.backtest import score_with_baselines
from carpool_orchestrator.authoring.drafts import AUTHOR_WORKER_LIMITS

URBAN_SITE_COUNT, MOTORWAY_SITE_COUNT, MOTORWAY_SENSOR_COUNT = 20, 4, 6
COHORT_SIZE, DISTRICT_COUNT, TEST_ORIGIN_COUNT = 6, 4, 64


@dataclass(frozen=True)
class Site:
    """One site's readings and worker."""

    table: ReadingTable
    trainer: LocalTrainer


def generate_motorway_table(urban: ReadingTable, index: int) -> ReadingTable:
    """Return synthetic flows north of `urban`: heavy, early, busy at night, and collapsing above capacity."""
    rng, step_count = np.random.default_rng(index), len(urban.times)
    local_times = to_local_seconds(urban.times, urban.timezone)
    hour, is_weekday = local_times % DAY / 3600, (local_times // DAY + 3) % 7 < 5
    peaks = np.exp(-0.5 * ((hour[:, None] - [6.5, 16.5, 13]) / [1.3, 1.8, 5]) ** 2)
    demand = 0.25 + peaks @ [0, 0, 0.45] + is_weekday * (peaks @ [0.55, 0.35, 0])
    demand *= np.exp(generate_correlated_noise(rng, step_count, 1, std=0.08, decay_steps=24)[:, 0])
    flow, queue = np.empty(step_count), 0.0
    for step in range(step_count):  # as fractions of capacity, which drops by a quarter while there is a queue
        flow[step] = min(demand[step] + queue, 0.75 if queue > 0.05 else 1)
        queue = 0.7 * (queue + demand[step] - flow[step])  # the rest diverts
    values = rng.poisson(flow[:, None] * rng.uniform(900, 1600, MOTORWAY_SENSOR_COUNT)).astype(np.float32)
    offsets = rng.normal([0.06, 0.02 * (index - 1.5)], 0.003, (MOTORWAY_SENSOR_COUNT, 2))
    sensor_ids = tuple(f"motorway-{index}-{sensor}" for sensor in range(MOTORWAY_SENSOR_COUNT))
    return replace(urban, values=values, sensor_ids=sensor_ids, positions=np.nanmedian(urban.positions, 0) + offsets)


def build_pool(sites: dict[str, Site], task: ForecastTask) -> CohortPool:
    """Return the pool that `sites` would declare under default policies. Names stand for party ids."""
    limits, candidates = ReleaseLimits(), {}
    for name, site in sites.items():
        position = kmeans.snap_centroid(site.table.positions, limits.grid_km)
        profile = kmeans.quantize_profile(site.table, task.validation_from, limits.profile_levels)
        point = None if position is None else ClusterPoint(position=position.tolist(), profile=profile.tolist())
        candidates[name] = Candidate(name=name, point=point)
    members = {name: ParticipantParameters(samples=site.trainer.sample_count) for name, site in sites.items()}
    return CohortPool.model_construct(seed=bytes(32), candidates=candidates, members=members, allows_clustering=True)


async def train_and_score(
    sites: dict[str, Site], plan: CohortPlan, task: ForecastTask, weights: bytes, seed: int
) -> dict[str, dict[str, ErrorSums]]:
    """Train on the cohorts of `plan` from `weights`, and return the test error sums by site and model."""
    state, local_states, config = GlobalModelState.from_weights(weights), {}, task.training_config
    for index in range(1, config.rounds + 1):
        trainers, updates = {name: sites[name].trainer for name in plan.draw_cohort(index).sites}, []
        for name, trainer in trainers.items():
            result = await trainer.train(state, local_states.get(name), seed * config.rounds + index)
            local_states[name] = result.local_state
            updates.append(result.update)
        sample_counts = [trainer.sample_count for trainer in trainers.values()]
        state = state.apply_update(np.average(updates, axis=0, weights=sample_counts), None, config)
    errors = {}
    for name, site in sites.items():
        origins = find_test_origins(site.table.times, task.test_from, task.horizon, task.interval)
        origins = np.sort(np.random.default_rng(0).choice(origins, TEST_ORIGIN_COUNT, replace=False))
        model = site.trainer.assemble_model(state.serialize_weights(), local_states.get(name))
        errors[name] = score_with_baselines(site.table, task, origins, await site.trainer.forecast(model, origins))
    return errors


def summarize_errors(errors: dict[str, dict[str, ErrorSums]], group: set[str]) -> dict[str, float]:
    """Return pooled and worst-site errors of all sites and of `group`. Worst is relative to the seasonal mean."""
    summary = {}
    for label, names in (("all sites", errors.keys()), ("target sites", group)):
        scored = [errors[name] for name in names if errors[name]["federated"].mae]
        first, *others = (sums["federated"] for sums in scored)
        summary[f"MAE, {label}"] = sum(others, first).mae
        summary[f"worst / seasonal, {label}"] = max(sums["federated"].mae / sums["seasonal"].mae for sums in scored)
    return summary


async def compare_with_random(
    sites: dict[str, Site], spec: StudySpec, task: ForecastTask, group: set[str], weights_by_seed: list[bytes]
) -> None:
    """Print each measure for `spec.selection` and for random cohorts, with the range of their ratio over the seeds."""
    strategy, pool, results = spec.selection.strategy, build_pool(sites, task), defaultdict(list)
    random_spec = spec.replace(selection=SelectionConfig(strategy="random", cohort_size=COHORT_SIZE))
    clusters = CohortPlan(spec, pool).cluster_by_site
    print(f"{strategy}: {len(group)} target sites of {len(sites)}; cluster sizes {np.bincount([*clusters.values()])}")
    print(f"  clusters of the target sites: {[clusters.get(name) for name in sorted(group)]}", flush=True)
    for seed, weights in enumerate(weights_by_seed):
        seeded_pool = pool.replace(seed=hashlib.sha256(str(seed).encode()).digest())
        for run_spec in (spec, random_spec):
            errors = await train_and_score(sites, CohortPlan(run_spec, seeded_pool), task, weights, seed)
            for measure, value in summarize_errors(errors, group).items():
                results[measure].append(value)
    for measure, values in results.items():
        selected, random = np.reshape(values, (-1, 2)).T
        changes = selected / random - 1
        print(
            f"  {measure:31} {selected.mean():7.3f}, random {random.mean():7.3f}: "
            f"{changes.mean():+.1%} ({changes.min():+.1%} to {changes.max():+.1%} over {len(changes)} seeds)",
            flush=True,
        )


async def run_cases(table: ReadingTable, partition: SensorPartition, seed_count: int, round_count: int) -> None:
    """Start one worker for each site, and run both cases."""
    draft = build_draft(table, partition, SimulationOptions(rounds=round_count), "selection")
    spec = draft.spec.replace(sites="any", training=draft.spec.training.model_copy(update={"validation_windows": 1}))
    code, task = draft.code_file.decode(), build_task(spec, table.timezone)
    urban = {name: table.select_sensors(sensors) for name, sensors in partition.sensors_by_site.items()}
    motorways = {f"motorway-{index}": generate_motorway_table(table, index) for index in range(MOTORWAY_SITE_COUNT)}
    async with AsyncExitStack() as stack:
        fork_server, sites = await ForkServerClient.start(EXECUTOR_MODULE), {}
        stack.push_async_callback(fork_server.close)
        for name, site_table in (urban | motorways).items():
            site_task = replace(task, sampling_key=name.encode())
            trainer = await LocalTrainer.open(fork_server, code, site_task, site_table, AUTHOR_WORKER_LIMITS)
            stack.push_async_callback(trainer.close)
            sites[name] = Site(site_table, trainer)
        tasks = [replace(task, seed=seed) for seed in range(seed_count)]
        weights = [await build_initial_weights(fork_server, code, seeded, AUTHOR_WORKER_LIMITS) for seeded in tasks]

        representative = spec.replace(selection=SelectionConfig(cohort_size=COHORT_SIZE))
        await compare_with_random(sites, representative, task, set(motorways), weights)

        sites = {name: sites[name] for name in urban}
        centers = [np.nanmedian(site_table.positions, axis=0).tolist() for site_table in urban.values()]
        near = min(filter(any, centers), key=lambda center: center[1])  # one sensor is misplaced at (0, 0)
        selection = SelectionConfig(strategy="region", cohort_size=COHORT_SIZE, clusters=DISTRICT_COUNT, near=near)
        region = spec.replace(selection=selection)
        district = set(CohortPlan(region, build_pool(sites, task)).draw_cohort(1, tuned_size=len(sites)).sites)
        await compare_with_random(sites, region, task, district, weights)


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    if (table := read_dataset(arguments.data, arguments.set)).measure != "flow":
        parser.error("the motorway sites count vehicles, so --set must be a set of flows")
    asyncio.run(run_cases(table, partition_by_position(table, URBAN_SITE_COUNT, 0), arguments.seeds, arguments.rounds))


if __name__ == "__main__":
    main()
