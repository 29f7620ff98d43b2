"""`carpool status`, `site token` and `/metrics`, as an owner uses them."""

import json
import logging
import re
import signal
import sqlite3
import sys
from contextlib import closing
from datetime import UTC, datetime, timedelta

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from carpool_cli.runtime import SingleLineFormatter
from carpool_core.errors import CarpoolError
from carpool_core.identity.home import PartyHome
from carpool_datasite.api.tokens import TokenStore
from carpool_datasite.monitoring.heartbeat import HEARTBEAT_FILE, Heartbeat
from carpool_datasite.monitoring.status import collect_status
from tests.integration.ingestion.http_helpers import join_private_relay
from tests.integration.ingestion.test_serve_command import create_certificate, run_serve_command
from tests.support.commands import run_cli, run_cli_expecting_error


def test_serving_site_reports_status_and_metrics_over_tls(site, tmp_path):
    (certificate, tls_context), sensor_ids = create_certificate(), site.store.get_sensor_ids("flow")
    (cert_path := tmp_path / "both.pem").write_bytes(certificate.key + certificate.certificate)
    token = json.loads(run_cli("site", "token", "add", "prometheus", "--json", home=site.root).stdout)["token"]
    with run_serve_command(site, signal.SIGTERM, "--api", "0", "--tls-cert", cert_path) as read_stderr:
        url, headers = re.search(r"https://127\.0\.0\.1:\d+", read_stderr())[0], {"Authorization": f"Bearer {token}"}
        with httpx.Client(base_url=url, headers=headers, verify=tls_context, timeout=120, trust_env=False) as client:
            geojson = client.get("/v1/forecasts?as_of=latest&format=geojson").json()
            metrics_text = client.get("/metrics").text
        command = run_cli("site", "forecast", "--as-of", "latest", "--geojson", home=site.root)
        text = run_cli("status", home=site.root).stdout

        process = psutil.Process(Heartbeat.load(site.root / HEARTBEAT_FILE).pid)
        assert process.ppid() == psutil.Process().pid
        process.suspend()
        try:
            status = json.loads(run_cli("status", "--json", home=site.root).stdout)
        finally:
            process.resume()

    assert json.loads(command.stdout) == geojson
    assert re.search(r"serving since.*connected.*api: valid until.*flow: latest reading.*flow: trial", text, re.S)
    assert (status["serving"], status["relay"]["state"], status["studies"]) == (True, "connected", {"finished": 1})
    assert any("The api certificate expires" in warning for warning in status["warnings"])
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(metrics_text)
        for sample in family.samples
    }
    expiry = datetime.fromisoformat(status["certificates"]["api"])
    assert timedelta(hours=23) < expiry - datetime.now(UTC) < timedelta(days=1)
    assert samples["carpool_certificate_expiry_timestamp_seconds", "api"] == expiry.timestamp()
    latest = datetime(1970, 1, 1) + timedelta(seconds=site.store.get_time_range("flow").end)
    assert samples["carpool_data_age_seconds", "flow"] == pytest.approx(
        (datetime.now() - latest).total_seconds(), abs=600
    )
    assert samples["carpool_model_info", "flow", geojson["digest"], "trial"] == 1
    assert samples["carpool_relay_connected",] == samples["carpool_forecast_responses_total", "200"] == 1
    assert not any(sensor in output for sensor in sensor_ids for output in (metrics_text, text, json.dumps(status)))
    assert not (site.root / HEARTBEAT_FILE).exists()


async def test_status_needs_no_lock_and_reports_a_busy_store(site):
    join_private_relay(site)
    with site.lock_decisions():
        idle = await collect_status(site)
        with closing(sqlite3.connect(site.root / "readings.sqlite", autocommit=True)) as db:
            db.execute("BEGIN EXCLUSIVE")
            busy = await collect_status(site)
    assert (idle.serving, idle.relay.state, idle.warnings) == (False, "reachable", [])
    assert [(model.dataset, model.study) for model in idle.models] == [("flow", "trial")]
    assert (busy.datasets, busy.models, "store is busy" in busy.warnings[0]) == (None, None, True)


async def test_status_distinguishes_a_crash_from_an_unresponsive_process(site):
    join_private_relay(site)
    past = datetime.now(UTC) - timedelta(minutes=5)
    heartbeat = Heartbeat(
        time=past, pid=7, started=past, is_relay_connected=False, certificate_expiries={"relay": past}
    )
    heartbeat.save(site.root / HEARTBEAT_FILE)
    crashed = await collect_status(site)
    with site.wakeup_pipe.listen():
        unresponsive = await collect_status(site)
    assert (crashed.serving, crashed.pid, crashed.warnings) == (False, None, [])
    assert (unresponsive.serving, unresponsive.responsive, unresponsive.relay.state) == (True, False, "disconnected")
    assert re.search("stopped reporting.*relay is down.*relay certificate expired", " ".join(unresponsive.warnings))


async def test_status_of_other_roles(finished_study_directory, tmp_path):
    run_cli("init", "auditor", "ada", home=tmp_path / "auditor")
    assert "none joined" in run_cli("status", home=tmp_path / "auditor").stdout
    join_private_relay(home := PartyHome(finished_study_directory / "orchestrator"))
    (finished_study_directory / "relay").rename(tmp_path / "unmounted")
    status = await collect_status(home)
    assert (status.role, status.serving, status.relay.state) == ("orchestrator", False, "unreachable")
    assert "relay directory is missing" in status.warnings[0]


def test_token_commands(site):
    secret = run_cli("site", "token", "add", "maps", home=site.root).stdout.strip()
    tokens = TokenStore(site)
    assert tokens.find_token(secret).name == "maps"
    [listed] = json.loads(run_cli("site", "token", "list", "--json", home=site.root).stdout)
    assert (listed["name"], listed.keys()) == ("maps", {"name", "created"})
    for name, message in (("MAPS", "already a token"), ("a b", "cannot name a token")):
        with pytest.raises(CarpoolError, match=message):
            tokens.add_token(name)
    run_cli("site", "token", "remove", "maps", home=site.root)
    assert tokens.find_token(secret) is None
    assert "no token called 'maps'" in run_cli_expecting_error("site", "token", "remove", "maps", home=site.root)


def test_api_beyond_loopback_needs_tls(site):
    join_private_relay(site)
    assert "--api needs TLS" in run_cli_expecting_error("site", "serve", "--api", "0.0.0.0:0", home=site.root)


def test_exception_is_logged_as_one_line():
    try:
        raise ValueError("first\nsecond")
    except ValueError:
        record = logging.makeLogRecord({"msg": "Failed", "exc_info": sys.exc_info()})
    line = SingleLineFormatter().format(record)
    assert re.fullmatch(r"[-\d]+ [:\d]+ Failed: ValueError: first<U\+000A>second \(test_monitoring.py:\d+\)", line)


async def test_rounds_are_logged(federation, caplog):
    caplog.set_level(logging.INFO, "carpool_datasite")
    async with federation.serve():
        await federation.run_study(await federation.submit_and_approve())
    assert any(re.fullmatch(r"trial \(\w+\): round 1 of \d+, with \d sites", line) for line in caplog.messages)
    assert any(re.fullmatch(r"trial \(\w+\) is closed", line) for line in caplog.messages)
