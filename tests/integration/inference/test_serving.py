import asyncio
import json
import shutil
import socket
import stat
import subprocess
import sys
from contextlib import contextmanager
from datetime import timedelta

import psutil
import pytest

import carpool as api
from carpool_core.common.time import to_datetime
from carpool_core.errors import CarpoolError
from carpool_core.identity.home import HomeLockedError
from carpool_datasite.home import SiteHome
from carpool_datasite.inference.ipc import SOCKET_NAME, request_forecast
from carpool_datasite.inference.request import ForecastRequest
from carpool_datasite.service import run_site_service
from tests.integration.ingestion.http_helpers import join_private_relay, send_http_request, serve_site
from tests.support.commands import CLI_PATH, run_cli, run_cli_expecting_error

LATEST_REQUEST = ForecastRequest(as_of="latest")


@contextmanager
def run_site_serve(site, *options):
    """Run `carpool site serve`; yield the process and the first line of its stderr."""
    join_private_relay(site)
    command = [CLI_PATH, "site", "serve", "--home", site.root, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stderr.readline()
        finally:
            process.terminate()
            assert process.wait(30) == 0


def test_new_reading_is_used_by_forecast_command_without_restart(site, table):
    sensor, new_time = table.sensor_ids[0], to_datetime(table.times[-1], None) + timedelta(minutes=15)
    arguments = ("site", "forecast", "--sensor", sensor, "--as-of", "latest")
    with run_site_serve(site, "--intake", "0") as (process, line):
        url = line.split()[4].rstrip(";")
        process.stderr.readline()
        before = json.loads(run_cli(*arguments, "--json", home=site.root).stdout)
        token = run_cli("site", "device", "add", "unit", "--sensor", sensor, home=site.root).stdout.strip()
        reading = {"sensor": sensor, "time": new_time.isoformat(), "value": 400}
        assert send_http_request(f"{url}/v1/readings", token, {"readings": [reading]}).json["new"] == 1
        after = api.forecast(site.root, sensor, as_of="latest", recent=1)
        output = run_cli(*arguments, home=site.root).stdout

        script = (
            "import sys, carpool_cli.main\ntry: carpool_cli.main.main()\nfinally: print(*sys.modules, file=sys.stderr)"
        )
        csv_run = subprocess.run(
            [sys.executable, "-c", script, *arguments, "--csv", "--home", site.root], capture_output=True, text=True
        )
        run_cli("site", "revoke", "trial", home=site.root)
        assert "revoked" in run_cli_expecting_error(*arguments, home=site.root)

    assert before["rows"][0]["time"] == new_time.isoformat()
    assert after.sensors[0].recent == ((new_time, 400),)
    assert (after.rows[0].time, after.rows[0].source) == (new_time + timedelta(minutes=15), "model")
    assert f"{after.rows[0].value:.1f}" in output
    assert f"held {after.coverage.model.share:.1%}" in output
    assert csv_run.stdout == after.to_csv()
    assert not {"torch", "syft", "numpy", "pandas", "fastapi"} & set(csv_run.stderr.split())
    assert not (site.root / SOCKET_NAME).exists()


def test_forecast_works_without_server_despite_stale_socket(site, table, monkeypatch):
    monkeypatch.chdir(site.root)
    with socket.socket(socket.AF_UNIX) as stale_socket:
        stale_socket.bind(SOCKET_NAME)
    forecast = api.forecast(".", as_of="latest")
    assert [(row.sensor, row.source) for row in forecast.rows[::4]] == [
        (sensor_id, "model") for sensor_id in table.sensor_ids
    ]


async def test_socket_is_owner_only_supports_long_paths_and_opens_no_port(site, tmp_path, fork_server_fd):
    site = SiteHome(shutil.copytree(site.root, tmp_path / ("long" * 50) / "home"))
    async with serve_site(site, fork_server_fd) as fork_server:
        assert stat.S_IMODE((site.root / SOCKET_NAME).stat().st_mode) == 0o600
        assert len((await request_forecast(site.root, LATEST_REQUEST)).rows) == 12
        assert not [
            connection for connection in psutil.Process().net_connections("inet") if connection.status == "LISTEN"
        ]
        with pytest.raises(CarpoolError, match="no sensor 'nobody'"):
            await request_forecast(site.root, ForecastRequest(sensors=("nobody",)))

        with pytest.raises(HomeLockedError):
            await run_site_service(SiteHome(site.root), fork_server)
        assert len(await asyncio.gather(*(request_forecast(site.root, LATEST_REQUEST) for _ in range(8)))) == 8
    assert not (site.root / SOCKET_NAME).exists()
    assert await request_forecast(site.root, LATEST_REQUEST) is None


async def test_version_mismatch_is_reported_and_server_keeps_running(site, fork_server_fd):
    async with serve_site(site, fork_server_fd):
        with pytest.raises(CarpoolError, match="same release"), pytest.warns(UserWarning, match="serializ"):
            await request_forecast(site.root, LATEST_REQUEST.replace(version="2", recent="many"))
        assert await request_forecast(site.root, LATEST_REQUEST)


def test_forecast_command_reports_usage_errors(site, federation):
    assert "No study has left a model" in run_cli_expecting_error("site", "forecast", home=federation.sites[0].root)
    assert "--csv and --json" in run_cli_expecting_error("site", "forecast", "--csv", "--json", home=site.root)
    assert "not a carpool home" in run_cli_expecting_error("site", "forecast", home=site.root / "cards")
