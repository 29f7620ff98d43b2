"""Test errors on real data: python -m benchmarks.accuracy [CASE...] [--set pemsd7m] [--runs DIR]"""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import carpool
from benchmarks.real_data import simulate_table
from benchmarks.saved_runs import RunStore, build_run_parser
from carpool import Simulation
from carpool.simulation.inputs import SimulationOptions
from carpool.simulation.partitioning import partition_by_position
from carpool_core.common.time import DAY, to_local_seconds
from carpool_core.forecasting.holiday_calendar import find_holidays
from carpool_core.forecasting.metrics import compute_split_times
from carpool_core.timeseries.table import ReadingTable, get_max_valid_value
from carpool_datasite.home import SiteHome
from carpool_datasite.protocol.checkpoints import CheckpointStore
from carpool_orchestrator.authoring.drafts import WEIGHTS_FILE, create_draft


def print_errors(simulation: Simulation) -> None:
    """Print the round count, parameter count and test MAE of each model."""
    errors = ", ".join(f"{model} {metrics.mae:.3f}" for model, metrics in simulation.test.items())
    print(f"  {len(simulation.run.rounds)} rounds, {simulation.run.parameters:,} parameters; MAE: {errors}")


def print_gain(name: str, errors: dict) -> None:
    """Print the local, federated and seasonal MAE in `errors`, with the gain from federation."""
    local, federated, seasonal = (errors[model].mae for model in ("local", "federated", "seasonal"))
    print(
        f"  {name}: {local:.3f} alone, {federated:.3f} together ({1 - federated / local:+.1%}); "
        f"seasonal mean {seasonal:.3f}"
    )


def run_default_simulation(table: ReadingTable) -> None:
    """Simulate with the default options."""
    with simulate_table(table, SimulationOptions()) as simulation:
        print_errors(simulation)


def run_defaults_case(runs: RunStore) -> None:
    """Print the default run's errors, overall and on holidays, its worst site, and the intervals' coverage."""
    run = runs.get_run()
    errors = ", ".join(f"{model} {metrics['mae']:.3f}" for model, metrics in run.metrics["test"].items())
    print(f"  {run.metrics['rounds']} rounds, {run.metrics['parameters']:,} parameters; MAE: {errors}")
    tests = [site["test"] for site in run.metrics["sites"].values()]
    gains = [1 - test["federated"]["mae"] / test["local"]["mae"] for test in tests]
    print(f"  a site's gain over training alone: {min(gains):+.1%} to {max(gains):+.1%}")
    local_times = to_local_seconds(runs.table.times, runs.table.timezone)
    if (is_holiday := np.isin(local_times // DAY, find_holidays(runs.options.holidays, local_times))).any():
        print(f"  MAE on holidays: {run.compute_mae(runs.table, is_holiday[:, None]):.1f}")
    rates = [carpool.forecast(home, as_of="latest").coverage.model for home in run.site_homes]
    shares, counts = zip(*((rate.share, rate.checked) for rate in rates), strict=True)
    print(f"  80% interval: {np.average(shares, weights=counts):.1%}; by site {min(shares):.1%} to {max(shares):.1%}")


def run_faults_case(runs: RunStore) -> None:
    """Simulate with 0.1% of the readings set to 4095, and a week of zeros at a tenth of the sensors."""
    table, rng = runs.table, np.random.default_rng(0)
    values, sensor_count = table.values.copy(), len(table.sensor_ids)
    is_touched = rng.random(values.shape) < 0.001
    values[is_touched] = min(4095, get_max_valid_value(table.measure, table.unit, table.interval))
    for sensor in rng.choice(sensor_count, -(-sensor_count // 10), replace=False):
        start = rng.integers(table.times[0], table.times[-1] - 7 * DAY)
        rows = (table.times >= start) & (table.times < start + 7 * DAY)
        values[rows, sensor], is_touched[rows, sensor] = 0, True
    values[np.isnan(table.values)] = np.nan
    faulty, clean = runs.get_run("faults", replace(table, values=values)), runs.get_run()
    errors = [run.compute_mae(table, ~is_touched) for run in (faulty, clean)]
    print(f"  MAE on the untouched readings: {errors[0]:.3f}, against {errors[1]:.3f} without faults")


def run_compare_case(table: ReadingTable) -> None:
    """Simulate with `compare=True`, and print each site's gain over local training."""
    with simulate_table(table, SimulationOptions(compare=True)) as simulation:
        print_errors(simulation)
        for site in simulation.sites:
            print_gain(f"{site.name} ({len(site.sensors)} sensors)", site.test)


def run_paper_case(table: ReadingTable) -> None:
    """Simulate the paper's algorithm: a plain LSTM, local SGD and plain averaging."""
    with tempfile.TemporaryDirectory() as temp_directory:
        create_draft(
            None, study_directory := Path(temp_directory, "paper"), "paper", None, 3600 // table.interval, None, None
        )
        with simulate_table(table, SimulationOptions(study_directory=study_directory)) as simulation:
            print_errors(simulation)


def run_gaps_case(table: ReadingTable) -> None:
    """Simulate with 40% of the readings removed at random."""
    removed = np.random.default_rng(0).random(table.values.shape) < 0.4
    run_default_simulation(replace(table, values=np.where(removed, np.float32("nan"), table.values)).drop_empty_rows())


def run_noise_case(table: ReadingTable) -> None:
    """Simulate on Gaussian noise, where no model should beat the mean."""
    values = np.random.default_rng(0).normal(60, 10, table.values.shape).astype(np.float32)
    print(
        f"  MAE of the true mean: {np.abs(values[table.times >= compute_split_times(table.times)[1]] - 60).mean():.3f}"
    )
    run_default_simulation(replace(table, values=values))


def run_newcomer_case(table: ReadingTable) -> None:
    """Simulate with one site limited to the last three days of the training period."""
    partition, values = partition_by_position(table, 8, 0), table.values.copy()
    name, days = (
        list(partition.sensors_by_site)[3],
        np.unique(table.times[table.times < compute_split_times(table.times)[0]] // 86_400),
    )
    first_time = days[-4] * 86_400 + compute_split_times(table.times)[0] % 86_400
    values[np.ix_(table.times < first_time, partition.sensors_by_site[name])] = np.nan
    with simulate_table(replace(table, values=values), SimulationOptions(), partition=partition) as simulation:
        print_gain(name, next(site.test for site in simulation.sites if site.name == name))


def run_pretrained_case(table: ReadingTable) -> None:
    """Compare random initialization on half of the sensors with a model pretrained on the other half."""
    halves = [table.select_sensors(columns) for columns in partition_by_position(table, 2, 0).sensors_by_site.values()]
    options = SimulationOptions(rounds=40)
    with tempfile.TemporaryDirectory() as temp_directory:
        with simulate_table(halves[0], options, site_count=4) as pretraining:
            study_store = SiteHome(pretraining.out / "sites" / pretraining.sites[0].name).get_study_store(
                pretraining.study.digest
            )
            create_draft(
                None, study_directory := Path(temp_directory, "warm"), "lstm", None, 3600 // table.interval, None, None
            )
            (study_directory / WEIGHTS_FILE).write_bytes(
                CheckpointStore(study_store).latest.state.serialize_final_weights()
            )
        with (
            simulate_table(halves[1], options, site_count=4) as cold,
            simulate_table(halves[1], replace(options, study_directory=study_directory), site_count=4) as warm,
        ):
            target_error = 1.01 * min(cold.run.validation_errors)
            for name, simulation in (("from nothing", cold), ("from the earlier model", warm)):
                round_count = next(
                    (step for step, error in enumerate(simulation.run.validation_errors) if error <= target_error), None
                )
                print(f"  {name}: {round_count} rounds to come within 1% of the first one's best validation error")
                print_errors(simulation)


SAVED_CASES = {"defaults": run_defaults_case, "faults": run_faults_case}
TABLE_CASES = {
    "compare": run_compare_case,
    "paper": run_paper_case,
    "gaps": run_gaps_case,
    "noise": run_noise_case,
    "newcomer": run_newcomer_case,
    "pretrained": run_pretrained_case,
}

if __name__ == "__main__":
    parser, case_names = build_run_parser(__doc__), [*SAVED_CASES, *TABLE_CASES]
    parser.add_argument("cases", nargs="*", choices=case_names, help="all if none is named")
    arguments = parser.parse_args()
    with RunStore.open(arguments, arguments.set) as run_store:
        for case in arguments.cases or case_names:
            print(f"{arguments.set}, {case}", flush=True)
            start_time = time.monotonic()
            if case in SAVED_CASES:
                SAVED_CASES[case](run_store)
            else:
                TABLE_CASES[case](run_store.table)
            print(f"  {time.monotonic() - start_time:.0f} s", flush=True)
