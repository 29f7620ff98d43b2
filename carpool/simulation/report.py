"""Writes a simulation's report.html, a self-contained page."""

from markupsafe import Markup

from carpool.simulation.example_forecasts import ExampleForecast, select_example_forecasts
from carpool.simulation.results import Simulation
from carpool_core.common.time import to_datetime
from carpool_core.reporting.axes import build_time_axis
from carpool_core.reporting.charts import LineSeries, render_line_chart
from carpool_core.reporting.maps import COLOR_COUNT, MapMarker, get_color_class, render_map
from carpool_core.reporting.study_charts import (
    compute_gain,
    format_quantity_label,
    plot_error_by_step,
    plot_gain_by_step,
    plot_learning_curve,
)
from carpool_core.reporting.templates import render_template, write_page
from carpool_orchestrator.report import build_centroid_markers


def write_report(simulation: Simulation) -> None:
    """Write report.html into `simulation.out`."""
    table, run, sites, data = simulation.table, simulation.run, simulation.sites, simulation.study.spec.data
    site_by_sensor = {sensor: site.name for site in sites for sensor in site.sensors}
    markers = [
        MapMarker(latitude, longitude, site.name, get_color_class(index))
        for index, site in enumerate(sites)
        for latitude, longitude in table.positions[site.sensors].tolist()
    ]
    html = render_template(
        "carpool.simulation",
        "report.html",
        simulation=simulation,
        gains={model: compute_gain(simulation.test, model) for model in ("local", "persistence")},
        gain_chart=plot_gain_by_step(simulation.test, data),
        curve=plot_learning_curve([result.validation_error for result in run.rounds], data),
        by_step=plot_error_by_step(simulation.test, data),
        days=[
            {
                "example": example,
                "sensor": table.sensor_ids[example.sensor_index],
                "site": site_by_sensor[example.sensor_index],
                "start": to_datetime(example.times[0], table.timezone),
                "chart": _plot_example(simulation, example),
            }
            for example in select_example_forecasts(simulation) or ()
        ],
        map=render_map("Map of each site's sensors and the clusters", markers + build_centroid_markers(run.clustering)),
        color_classes=[get_color_class(index) for index in range(len(sites))],
        colors_repeat=len(sites) > COLOR_COUNT,
        site_gains=[compute_gain(site.test, "local") for site in sites],
    )
    write_page(simulation.out / "report.html", html)


def _plot_example(simulation: Simulation, example: ExampleForecast) -> Markup:
    table, times = simulation.table, example.times
    forecast = LineSeries("forecast", "federated", times, example.forecast)
    return render_line_chart(
        "Forecast against the readings",
        [forecast, LineSeries("reading", "truth", times, example.targets)],
        build_time_axis(int(times[0]), int(times[-1]), table.timezone),
        x_label=f"time in {table.timezone}" if table.timezone else "time",
        y_label=format_quantity_label(table.measure, table.unit, table.interval),
    )
