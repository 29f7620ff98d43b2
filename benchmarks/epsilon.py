"""Test MAE against epsilon, beside the local baseline: python -m benchmarks.epsilon [--sets NAME...] [--plot FILE]

It uses the sites' noise, workers, recipe and model selection, but averages without encryption, trains each local
baseline once, and scores a fixed random sample of the test origins.
"""

import argparse
import asyncio
import hashlib
import math
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import reduce
from operator import add
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.real_data import MEASURES, SET_OPTIONS, SITE_COUNTS, build_parser, read_dataset
from carpool.simulation.partitioning import partition_by_position
from carpool.simulation.site_policy import build_privacy_parameters
from carpool.simulation.study_builder import build_draft
from carpool_core.forecasting.metrics import compute_error_sums, find_test_origins
from carpool_core.privacy.accounting import get_noise_std
from carpool_core.privacy.sensor_mechanism import add_noise
from carpool_core.study.task_builder import build_task
from carpool_core.timeseries.table import ReadingTable
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_core.worker.host.plaintext_training import run_rounds
from carpool_core.worker.host.trainer import EXECUTOR_MODULE, LocalTrainer
from carpool_orchestrator.authoring.drafts import AUTHOR_WORKER_LIMITS

type Curve = dict[float, tuple[float, float]]  # the federated and the local test MAE, by epsilon


async def measure_curve(name: str, arguments: argparse.Namespace) -> Curve:
    """Train on dataset `name` at each epsilon, and print its noise and errors."""
    table, curve = read_dataset(arguments.data, name), {}
    partition = partition_by_position(table, SITE_COUNTS[name], 0)
    draft = build_draft(table, partition, replace(SET_OPTIONS[name], rounds=arguments.rounds), "epsilon")
    task = build_task(draft.spec, table.timezone)
    site_tables = [table.select_sensors(sensors) for sensors in partition.sensors_by_site.values()]
    keys = [hashlib.sha256(site.encode()).digest() for site in partition.sensors_by_site]
    origins = find_test_origins(table.times, task.test_from, task.horizon, task.interval)
    origins = np.sort(np.random.default_rng(0).permutation(origins)[: arguments.origins])

    async def open_trainers(tables: list[ReadingTable], role: bytes, noise_std: float = 0) -> list[LocalTrainer]:
        tasks = (replace(task, noise_std=noise_std, sampling_key=key + role) for key in keys)
        return [
            await LocalTrainer.open(fork_server, draft.code, site_task, site_table, AUTHOR_WORKER_LIMITS)
            for site_task, site_table in zip(tasks, tables, strict=True)
        ]

    async def compute_test_mae(models: list[bytes]) -> float:
        forecasts = await asyncio.gather(
            *(trainer.forecast(model, origins) for trainer, model in zip(trainers, models, strict=True))
        )
        pairs = zip(site_tables, forecasts, strict=True)
        return reduce(add, (compute_error_sums(site, origins, own, task.test_from, None) for site, own in pairs)).mae

    async with AsyncExitStack() as stack:
        fork_server = await ForkServerClient.start(EXECUTOR_MODULE)
        stack.push_async_callback(fork_server.close)
        weights, trainers = await draft.build_initial_weights(fork_server), await open_trainers(site_tables, b"local")
        baselines = await asyncio.gather(*(trainer.train_alone(weights) for trainer in trainers))
        local_mae = await compute_test_mae(baselines)
        for epsilon in sorted(arguments.epsilons):
            privacy = build_privacy_parameters(epsilon)
            noise_std, copies = get_noise_std(privacy, table.measure, table.unit), site_tables
            if noise_std:
                copies = [
                    add_noise(own, privacy, [key] * len(own.times)) for own, key in zip(copies, keys, strict=True)
                ]
            shared_trainers = await open_trainers(copies, b"shared", noise_std)
            candidates = await run_rounds(shared_trainers, weights, task.training_config)
            await asyncio.gather(*(trainer.close() for trainer in shared_trainers))
            models = await asyncio.gather(
                *map(LocalTrainer.build_final_model, trainers, candidates, baselines, strict=True)
            )
            curve[epsilon] = (mae := await compute_test_mae([model.content for model in models])), local_mae
            print(
                f"{name}, epsilon {epsilon:g}: noise {noise_std:.2f}, MAE {mae:.3f}, alone {local_mae:.3f}", flush=True
            )
    return curve


def plot_curves(curves: dict[str, Curve], path: Path) -> None:
    """Write one panel per dataset to `path`, in the format of its suffix."""
    figure = Figure(figsize=(4 * len(curves), 3), layout="constrained")
    for axes, (name, curve) in zip(figure.subplots(1, len(curves), squeeze=False)[0], curves.items(), strict=True):
        labels = [f"{epsilon:g}" for epsilon in curve]
        federated, local = zip(*curve.values(), strict=True)
        axes.plot(labels, federated, marker="o", label="federated")
        axes.plot(labels, local, linestyle="--", color="gray", label="each site alone")
        axes.set(title=name, xlabel="epsilon", ylabel="test MAE")
    figure.axes[0].legend()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "carpool"}):
        figure.savefig(path)


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--rounds", type=int, help="fewer rounds, to check the benchmark itself")
    parser.add_argument("--origins", type=int, default=400, help="the size of the sample")
    parser.add_argument("--sets", nargs="+", choices=list(MEASURES), help="several datasets, in place of --set")
    parser.add_argument("--epsilons", nargs="+", type=float, default=[0.5, 1, 4, math.inf])
    parser.add_argument("--plot", type=Path, help="an .svg or .png file to write")
    arguments = parser.parse_args()
    curves = {name: asyncio.run(measure_curve(name, arguments)) for name in arguments.sets or [arguments.set]}
    if arguments.plot:
        plot_curves(curves, arguments.plot)


if __name__ == "__main__":
    main()
