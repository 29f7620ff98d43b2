import re
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest
from markupsafe import Markup

from carpool.simulation.example_forecasts import select_example_forecasts
from carpool.simulation.report import write_report
from carpool_core.queries.statistics import HistogramBin, PooledStatistics
from carpool_core.reporting.study_charts import describe_gain, plot_error_by_step, plot_gain_by_step
from carpool_core.study.spec_writer import serialize_spec
from carpool_datasite.approval import decisions
from carpool_orchestrator.coordination.participation import record_round
from carpool_orchestrator.home import OrchestratorHome
from carpool_orchestrator.report import write_study_report
from carpool_orchestrator.workflows.study_runner import StudyRunner
from tests.support.commands import run_cli, run_cli_expecting_error
from tests.support.federation import FederationFixture, edit_policy
from tests.unit.reporting.factories import ERROR_FACTORS, build_simulation


def render_report(simulation):
    write_report(simulation)
    return (simulation.out / "report.html").read_text()


def extract_text(html):
    return Markup(re.sub(r"<style>.*</style>|</t[dh]>|</d[td]>", " ", html, flags=re.S)).striptags()


def list_chart_titles(html):
    return re.findall(r'role="img" aria-label="([^"]*)"', html)


def test_report_contains_every_section(finished_study_directory):
    html = render_report(build_simulation(finished_study_directory, models=ERROR_FACTORS))
    assert list_chart_titles(html) == [
        "Gain over training alone by time ahead",
        "Test error by time ahead",
        "Validation error by round",
        *["Forecast against the readings"] * 2,
        "Map of each site&#39;s sensors and the clusters",
    ]
    text = extract_text(html)
    assert "Against the last value 50.0% lower" in text
    assert text.index("Error against training alone 20.0% lower") < text.index("Against the last value")
    assert re.search(r"site-2 \+20\.0% 8\.\d\d 10\.\d\d 1\d\.\d\d 5 1,000 1 2\.5 MB", text)
    assert "split among the sites by the roll of a die" in text
    assert "Cluster 2: 1 site" in text
    assert "made up" not in text


def test_examples_are_selected_by_quantile_and_aligned_with_readings(finished_study_directory):
    simulation = build_simulation(finished_study_directory, sensor_count=11)
    median, tail = select_example_forecasts(simulation)
    assert (median.sensor_index, tail.sensor_index) == (5, 10)
    for example in (median, tail):
        observed = ~np.isnan(example.targets)
        assert observed.sum() > 60
        rows = np.searchsorted(simulation.table.times, example.times[observed])
        assert np.array_equal(example.targets[observed], simulation.table.values[rows, example.sensor_index])
        assert example.forecast[observed] - example.targets[observed] == pytest.approx(
            example.sensor_index + 1, abs=1e-3
        )
        assert example.mae == pytest.approx(example.sensor_index + 1, abs=1e-3)
        assert example.lead_seconds == 3600


def test_report_labels_synthetic_data_and_omits_local_comparison(finished_study_directory):
    text = extract_text(render_report(build_simulation(finished_study_directory, made_up=True)))
    assert "This city is made up" in text
    assert "Error against training alone Not measured" in text
    assert "+50.0%" not in text  # the gain over the last value is no gain from joining
    assert "simulate --compare shows" in text
    assert "each site alone" not in text


def test_report_shows_negative_gain(finished_study_directory):
    simulation = build_simulation(finished_study_directory, models=ERROR_FACTORS)
    swapped = simulation.test | {"local": simulation.test["federated"], "federated": simulation.test["local"]}
    text = extract_text(
        render_report(
            replace(simulation, test=swapped, sites=[replace(simulation.sites[0], test=swapped), simulation.sites[1]])
        )
    )
    assert "Error against training alone 25.0% higher" in text
    assert "site-1 -25.0%" in text


def test_report_handles_missing_positions_clusters_and_test_readings(finished_study_directory):
    simulation = build_simulation(finished_study_directory)
    unscored = {
        model: metrics.replace(mae=None, rmse=None, mape=None, mae_by_step=(None,) * 4, scored=0)
        for model, metrics in simulation.test.items()
    }
    simulation = replace(
        simulation,
        run=simulation.run.replace(clustering=None),
        sites=[replace(simulation.sites[0], test=unscored, cluster=None), simulation.sites[1]],
    )
    assert "The sites were not clustered" in render_report(simulation)
    html = render_report(
        replace(
            simulation, table=replace(simulation.table, positions=simulation.table.positions * np.nan), test=unscored
        )
    )
    assert "No sensor has a position" in html
    assert list_chart_titles(html) == ["Validation error by round"]
    assert not re.search(r"\b(nan|None)\b", extract_text(html))


def test_report_for_128_sites_and_2000_sensors_is_under_300_kb(finished_study_directory):
    html = render_report(build_simulation(finished_study_directory, site_count=128, sensor_count=2000))
    assert html.count("<circle") == 2002
    assert "site-128 " in extract_text(html)
    assert len(html.encode()) < 300_000


def test_gain_chart_and_summary_use_the_local_baseline(finished_study_directory):
    simulation = build_simulation(finished_study_directory, models=ERROR_FACTORS)
    data_config = simulation.study.spec.data
    chart = plot_gain_by_step(simulation.test, data_config)
    heights = {model: int(y) for model, y in re.findall(r'<g class="line (\w+)"><path d="M[\d.]+,(\d+)', chart)}
    assert (heights["local"] - heights["pooled"]) / (heights["local"] - heights["federated"]) == pytest.approx(
        28 / 20, abs=0.01
    )
    assert "line local" not in plot_error_by_step(simulation.test, data_config)
    assert describe_gain(simulation.test).startswith("Training together gave 20.0% less error than training alone")
    del simulation.test["local"]
    assert describe_gain(simulation.test) == "The gain over training alone was not measured."


def test_absence_lasts_until_the_site_is_ready_and_excludes_undrawn_sites():
    roster = silent, undrawn, survivor = "a" * 32, "b" * 32, "c" * 32
    records = record_round({}, 1, roster, roster, {})
    for number in (2, 3):
        records = record_round(records, number, roster[1:], [survivor], {silent: "it does not answer"})
    assert [(record.round_count, record.absent_since) for record in records.values()] == [(1, 2), (1, None), (3, None)]
    assert record_round(records, 4, roster, [undrawn], {})[silent].absent_since is None


async def test_study_report_names_absent_tested_and_untrusted_sites(tmp_path, fork_server_fd):
    federation = FederationFixture.build(tmp_path, fork_server_fd, day_count=24)
    async with federation.serve():
        store = await federation.submit_and_approve()

        def revoke_after_first_round(run, activity):
            if run.rounds and federation.sites[3].get_study_store(store.digest).load_grant():
                decisions.revoke_study(federation.sites[3], store.digest)

        await StudyRunner(federation.connection, store, 30, revoke_after_first_round).run_study()
    federation.orchestrator.trusted.remove_card("birch")
    write_study_report(store, tmp_path / "trial.html")
    html = (tmp_path / "trial.html").read_text()
    text = extract_text(html)
    assert "dogwood stopped taking part in round 2 of 3" in text
    assert "They cover 3 of 4 sites: alder, birch, cedar." in text
    assert "birch no longer trusted finished" in text
    assert "only each site knows its own gain" in text
    assert f"federated model {store.load_run_state().test['federated'].mae:.3f}" in text
    assert list_chart_titles(html) == ["Validation error by round", "Test error by time ahead"]
    assert not [sensor for sensor in federation.table.sensor_ids if sensor in html]


def test_study_report_command_writes_the_report(finished_study_directory):
    report_path = finished_study_directory / "trial.html"
    run_cli("study", "report", "trial", "--out", report_path, home=finished_study_directory / "orchestrator")
    assert "The study is closed: it ran all its rounds" in extract_text(report_path.read_text())
    assert "on the private copies" in report_path.read_text()
    store = OrchestratorHome(finished_study_directory / "orchestrator").find_study_store("trial")
    store.load_run_state().replace(participation={}).save(store.run_state_path)  # as in format version 1
    write_study_report(store, report_path)
    assert "private" not in extract_text(report_path.read_text())
    assert "no study 'other'" in run_cli_expecting_error(
        "study", "report", "other", home=finished_study_directory / "orchestrator"
    )


async def test_study_report_omits_unreleased_statistics(federation, tmp_path):
    edit_policy(federation.sites[1], "errors = true", "errors = false")
    report_path = tmp_path / "trial.html"
    async with federation.serve():
        store = await federation.submit_study()
        write_study_report(store, report_path)
        assert "No round has been measured yet" in report_path.read_text()
        decisions.deny_study(federation.sites[3], store.digest, "<b>not in May</b>")
        await federation.local_federation.approve_study(federation.connection, store, federation.sites[:3])
        await federation.run_study(store)
    write_study_report(store, report_path)
    html = report_path.read_text()
    assert extract_text(html).count("Not released by birch") == 2
    assert not list_chart_titles(html)
    assert "MAE" not in extract_text(html)
    assert "&lt;b&gt;not in May&lt;/b&gt;" in html


def test_statistics_report_labels_the_private_copies(finished_study_directory):
    store = OrchestratorHome(finished_study_directory / "orchestrator").find_study_store("trial")
    bins = HistogramBin(low=0, high=50, share=0.25), HistogramBin(low=50, high=None, share=0.75)
    statistics = PooledStatistics(
        sites=4, sensors=10, coverage=0.9, unit="", histogram=bins, daily_profile=(1, None, 3)
    )
    store.load_run_state().replace(statistics=statistics).save(store.run_state_path)
    data_config = store.spec.data.replace(end=store.spec.data.test_from + timedelta(days=1))
    spec = store.spec.model_copy(update={"task": "statistics", "data": data_config})
    store.study = replace(store.study, spec_file=serialize_spec(spec))
    write_study_report(store, report_path := finished_study_directory / "trial.html")
    text = extract_text(report_path.read_text())
    assert "measured on the sites' private (noisy) copies" in text
    assert "0 to under 50 25.0% 50 or more 75.0%" in text
    assert list_chart_titles(report_path.read_text()) == ["Mean reading by hour"]
