"""`carpool site device` and `carpool site add-points`."""

from dataclasses import asdict, replace
from functools import partial
from typing import Annotated, Literal

import typer

from carpool_cli.command_group import CommandGroup
from carpool_cli.options import DEFAULT_HOME, HomeOption, JsonOption, build_option, open_site, set_default_home
from carpool_cli.output import print_json, print_notes, print_result, print_status_line, print_table
from carpool_cli.read_options import FilesArgument, with_read_options
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.options import ReadOptions

app = CommandGroup()
_DEVICE_HELP = "Register the roadside units and vehicles that send readings."
device_app = CommandGroup(_DEVICE_HELP, "carpool site device list", callback=set_default_home)
app.add_typer(device_app, name="device")

_build_schema_option = partial(build_option, rich_help_panel="For a new dataset or fleet")

NameArgument = Annotated[str, typer.Argument(metavar="NAME")]
IntervalOption = Annotated[float | None, _build_schema_option("MINUTES", "The length of a step.", "15 for a fleet")]
ResolutionOption = Annotated[int | None, _build_schema_option("N", "A fleet's H3 cells: 5 to 11; 8 is 1 km wide.", "8")]
MinVehiclesOption = Annotated[int | None, _build_schema_option("N", "Omit cells seen by fewer vehicles.", "3")]


@device_app.add_command("add", example="carpool site device add unit-7 --dataset flow --sensor A12")
def register_device(
    name: NameArgument,
    dataset: Annotated[str | None, build_option("NAME", "A roadside unit's dataset.", "the only one")] = None,
    fleet: Annotated[str | None, build_option("NAME", "The fleet of a vehicle that sends GPS points.")] = None,
    sensor: Annotated[
        list[str] | None, build_option("ID[@LAT,LON]", "What a unit may report. Repeat it for more.", "its name")
    ] = None,
    measure: Annotated[Literal["flow", "speed"] | None, _build_schema_option(None, "What a unit sends.")] = None,
    unit: Annotated[Literal["km/h", "mph", "vehicles"] | None, _build_schema_option(None, "Its unit.")] = None,
    interval: IntervalOption = None,
    timezone: Annotated[str | None, _build_schema_option("ZONE", "Such as Europe/Berlin.", "UTC for a fleet")] = None,
    resolution: ResolutionOption = None,
    fewest_vehicles: MinVehiclesOption = None,
    as_json: JsonOption = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Register a device and print its token, which cannot be shown again."""
    from carpool_datasite.data.device_setup import add_device, to_interval_seconds
    from carpool_datasite.ingestion.registry import DatasetOverrides

    site, sensors = open_site(home), dict(map(_parse_sensor_position, sensor or ()))
    overrides = DatasetOverrides(measure, unit, to_interval_seconds(interval), timezone, resolution, fewest_vehicles)
    dataset, token = add_device(site, name, dataset, fleet, sensors, overrides)
    if as_json:
        print_json({"name": name, "dataset": dataset, "token": token})
    else:
        print_status_line(f"{name} sends to {dataset} with this token. Keep it now: the site holds only its hash.")
        print_result(token)


def _parse_sensor_position(text: str) -> tuple[str, tuple[float, float] | None]:
    """Parse "ID[@LAT,LON]" into the sensor id and its coordinates, if any."""
    sensor, separator, coordinates = text.rpartition("@")
    if not separator or "," not in coordinates:
        return text, None
    try:
        latitude, longitude = map(float, coordinates.split(","))
    except ValueError:
        raise CarpoolError(f"{coordinates!r} is not a position", "Write it like A12@51.96,7.63") from None
    return sensor, (latitude, longitude)


@device_app.add_command("list", example="carpool site device list --json")
def list_devices(as_json: JsonOption = False, home: HomeOption = DEFAULT_HOME) -> None:
    """List the devices, and the time of the latest reading from each."""
    from carpool_datasite.ingestion import registry

    devices = registry.list_devices(open_site(home))
    if as_json:
        print_json([asdict(device) | {"latest": device.latest and device.latest.isoformat()} for device in devices])
    elif devices:
        rows = []
        for device in devices:
            sensors = ", ".join(device.sensors) if len(device.sensors) <= 3 else f"{len(device.sensors):,}"
            rows.append((device.name, device.kind, device.dataset, sensors, device.status, device.latest))
        print_table(["device", "kind", "dataset", "sensors", "status", "latest"], rows)
    else:
        print_status_line("No device is registered. Run `carpool site device add NAME`.")


@device_app.add_command("remove", example="carpool site device remove unit-7")
def remove_device(name: NameArgument, home: HomeOption = DEFAULT_HOME) -> None:
    """Refuse a device's token from now on. What it has sent stays."""
    from carpool_datasite.ingestion import registry

    registry.remove_device(open_site(home), name)
    print_result(f"Removed {name}")
    print_status_line("What it sent is kept. `carpool site erase --device NAME` erases that too.")


@app.add_command("add-points", example="carpool site add-points trips.csv --fleet cabs")
@with_read_options("time", "columns", "timezone", "date_order", "sheet", "decimal", "encoding")
def import_points(
    files: FilesArgument,
    read: ReadOptions,
    fleet: Annotated[str, build_option("NAME", "Makes the datasets NAME (speed) and NAME-vehicles (flow).")],
    sensor: Annotated[
        str | None, typer.Option("--vehicle", "--sensor", metavar="COLUMN", help="Vehicles' column, or 'filename'.")
    ] = None,
    value: Annotated[
        str | None, typer.Option("--speed", "--value", metavar="COLUMN", help="Speeds' column, if any.")
    ] = None,
    unit: Annotated[Literal["km/h", "mph", "m/s"] | None, typer.Option(help="The speeds' unit.")] = None,
    interval: IntervalOption = None,
    resolution: ResolutionOption = None,
    fewest_vehicles: MinVehiclesOption = None,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Turn files of GPS points into speed and vehicles per cell. Adding a file twice changes nothing."""
    from carpool_datasite.data import device_setup
    from carpool_datasite.ingestion.registry import DatasetOverrides

    site, options = open_site(home), replace(read, sensor=sensor, value=value, unit=unit)
    seconds = device_setup.to_interval_seconds(interval)
    overrides = DatasetOverrides(interval=seconds, resolution=resolution, fewest_vehicles=fewest_vehicles)
    lines, notes = device_setup.import_points(site, files, fleet, options, overrides)
    print_notes(notes)
    print_result(*lines)
