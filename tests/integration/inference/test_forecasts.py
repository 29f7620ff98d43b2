import csv
import io
from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np
import pytest

from carpool_core.common.time import to_datetime, to_seconds
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.storage.batches import Reading
from carpool_core.timeseries.storage.devices import DeviceRepository
from carpool_core.timeseries.storage.store import ErasureFilter
from carpool_datasite.data import operations
from carpool_datasite.inference.model_lookup import open_forecast_runtime
from carpool_datasite.inference.request import ForecastRequest
from carpool_datasite.inference.service import list_sensors
from carpool_datasite.models import scoring

STEP = timedelta(minutes=15)


def get_last_time(table):
    return to_datetime(table.times[-1], None)


async def test_past_as_of_matches_backtest(site, table, service_factory):
    origin, study_store = table.times[-50:-49], site.list_study_stores()[0]
    async with service_factory() as get_forecast:
        forecast = await get_forecast(as_of=to_datetime(origin[0], None))
        async with open_forecast_runtime(site, study_store, get_forecast.fork_server) as runtime:
            model = study_store.model_path.read_bytes()
            values = await runtime.trainer.forecast(model, origin)
            low, high = await runtime.trainer.compute_interval(model, origin, values)

    assert [row.sensor for row in forecast.rows] == [sensor for sensor in table.sensor_ids for _ in range(4)]
    assert [row.time for row in forecast.rows[:4]] == [to_datetime(time, None) for time in table.times[-49:-45]]
    actual = np.array([(row.value, row.low, row.high) for row in forecast.rows]).T
    np.testing.assert_allclose(actual, [values.ravel(), low.ravel(), high.ravel()], atol=0.006)
    assert {row.source for row in forecast.rows} == {"model"}
    assert forecast.notes == ()


async def test_as_of_ignores_later_readings(site, table, service_factory):
    as_of = to_datetime(table.times[-200], None) + timedelta(minutes=7)
    requests = [{"as_of": as_of, "recent": 5}, {"as_of": as_of, "at": as_of + timedelta(hours=9)}]
    async with service_factory() as get_forecast:
        before = [await get_forecast(**fields) for fields in requests]
        operations.erase_readings(site, ErasureFilter(start=as_of))
        operations.import_readings(
            site, "flow", replace(table, times=table.times[-199:], values=table.values[-199:] * 9)
        )
        assert [await get_forecast(**fields) for fields in requests] == before
    assert "may look better" in before[0].notes[0]


async def test_stale_readings_use_fallback_with_note(table, service_factory):
    async with service_factory() as get_forecast:
        forecast = await get_forecast(sensors=table.sensor_ids[:1])

    assert {(row.source, row.why) for row in forecast.rows} == {("usual", "stale readings")}
    assert forecast.rows[0].time <= forecast.as_of < forecast.rows[1].time
    assert abs(forecast.as_of - datetime.now()) < timedelta(minutes=1)
    assert "--as-of latest" in forecast.notes[-1]


async def test_model_is_used_within_horizon_and_fallback_beyond(table, service_factory):
    sensor, last_time = table.sensor_ids[:1], get_last_time(table)
    distant_time = (last_time + timedelta(days=30)).replace(hour=8, minute=5)
    distant_time += timedelta(days=(2 - distant_time.weekday()) % 7)
    async with service_factory() as get_forecast:
        inside, outside, fallback = [
            (await get_forecast(sensors=sensor, as_of="latest", at=at)).rows
            for at in (last_time + 4 * STEP, last_time + 5 * STEP, distant_time)
        ]

    assert [(row.time, row.source) for row in inside] == [(last_time + 4 * STEP, "model")]
    assert [(row.source, row.why) for row in outside] == [("usual", "beyond the horizon")]
    timestamps = [to_datetime(time, None) for time in table.times]
    season_mask = [time.weekday() < 5 and (time.hour, time.minute) == (8, 0) for time in timestamps]
    assert fallback[0].time == distant_time.replace(minute=0)
    assert fallback[0].value == pytest.approx(np.nanmean(table.values[season_mask, 0]), abs=0.01)
    assert fallback[0].low < fallback[0].value < fallback[0].high


async def test_staleness_is_per_sensor(site, table, service_factory):
    delayed_sensor, stale_sensor = table.sensor_ids[1:]
    operations.erase_readings(site, ErasureFilter(sensors=(delayed_sensor,), start=get_last_time(table) - STEP))
    operations.erase_readings(site, ErasureFilter(sensors=(stale_sensor,), start=get_last_time(table) - 20 * STEP))
    async with service_factory() as get_forecast:
        forecast = await get_forecast(as_of="latest")

    assert [row.source for row in forecast.rows] == ["model"] * 6 + ["usual"] * 6
    assert [get_last_time(table) - sensor.latest for sensor in forecast.sensors] == [0 * STEP, 2 * STEP, 21 * STEP]
    assert "stale" in forecast.notes[0]


async def test_model_uses_live_readings_and_ignores_future_ones(site, table, service_factory):
    current_step = to_seconds(datetime.now(), None) // 900 * 900
    times = np.append(current_step - 900 * np.arange(12, 0, -1), current_step + 7200)
    operations.import_readings(site, "flow", replace(table, times=times, values=np.full((13, 3), 50, np.float32)))
    async with service_factory() as get_forecast:
        forecast = await get_forecast(sensors=table.sensor_ids[:1], recent=2)
        assert (await get_forecast(as_of="latest")).as_of == to_datetime(current_step + 7200, None)

    assert "later than now were not used" in forecast.notes[-1]
    assert forecast.sensors[0].recent == tuple((to_datetime(current_step - offset, None), 50) for offset in (1800, 900))
    assert forecast.rows[0].time <= forecast.as_of
    assert [row.source for row in forecast.rows[:3]] == ["model"] * 3


async def test_incremental_reload_reads_only_changed_days_and_matches_full_reload(
    site, table, service_factory, monkeypatch
):
    last_time, sensor, loaded, load = get_last_time(table), table.sensor_ids[0], [], site.store.load
    operations.erase_readings(site, ErasureFilter(sensors=(sensor,), start=last_time - 200 * STEP))
    token = DeviceRepository(site.store).add_roadside("unit", "flow", {sensor: None})

    def load_and_record(*args, **kwargs):
        loaded.append(result := load(*args, **kwargs))
        return result

    monkeypatch.setattr(site.store, "load", load_and_record)
    async with service_factory() as get_forecast:
        await get_forecast(as_of="latest")
        for steps, max_rows in (([1], 97), ([2, -150], 2 * 96 + 2), ([200], 3)):
            DeviceRepository(site.store).append_readings(
                token, [Reading(sensor, last_time + step * STEP, 70) for step in steps]
            )
            forecast = await get_forecast(as_of="latest", recent=400)
            assert len(loaded[-1].times) <= max_rows
            async with service_factory() as get_uncached_forecast:
                assert forecast == await get_uncached_forecast(as_of="latest", recent=400)
            assert len(loaded[-1].times) > len(table.times)


async def test_observed_time_is_forecast_from_previous_step(table, service_factory):
    target_time = get_last_time(table) - 10 * STEP
    async with service_factory() as get_forecast:
        forecast, earlier = await get_forecast(at=target_time), await get_forecast(as_of=target_time - STEP)
    assert forecast.as_of == target_time - STEP
    assert forecast.rows == earlier.rows[::4]


async def test_coordinates_select_nearest_sensor_within_radius(table, service_factory):
    latitude, longitude = table.positions[1].tolist()
    northernmost = table.positions[table.positions[:, 0].argmax()].tolist()
    async with service_factory() as get_forecast:
        forecast = await get_forecast(latitude=latitude + 0.0009, longitude=longitude)
        with pytest.raises(CarpoolError, match=r"is 111\.\d\d km away, which is more than 2 km"):
            await get_forecast(latitude=northernmost[0] + 1, longitude=northernmost[1])
        assert (await get_forecast(latitude=northernmost[0] + 1, longitude=northernmost[1], within_km=200)).rows
    assert [(sensor.id, sensor.distance_km) for sensor in forecast.sensors] == [(table.sensor_ids[1], 0.1)]


async def test_coverage_is_fraction_of_test_readings_inside_interval(site, table, service_factory):
    study_store = site.list_study_stores()[0]
    test_from = to_seconds(study_store.load_grant()[1].spec.data.test_from, None)
    first_row = int(np.searchsorted(table.times, test_from))
    async with service_factory() as get_forecast:
        coverage = (await get_forecast()).coverage
        async with open_forecast_runtime(site, study_store, get_forecast.fork_server) as runtime:
            model = study_store.model_path.read_bytes()
            values = await runtime.trainer.forecast(model, table.times)
            low, high = await runtime.trainer.compute_interval(model, table.times, values)

    covered = [
        low[row - step - 1, sensor, step] <= target <= high[row - step - 1, sensor, step]
        for row in range(first_row, len(table.times))
        for sensor, target in enumerate(table.values[row])
        for step in range(4)
        if not np.isnan(target)
    ]
    assert (coverage.model.checked, coverage.model.share) == (len(covered), round(np.mean(covered), 3))
    assert coverage.usual.checked == len(covered) // 4


async def test_coverage_of_a_large_site_uses_a_sample_of_its_sensors(site, table, service_factory, monkeypatch):
    monkeypatch.setattr(scoring, "_MAX_COVERAGE_SENSORS", 2)
    study_store = site.list_study_stores()[0]
    async with service_factory() as get_forecast:
        coverage = (await get_forecast()).coverage
        async with open_forecast_runtime(site, study_store, get_forecast.fork_server) as runtime:
            model, origins, sensors = study_store.model_path.read_bytes(), table.times[-3:], np.array([0, 2])
            values = await runtime.trainer.forecast(model, origins)
            _, high = await runtime.trainer.compute_interval(model, origins, values)
            sampled_values = await runtime.trainer.forecast(model, origins, sensors=sensors)
            _, sampled_high = await runtime.trainer.compute_interval(model, origins, sampled_values, sensors)

    columns = scoring.sample_coverage_sensors(table, runtime.task.test_from)
    reading_count = np.count_nonzero(~np.isnan(table.values[table.times >= runtime.task.test_from][:, columns]))
    assert (len(columns), coverage.model.checked, coverage.usual.checked) == (2, 4 * reading_count, reading_count)
    width_ratios = (sampled_high - values[:, sensors]) / (high - values)[:, sensors]
    np.testing.assert_allclose(width_ratios, width_ratios.mean(), rtol=1e-3)  # only the site's factor differs


async def test_coverage_is_none_without_test_readings(site, service_factory):
    operations.erase_readings(
        site, ErasureFilter(start=site.list_study_stores()[0].load_grant()[1].spec.data.test_from)
    )
    async with service_factory() as get_forecast:
        forecast = await get_forecast(as_of="latest")
    assert (forecast.coverage.model, forecast.coverage.usual) == (None, None)
    assert len(forecast.rows) == 12


async def test_new_sensor_is_forecast_and_its_id_is_escaped_in_csv(site, table, service_factory):
    names = ("=1+1", "a;@SUM(A1)", 'b,"c"')
    operations.import_readings(site, "flow", replace(table, sensor_ids=names))
    async with service_factory() as get_forecast:
        forecast = await get_forecast(sensors=names, as_of="latest", at=get_last_time(table) + STEP)

    rows = list(csv.DictReader(io.StringIO(forecast.to_csv())))
    assert [row["sensor"] for row in rows] == ["'=1+1", "a;'@SUM(A1)", 'b,"c"']
    assert [(float(row["value"]), row["source"]) for row in rows] == [(row.value, "model") for row in forecast.rows]
    assert [sensor.id for sensor in list_sensors(site)] == [*table.sensor_ids, *names]


async def test_sensor_without_readings_in_window_is_omitted(site, table, service_factory):
    first_sensor = table.select_sensors([0])
    for weeks in range(8, 20, 2):
        operations.import_readings(site, "flow", replace(first_sensor, times=first_sensor.times + weeks * 7 * 86_400))
    async with service_factory() as get_forecast:
        forecast = await get_forecast()
        with pytest.raises(CarpoolError, match="has no reading from"):
            await get_forecast(sensors=table.sensor_ids[1:2])
    assert [sensor.id for sensor in forecast.sensors] == [table.sensor_ids[0]]
    assert forecast.notes[0].startswith("Left out 2 of the sensors")


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"sensors": ["nobody"]}, "no sensor 'nobody'"),
        ({"study": "another"}, "another"),
        ({"as_of": "1999-01-01"}, "no reading up to 1999-01-01"),
        ({"as_of": "2024-03-08 12:00", "at": "2024-03-07 12:00"}, "before --as-of"),
    ],
)
async def test_unsatisfiable_request_raises(service_factory, fields, expected_message):
    async with service_factory() as get_forecast:
        with pytest.raises(CarpoolError, match=expected_message):
            await get_forecast(**fields)


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"latitude": 45}, "both a latitude and a longitude"),
        ({"latitude": 91, "longitude": 0}, "latitude"),
        ({"latitude": float("nan"), "longitude": 0}, "latitude"),
        ({"latitude": 1, "longitude": 1, "sensors": ["a"]}, "not both"),
        ({"at": "tomorrow"}, "not a time"),
        ({"at": "latest"}, "not a time"),
        ({"as_of": "9999-12-31"}, "1900 to 2199"),
        ({"within_km": 0}, "within_km"),
    ],
)
def test_invalid_request_fields_are_rejected(fields, expected_message):
    with pytest.raises(CarpoolError, match=expected_message):
        ForecastRequest.from_user_input(**fields)
