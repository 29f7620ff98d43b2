import asyncio
import json
import os
import re
import ssl
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import pytest

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_core.common.task_group import run_in_background
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.storage.store import ErasureFilter, ReadingStore
from carpool_core.transport.nats.admin import certificates
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_datasite import service
from carpool_datasite.data import operations
from carpool_datasite.http_server.bind_address import BindAddress
from carpool_datasite.http_server.rate_limit import RateLimit, RateLimiter
from carpool_datasite.ingestion import batch_ingestor, registry, server
from carpool_datasite.ingestion.limits import IngestionLimits
from carpool_datasite.ingestion.server import serve_ingestion
from tests.integration.ingestion.http_helpers import send_http_request
from tests.support.federation import edit_policy, read_log_entries, wait_until

START_TIME = datetime.now(UTC).replace(hour=8, minute=0, second=0, microsecond=0) - timedelta(days=1)
ZERO_COUNTS = {"new": 0, "repeated": 0, "conflicting": 0, "set_aside": 0, "expired": 0}


@pytest.fixture
def token(site):
    overrides = registry.DatasetOverrides("flow", None, 900, "Europe/Berlin")
    return registry.add_roadside(site, "unit-7", "flow", {"A12": (52, 7)}, overrides)


def build_batch(*steps, value=10, sensor="A12"):
    times = [(START_TIME + timedelta(minutes=15 * step)).isoformat() for step in steps]
    return {"readings": [{"sensor": sensor, "time": time, "value": value} for time in times]}


def load_stored_values(site, dataset="flow"):
    with ReadingStore(site.root / "readings.sqlite") as store:
        return store.load(dataset).values.ravel().tolist()


@asynccontextmanager
async def run_ingestion_server(site, address=None, **limits):
    """Run the ingestion server; yield a function that sends a request and has a `port` attribute."""
    async with serve_ingestion(site, address or BindAddress.parse("0"), IngestionLimits(**limits)) as url:

        async def send_request(token, body, path="/v1/readings", **options):
            return await asyncio.to_thread(send_http_request, url + path, token, body, **options)

        send_request.port = urlsplit(url).port
        yield send_request


async def test_late_repeated_and_out_of_order_batches_are_accepted(site, token):
    async with run_ingestion_server(site) as send_request:
        assert (await send_request(token, build_batch(3, 2, value=30))).json == ZERO_COUNTS | {"new": 2}
        assert load_stored_values(site) == [30, 30]
        assert (await send_request(token, build_batch(0, value=0))).json == ZERO_COUNTS | {"new": 1}
        assert (await send_request(token, build_batch(2, 3, value=30))).json == ZERO_COUNTS | {"repeated": 2}
        assert (await send_request(token, build_batch(2, value=31))).json == ZERO_COUNTS | {"conflicting": 1}
        for value in (-1, None):
            assert (await send_request(token, build_batch(5, value=value))).json == ZERO_COUNTS | {"set_aside": 1}
    assert load_stored_values(site) == [0, 30, 30]


async def test_points_aggregate_into_cell_and_erasure_recomputes_it(site):
    tokens = [registry.add_vehicle(site, f"cab-{index}", "cabs", registry.DatasetOverrides()) for index in range(4)]
    async with run_ingestion_server(site) as send_request:

        async def send_point(cab, speed):
            point = {"time": START_TIME.isoformat(), "latitude": 52.2, "longitude": 0.12, "speed_kmh": speed}
            return await send_request(tokens[cab], {"points": [point]}, "/v1/points")

        for cab, speed in enumerate((10, 20)):
            await send_point(cab, speed)
        assert load_stored_values(site, "cabs") == []
        await send_point(2, 30)
        await send_point(3, 60)
        assert (load_stored_values(site, "cabs"), load_stored_values(site, "cabs-vehicles")) == ([30], [4])

        operations.erase_readings(site, ErasureFilter(device="cab-3"))
        assert (await send_point(3, 60)).status == 401
        assert (await send_request(tokens[0], build_batch(0))).json["remedy"] == "POST to /v1/points"
    assert (load_stored_values(site, "cabs"), load_stored_values(site, "cabs-vehicles")) == ([20], [3])


async def test_unknown_and_removed_devices_get_401(site, token):
    async with run_ingestion_server(site) as send_request:
        assert (await send_request(token, build_batch(0))).status == 200
        registry.remove_device(site, "unit-7")
        responses = [await send_request(bearer, build_batch(1)) for bearer in (None, "carpool_guess", token)]
    assert [(response.status, response.headers["WWW-Authenticate"]) for response in responses] == [(401, "Bearer")] * 3
    assert responses[1].json == responses[2].json
    assert load_stored_values(site) == [10]


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ("{", "Invalid JSON"),
        (b"\xff\xfe", "Invalid JSON"),
        ('{"readings": ' + "[" * 100_000, "recursion limit"),
        ({"reading": []}, "reading"),
        (build_batch(0, value="12"), "readings.0.value"),
        (build_batch(0, value=True), "readings.0.value"),
        ({"readings": [build_batch(0)["readings"][0] | {"unit": "mph"}]}, "readings.0.unit: unknown key"),
        ({"readings": [{"sensor": "A12", "time": 20260301, "value": 1}]}, "readings.0.time"),
        ({"readings": [{"sensor": "A12", "time": "01/02/2026", "value": 1}]}, "readings.0.time"),
        ({"readings": build_batch(0)["readings"] + build_batch(0, sensor="B1")["readings"]}, "not registered for"),
        ({"readings": build_batch(0)["readings"] * 10_001}, "at most 10000"),
    ],
    ids=range(11),
)
async def test_invalid_batch_gets_422_with_cause_and_stores_nothing(site, token, body, expected_message):
    async with run_ingestion_server(site) as send_request:
        response = await send_request(token, body)
    assert (response.status, set(response.json)) == (422, {"cause", "remedy"})
    assert expected_message in response.json["cause"]
    assert load_stored_values(site) == []


async def test_out_of_range_times_and_values_are_dropped(site, token):
    times = ["0001-01-01T00:00:00", "9999-12-31T23:59:59-12:00", "1970-01-01T00:00:00Z"]
    readings = [{"sensor": "A12", "time": time, "value": 1} for time in times]
    readings += [build_batch(0, value=value)["readings"][0] for value in (float("nan"), float("inf"), 1e300)]
    async with run_ingestion_server(site) as send_request:
        assert (await send_request(token, {"readings": readings})).json == ZERO_COUNTS | {"set_aside": 6}


async def test_size_and_token_are_checked_before_body_is_read(site, token):
    async with run_ingestion_server(site, max_body_bytes=1000) as send_request:
        for bearer_token, status in ((token, b"413"), ("carpool_guess", b"401")):
            reader, writer = await asyncio.open_connection("127.0.0.1", send_request.port)
            headers = f"Host: a\r\nAuthorization: Bearer {bearer_token}\r\nContent-Length: {10**12}"
            writer.write(f"POST /v1/readings HTTP/1.1\r\n{headers}\r\n\r\n".encode())
            assert (await asyncio.wait_for(reader.readline(), 10)).split()[1] == status
            writer.close()
        assert (await send_request(token, iter([b" " * 600] * 2))).status == 413  # chunked, without Content-Length
        assert (await send_request(token, json.dumps(build_batch(0)).ljust(1000))).status == 200


async def test_rate_limits_apply_per_device_and_to_unknown_tokens(site, token):
    second_token = registry.add_roadside(site, "unit-8", "flow", {"A12": None}, registry.DatasetOverrides())
    async with run_ingestion_server(
        site, batch_rate=RateLimit(1, 2), unknown_token_rate=RateLimit(1, 3)
    ) as send_request:
        responses = [await send_request(token, build_batch(step)) for step in range(3)]
        assert [response.status for response in responses] == [200, 200, 429]
        assert 0 < int(responses[2].headers["Retry-After"]) <= 60
        assert (await send_request(second_token, build_batch(7))).status == 200
        assert [(await send_request(f"guess-{index}", "{")).status for index in range(4)] == [401, 401, 401, 429]
        assert (await send_request(second_token, build_batch(8))).status == 200
    assert len(load_stored_values(site)) == 4


def test_rate_limiter_refills_at_rate_up_to_burst():
    now = 1000.0
    limiter = RateLimiter(RateLimit(per_minute=30, burst=3), lambda: now)

    def count_allowed_requests():
        count = 0
        while not limiter.get_retry_delay("a"):
            limiter.record_request("a")
            count += 1
        return count

    assert (count_allowed_requests(), limiter.get_retry_delay("a"), limiter.get_retry_delay("b")) == (3, 2, 0)
    now += 4
    assert count_allowed_requests() == 2
    now += 3600
    assert count_allowed_requests() == 3


async def wait_for_close(reader):
    with suppress(ConnectionError):
        assert await asyncio.wait_for(reader.read(), 10) == b""


async def test_oldest_idle_connection_is_evicted_and_others_time_out(site, token):
    async with run_ingestion_server(site, timeout_seconds=2, max_connections=1) as send_request:
        first, second = [await asyncio.open_connection("127.0.0.1", send_request.port) for _ in range(2)]
        await wait_for_close(first[0])
        assert not second[0].at_eof()
        await wait_for_close(second[0])
        first[1].close()
        second[1].close()
        assert (await send_request(token, build_batch(0))).status == 200


async def test_request_in_progress_is_not_evicted(site, token):
    body = json.dumps(build_batch(0))
    headers = f"Host: a\r\nAuthorization: Bearer {token}\r\nExpect: 100-continue\r\nContent-Length: {len(body)}"
    async with run_ingestion_server(site, max_connections=1) as send_request:
        reader, writer = await asyncio.open_connection("127.0.0.1", send_request.port)
        writer.write(f"POST /v1/readings HTTP/1.1\r\n{headers}\r\n\r\n".encode())
        assert b"100 Continue" in await reader.readuntil(b"\r\n\r\n")
        excess_reader, excess_writer = await asyncio.open_connection("127.0.0.1", send_request.port)
        await wait_for_close(excess_reader)
        writer.write(body.encode())
        assert b"200 OK" in await reader.readline()
        writer.close()
        excess_writer.close()


async def test_intake_entries_do_not_depend_on_batches(site, token, monkeypatch):
    tokens = [registry.add_vehicle(site, f"cab-{index}", "cabs", registry.DatasetOverrides()) for index in range(2)]
    async with run_ingestion_server(site) as send_request:
        await wait_until(lambda: len(read_log_entries(site, "intake")) == 2)
        entries = read_log_entries(site)
        await send_request(token, build_batch(0))
        for vehicle_token in tokens:
            point = {"time": START_TIME.isoformat(), "latitude": 52.2, "longitude": 0.12}
            assert (await send_request(vehicle_token, {"points": [point]}, "/v1/points")).json["new"] == 1
    assert read_log_entries(site) == entries
    assert [entry["data"] | {"until": None} for entry in entries[-2:]] == [
        {"dataset": dataset, "until": None} for dataset in ("cabs", "flow")
    ]

    monkeypatch.setattr(batch_ingestor, "AUDIT_ENTRY_PERIOD", batch_ingestor.RENEWAL_INTERVAL)
    monkeypatch.setattr(server, "RENEWAL_INTERVAL", timedelta(milliseconds=10))
    async with run_ingestion_server(site):
        await wait_until(lambda: len(read_log_entries(site, "intake")) >= 6)
    registry.remove_device(site, "unit-7")
    assert [entry["kind"] for entry in read_log_entries(site)][-2:] == ["intake", "device_removing"]
    assert not re.search("unit-7|A12", site.log.path.read_text())
    assert not any(token.encode() in path.read_bytes() for path in site.root.rglob("*") if path.is_file())
    assert verify_logs(site.root).findings == []


def test_first_batch_of_new_dataset_is_logged_before_it_is_stored(site, token):
    batch_ingestor.BatchIngestor(site).ingest_readings(token, [])
    assert [entry["data"]["dataset"] for entry in read_log_entries(site, "intake")] == ["flow"]


async def test_unwritable_audit_log_blocks_batches_and_registry_changes(site, token):
    async with run_ingestion_server(site) as send_request:
        await send_request(token, build_batch(0))
        moved_log_path = site.log.path.rename(site.root / "moved.log")
        response = await send_request(token, build_batch(1))
        for change in (
            lambda: registry.remove_device(site, "unit-7"),
            lambda: registry.add_vehicle(site, "cab", "cabs", registry.DatasetOverrides()),
        ):
            with pytest.raises(CarpoolError, match="audit log"):
                change()
        assert (response.status, load_stored_values(site)) == (503, [10])
        assert str(site.root) not in response.text
        assert [device.status for device in registry.list_devices(site)] == ["active"]

        moved_log_path.rename(site.log.path)
        assert (await send_request(token, build_batch(1))).json["new"] == 1


async def test_corrupt_store_returns_503(site, token):
    async with run_ingestion_server(site) as send_request:
        with (site.root / "readings.sqlite").open("r+b") as file:
            file.write(bytes(4096))
        assert (await send_request(token, build_batch(0))).status == 503


async def test_readings_older_than_retention_are_not_stored(site, token):
    async with run_ingestion_server(site) as send_request:
        edit_policy(site, "# keep_days = 730", "keep_days = 3")
        assert (await send_request(token, build_batch(0, -96 * 5))).json == ZERO_COUNTS | {"new": 1, "expired": 1}
    assert load_stored_values(site) == [10]


async def test_api_docs_are_self_contained(site):
    async with run_ingestion_server(site) as send_request:
        page, openapi, not_found = [
            await send_request(None, None, path, method="GET") for path in ("/docs", "/openapi.json", "/")
        ]
    assert all(text in page.text for text in ("/v1/readings", "speed_kmh", "2,000,000 bytes", "set_aside"))
    assert "//" not in page.text
    assert set(openapi.json["paths"]) == {"/v1/readings", "/v1/points"}
    assert set(re.findall(r'"\$ref":"([^"]+)"', openapi.text)) == {
        f"#/components/schemas/{name}" for name in openapi.json["components"]["schemas"]
    }
    assert (not_found.status, set(not_found.json)) == (404, {"cause", "remedy"})


async def test_openapi_document_keeps_released_names(site):
    async with run_ingestion_server(site) as send_request:
        openapi = (await send_request(None, None, "/openapi.json", method="GET")).json
    names = {}
    for path, methods in openapi["paths"].items():
        body_schema = methods["post"]["requestBody"]["content"]["application/json"]["schema"]
        (batch_schema,) = body_schema["properties"].values()
        names[path] = methods["post"]["operationId"], body_schema["title"], batch_schema["items"]["title"]
    assert names == {
        "/v1/readings": ("readings_v1_readings_post", "Readings", "SentReading"),
        "/v1/points": ("points_v1_points_post", "Points", "SentPoint"),
    }
    titles = {name: schema["title"] for name, schema in openapi["components"]["schemas"].items()}
    assert titles == {"Problem": "Problem", "Tally": "Tally"}
    assert openapi["info"]["title"] == "carpool device intake"


async def test_server_uses_tls_and_rejects_mismatched_key(site, token, tmp_path):
    authority = certificates.create_authority()
    issued = certificates.issue_certificate(authority, ["127.0.0.1"], datetime.now(UTC) + timedelta(days=1))
    (certificate_path := tmp_path / "cert.pem").write_bytes(issued.certificate)
    (key_path := tmp_path / "key.pem").write_bytes(issued.key)
    client_context = ssl.create_default_context(cadata=authority.certificate.decode())
    async with run_ingestion_server(site, BindAddress.parse("0", certificate_path, key_path)) as send_request:
        assert (await send_request(token, build_batch(0), tls=client_context)).status == 200
        with pytest.raises(ConnectionError):
            await send_request(token, build_batch(1))
        with pytest.raises(CarpoolError, match="already in use"):
            BindAddress.parse(str(send_request.port)).listen()
    assert load_stored_values(site) == [10]

    assert BindAddress.parse("0.0.0.0:8470", certificate_path, key_path).format_url(8470) == "https://0.0.0.0:8470"
    key_path.write_bytes(authority.key)
    with pytest.raises(CarpoolError, match="not a certificate and its key"):
        BindAddress.parse("0", certificate_path, key_path)


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("8470", "http://127.0.0.1:8470"),
        ("localhost:8470", "http://127.0.0.1:8470"),
        ("[::1]:8470", "http://[::1]:8470"),
        ("0.0.0.0:8470", "needs TLS"),
        ("[::]:8470", "needs TLS"),
        ("70000", "cannot listen"),
        ("localhost", "cannot listen"),
    ],
)
def test_tls_is_required_except_on_loopback(address, expected):
    try:
        actual = BindAddress.parse(address).format_url(8470)
    except CarpoolError as error:
        actual = str(error)
    assert expected in actual


async def test_batches_are_accepted_while_relay_is_unreachable(site, token, fork_server_fd, monkeypatch):
    monkeypatch.setattr(service, "connect_home", lambda *_: asyncio.Event().wait())
    fork_server, url = ForkServerClient.attach(os.dup(fork_server_fd)), asyncio.Future()
    async with run_in_background(
        service.run_site_service(
            site, fork_server, ingestion_address=BindAddress.parse("0"), on_listening=url.set_result
        )
    ):
        response = await asyncio.to_thread(send_http_request, f"{await url}/v1/readings", token, build_batch(0))
    await fork_server.close()
    assert response.json["new"] == 1
