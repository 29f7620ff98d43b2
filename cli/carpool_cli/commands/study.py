"""`carpool study`: new, try, sites and submit."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from carpool_cli import runtime
from carpool_cli.command_group import CommandGroup
from carpool_cli.options import DEFAULT_HOME, HolidaysOption, HomeOption, JsonOption, build_option, open_orchestrator
from carpool_cli.output import print_json, print_result, print_status_line, print_table
from carpool_core.errors import CarpoolError

if TYPE_CHECKING:
    from carpool_orchestrator.home import OrchestratorHome

app = CommandGroup()

DirectoryArgument = Annotated[Path, typer.Argument(metavar="DIR", help="The study's directory.")]
WaitOption = Annotated[float, typer.Option(min=0, metavar="SECONDS", help="The longest to wait for sites' answers.")]


def _sync_sites(home: OrchestratorHome, timeout: float) -> None:
    from carpool_orchestrator.operations import refresh_sites

    runtime.run_coroutine(refresh_sites(home, timeout, print_status_line))


@app.add_command("new", example="carpool study new rush-hour --template gru")
def create_study(
    directory: DirectoryArgument,
    template: Annotated[
        Literal["lstm", "gru", "paper", "statistics"] | None,
        typer.Option(help="The model to start from, or statistics.", show_default="lstm"),
    ] = None,
    dataset: Annotated[str | None, typer.Option(metavar="NAME", show_default="the one most sites list")] = None,
    horizon: Annotated[int | None, typer.Option(metavar="STEPS", show_default="an hour")] = None,
    rounds: Annotated[int | None, build_option("N", "The maximum number of rounds.")] = None,
    start_from: Annotated[str | None, build_option("STUDY", "Start from this study's model.")] = None,
    holidays: HolidaysOption = None,
    wait: WaitOption = 3,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Make a directory with model.py and study.toml, filled in from what the sites list."""
    from carpool_orchestrator.authoring.drafts import create_draft

    try:
        orchestrator = open_orchestrator(home)
    except CarpoolError as error:  # a study for `simulate` needs no home
        if start_from:
            raise
        orchestrator = None
        print_status_line(f"{error.cause}, so study.toml names no real parties.")
    if orchestrator and (orchestrator.root / "relay.json").exists():
        _sync_sites(orchestrator, wait)
    spec = create_draft(orchestrator, directory, template, dataset, horizon, rounds, start_from, holidays=holidays)
    print_result(f"Made {directory}: edit {'model.py and ' if spec.has_model else ''}study.toml as you wish")
    if spec.has_model and spec.data.holidays is None and spec.training.features_version > 1:
        print_result("Each site uses the public holidays of its time zone's country. Choose others with --holidays.")
    listings = orchestrator.load_catalog().datasets if orchestrator else ()
    if not any(listing.dataset == spec.data.dataset for listing in listings):
        print_status_line("No site lists a dataset yet, so [data] is only an example. `simulate --study` fills it in.")


@app.add_command("try", example="carpool study try rush-hour")
def try_study(
    directory: DirectoryArgument,
    rounds: Annotated[int, typer.Option(min=1, max=1000, metavar="N")] = 3,
    wait: WaitOption = 3,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Train on the sites' mock datasets, here, before anyone is asked."""
    from carpool_core.worker.host.model_server import run_with_fork_server
    from carpool_orchestrator.authoring.drafts import AuthorCodeError, StudyDraft
    from carpool_orchestrator.authoring.dry_run import run_dry_run

    orchestrator, draft = open_orchestrator(home), StudyDraft.from_directory(directory)
    _sync_sites(orchestrator, wait)

    dry_run = partial(run_dry_run, orchestrator, draft, round_count=rounds, on_output=partial(typer.echo, nl=False))
    try:
        result = runtime.run_coroutine(run_with_fork_server(dry_run))
    except AuthorCodeError as failure:
        for line in failure.traceback.splitlines():
            print_status_line(line)
        raise
    site_names = ", ".join(result.sites)
    outcome = (
        f"The model ({result.parameter_count:,} parameters) trains on" if draft.spec.has_model else "The spec suits"
    )
    print_result(f"{outcome} the mock datasets of {site_names}")
    if result.unlisted_sites:
        print_status_line(f"Not tried, as they list no such dataset: {', '.join(result.unlisted_sites)}")
    for round_number, error in enumerate(result.validation_errors, 1):
        print_result(f"Validation error before round {round_number}: {'none' if error is None else f'{error:.3f}'}")
    if result.test_error is not None:
        print_result(f"Test error: {result.test_error:.3f}. On synthetic readings, it shows only that the code runs.")


@app.add_command("sites", example="carpool study sites --json")
def list_sites(wait: WaitOption = 3, as_json: JsonOption = False, home: HomeOption = DEFAULT_HOME) -> None:
    """List the trusted sites, the datasets that they offer, and when each was last heard."""
    from carpool_core.timeseries.table import format_interval
    from carpool_orchestrator import site_listing

    orchestrator = open_orchestrator(home)
    _sync_sites(orchestrator, wait)
    records, rows = [], list[tuple[object, ...]]()
    for site in site_listing.list_sites(orchestrator):
        datasets = {name: item.model_dump(mode="json", exclude={"version"}) for name, item in site.datasets.items()}
        last_heard = site.last_heard and site.last_heard.isoformat(timespec="seconds")
        records.append(asdict(site) | {"datasets": datasets, "last_heard": last_heard})
        heard_text = f"{site.last_heard:%Y-%m-%d %H:%M} UTC" if site.last_heard else "-"
        for name, item in site.datasets.items():
            interval = format_interval(item.interval)
            rows.append((site.name, name, item.measure, item.unit, interval, item.first_day, item.last_day, heard_text))
        if not site.datasets:
            rows.append((site.name, "(offers none)" if site.answered else "(has not answered)", *[""] * 5, heard_text))
    if as_json:
        print_json(records)
    elif rows:
        print_table(["site", "dataset", "measure", "unit", "every", "from", "to", "last heard"], rows)
    else:
        print_status_line("No site's card is trusted. Run `carpool trust CARD`.")


@app.add_command("submit", example="carpool study submit rush-hour")
def submit_study(directory: DirectoryArgument, wait: WaitOption = 10, home: HomeOption = DEFAULT_HOME) -> None:
    """Ask the study's sites to approve it. Prints its digest."""
    from carpool_orchestrator.operations import list_unsent_names, submit_directory

    store = runtime.run_coroutine(submit_directory(open_orchestrator(home), directory, wait, print_status_line))
    print_result(store.digest)
    status_command = f"`carpool study status {store.digest[:12]}`"
    if unsent_names := list_unsent_names(store):
        print_status_line(f"Saved {store}, but it has not been sent to {', '.join(unsent_names)}.")
        print_status_line(f"{status_command} and `carpool study run` send it, and show who has answered.")
    else:
        print_status_line(f"Submitted {store}. See who has answered with {status_command}.")


def print_clipping_summary(capped_sites: list[str], clipped_count: int) -> None:
    """Print the sites whose share limits capped weights, and the number of clipped updates, if any."""
    if capped_sites:
        print_result(f"Weights were cut to meet the share limits of {', '.join(capped_sites)}")
    if clipped_count:
        print_result(f"{clipped_count:,} updates were over the study's bound and were scaled down")
