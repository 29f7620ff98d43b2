"""Plot round time, excluding training, for 8 to 256 sites and 50,000 to 5 million parameters."""

import argparse
import asyncio
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.deployment import PARAMETER_COUNT
from benchmarks.idle_study import RoundMetrics, measure_idle_rounds
from carpool.simulation.runner import raise_open_file_limit
from carpool_core.common.allocator import tune_allocator
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_core.worker.host.trainer import EXECUTOR_MODULE

PLOT_PATH = Path(__file__).parents[1] / "docs/images/scale.png"
# Compared with 8 sites, shows whether the orchestrator's memory grows with the site count.
MANY_SITES_SIZE = 64, 500_000


async def _measure_rounds(site_count: int, parameter_count: int) -> RoundMetrics:
    raise_open_file_limit()
    tune_allocator()
    fork_server = await ForkServerClient.start(EXECUTOR_MODULE)
    try:
        return await measure_idle_rounds(
            fork_server, site_count, parameter_count, 10 if site_count * parameter_count < 5_000_000 else 3
        )
    finally:
        await fork_server.close()


def _measure_rounds_sync(size: tuple[int, int]) -> RoundMetrics:
    return asyncio.run(_measure_rounds(*size))


def measure_sizes(sizes: list[tuple[int, int]]) -> dict[tuple[int, int], RoundMetrics]:
    """Measure each (site count, parameter count) in a new process, so that earlier runs do not affect RSS."""
    results = {}
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for (site_count, parameter_count), metrics in zip(sizes, pool.map(_measure_rounds_sync, sizes), strict=True):
            results[site_count, parameter_count] = metrics
            print(
                f"{site_count:3} sites, {parameter_count:9,} parameters: round {metrics.seconds:6.2f} s; "
                f"CPU {metrics.site_cpu * 1000:5.0f} ms a site, "
                f"{metrics.orchestrator_cpu * 1000:5.0f} ms orchestrator; "
                f"upload {metrics.upload_bytes / 1e3:6,.0f} kB; "
                f"orchestrator grew {metrics.rss_growth_bytes / 1e6:.0f} MB",
                flush=True,
            )
    return results


def save_plot(panels: dict[str, dict[int, RoundMetrics]]) -> None:
    """Write one log-log panel per item of `panels` to PLOT_PATH."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, (label, points) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        for series_label, field in [
            ("round, all parties on one machine", "seconds"),
            ("orchestrator's CPU", "orchestrator_cpu"),
            ("one site's CPU", "site_cpu"),
        ]:
            axes.loglog(
                list(points), [getattr(metrics, field) for metrics in points.values()], "o-", label=series_label
            )
        axes.set_xticks(list(points), [f"{size:,}" for size in points])
        axes.set(xlabel=label, ylabel="seconds")
        axes.minorticks_off()
    axes.legend(frameon=False)
    figure.savefig(PLOT_PATH, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, nargs="*", default=[8, 32, 128, 256])
    parser.add_argument("--parameters", type=int, nargs="*", default=[PARAMETER_COUNT, 500_000, 5_000_000])
    arguments = parser.parse_args()
    by_sites = {site_count: (site_count, PARAMETER_COUNT) for site_count in arguments.sites}
    by_parameters = {parameter_count: (8, parameter_count) for parameter_count in arguments.parameters}
    results = measure_sizes(list(dict.fromkeys([*by_parameters.values(), MANY_SITES_SIZE, *by_sites.values()])))
    save_plot(
        {
            f"sites, with {PARAMETER_COUNT:,} parameters": {size: results[key] for size, key in by_sites.items()},
            "parameters, with 8 sites": {size: results[key] for size, key in by_parameters.items()},
        }
    )


if __name__ == "__main__":
    main()
