"""`carpool data`: check and sample."""

from pathlib import Path
from typing import Annotated

import typer

from carpool_cli.command_group import CommandGroup
from carpool_cli.options import JsonOption
from carpool_cli.output import print_json, print_result, print_status_line
from carpool_cli.read_options import FilesArgument, SensorsOption, with_read_options
from carpool_core.timeseries.importers.options import ReadOptions

app = CommandGroup("Look at files of readings before anything is stored.")

_LAYOUT_DESCRIPTIONS = {"long": "one row per reading", "wide": "one column per sensor", "daily": "one column per time"}


@app.add_command("check", example='carpool data check export.csv --value "Total flow" --timezone Europe/London')
@with_read_options()
def check_files(
    files: FilesArgument, read: ReadOptions, sensors: SensorsOption = None, as_json: JsonOption = False
) -> None:
    """Say what carpool understands of the files, and what it would drop. Stores nothing."""
    from carpool_core.forecasting import suspect
    from carpool_core.timeseries.importers.readings import read_readings

    imported = read_readings(files, read, sensors_path=sensors)
    suspect_mask = suspect.find_suspect_readings(table := imported.provisional_table)
    notes = imported.notes + suspect.describe_suspect_readings(table, suspect_mask)
    if as_json:
        print_json(imported.get_statistics() | {"suspect": int(suspect_mask.sum())})
        for line in notes:
            print_status_line(line)
        return
    for schema in imported.schemas[:5]:
        print_result(f"{schema.file}: {_LAYOUT_DESCRIPTIONS[schema.layout]}")
        print_result(f"  time: {schema.time}; sensor: {schema.sensor}; value: {schema.value}")
    if len(imported.schemas) > 5:
        print_result(f"and {len(imported.schemas) - 5:,} more files")
    print_result("", *(f"{label:<9} {text}" for label, text in imported.format_summary().items()))
    if notes:
        print_result("", *(f"- {note}" for note in notes))


@app.add_command("sample", example="carpool data sample city")
def write_sample_data(directory: Annotated[Path, typer.Argument(metavar="DIR", help="A new directory.")]) -> None:
    """Write the demo's synthetic city as files, to try the other commands on."""
    from carpool.simulation.sample_data import write_sample

    site_names = write_sample(directory)
    print_result(f"Wrote a synthetic city to {directory / 'flow.csv'} and {directory / 'sensors.csv'}")
    print_result(f"Each owner's part is in a directory of its own: {', '.join(site_names)}")
