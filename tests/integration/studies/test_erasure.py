import struct
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from carpool_core.errors import CarpoolError
from carpool_core.secure_aggregation.messages import MaskedInputRequest, MaskedInputResponse, StatementResponse
from carpool_core.timeseries.storage.store import ErasureFilter
from carpool_datasite.approval import policy_impact
from carpool_datasite.data import operations
from carpool_datasite.models.results import load_test_errors
from tests.support.federation import FederationFixture, edit_policy, read_log_entries, wait_until
from tests.support.relay_interceptor import RelayInterceptor, build_one_shot_rule

CANARY_READING = np.float32(431.8765)


def add_canary_sensor(table):
    values = table.values.copy()
    values[:, 2] = CANARY_READING
    return replace(table, values=values, sensor_ids=(*table.sensor_ids[:2], "marked", *table.sensor_ids[3:]))


def find_canary_files(site):
    patterns = (b"marked", b"431.876", struct.pack("<f", CANARY_READING) * 2)
    return [
        path
        for path in site.root.rglob("*")
        if path.is_file() and any(pattern in path.read_bytes() for pattern in patterns)
    ]


async def test_erasure_removes_sensor_from_running_study(tmp_path, fork_server_fd):
    federation = FederationFixture.build(tmp_path, fork_server_fd, transform_table=add_canary_sensor)
    site = federation.sites[1]

    def erase_sensor():
        site.list_study_stores()[0].worker_output_path.write_text("an earlier failure printed 431.8765")
        assert len(find_canary_files(site)) >= 2
        operations.erase_readings(site, ErasureFilter(sensors=("marked",)))
        assert find_canary_files(site) == []

    interceptor = RelayInterceptor(federation, build_one_shot_rule(MaskedInputRequest, "birch", erase_sensor, round=2))
    async with federation.with_connector(interceptor.connect).serve() as federation:
        store = await federation.submit_and_approve()
        run_state = await federation.run_study(store)

    assert 2 not in [packet.message.round for packet in interceptor.filter_packets(MaskedInputResponse, "birch")], (
        "the update of round 2 was trained on the erased sensor"
    )
    first, *_, last = (
        packet.message.signed.statement.parameters.samples
        for packet in interceptor.filter_packets(StatementResponse, "birch")
    )
    assert last < 0.7 * first
    assert [entry["data"]["sensors"] for entry in read_log_entries(site, "data_read")] == [3, 2, 2]
    assert (run_state.rounds[-1].survivors, federation.get_finalized_states(store)) == (4, [run_state.state] * 4)
    assert find_canary_files(site) == []
    (log_entry,) = read_log_entries(site, "erased")
    assert log_entry["data"] == {
        "by": "owner",
        "readings": len(federation.table.times),
        "sensors": [site.keys.pseudonymize("marked")],
    }


def test_unknown_sensor_id_erases_nothing(federation):
    site, before = federation.sites[0], federation.sites[0].store.list_datasets()
    with pytest.raises(CarpoolError, match="no sensor 'typo'"):
        operations.erase_readings(site, ErasureFilter(sensors=(federation.table.sensor_ids[0], "typo")))
    assert site.store.list_datasets() == before


async def test_serving_site_enforces_retention(federation):
    site = federation.sites[0]
    fourth_day = datetime.fromtimestamp(federation.table.times[0] + 3 * 86_400, UTC)
    days = (datetime.now(UTC) - fourth_day).days
    text = site.policy_path.read_text().replace("# keep_days = 730", f"keep_days = {days}")
    predicted_count = policy_impact.compute_policy_impact(site, site.parse_policy(text.encode(), "")).erased_count
    before = site.store.list_datasets()[0].readings
    async with federation.serve():
        site.set_policy(text.encode(), "")
        (log_entry,) = await wait_until(lambda: read_log_entries(site, "erased"))

    (after,) = site.store.list_datasets()
    assert after.start == fourth_day.timestamp()
    assert log_entry["data"]["by"] == "retention"
    assert log_entry["data"]["readings"] == predicted_count == before - after.readings > 0


async def test_study_reads_only_allowed_days_and_sensors(federation):
    site, second_day = (federation.sites[1], datetime.fromtimestamp(federation.table.times[0] + 86_400, UTC).date())
    edit_policy(site, "# first_day = 2025-01-01", f"first_day = {second_day}")
    edit_policy(site, "# last_day = 2030-12-31", f"last_day = {(third_day := second_day + timedelta(days=1))}")
    edit_policy(site, '# sensors = ["a", "b"]', f'sensors = ["{federation.table.sensor_ids[3]}"]')
    async with federation.serve():
        store = await federation.submit_and_approve()
        await federation.run_study(store)

    assert 170 < store.load_epoch_config().parameters_by_site[site.card.id].samples <= 192
    assert load_test_errors(site.get_study_store(store.digest))["federated"].scored == 0
    (summary,) = (
        listing.summary for listing in federation.orchestrator.load_catalog().datasets if listing.site == site.card.id
    )
    assert (summary.first_day, summary.last_day) == (second_day, third_day)
