"""`carpool demo` and `carpool simulate`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from carpool_cli import runtime
from carpool_cli.command_group import CommandGroup
from carpool_cli.commands.study import print_clipping_summary
from carpool_cli.options import HolidaysOption, build_option
from carpool_cli.output import print_error_metrics, print_pairs, print_result, print_table
from carpool_cli.read_options import FilesArgument, SensorsOption, with_read_options
from carpool_core.common.text import format_count
from carpool_core.timeseries.importers.options import ReadOptions

if TYPE_CHECKING:
    from carpool import Simulation

app = CommandGroup()


@app.add_command("demo", example="carpool demo")
def run_demo(
    out: Annotated[Path | None, build_option("DIR", "A new directory.", "carpool-demo")] = None,
    seed: Annotated[int, build_option("N", "Another seed makes another city.")] = 0,
) -> None:
    """Run a whole study in a synthetic city, and show who approved what and who could see what."""
    import carpool
    from carpool.simulation.demo_summary import describe_visibility, list_approvals

    runtime.install_signal_handlers()
    with runtime.open_progress_bar() as report_progress:
        simulation = carpool.demo(out, seed=seed, watch=lambda progress: report_progress(*progress))
    print_result(f"This city is made up: {len(simulation.table.sensor_ids)} sensors of traffic flow, from seed {seed}.")
    print_result("The datasites, the approvals, the encryption and the audit logs are real.", "")
    print_result(f"Who approved what (each owner's answer is scripted). The study is {simulation.study.digest[:12]}:")
    columns = ["site", "sensors", "signed a grant for", "at", "sums joined", "sent"]
    print_table(columns, list_approvals(simulation), numeric_columns=["sensors", "sums joined", "sent"])
    print_result("", "What each party could see:")
    print_pairs(describe_visibility(simulation))
    print_result("")
    _print_results(simulation)
    home = shlex.quote(str(simulation.out / "sites" / simulation.sites[0].name))
    print_result("", "Next, act as an auditor, or an owner with a second study waiting for review:")
    print_result(f"  carpool audit verify {shlex.quote(str(simulation.out))}")
    print_result(f"  carpool site review demo-gru --home {home}", f"  carpool site console --home {home}")


@app.add_command("simulate", example="carpool simulate speed.csv --sensors sensors.csv --measure speed --out run")
@with_read_options()
def simulate_study(
    files: FilesArgument,
    read: ReadOptions,
    out: Annotated[Path, build_option("DIR", "A new directory, for the homes and the results.")],
    sites: Annotated[int, build_option("N", "How many sites share the sensors.")] = 8,
    horizon: Annotated[int | None, build_option("STEPS", "How far ahead.", "an hour")] = None,
    rounds: Annotated[int | None, build_option("N", "The maximum number of rounds.")] = None,
    seed: Annotated[int | None, build_option("N", "For the split and the training.", "0")] = None,
    study: Annotated[Path | None, build_option("DIR", "A directory made by `carpool study new`.")] = None,
    strategy: Annotated[
        Literal["representative", "region", "random", "all"] | None,
        typer.Option(help="How each round's cohort is chosen.", show_default="representative"),
    ] = None,
    cohort_size: Annotated[int | None, build_option("N", "The maximum number of sites in a round.", "16")] = None,
    compare: Annotated[bool, typer.Option("--compare", help="Also train on the pooled data.")] = False,
    save_forecasts: Annotated[bool, typer.Option("--save-forecasts", help="Write test_forecasts.parquet.")] = False,
    epsilon: Annotated[float | None, build_option("E", "The privacy parameter; inf adds no noise.", "4")] = None,
    holidays: HolidaysOption = None,
    sensors: SensorsOption = None,
) -> None:
    """Split a table's sensors among real datasites on this machine, and run a study."""
    import carpool

    runtime.install_signal_handlers()
    with runtime.open_progress_bar() as report_progress:
        simulation = carpool.simulate(
            files,
            out=out,
            sensors=sensors,
            sites=sites,
            horizon=horizon,
            rounds=rounds,
            seed=seed,
            study=study,
            strategy=strategy,
            cohort_size=cohort_size,
            compare=compare,
            save_forecasts=save_forecasts,
            epsilon=epsilon,
            holidays=holidays,
            read=read,
            watch=lambda progress: report_progress(*progress),
        )
    print_result(*(f"- {note}" for note in simulation.notes))
    sensor_count, site_count = len(simulation.table.sensor_ids), len(simulation.sites)
    print_result(f"{sensor_count:,} sensors were split among {site_count} sites {simulation.split.description}.")
    _print_results(simulation)


def _print_results(simulation: Simulation) -> None:
    from carpool_core.reporting.study_charts import describe_gain

    metrics = simulation.metrics
    print_result(describe_gain(simulation.test))
    print_result(f"Training stopped after {format_count(metrics['rounds'], 'round')}: {metrics['stopped_because']}.")
    print_result(simulation.privacy_summary)
    if clustering := simulation.run.clustering:
        clusters, size = format_count(len(clustering.centres), "cluster"), simulation.study.spec.max_cohort_size
        print_result(f"K-means found {clusters} of sites, from which cohorts of up to {size} were drawn.")
    print_clipping_summary(metrics["weights_cut"], metrics["updates_scaled_down"])
    print_result("", "Test errors, measured on the true readings:")
    print_error_metrics(simulation.test)
    if "local" in simulation.test:
        rows = [
            (site.name, len(site.sensors), f"{local:.3f}", f"{federated:.3f}", f"{1 - federated / local:+.1%}")
            for site in simulation.sites
            if (local := site.test["local"].mae) and (federated := site.test["federated"].mae) is not None
        ]
        print_result("")
        columns = ["site", "sensors", "MAE alone", "MAE together", "gain"]
        print_table(columns, rows, numeric_columns=columns[1:])
    print_result("", f"Report: {simulation.out / 'report.html'}", f"Metrics: {simulation.out / 'metrics.json'}")
