"""`GET /v1/forecasts` on a real socket, with a real model."""

import csv
import io
import json
import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_core.common.time import to_datetime
from carpool_core.timeseries.storage.store import ErasureFilter
from carpool_datasite.api import forecast_cache
from carpool_datasite.api.query import parse_query
from carpool_datasite.api.tokens import TokenStore
from carpool_datasite.approval import decisions
from carpool_datasite.data import operations
from carpool_datasite.http_server.rate_limit import RateLimit
from carpool_datasite.http_server.requests import RejectionError
from carpool_datasite.inference.formats import serialize_forecast
from carpool_datasite.inference.ipc import request_forecast
from carpool_datasite.inference.request import ForecastRequest
from carpool_datasite.inference.service import ForecastService
from carpool_datasite.models.registry import get_registry_path
from tests.support.federation import edit_policy, read_log_entries

PATH = "/v1/forecasts"
LATEST = f"{PATH}?as_of=latest"


@pytest.fixture
def cache_probe(monkeypatch):
    """Freeze the cache's clock at `now`, and record the `requests` that reach the ForecastService."""
    probe, forecast = SimpleNamespace(now=1_800_000_030.0, requests=[]), ForecastService.forecast

    async def record_request(service, request, *arguments):
        probe.requests.append(request)
        return await forecast(service, request, *arguments)

    async def fill_cache(client, url=LATEST):
        """Repeat a request until the cache answers it. Any new audit entry invalidates a response."""
        for _ in range(10):
            request_count, response = len(probe.requests), await client.get(url)
            assert response.status_code == 200, response.text
            if len(probe.requests) == request_count:
                return response
        pytest.fail("the response was never cached")

    monkeypatch.setattr(ForecastService, "forecast", record_request)
    monkeypatch.setattr(forecast_cache, "time", SimpleNamespace(time=lambda: probe.now))
    probe.fill_cache = fill_cache
    return probe


async def test_formats_agree_with_the_command_and_each_other(site, open_api):
    table = site.store.load("flow")
    latitude, longitude = table.positions[1].tolist()
    async with open_api() as client:
        as_json, as_csv = await client.get(LATEST), await client.get(f"{LATEST}&format=csv")
        as_geojson = await client.get(LATEST, headers={"Accept": "application/geo+json"})
        nearest = await client.get(f"{LATEST}&lat={latitude}&lon={longitude}&within=0.5&study=trial")
        stale = await client.get(PATH, params={"sensor": table.sensor_ids[:2], "dataset": "flow"})
        expected = await request_forecast(site.root, ForecastRequest(as_of="latest"))

    assert as_json.json() == json.loads(expected.model_dump_json())
    assert (as_csv.text, as_csv.headers["content-type"]) == (expected.to_csv(), "text/csv; charset=utf-8")
    assert as_csv.text.startswith("sensor,time,value,low,high,unit,source,why,coverage,latitude,longitude\n")
    row, feature = list(csv.DictReader(io.StringIO(as_csv.text)))[4], as_geojson.json()["features"][4]
    assert (row["sensor"], float(row["latitude"]), float(row["longitude"])) == (
        table.sensor_ids[1],
        latitude,
        longitude,
    )
    assert (as_geojson.json()["type"], len(as_geojson.json()["features"])) == ("FeatureCollection", 12)
    assert as_geojson.text == expected.to_geojson()
    assert feature["geometry"] == {"type": "Point", "coordinates": [longitude, latitude]}
    assert feature["properties"].items() >= as_json.json()["rows"][4].items()
    assert nearest.json()["rows"] == as_json.json()["rows"][4:8]
    assert [repr(sensor) in stale.json()["notes"][0] for sensor in table.sensor_ids] == [True, True, False]

    sensors = tuple(sensor.replace(latitude=None, longitude=None) for sensor in expected.sensors)
    without_positions = expected.replace(sensors=sensors)
    assert json.loads(serialize_forecast(without_positions, "geojson"))["features"][0]["geometry"] is None
    assert serialize_forecast(without_positions, "csv").endswith(",,\n")


async def test_bad_requests_get_a_cause_and_a_remedy(site, open_api):
    async with open_api(max_query_bytes=200) as client:
        for url, status, cause in (
            (f"{LATEST}&sensor=nobody", 422, "no sensor 'nobody'"),
            (f"{PATH}?sensors=A", 422, "sensors: unknown key"),
            (f"{PATH}?recent=10", 422, "recent: unknown key"),  # a token cannot read readings
            (f"{PATH}?lat=1", 422, "both a latitude and a longitude"),
            (f"{PATH}?lat=nan&lon=1", 422, "latitude"),
            (f"{PATH}?at=noon", 422, "not a time"),
            (f"{PATH}?format=xml", 422, "format"),
            (f"{LATEST}&as_of=latest", 422, "repeated"),
            (f"{PATH}?sensor=%ff", 422, "UTF-8"),
            (f"{PATH}?sensor={'a' * 200}", 414, "over 200 bytes"),
            ("/v1/forecast", 404, "Not Found"),
        ):
            response = await client.get(url)
            assert (response.status_code, cause in response.json()["cause"]) == (status, True), response.text
            assert response.json()["remedy"]
        assert (await client.post(PATH)).status_code == 405
        site.policy_path.write_text("[data")
        response = await client.get(LATEST)
        assert (response.status_code, str(site.root) in response.text) == (503, False)


async def test_token_is_required_hashed_and_removable(site, open_api, cache_probe):
    async with open_api() as client:
        secret = client.headers["Authorization"].split()[1]
        await cache_probe.fill_cache(client)
        for header in ("", "Bearer wrong", f"Basic {secret}"):
            for url in (LATEST, "/metrics"):
                response = await client.get(url, headers={"Authorization": header})
                assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")
        TokenStore(site).remove_token("dashboard")
        assert (await client.get(LATEST)).status_code == 401
        TokenStore(site).add_token("dashboard")
        assert (await client.get(LATEST)).status_code == 401
        assert (await client.get("/healthz")).json() == {"status": "ok"}
        page, document = (await client.get("/docs")).text, (await client.get("/openapi.json")).json()

    assert not any(secret.encode() in path.read_bytes() for path in site.root.rglob("*") if path.is_file())
    assert ("<code>as_of</code>" in page, "6,000 requests a minute" in page) == (True, True)
    assert not re.search(r"<script|https?://", page)
    operation = document["paths"][PATH]["get"]
    assert {"sensor", "lat", "lon", "as_of", "format"} <= {parameter["name"] for parameter in operation["parameters"]}
    assert operation["responses"]["200"]["content"].keys() == {"application/json", "text/csv", "application/geo+json"}
    assert (
        set(re.findall(r"#/components/schemas/(\w+)", json.dumps(document))) <= document["components"]["schemas"].keys()
    )


async def test_cached_response_ends_with_each_change(site, open_api, cache_probe):
    table = site.store.load("flow")

    async def get_sensor_ids():
        return tuple(sensor["id"] for sensor in (await client.get(LATEST)).json()["sensors"])

    async with open_api() as client:
        await cache_probe.fill_cache(client)
        request_count, cache_probe.now = len(cache_probe.requests), cache_probe.now + 30  # the next minute
        await client.get(LATEST)
        assert len(cache_probe.requests) == request_count + 1

        await cache_probe.fill_cache(client)  # a takeover changes the registry with no audit entry
        request_count, registry_path = len(cache_probe.requests), get_registry_path(site)
        registry_path.write_bytes(registry_path.read_bytes() + b"\n")
        await client.get(LATEST)
        assert len(cache_probe.requests) == request_count + 1

        await cache_probe.fill_cache(client)  # a device's batch changes the store with no audit entry
        site.store.add_table("flow", replace(table, times=table.times[-1:] + 900, values=table.values[-1:]))
        assert (await client.get(LATEST)).json()["as_of"] == to_datetime(table.times[-1] + 900, None).isoformat()

        await cache_probe.fill_cache(client)
        operations.erase_readings(site, ErasureFilter(sensors=table.sensor_ids[:1]))
        assert await get_sensor_ids() == table.sensor_ids[1:]

        await cache_probe.fill_cache(client)
        policy = site.policy_path.read_text()
        site.policy_path.write_text(policy.replace('# sensors = ["a", "b"]', f'sensors = ["{table.sensor_ids[2]}"]'))
        assert await get_sensor_ids() == table.sensor_ids[2:]

        await cache_probe.fill_cache(client)
        edit_policy(site, "# until = 2030-12-31", "until = 2020-12-31")
        assert (await client.get(LATEST)).status_code == 403

        site.policy_path.write_text(policy)
        await cache_probe.fill_cache(client)
        await cache_probe.fill_cache(client, f"{LATEST}&study=trial")
        decisions.revoke_study(site, "trial")
        assert (await client.get(f"{LATEST}&study=trial")).status_code == 403
        response = await client.get(LATEST)
        assert (response.status_code, "revoked" in response.text) == (404, True), response.text


async def test_use_is_logged_once_and_counted(finished_study_directory, site, open_api):
    times = [to_datetime(time, None).isoformat() for time in site.store.load("flow").times[-3:]]
    async with open_api() as client:
        await client.get(LATEST)
        entry_count = len(read_log_entries(site))
        for as_of in times * 2 + ["latest"] * 3:
            assert (await client.get(PATH, params={"as_of": as_of})).status_code == 200
        assert len(read_log_entries(site)) <= entry_count + 1  # the read of the site's own accuracy monitor

    assert [entry["data"]["token"] for entry in read_log_entries(site, "api_use")] == ["dashboard"]
    assert [entry["data"] for entry in read_log_entries(site, "api_count")] == [{"token": "dashboard", "forecasts": 10}]
    assert verify_logs(finished_study_directory).findings == []


async def test_rate_limits_apply_to_each_token_and_to_unknown_tokens(site, open_api):
    limits = {"request_rate": RateLimit(1, 3), "uncached_rate": RateLimit(1, 1), "unknown_token_rate": RateLimit(1, 1)}
    async with open_api(**limits) as client:
        unknown = [await client.get(PATH, headers={"Authorization": "Bearer wrong"}) for _ in range(2)]
        known = [await client.get(url) for url in ("/metrics", LATEST, f"{PATH}?at=noon", f"{PATH}?at=noon")]
        other = await client.get("/metrics", headers={"Authorization": f"Bearer {TokenStore(site).add_token('other')}"})
    assert [response.status_code for response in (*unknown, *known, other)] == [401, 429, 200, 429, 422, 429, 200]
    assert 0 < int(known[-1].headers["Retry-After"]) <= 60


@pytest.mark.parametrize(
    ("query", "accept_header", "expected"),
    [
        (b"", "", "json"),
        (b"", "text/html,application/xml;q=0.9,*/*;q=0.8", "json"),
        (b"", "*/*, text/csv", "csv"),
        (b"", "Text/*", "csv"),
        (b"", "application/json;q=0.5, application/geo+json", "geojson"),
        (b"", "application/json;q=0, */*", "csv"),
        (b"format=csv", "application/xml", "csv"),
    ],
)
def test_format_is_negotiated(query, accept_header, expected):
    assert parse_query(query, accept_header)[1] == expected


def test_unavailable_format_is_refused():
    with pytest.raises(RejectionError) as error:
        parse_query(b"", "application/xml")
    assert error.value.response.status_code == 406


def test_unescaped_plus_sign_is_a_utc_offset():
    request, _ = parse_query(b"as_of=2026-03-01+08:30&at=2026-03-01T10:00:00+01:00", "")
    assert (request.as_of, request.at.utcoffset()) == (datetime(2026, 3, 1, 8, 30), timedelta(hours=1))
    assert request.at == datetime(2026, 3, 1, 9, tzinfo=UTC)
