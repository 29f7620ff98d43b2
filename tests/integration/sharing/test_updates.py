import asyncio
from dataclasses import replace
from datetime import datetime, timedelta

import pytest

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_core.common.time import to_seconds
from carpool_core.errors import CarpoolError
from carpool_core.transport.connection import check_relay
from carpool_core.transport.relay_config import join_relay
from carpool_datasite.data.operations import import_readings
from carpool_datasite.inference.ipc import request_forecast
from carpool_datasite.inference.request import ForecastRequest
from carpool_datasite.sharing.lookup import list_partner_forecasts
from carpool_datasite.sharing.messages import ForecastsUpdate, ShareOffer, ShareWithdrawal
from tests.support.federation import read_log_entries, wait_until
from tests.support.nats_servers import NATS_SERVER, NatsServers


async def forecast_near(site, position, **fields):
    latitude, longitude = position.tolist()
    request = ForecastRequest.from_user_input(latitude=latitude, longitude=longitude, **fields)
    return await request_forecast(site.root, request)


def list_values(forecast):
    return [(row.time, row.value, row.low, row.high, row.source) for row in forecast.rows]


async def test_partner_gets_the_owners_forecast_for_shared_sensors_only(pair):
    table, own_table = pair.table, pair.partner.store.load("flow")
    async with pair.serve():
        for as_of in ("latest", None):
            shared = await forecast_near(pair.partner, table.positions[1], as_of=as_of)
            expected = await forecast_near(pair.owner, table.positions[1], as_of=as_of)
            assert list_values(shared)[-3:] == list_values(expected)[-3:]
            assert (shared.partner.name, shared.unit, expected.partner) == ("birch", expected.unit, None)
        shared = await forecast_near(pair.partner, table.positions[1], as_of="latest")
        assert {row.source for row in shared.rows} == {"model"}
        one_step = await forecast_near(pair.partner, table.positions[1], as_of="latest", at=shared.rows[2].time)
        assert list_values(one_step) == list_values(shared)[2:3]
        own = await forecast_near(pair.partner, own_table.positions[0], within_km=1000)
        assert (own.partner, own.sensors[0].id) == (None, own_table.sensor_ids[0])
        with pytest.raises(CarpoolError, match="nearest sensor that birch shares is"):
            await forecast_near(pair.partner, table.positions[2], within_km=0.001)
        with pytest.raises(CarpoolError, match="does not cover that time"):
            await forecast_near(pair.partner, table.positions[1], within_km=0.001, as_of=shared.as_of - timedelta(1))
    [forecast] = list_partner_forecasts(pair.partner)
    assert {(item.latitude, item.longitude) for item in forecast.sensors} == set(
        map(tuple, table.positions[:2].tolist())
    )
    assert {packet.recipient for packet in pair.interceptor.filter_packets(ShareOffer)} == {"alder"}
    sent = b"".join(packet.plaintext for packet in pair.interceptor.packets)
    for sensor in table.sensor_ids:
        assert sensor.encode() not in sent
        assert pair.owner.keys.pseudonymize(sensor).encode() not in sent
    assert table.positions[2].tobytes() not in sent


async def test_new_readings_update_the_copy_without_log_entries(pair):
    async with pair.serve() as first_copy:
        start = first_copy.datasets[0].latest.start
        for step in (1, 2, 3):
            pair.add_readings()
            expected = start + step * pair.table.interval
            await wait_until(lambda expected=expected: pair.load_copy().datasets[0].latest.start == expected)
    assert len(read_log_entries(pair.owner, "forecasts_shared")) == 1
    kinds = [entry["kind"] for entry in read_log_entries(pair.partner)]
    assert kinds.count("partner_forecasts_stored") == 1
    assert "witnessed" not in kinds[kinds.index("partner_forecasts_stored") :]
    assert verify_logs(pair.owner.root.parent.parent).findings == []


async def test_offline_partner_has_one_update_waiting_and_gets_the_newest(pair, monkeypatch):
    monkeypatch.setattr("carpool_datasite.sharing.publisher._MIN_RESEND_SECONDS", 0.01)
    async with pair.serve() as first_copy:
        await pair.stop_site(pair.partner)
        update_count = len(pair.interceptor.filter_packets(ForecastsUpdate))
        for _ in range(4):
            pair.add_readings()
            await asyncio.sleep(0.2)
        assert len(pair.interceptor.filter_packets(ForecastsUpdate)) <= update_count + 1
        assert 1 <= len(pair.list_mailbox()) <= 3  # an update, an offer and a notice of the partner's log head
        await pair.start_site(pair.partner)
        expected = first_copy.datasets[0].latest.start + 4 * pair.table.interval
        await wait_until(lambda: pair.load_copy().datasets[0].latest.start == expected)


@pytest.mark.skipif(not NATS_SERVER, reason="nats-server is not installed")
async def test_fresh_readings_and_an_offline_untrust_on_nats(pair, tmp_path):
    table = pair.table
    now = to_seconds(datetime.now().astimezone(), table.timezone)
    times = table.times + (now - table.times[-1]) // table.interval * table.interval
    import_readings(pair.owner, "flow", replace(table, times=times))
    with NatsServers(tmp_path / "nats") as servers:
        servers.directory.admit_parties([pair.owner.card, pair.partner.card])
        servers.start()
        for site in (pair.owner, pair.partner):
            join_relay(site, servers.address)
            await check_relay(site)
        async with pair.serve():
            forecast = await forecast_near(pair.partner, table.positions[0])
            assert (forecast.partner.name, forecast.rows[0].source) == ("birch", "model")
            await pair.stop_site(pair.partner)
            pair.owner.trusted.remove_card("alder")
            await wait_until(lambda: pair.interceptor.filter_packets(ShareWithdrawal))
            await pair.start_site(pair.partner)
            await wait_until(lambda: pair.load_copy() is None)
