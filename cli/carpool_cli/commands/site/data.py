"""`carpool site`: add-data, datasets, erase and policy."""

import sys
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from carpool_cli.command_group import CommandGroup
from carpool_cli.options import DEFAULT_HOME, HomeOption, JsonOption, build_option, open_site
from carpool_cli.output import print_json, print_notes, print_pairs, print_result, print_status_line, print_table
from carpool_cli.read_options import FilesArgument, SensorsOption, with_read_options
from carpool_core.common.text import format_count
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.options import ReadOptions

app = CommandGroup()

_TIME_FORMATS = ["%Y-%m-%d", "%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M", "%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S"]
_build_time_option = partial(typer.Option, formats=_TIME_FORMATS, metavar="TIME")

YesOption = Annotated[bool, typer.Option("--yes", help="Do not ask before erasing or replacing.")]


@app.add_command("add-data", example="carpool site add-data counts.csv --sensors sensors.csv --measure flow")
@with_read_options()
def import_readings(
    files: FilesArgument,
    read: ReadOptions,
    dataset: Annotated[str | None, build_option("NAME", "Where to keep them.", "the measure")] = None,
    sensors: SensorsOption = None,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite the period with a corrected file.")] = False,
    yes: YesOption = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Store readings at this site. Adding a file twice changes nothing."""
    from carpool_core.timeseries.importers.readings import read_readings
    from carpool_datasite.data.import_messages import describe_suspect_readings
    from carpool_datasite.data.importing import store_import

    site = open_site(home)
    imported = read_readings(files, read, sensors_path=sensors)
    print_notes(imported.notes + describe_suspect_readings(imported.table))
    stored = store_import(site, imported, dataset, replace=replace, confirm=partial(_confirm_erasure, yes))
    print_result(stored.summary)
    for warning in stored.warnings:
        print_status_line(warning)


@app.add_command("datasets", example="carpool site datasets --json")
def list_datasets(as_json: JsonOption = False, home: HomeOption = DEFAULT_HOME) -> None:
    """List what this site holds, and its suspect readings."""
    from carpool_core.timeseries.table import format_interval
    from carpool_datasite.data.inventory import list_dataset_records

    records, notes = list_dataset_records(open_site(home))
    rows = [
        (
            *(record[key] for key in ("name", "measure", "unit")),
            format_interval(record["interval"]),
            *(f"{record[key]:,}" for key in ("sensors", "readings")),
            *(record[key] for key in ("start", "end")),
        )
        for record in records
    ]
    if as_json:
        print_json(records)
    elif rows:
        columns = ["dataset", "measure", "unit", "every", "sensors", "readings", "first", "last"]
        print_table(columns, rows, numeric_columns=["sensors", "readings"])
        print_notes(notes)
    else:
        print_status_line("This site holds no readings. Run `carpool site add-data FILE`.")


@app.add_command("erase", example="carpool site erase --sensor A12 --from 2026-03-01 --before 2026-04-01")
def erase_data(
    sensor: Annotated[list[str] | None, build_option("ID", "Repeat it for more.")] = None,
    device: Annotated[str | None, build_option("NAME", "A registered device or a vehicle.")] = None,
    start: Annotated[datetime | None, _build_time_option("--from", help="From this time on.")] = None,
    end: Annotated[datetime | None, _build_time_option("--before", help="Before this time.")] = None,
    dataset: Annotated[str | None, build_option("NAME", "Only in this dataset.")] = None,
    yes: YesOption = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Erase, permanently, the readings that meet every condition given. Running studies stop using them."""
    from carpool_core.timeseries.storage.store import ErasureFilter
    from carpool_datasite.data.importing import erase_after_confirmation

    site, erasure_filter = open_site(home), ErasureFilter(dataset, tuple(sensor or ()), device, start, end)
    erased = erase_after_confirmation(site, erasure_filter, None if yes else partial(_confirm_erasure, yes))
    print_result(f"Erased {format_count(erased.reading_count, 'reading')}")


def _confirm_erasure(is_confirmed: bool, message: str) -> None:
    """Prompt with `message` unless `is_confirmed`; raise CarpoolError if stdin is not a TTY."""
    if is_confirmed:
        return
    if not sys.stdin.isatty():
        raise CarpoolError(message, "Add --yes to go ahead")
    typer.confirm(f"{message}. Go ahead?", abort=True, err=True)


@app.add_command("policy", example="carpool site policy --use city-consortium --controller 'City Cabs Ltd'")
def show_or_set_policy(
    file: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="Check and explain this file instead.")] = None,
    use: Annotated[
        str | None, build_option("NAME-OR-FILE", "Adopt strict, city-consortium, research, or a file.")
    ] = None,
    controller: Annotated[str | None, build_option("NAME", "For an agreement: the data controller.")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite the policy in force.")] = False,
    yes: YesOption = False,
    as_json: JsonOption = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Explain the policy in force, or adopt one."""
    from carpool_core.common.atomic_io import read_file
    from carpool_core.study.toml_reader import MAX_TOML_BYTES
    from carpool_datasite.approval import policy_impact
    from carpool_datasite.data.policy_adoption import adopt_policy, describe_impact
    from carpool_policy.description import describe_policy

    site = open_site(home)
    if (file and use) or (controller and not use):
        raise CarpoolError("These options do not go together", "Give a FILE to check, or --use to adopt a policy")
    if use:
        for line in adopt_policy(site, use, controller, replace=replace, confirm=partial(_confirm_erasure, yes)):
            print_status_line(line)
    policy = site.parse_policy(read_file(file, MAX_TOML_BYTES), str(file)) if file else site.read_policy()
    if as_json:
        print_json(policy.original.model_dump(mode="json"))
        return
    print_pairs(describe_policy(policy.original).items())
    print_notes(describe_impact(policy_impact.compute_policy_impact(site, policy)))
    if not file:
        print_status_line(f"To change it, edit {site.policy_path}")
