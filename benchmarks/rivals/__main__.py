"""Scores carpool, Chronos-2 and LightGBM on one sample of test windows."""

import asyncio
from dataclasses import replace

import numpy as np
import psutil

from benchmarks import rivals
from benchmarks.peers.environments import get_versions
from benchmarks.rivals.forecasters import ENVIRONMENT, forecast_chronos, forecast_lightgbm
from benchmarks.saved_runs import RunStore, SavedRun, build_run_parser
from carpool_core.common.arrays import FloatArray, IntArray
from carpool_core.common.time import to_local_seconds
from carpool_core.forecasting.features.windows import WindowBatch, WindowSampler
from carpool_core.forecasting.task import ForecastTask
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_core.worker.host.trainer import EXECUTOR_MODULE
from carpool_datasite.home import SiteHome
from carpool_datasite.inference.model_lookup import open_forecast_runtime

_BOOTSTRAP_SAMPLES = 2_000


def get_cpu_seconds() -> float:
    """Return the CPU time of this process and its running descendants."""
    process = psutil.Process()
    return sum(sum(member.cpu_times()[:2]) for member in [process, *process.children(recursive=True)])


async def measure_site_model(run: SavedRun, origins: IntArray) -> tuple[ForecastTask, float]:
    """Return the task of `run`, and the CPU seconds per window of its first site's model, worker included."""
    site, fork_server = SiteHome(run.site_homes[0]), await ForkServerClient.start(EXECUTOR_MODULE)
    try:
        store = site.get_study_store(run.metrics["study"])
        async with open_forecast_runtime(site, store, fork_server) as runtime:
            start = get_cpu_seconds()
            forecasts = await runtime.trainer.forecast(store.model_path.read_bytes(), origins)
            return runtime.task, (get_cpu_seconds() - start) / forecasts[:, :, 0].size
    finally:
        await fork_server.close()


def forecast_by_site(
    runs: RunStore, task: ForecastTask, windows: WindowBatch, row_count: int
) -> tuple[FloatArray, float]:
    """Return the forecasts of one LightGBM model per site, and their CPU seconds."""
    forecasts, cpu_seconds = np.empty((len(windows), task.horizon), np.float32), 0.0
    for sensors in map(sorted, runs.partition.sensors_by_site.values()):
        if len(rows := np.flatnonzero(np.isin(windows.sensors, sensors))):
            batch = replace(windows[rows], sensors=np.searchsorted(sensors, windows.sensors[rows]))
            forecasts[rows], seconds = forecast_lightgbm(runs.table.select_sensors(sensors), task, batch, row_count)
            cpu_seconds += seconds
    return forecasts, cpu_seconds


def print_comparison(results: dict[str, tuple[FloatArray, float]], targets: FloatArray) -> None:
    """Print each model's MAE, carpool's lead over it, both with 95% confidence intervals, and its CPU per window."""
    resamples = np.random.default_rng(0).integers(len(targets), size=(_BOOTSTRAP_SAMPLES, len(targets)))
    resamples[0] = np.arange(len(targets))  # the sample itself
    counts = np.count_nonzero(~np.isnan(targets), axis=1)[resamples].sum(axis=1)
    errors = {
        name: np.nansum(np.abs(forecasts - targets), axis=1)[resamples].sum(axis=1) / counts
        for name, (forecasts, _) in results.items()
    }

    def format_estimate(values: FloatArray, style: str) -> str:
        low, high = np.quantile(values, [0.025, 0.975])
        return f"{values[0]:{style}} ({low:{style}} to {high:{style}})"

    for name, (_, cpu_seconds) in results.items():
        lead = format_estimate(1 - errors["carpool"] / errors[name], "+.1%")
        line = f"{name:10} MAE {format_estimate(errors[name], '.3f')}, {1e3 * cpu_seconds / len(targets):.3f} ms of CPU"
        print(line if name == "carpool" else f"{line}; carpool's error is lower by {lead}")


def main() -> None:
    parser = build_run_parser(rivals.__doc__)
    parser.add_argument("--windows", type=int, default=1_000, help="the size of the sample")
    parser.add_argument("--context", type=int, default=2_048, help="the steps in Chronos-2's context")
    parser.add_argument("--rows", type=int, default=100_000, help="LightGBM's training rows per site")
    arguments = parser.parse_args()
    ENVIRONMENT.install()
    print(arguments.set, get_versions(ENVIRONMENT.python, *ENVIRONMENT.reported_packages), flush=True)
    with RunStore.open(arguments, arguments.set) as runs:
        run, table = runs.get_run(), runs.table
        origins, forecasts = run.load_forecasts()
        task, window_seconds = asyncio.run(measure_site_model(run, origins))
        local_times = to_local_seconds(table.times, table.timezone)
        sampler = WindowSampler(table, local_times, task.horizon, task.test_from, int(table.times[-1]) + 1)
        windows = sampler.sample_stratified(arguments.windows)
        sampled = forecasts[np.searchsorted(origins, windows.origins), windows.sensors]
        results = {
            "carpool": (sampled, window_seconds * len(windows)),
            "Chronos-2": forecast_chronos(table, task.horizon, windows, arguments.context),
            "LightGBM": forecast_by_site(runs, task, windows, arguments.rows),
        }
        print_comparison(results, sampler.get_targets(windows))


if __name__ == "__main__":
    main()
