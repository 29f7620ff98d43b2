import asyncio
import json

import psutil
import pytest

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_core.common.time import to_datetime
from carpool_core.errors import AuditLogWriteError, CarpoolError
from carpool_core.timeseries.storage.store import ErasureFilter
from carpool_datasite.approval import decisions
from carpool_datasite.data import operations
from carpool_datasite.inference.predictor import Predictor
from carpool_datasite.inference.service import list_sensors, list_stored_sensors
from tests.support.federation import edit_policy, read_log_entries, wait_until


def get_worker_pids():
    """Return the process ids of the fork server's children."""
    return {worker.pid for parent in psutil.Process().children() for worker in parent.children()}


async def test_forecast_is_logged_by_pseudonym_and_log_verifies(finished_study_directory, site, table, service_factory):
    latitude, longitude = table.positions[2].tolist()
    async with service_factory() as get_forecast:
        await get_forecast(latitude=latitude, longitude=longitude, as_of="latest")
        await get_forecast()

    single_sensor, all_sensors = (entry["data"] for entry in read_log_entries(site, "forecast"))
    assert (single_sensor["sensor"], single_sensor["values"]) == (site.keys.pseudonymize(table.sensor_ids[2]), 4)
    assert (all_sensors["sensors"], all_sensors["values"]) == (3, 12)
    log_text = json.dumps(read_log_entries(site))
    assert not any(secret in log_text for secret in (*table.sensor_ids, str(latitude)))
    assert verify_logs(finished_study_directory).findings == []


async def test_forecast_fails_if_audit_log_is_unwritable(site, service_factory):
    async with service_factory() as get_forecast:
        await get_forecast(as_of="latest")
        site.log.path.unlink()
        with pytest.raises(AuditLogWriteError):
            await get_forecast(as_of="latest")


@pytest.mark.parametrize(
    ("end_authorization", "expected_message"),
    [
        (lambda site: decisions.revoke_study(site, "trial"), "revoked"),
        (lambda site: edit_policy(site, "# until = 2030-12-31", "until = 2020-12-31"), "terms ended"),
        (lambda site: edit_policy(site, 'datasets = "all"', "datasets = []"), "not offered"),
        (lambda site: site.policy_path.unlink(), "no policy"),
    ],
)
async def test_cached_predictor_is_refused_after_authorization_ends(
    site, service_factory, end_authorization, expected_message
):
    async with service_factory() as get_forecast:
        await get_forecast(as_of="latest")
        end_authorization(site)
        with pytest.raises(CarpoolError, match=expected_message):
            await get_forecast(as_of="latest")
        with pytest.raises(CarpoolError, match=expected_message):
            list_sensors(site)
    assert len(read_log_entries(site, "forecast")) == 1


async def test_sensor_excluded_by_policy_is_not_forecast(site, table, service_factory):
    async with service_factory() as get_forecast:
        await get_forecast(as_of="latest")
        edit_policy(site, '# except_sensors = ["c"]', f'except_sensors = ["{table.sensor_ids[0]}"]')
        assert tuple(sensor.id for sensor in (await get_forecast(as_of="latest")).sensors) == table.sensor_ids[1:]
    assert tuple(sensor.id for sensor in list_sensors(site)) == table.sensor_ids[1:]
    assert tuple(sensor.id for sensor in list_stored_sensors(site)) == table.sensor_ids


async def test_erasure_during_forecast_triggers_recomputation(site, table, service_factory, monkeypatch):
    build_forecast, erasures = (Predictor.build_forecast, [ErasureFilter(start=to_datetime(table.times[-3], None))])

    async def forecast_then_erase(*arguments):
        forecast = await build_forecast(*arguments)
        if erasures:
            operations.erase_readings(site, erasures.pop())
        return forecast

    monkeypatch.setattr(Predictor, "build_forecast", forecast_then_erase)
    async with service_factory() as get_forecast:
        forecast = await get_forecast(as_of="latest")
    assert forecast.as_of == to_datetime(table.times[-4], None)
    assert len(read_log_entries(site, "forecast")) == 1


async def test_worker_is_reused_until_erasure_evicts_it(site, table, service_factory):
    existing_pids = get_worker_pids()
    async with service_factory() as get_forecast:
        eviction_task = asyncio.create_task(get_forecast.service.evict_unauthorized())
        await get_forecast(as_of="latest")
        worker_pids = get_worker_pids() - existing_pids
        await asyncio.sleep(0.7)
        await get_forecast(as_of="latest", sensors=table.sensor_ids[:1])
        assert get_worker_pids() - existing_pids == worker_pids != set()

        operations.erase_readings(site, ErasureFilter(sensors=table.sensor_ids[:1]))
        await wait_until(lambda: not get_worker_pids() & worker_pids, 10)
        eviction_task.cancel()


async def test_worker_that_died_while_idle_is_replaced(site, table, service_factory):
    operations.erase_readings(
        site, ErasureFilter(sensors=table.sensor_ids[:1], start=to_datetime(table.times[-1], None))
    )
    existing_pids = get_worker_pids()
    async with service_factory() as get_forecast:
        await get_forecast(as_of="latest", sensors=table.sensor_ids[1:])
        (worker_pid,) = get_worker_pids() - existing_pids
        psutil.Process(worker_pid).kill()
        await wait_until(lambda: worker_pid not in get_worker_pids() or psutil.Process(worker_pid).status() == "zombie")
        forecast = await get_forecast(as_of="latest", sensors=table.sensor_ids[:1])
    assert forecast.rows[0].source == "model"
