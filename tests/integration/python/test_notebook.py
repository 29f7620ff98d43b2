"""Runs the example notebook once in a real kernel, and uses the homes that it leaves for the remaining methods."""

from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
from nbclient import NotebookClient

import carpool

NOTEBOOK_PATH = Path(__file__).parents[3] / "examples" / "mock_to_model.ipynb"

# No site has approved yet, so the study waits until the signal that a kernel interrupt sends.
INTERRUPT_CELL = """
import signal, threading

def interrupt_once(progress, calls=[]):
    if not calls and progress.doing != "starting":
        calls.append(signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))

try:
    hub.run_study(digest, watch=interrupt_once)
except KeyboardInterrupt:
    print("interrupted", hub.get_status(digest, wait=0).state, hub.get_home_status().serving)
"""


def run_notebook(directory):
    notebook = nbformat.read(NOTEBOOK_PATH, 4)
    index = next(index for index, cell in enumerate(notebook.cells) if "approve_request" in cell.source)
    notebook.cells.insert(index, nbformat.v4.new_code_cell(INTERRUPT_CELL))
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("TMPDIR", "IPYTHONDIR"):
            patch.setenv(variable, str(directory))
        NotebookClient(notebook, timeout=300, resources={"metadata": {"path": str(directory)}}).execute()
    (homes,) = directory.glob("carpool-*/homes")
    hub, site = carpool.Orchestrator(homes / "hub"), carpool.Site(homes / "city-cabs")
    return SimpleNamespace(cells=notebook.cells, hub=hub, site=site)


def get_output(notebook_run, source_text):
    cell = next(cell for cell in notebook_run.cells if cell.cell_type == "code" and source_text in cell.source)
    return "".join(output.get("text") or output.data["text/html"] for output in cell.outputs)


def test_notebook_stores_no_output():
    assert not any(cell.get("outputs") for cell in nbformat.read(NOTEBOOK_PATH, 4).cells)


def test_notebook_goes_from_mock_data_to_a_verified_model(tmp_path):
    """One test, because each xdist worker would run a shared fixture again."""
    notebook_run = run_notebook(tmp_path)
    check_outputs(notebook_run)
    check_orchestrator(notebook_run, tmp_path)
    check_site(notebook_run)


def check_outputs(notebook_run):
    assert "ring-road" in get_output(notebook_run, "hub.list_datasets()")
    assert "def predict" in get_output(notebook_run, "review_request")
    training_output = get_output(notebook_run, "hub.run_study(digest)")
    assert "[1/2]" in training_output or "[2/2]" in training_output
    assert "2 of at most 2 rounds" in training_output
    assert "<td" in get_output(notebook_run, ".forecast(")
    assert "Verified: 4 logs" in get_output(notebook_run, "verify_logs")
    assert "interrupted submitted False" in get_output(notebook_run, "interrupt_once")


def check_orchestrator(notebook_run, tmp_path):
    hub = notebook_run.hub
    (study,) = hub.list_studies().itertuples()
    assert (study.name, study.rounds) == ("rush-hour", 2) and study.test_mae > 0
    assert list(hub.list_sites(wait=0)["datasets"]) == [["flow"]] * 3
    assert list(hub.compare_studies("rush-hour", study.digest).loc["rounds"]) == [2, 2]
    assert hub.close_study("rush-hour").state.startswith("closed")
    assert "rush-hour" in hub.write_report("rush-hour", tmp_path / "report.html").read_text()
    with pytest.raises(carpool.CarpoolError, match="flow at city-cabs"):
        hub.load_mock("city-cabs", "speed", wait=0)
    with pytest.raises(carpool.CarpoolError, match="release"):
        hub.save_model("rush-hour", tmp_path / "model.safetensors")
    with pytest.raises(carpool.NoNewDataError):
        hub.retrain_study("rush-hour", wait=0)


def check_site(notebook_run):
    site = notebook_run.site
    assert site.list_requests().empty and site.list_sharing().empty
    assert list(site.list_results()["rounds"]) == [2]
    assert list(site.list_sensors()["id"]) == ["city-cabs-1", "city-cabs-2", "city-cabs-3"]
    assert site.list_privacy_spending()["epsilon"].max() > 0
    site.promote_model("rush-hour")
    assert list(site.list_models()["active"]) == [True]
    assert site.evaluate_models().set_index("model").loc["federated", "mae"] > 0
    site.revoke_study("rush-hour", "Ended", by="Legal")
    assert site.list_requests(include_answered=True)[["status", "by"]].to_numpy().tolist() == [["revoked", "Legal"]]
    with pytest.raises(carpool.CarpoolError):
        site.forecast(as_of="latest")
