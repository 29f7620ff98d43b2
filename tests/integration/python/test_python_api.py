import asyncio
import inspect
import signal
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import pytest

import carpool
from carpool import results
from carpool.event_loop import run_sync
from carpool.site.server import SiteServer
from carpool_core.identity.party_certificate import read_card
from carpool_core.study.bundle import Study, compute_sha256
from carpool_datasite.approval.decisions import receive_request
from carpool_datasite.home import SiteHome
from carpool_orchestrator.authoring.drafts import StudyDraft
from carpool_orchestrator.status import SiteStatus

TIMES = pd.date_range("2026-03-02", periods=96, freq="15min", tz="Europe/Berlin", name="timestamp")
READINGS = pd.DataFrame(np.random.default_rng(0).poisson(50, (96, 2)), TIMES, ["A1", "A2"])


@pytest.fixture
def site(tmp_path):
    return carpool.Site.create(tmp_path / "site", "alder")


def test_reference_page_names_every_public_function_and_method():
    page = (Path(__file__).parents[3] / "docs" / "python.md").read_text()
    classes = (carpool.Site, carpool.Orchestrator, carpool.Auditor, SiteServer)
    names = {name for cls in classes for name, _ in inspect.getmembers(cls) if not name.startswith("_")}
    missing = [name for name in {*names, *carpool.__all__} if f"`{name}`" not in page and f"`{name}(" not in page]
    assert not missing


def test_imports_are_lazy_and_exclude_fastapi():
    code = """
import sys, carpool
assert not {"pandas", "numpy", "pydantic"} & sys.modules.keys()
for name in carpool.__all__:
    getattr(carpool, name)
assert not {"fastapi", "torch", "syft"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


async def test_interrupt_inside_an_event_loop_waits_for_cleanup():
    events = []

    async def wait_forever():
        try:
            await asyncio.sleep(0.1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.05)
            events.append("cleaned up")

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # as a kernel does during a cell
    try:
        with pytest.raises(KeyboardInterrupt):
            run_sync(wait_forever())
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert events == ["cleaned up"]


def test_frame_and_file_store_the_same_readings(site, tmp_path):
    assert site.list_datasets().empty and "digest" in site.list_requests()
    assert site.add_data(READINGS, measure="flow").counts.new_count == 192
    READINGS.to_csv(path := tmp_path / "flow.csv")
    assert site.add_data(path, measure="flow", timezone="Europe/Berlin").counts.unchanged_count == 192
    assert site.list_datasets()[["name", "readings"]].to_numpy().tolist() == [["flow", 192]]


def test_losing_readings_needs_confirmation(site):
    site.add_data(READINGS, measure="flow")
    with pytest.raises(carpool.CarpoolError, match=r"192 readings changed.*confirm=True"):
        site.add_data(READINGS + 1, measure="flow", replace=True)
    with pytest.raises(carpool.CarpoolError, match=r"96 readings of 1 sensor.*confirm=True"):
        site.erase_data(sensor="A1")
    with pytest.raises(carpool.CarpoolError, match="`sensor` is empty"):
        site.erase_data(dataset="flow", sensor=[], confirm=True)
    assert site.add_data(READINGS, measure="flow").counts.unchanged_count == 192
    assert site.erase_data(sensor="A1", before=TIMES[4], confirm=True).reading_count == 4


def test_points_and_devices(site):
    points = [(f"cab-{index}", time, 51.96, 7.63, 30) for index in range(3) for time in TIMES[:4]]
    frame = pd.DataFrame(points, columns=["vehicle", "timestamp", "latitude", "longitude", "speed"])
    assert site.add_points(frame, "cabs", unit="km/h").summary.startswith("Added 12 points")
    assert site.add_device("cab-9", fleet="cabs")
    site.remove_device("cab-9")
    assert site.list_devices().set_index("name").loc["cab-9", "status"] == "removed"


def test_serving_answers_the_api_and_releases_the_home(site, tmp_path):
    (tmp_path / "relay").mkdir()
    site.join_relay(tmp_path / "relay")
    headers = {"Authorization": f"Bearer {site.add_token('dashboard')}"}
    assert list(site.list_tokens()["name"]) == ["dashboard"]
    with site.serve(api=0) as server:
        assert site.get_home_status().serving
        assert httpx.get(f"{server.api_url}/metrics", headers=headers, trust_env=False).status_code == 200
        site.remove_token("dashboard")
        assert httpx.get(f"{server.api_url}/metrics", headers=headers, trust_env=False).status_code == 401
        with pytest.raises(carpool.CarpoolError):
            site.serve()
    assert not server.is_running and not site.get_home_status().serving


def test_denial_is_logged_and_an_edited_export_fails(site, tmp_path):
    hub = carpool.Orchestrator.create(tmp_path / "hub", "hub")
    site.trust_cards(hub.card_path)
    site.set_policy("strict")
    assert any(line.startswith("terms") for line in site.describe_policy().notes)
    draft = StudyDraft.from_directory(hub.create_study(tmp_path / "trial", rounds=7, wait=0))
    assert draft.spec.training.rounds == 7
    study = Study(draft.code_file, draft.spec_file, compute_sha256(b""))
    receive_request(SiteHome(site.home), read_card(hub.card_path).id, study.digest, study.files)
    site.deny_request(site.list_requests()["digest"].item(), "Ask in May")
    assert "Ask in May" in site.list_log_entries(kind="denied")["what"].item()

    site.export_log(export := tmp_path / "export")
    assert carpool.verify_logs(export, partial=True)
    log_path = next(export.rglob("audit.jsonl"))
    log_path.write_bytes(log_path.read_bytes().replace(b"Ask in May", b"Ask in Jun"))
    verification = carpool.verify_logs(export, partial=True)
    assert not verification and "Not verified" in verification._repr_html_()


def test_other_parties_text_is_escaped():
    denial = SiteStatus("alder", "denied", "<script>alert(1)</script>\u202e", "")
    html = results.Status("0" * 64, "trial", "submitted", 0, 1, None, 0, [], {}, [denial], {})._repr_html_()
    assert "&lt;script&gt;" in html and "<script>" not in html and "\u202e" not in html


def test_simulate_reads_frames(tmp_path):
    positions = pd.DataFrame({"sensor_id": ["A1", "A2"], "latitude": [51.9, 52.0], "longitude": [7.6, 7.7]})
    with pytest.raises(carpool.CarpoolError, match=r"sensors with readings \(2\)"):
        carpool.simulate(READINGS, sensors=positions, measure="flow", sites=3, out=tmp_path / "run")
