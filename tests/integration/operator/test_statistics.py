"""Statistics studies, from `study new` to the audit."""

import json
from dataclasses import replace

import numpy as np
import pytest

from carpool.simulation.local_federation import LocalFederation
from carpool.simulation.partitioning import SensorPartition
from carpool_core.common.time import DAY, HOUR, to_local_seconds
from carpool_core.errors import CarpoolError
from carpool_core.queries.statistics import BIN_EDGES, StatisticsQuery, encode_site_statistics
from carpool_core.study.bundle import Study
from carpool_core.timeseries.synthetic import generate_synthetic_dataset
from carpool_core.timeseries.table import ReadingTable
from carpool_datasite.approval import decisions
from carpool_datasite.approval.review import build_review
from carpool_orchestrator.authoring.drafts import StudyDraft, create_draft
from carpool_orchestrator.coordination.cohort_selection import Cohort
from carpool_orchestrator.workflows.statistics import pool_statistics
from carpool_orchestrator.workflows.study_runner import StudyRunner
from tests.support.commands import run_cli
from tests.support.federation import FederationFixture, edit_policy, read_log_entries, wait_until

SENSORS = {"alder": [0, 1, 2], "birch": [3, 4, 5], "cedar": [6, 7, 8, 9], "dogwood": [10]}


async def submit_statistics(federation, directory):
    await wait_until(lambda: len(federation.orchestrator.load_catalog().datasets) == len(federation.sites))
    create_draft(federation.orchestrator, directory, "statistics", None, None, None, None)
    store = await StudyDraft.from_directory(directory).submit(federation.orchestrator, federation.fork_server)
    federation.local_federation.seed_secrets(0, store.digest)
    await federation.local_federation.wait_for_delivery(federation.connection, store)
    return store


async def test_statistics_study(tmp_path, fork_server_fd):
    table, partition = generate_synthetic_dataset(0, days=8)[0].select_sensors(range(11)), SensorPartition(SENSORS, "")
    (directory := tmp_path / "homes").mkdir()
    federation = FederationFixture(
        LocalFederation.create(directory, table, partition), table, partition, fork_server_fd
    )
    sites, home = federation.sites, federation.orchestrator
    async with federation.serve():
        store = await submit_statistics(federation, tmp_path / "survey")
        assert [path.name for path in (tmp_path / "survey").iterdir()] == ["study.toml"]
        with pytest.raises(CarpoolError, match=r"release\.statistics"):
            decisions.approve_study(sites[0], store.digest)
        for site in sites:
            edit_policy(site, "statistics = false", "statistics = true")
        assert build_review(sites[3], sites[3].get_study_store(store.digest)).problem
        review = build_review(sites[0], sites[0].get_study_store(store.digest))
        assert review.allowed
        assert not review.problem
        assert "train" not in " ".join(item.answer for item in review.points[:-1])
        await federation.local_federation.approve_study(federation.connection, store, sites)

        runner = StudyRunner(federation.connection, store, 30)
        async with runner.dispatcher.subscribe():
            await runner.aggregator.wait_for_sites()
            await pool_statistics(store, runner.progress, runner.aggregator)
            config, _ = await runner.aggregator.wait_for_cohort(lambda ready, _: ready)
            cohort, query = Cohort([site.card.id for site in sites[:3]], 3), StatisticsQuery(min_site_count=3)
            assert await runner.aggregator.run_aggregation(config, cohort, bytes.fromhex(store.digest), query) is None
        await federation.run_study(store)

    assert [len(read_log_entries(site, "uploaded")) for site in sites] == [1, 1, 1, 0]
    assert not any(site.get_study_store(store.digest).model_path.exists() for site in sites)
    statistics = json.loads(run_cli("study", "status", "survey", "--json", home=home.root).stdout)["statistics"]
    values, hours = table.values[:, :10], to_local_seconds(table.times, table.timezone) % DAY // HOUR
    assert (statistics["sites"], statistics["sensors"]) == (3, 10)
    assert statistics["coverage"] == pytest.approx(np.mean(~np.isnan(values)), abs=0.01)
    expected_profile = [np.nanmean(values[hours == hour]) for hour in range(24)]
    assert statistics["daily_profile"] == pytest.approx(expected_profile, rel=0.05, abs=1)
    counts, _ = np.histogram(values[~np.isnan(values)], [*BIN_EDGES[table.unit], np.inf])
    assert [item["share"] for item in statistics["histogram"]] == pytest.approx(counts / counts.sum(), abs=0.05)
    assert "3 sites, about 10 sensors" in run_cli("study", "run", "survey", home=home.root).stdout
    run_cli("audit", "verify", directory)


def build_table(values):
    times, sensor_ids = np.arange(len(values)) * HOUR, tuple(map(str, range(values.shape[1])))
    return ReadingTable(times, values, sensor_ids, np.zeros((len(sensor_ids), 2)), HOUR, None, "flow", "vehicles")


@pytest.mark.parametrize(("day_count", "sensor_count"), [(100, 1), (100, 2), (6, 3)])
def test_too_few_sensors_or_readings_give_zeros(day_count, sensor_count):
    table = build_table(np.full((24 * day_count, sensor_count), 90, np.float32))
    assert not encode_site_statistics(table, (0, day_count * DAY), 1).any()


def test_a_day_with_one_sensor_does_not_show_in_a_longer_period():
    values = np.random.default_rng(0).uniform(0, 200, (24 * 11, 3)).astype(np.float32)
    values[-24:, 1:] = np.nan
    shorter, longer = (encode_site_statistics(build_table(values), (0, days * DAY), 1) for days in (10, 11))
    assert shorter[4:].any()
    np.testing.assert_array_equal(shorter[4:], longer[4:])


def test_an_hour_of_too_few_sites_is_withheld():
    table = build_table(np.full((24 * 10, 3), 90, np.float32))
    without_midnight = replace(table, values=np.where(table.times[:, None] % DAY, table.values, np.nan))
    total = sum(encode_site_statistics(item, (0, 10 * DAY), 1) for item in (table, table, without_midnight))
    query = StatisticsQuery(min_site_count=3)
    assert query.decode_statistics("vehicles", query.release_statistics(total)).daily_profile == (None, *[90] * 23)


def test_a_statistics_study_cannot_carry_code(tmp_path):
    create_draft(None, tmp_path / "survey", "statistics", None, None, None, None)
    study = Study(b"print()", (tmp_path / "survey" / "study.toml").read_bytes(), "0" * 64)
    with pytest.raises(CarpoolError, match="has no code"):
        Study.from_files(study.files)
