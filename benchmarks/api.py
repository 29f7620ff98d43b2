"""Time of a repeated `GET /v1/forecasts`, relative to a bare FastAPI endpoint that returns the same bytes.

Each server is a process with uvicorn, uvloop and h11 on loopback. One client alternates between them over
persistent connections, and reads each body whole. The site is a `carpool demo` site with more sensors.
"""

import argparse
import http.client
import multiprocessing
import re
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

from tests.support.commands import CLI_PATH

FORMATS = ("json", "csv", "geojson")


def serve_bare_endpoint(listener: socket.socket, body: bytes) -> None:
    """Answer `GET /v1/forecasts` on `listener` with `body`, and check nothing."""
    import uvicorn
    from fastapi import FastAPI, Response

    app = FastAPI()

    @app.get("/v1/forecasts")
    async def get_forecasts() -> Response:
        return Response(body)

    config = uvicorn.Config(app, loop="uvloop", http="h11", log_level="error", timeout_keep_alive=600)
    uvicorn.Server(config).run(sockets=[listener])


def time_request(connection: http.client.HTTPConnection, path: str, token: str) -> tuple[float, bytes]:
    """Return the seconds until the whole body has arrived, and the body."""
    start_time = time.perf_counter()
    connection.request("GET", path, headers={"Authorization": f"Bearer {token}"})
    response = connection.getresponse()
    body = response.read()
    assert response.status == 200, body
    return time.perf_counter() - start_time, body


def wait_until_idle(server: psutil.Process) -> None:
    """Return once `server` and its workers use under 5% of a core: a site scores its model after it starts."""

    def get_cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:4]) for process in (server, *server.children(recursive=True)))

    while True:
        with suppress(psutil.NoSuchProcess):  # a worker exited
            start_cpu = get_cpu_seconds()
            time.sleep(2)
            if abs(get_cpu_seconds() - start_cpu) < 0.1:
                return


def measure_format(server: psutil.Process, port: int, token: str, output_format: str, repeat_count: int) -> None:
    """Print the median time of a request to the site `server` at `port`, and to a bare endpoint."""
    path = f"/v1/forecasts?as_of=latest&format={output_format}"
    with (
        closing(http.client.HTTPConnection("127.0.0.1", port)) as site_connection,
        socket.create_server(("127.0.0.1", 0)) as listener,
        closing(http.client.HTTPConnection(*listener.getsockname())) as bare_connection,
    ):
        first_seconds, body = time_request(site_connection, path, token)
        wait_until_idle(server)
        site_connection.close()  # it has been idle past the keep-alive timeout, and reopens on use
        bare_process = multiprocessing.get_context("spawn").Process(target=serve_bare_endpoint, args=(listener, body))
        bare_process.start()
        try:
            connections = site_connection, bare_connection
            for connection in connections[::-1] * 3:
                assert time_request(connection, path, token)[1] == body
            processes = server, psutil.Process(bare_process.pid), psutil.Process()
            start_cpu = [sum(process.cpu_times()[:2]) for process in processes]
            samples = [[time_request(item, path, token)[0] for item in connections] for _ in range(repeat_count)]
            site_cpu, bare_cpu, client_cpu = (
                1000 * (sum(process.cpu_times()[:2]) - start) / repeat_count
                for process, start in zip(processes, start_cpu, strict=True)
            )
        finally:
            bare_process.kill()
    site_cpu, bare_cpu = site_cpu + client_cpu / 2, bare_cpu + client_cpu / 2
    site_ms, bare_ms = (1000 * statistics.median(seconds) for seconds in zip(*samples, strict=True))
    print(
        f"  {output_format:<8}{len(body) / 1e6:5.2f} MB  repeated {site_ms:5.2f} ms  bare {bare_ms:5.2f} ms  "
        f"{site_ms / bare_ms:4.2f} x   first {first_seconds:5.2f} s   "
        f"CPU with the client's {site_cpu:5.2f} ms  bare {bare_cpu:5.2f} ms  {site_cpu / bare_cpu:4.2f} x"
    )


def measure_site(source: Path, directory: Path, sensor_count: int, repeat_count: int) -> None:
    """Serve a copy of the home `source` with `sensor_count` sensors, and measure each format."""
    # Imported here so that the bare endpoint's process does not load them.
    from benchmarks.forecast import populate_site
    from carpool_datasite.api.tokens import TokenStore
    from carpool_datasite.home import SiteHome
    from tests.integration.ingestion.http_helpers import join_private_relay

    site = SiteHome(shutil.copytree(source, directory / "home"))
    join_private_relay(site)
    populate_site(site, sensor_count, from_devices=False, withheld_count=0)
    tokens = {name: TokenStore(site).add_token(name) for name in FORMATS}  # each has its own rate limit
    command = [CLI_PATH, "site", "serve", "--api", "0", "--home", site.root]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = int(re.search(r"http://[\d.]+:(\d+)", process.stderr.readline())[1])
            print(f"{sensor_count:,} sensors, median of {repeat_count} requests")
            for output_format, token in tokens.items():
                measure_format(psutil.Process(process.pid), port, token, output_format, repeat_count)
        finally:
            process.terminate()


if __name__ == "__main__":
    from carpool import demo

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("home", type=Path, nargs="?", help="a site with a model of its dataset `flow`, to save time")
    parser.add_argument("--sensors", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=300)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as demo_directory, tempfile.TemporaryDirectory() as temp_directory:
        home = options.home or demo(demo_directory).out / "sites" / "north-roads"
        measure_site(home, Path(temp_directory), options.sensors, options.repeats)
