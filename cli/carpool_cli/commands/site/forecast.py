"""`carpool site forecast` and `carpool site sensors`."""

from typing import TYPE_CHECKING, Annotated

import typer

from carpool_cli import runtime
from carpool_cli.command_group import CommandGroup
from carpool_cli.options import DEFAULT_HOME, CsvOption, HomeOption, JsonOption, build_option, open_site
from carpool_cli.output import print_json, print_notes, print_result, print_table
from carpool_core.errors import CarpoolError

if TYPE_CHECKING:
    from carpool_datasite.inference.response import Forecast

app = CommandGroup()


@app.add_command("forecast", example="carpool site forecast --sensor A12 --as-of latest")
def forecast_sensors(
    sensor: Annotated[list[str] | None, build_option("ID", "Repeat it for more.", "all")] = None,
    latitude: Annotated[
        float | None, typer.Option("--lat", "--latitude", help="With --lon: the sensor nearest this position.")
    ] = None,
    longitude: Annotated[float | None, typer.Option("--lon", "--longitude", help="Goes with --lat.")] = None,
    within: Annotated[float | None, build_option("KM", "How far that sensor may be.", "2")] = None,
    at: Annotated[str | None, build_option("TIME", "Such as '2026-03-01 08:30'.", "the whole horizon")] = None,
    as_of: Annotated[str | None, build_option("TIME", "See no reading after this time, or 'latest'.", "now")] = None,
    study: Annotated[str | None, build_option("NAME", "Or the start of its digest.", "the active model")] = None,
    dataset: Annotated[str | None, build_option("NAME", "The dataset.", "the first that had a model")] = None,
    as_csv: CsvOption = False,
    as_geojson: Annotated[bool, typer.Option("--geojson", help="Print GeoJSON: a point for each row.")] = False,
    as_json: JsonOption = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Forecast this site's sensors, with an 80% interval. Quickest while `carpool site serve` runs."""
    from carpool_datasite.inference.client import forecast_once
    from carpool_datasite.inference.formats import serialize_forecast
    from carpool_datasite.inference.request import DEFAULT_WITHIN_KM, ForecastRequest

    if as_csv and as_json:
        raise CarpoolError("--csv and --json do not go together", "Choose one")
    if as_geojson and (as_csv or as_json):
        raise CarpoolError("--geojson does not go with --csv or --json", "Choose one")
    within = DEFAULT_WITHIN_KM if within is None else within
    request = ForecastRequest.from_user_input(
        study=study,
        dataset=dataset,
        sensors=sensor or (),
        latitude=latitude,
        longitude=longitude,
        within_km=within,
        at=at,
        as_of=as_of,
    )
    forecast = runtime.run_coroutine(forecast_once(home, request))
    if as_json or as_geojson:
        typer.echo(serialize_forecast(forecast, "json" if as_json else "geojson", indent=2), nl=False)
        return
    if as_csv:
        typer.echo(forecast.to_csv(), nl=False)
    else:
        _print_forecast(forecast)
    print_notes(forecast.notes)


def _print_forecast(forecast: Forecast) -> None:
    minutes = forecast.interval_minutes
    unit = f"vehicles in {minutes:g} min" if forecast.measure == "flow" else forecast.unit or "speed"
    time_format = "%Y-%m-%d %H:%M" + (":%S" if minutes % 1 else "") + "%:z"
    partner = forecast.partner
    title = f"Shared by {partner.name}" if partner else f"{forecast.study} ({forecast.digest[:12]})"
    site_name = partner.name if partner else "this site"
    print_result(f"{title}, as of {forecast.as_of:{time_format}}")
    rows = []
    for row in forecast.rows:
        values = (f"{value:.1f}" for value in (row.value, row.low, row.high))
        rows.append(
            (row.sensor, f"{row.time:{time_format}}", *values, f"usual value: {row.why}" if row.why else "model")
        )
    print_table(["sensor", "time", unit, "low", "high", "source"], rows, numeric_columns=[unit, "low", "high"])
    coverage = forecast.coverage
    for source, label, rate in (("model", "model's", coverage.model), ("usual", "usual value's", coverage.usual)):
        if any(row.source == source for row in forecast.rows):
            text = f"has not been checked: {site_name} has no test readings"
            if rate:
                text = f"held {rate.share:.1%} of {rate.checked:,} readings in {site_name}'s test period"
            print_result(f"The {label} 80% interval (low to high) {text}")


@app.add_command("sensors", example="carpool site sensors --json")
def show_sensors(
    study: Annotated[
        str | None, build_option("NAME", "Those that this study may forecast.", "the active model")
    ] = None,
    dataset: Annotated[str | None, build_option("NAME", "Every stored sensor of this dataset.", False)] = None,
    as_json: JsonOption = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """List the sensors that can be forecast, with their positions; without a model, every stored sensor."""
    from carpool_datasite.inference.sensor_listing import list_site_sensors

    sensors = list_site_sensors(open_site(home), study, dataset)
    if as_json:
        print_json([sensor.model_dump() for sensor in sensors])
        return
    rows = [
        (sensor.id, _format_degrees(sensor.latitude), _format_degrees(sensor.longitude), sensor.dataset)
        for sensor in sensors
    ]
    print_table(["sensor", "latitude", "longitude", "dataset"], rows, numeric_columns=["latitude", "longitude"])


def _format_degrees(degrees: float | None) -> str | None:
    return None if degrees is None else f"{degrees:.5f}"
