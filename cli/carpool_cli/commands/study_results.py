"""`carpool study`: list, status, compare and model."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from carpool_cli import runtime
from carpool_cli.command_group import CommandGroup
from carpool_cli.commands.study import WaitOption, print_clipping_summary
from carpool_cli.options import DEFAULT_HOME, HomeOption, JsonOption, StudyArgument, build_option, open_orchestrator
from carpool_cli.output import print_error_metrics, print_json, print_result, print_status_line, print_table
from carpool_core.common.text import format_count

if TYPE_CHECKING:
    from carpool_core.queries.statistics import PooledStatistics
    from carpool_orchestrator.status import StudyStatus

app = CommandGroup()

_BAR_WIDTH = 30


@app.add_command("list", example="carpool study list --json")
def list_studies(as_json: JsonOption = False, home: HomeOption = DEFAULT_HOME) -> None:
    """List the studies that were submitted."""
    from carpool_orchestrator.home import sort_by_submission
    from carpool_orchestrator.status import get_status

    studies = [get_status(store) for store in sort_by_submission(open_orchestrator(home).list_study_stores())]
    if as_json:
        print_json([_to_json_dict(study) for study in studies])
    elif studies:
        rows = [
            (
                study.digest[:12],
                study.name,
                f"{study.rounds}/{study.most_rounds}" if study.most_rounds else "-",
                _format_value(study.validation_error),
                _format_value(study.test["federated"].mae if study.test else None),
                study.state,
            )
            for study in studies
        ]
        errors = ["validation MAE", "test MAE"]
        print_table(["study", "name", "rounds", *errors, "state"], rows, numeric_columns=errors)
    else:
        print_status_line("No study has been submitted. Start with `carpool study new DIR`.")


@app.add_command("status", example="carpool study status rush-hour")
def show_status(
    study: StudyArgument, wait: WaitOption = 3, as_json: JsonOption = False, home: HomeOption = DEFAULT_HOME
) -> None:
    """Show who approved, who denied and why, and what a round is waiting for."""
    from carpool_orchestrator.operations import refresh_status

    store = open_orchestrator(home).find_study_store(study)
    status = runtime.run_coroutine(refresh_status(store, wait, print_status_line))
    if as_json:
        print_json(_to_json_dict(status))
    else:
        print_study_status(status)


def _to_json_dict(status: StudyStatus) -> dict[str, object]:
    test = {model: metrics.model_dump(mode="json") for model, metrics in status.test.items()}
    return asdict(status) | {
        "test": test,
        "statistics": status.statistics and status.statistics.model_dump(mode="json"),
    }


def _format_value(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_format_value, value))
    return "-" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def print_study_status(status: StudyStatus) -> None:
    """Print a study's state, each site's response and any test errors."""
    error_text = "" if status.validation_error is None else f", validation error {status.validation_error:g}"
    print_result(f"{status.name} ({status.digest[:12]}): {status.state}")
    if status.most_rounds:
        print_result(f"{status.rounds} of at most {format_count(status.most_rounds, 'round')}{error_text}")
    if status.tuned:
        print_result("Tuned: " + ", ".join(f"{name} = {value:.3g}" for name, value in status.tuned.items()))
    print_clipping_summary(status.weights_cut, status.scaled_down)
    print_result("")
    print_table(["site", "answer", "reason", "waiting for"], [tuple(asdict(site).values()) for site in status.sites])
    if status.test:
        print_result("")
        print_error_metrics(status.test)
    if status.test or error_text:
        print_result("", "Errors are the shared model's on the sites' private (noisy) copies.")
    if status.statistics:
        _print_statistics(status.statistics)


def _print_statistics(statistics: PooledStatistics) -> None:
    def draw_bar(value: float, maximum: float) -> str:
        return "#" * min(round(_BAR_WIDTH * value / maximum), _BAR_WIDTH) if value > 0 else ""

    summary = f"{statistics.sites} sites, about {statistics.sensors:,} sensors, coverage {statistics.coverage:.1%}"
    print_result("", summary, "")
    max_share = max(item.share for item in statistics.histogram)
    bins = [
        (
            f"{item.low} to under {item.high}" if item.high else f"{item.low} or more",
            f"{item.share:.1%}",
            draw_bar(item.share, max_share),
        )
        for item in statistics.histogram
    ]
    print_table([statistics.unit or "speed", "share", ""], bins, numeric_columns=["share"])
    print_result("")
    max_mean = max(mean or 0 for mean in statistics.daily_profile)
    hours = [
        (f"{hour:02}:00", _format_value(mean), draw_bar(mean or 0, max_mean))
        for hour, mean in enumerate(statistics.daily_profile)
    ]
    print_table(["hour", "mean", ""], hours, numeric_columns=["mean"])
    print_result("", "Statistics are of the sites' private (noisy) copies, and are rounded.")


@app.add_command("compare", example="carpool study compare rush-hour rush-hour-gru")
def compare_studies(
    first: Annotated[str, typer.Argument(metavar="A", help="A study's name, or the start of its digest.")],
    second: Annotated[str, typer.Argument(metavar="B", help="The study to compare it with.")],
    as_json: JsonOption = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Show how two studies' specs differ, and their released figures side by side."""
    from carpool_orchestrator import comparison

    orchestrator = open_orchestrator(home)
    stores = orchestrator.find_study_store(first), orchestrator.find_study_store(second)
    result = comparison.compare_studies(*stores)
    if as_json:
        print_json(asdict(result))
        return
    rows = {key: pair for key, pair in result.spec.items() if pair[0] != pair[1]}
    rows |= {key: pair for key, pair in result.figures.items() if "mae_by_step" not in key}
    print_table(["", *map(str, stores)], [(key, *map(_format_value, pair)) for key, pair in rows.items()])
    print_result("", "Equal spec keys are left out; --json has all. Figures are of the sites' private (noisy) copies.")
    if not result.is_same_test:
        print_result("The studies differ in their data, periods or sites, so their errors are not directly comparable.")


@app.add_command("model", example="carpool study model rush-hour --out model.safetensors")
def download_model(
    study: StudyArgument,
    out: Annotated[Path, build_option("FILE", "A new file.")] = Path("model.safetensors"),
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Save the final weights, if every member's policy releases them."""
    from carpool_orchestrator.status import export_model

    export_model(open_orchestrator(home).find_study_store(study), out)
    print_result(f"Saved the shared weights in {out}")
