"""Ingestion time of a 1,000-item batch, compared with a FastAPI endpoint that only commits it to SQLite.

Both run on uvicorn in this process, and alternately receive the same batches over persistent connections.
"""

import argparse
import asyncio
import http.client
import json
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import uvicorn
from fastapi import FastAPI, Request

from carpool_core.syft_adapter.enrollment import create_home
from carpool_datasite.home import SiteHome
from carpool_datasite.http_server.bind_address import BindAddress
from carpool_datasite.http_server.rate_limit import RateLimit
from carpool_datasite.ingestion import registry
from carpool_datasite.ingestion.limits import IngestionLimits
from carpool_datasite.ingestion.server import serve_ingestion
from carpool_policy.agreements import render_agreement

BATCH_SIZE = 1000
SENSOR_IDS = [f"S{number}" for number in range(50)]
VEHICLE_COUNT = 5
START_TIME = datetime.now(UTC).replace(minute=0, second=0, microsecond=0) - timedelta(days=300)


def build_readings_batch(batch_index: int) -> list[dict[str, object]]:
    """Return BATCH_SIZE readings at 5-minute intervals, continuing from the previous batch."""
    step_count = BATCH_SIZE // len(SENSOR_IDS)
    return [
        {"sensor": sensor, "time": (START_TIME + timedelta(minutes=5 * step)).isoformat(), "value": step % 97}
        for step in range(batch_index * step_count, (batch_index + 1) * step_count)
        for sensor in SENSOR_IDS
    ]


def build_points_batch(batch_index: int) -> list[dict[str, object]]:
    """Return GPS points 5 seconds apart at about 35 km/h. Batches rotate among vehicles on one route."""
    segment_index = batch_index // VEHICLE_COUNT
    coordinates = np.array([52, 7]) + np.cumsum(
        np.random.default_rng(segment_index).normal(0.0003, 0.0001, (BATCH_SIZE, 2)), axis=0
    )
    return [
        {
            "time": (START_TIME + timedelta(seconds=5 * (segment_index * BATCH_SIZE + index))).isoformat(),
            "latitude": latitude,
            "longitude": longitude,
            "speed_kmh": 35.0,
        }
        for index, (latitude, longitude) in enumerate(coordinates.round(6).tolist())
    ]


def build_baseline_app(path: Path) -> FastAPI:
    """Return an app that inserts each batch into the SQLite database at `path`, without validation."""
    app, database = FastAPI(), sqlite3.connect(path)
    database.executescript("CREATE TABLE readings (a, b, c); CREATE TABLE points (a, b, c, d)")

    @app.post("/v1/{kind}")
    async def commit_batch(kind: str, request: Request) -> dict[str, int]:
        rows = [tuple(item.values()) for item in (await request.json())[kind]]
        table = "readings VALUES (?, ?, ?)" if kind == "readings" else "points VALUES (?, ?, ?, ?)"
        with database:
            database.executemany(f"INSERT INTO {table}", rows)
        return {"new": len(rows)}

    return app


def compare_servers(
    urls: list[str],
    kind: str,
    build_batch: Callable[[int], list[dict[str, object]]],
    tokens: list[str],
    batch_count: int,
) -> None:
    """Post each batch to the baseline and carpool `urls`, and print the median wall and CPU times."""
    connections = [http.client.HTTPConnection(urlsplit(url).netloc) for url in urls]
    wall_times, cpu_times = [[], []], [[], []]
    for batch_index in range(batch_count):
        body = json.dumps({kind: build_batch(batch_index)}).encode()
        headers = {"Authorization": f"Bearer {tokens[batch_index % len(tokens)]}"}
        for server_index, connection in enumerate(connections):
            start_time, start_cpu = time.perf_counter(), time.process_time()
            connection.request("POST", f"/v1/{kind}", body, headers)
            response = json.load(connection.getresponse())
            wall_times[server_index].append(time.perf_counter() - start_time)
            cpu_times[server_index].append(time.process_time() - start_cpu)
            assert response.get("new") == BATCH_SIZE, response
    for name, times in (("wall", wall_times), ("CPU", cpu_times)):
        baseline_ms, carpool_ms = (1000 * statistics.median(samples) for samples in times)
        ratio = carpool_ms / baseline_ms
        print(f"{kind:<9}{name:<5} bare {baseline_ms:6.1f} ms   intake {carpool_ms:6.1f} ms   ratio {ratio:.2f}")


async def run_benchmark(directory: Path, batch_count: int) -> None:
    """Create a site in `directory`, start both servers, and compare them on readings and on GPS points."""
    site = SiteHome(create_home(directory / "home", "site", "owner").root)
    policy = render_agreement("city-consortium", "owner", {}).replace(b"# keep_days", b"keep_days")
    site.set_policy(policy, "an agreement")
    overrides = registry.DatasetOverrides("flow", None, 300, "Europe/Berlin")
    roadside_token = registry.add_roadside(site, "unit", "flow", dict.fromkeys(SENSOR_IDS), overrides)
    vehicle_tokens = [
        registry.add_vehicle(site, f"cab-{index}", "cabs", registry.DatasetOverrides())
        for index in range(VEHICLE_COUNT)
    ]

    address = BindAddress.parse("0")
    listener = address.listen()
    baseline = uvicorn.Server(uvicorn.Config(build_baseline_app(directory / "bare.sqlite"), log_level="error"))
    server_task = asyncio.create_task(baseline.serve([listener]))
    async with serve_ingestion(site, address, IngestionLimits(batch_rate=RateLimit(600, batch_count))) as url:
        urls = [address.format_url(listener.getsockname()[1]), url]
        await asyncio.to_thread(compare_servers, urls, "readings", build_readings_batch, [roadside_token], batch_count)
        await asyncio.to_thread(compare_servers, urls, "points", build_points_batch, vehicle_tokens, batch_count)
    baseline.should_exit = True
    await server_task


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    with tempfile.TemporaryDirectory() as temp_directory:
        asyncio.run(run_benchmark(Path(temp_directory), parser.parse_args().rounds))
