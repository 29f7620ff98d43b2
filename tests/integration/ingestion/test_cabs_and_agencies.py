import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from carpool.simulation.local_federation import LocalFederation
from carpool.simulation.partitioning import SensorPartition
from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_core.syft_adapter.enrollment import create_home
from carpool_core.timeseries.importers.options import ReadOptions
from carpool_core.timeseries.importers.readings import read_readings
from carpool_core.transport.relay_address import FilesystemAddress
from carpool_core.transport.relay_config import join_relay
from carpool_datasite.data import operations
from carpool_datasite.home import SiteHome
from carpool_datasite.inference.request import ForecastRequest
from carpool_datasite.inference.service import ForecastService
from carpool_datasite.privacy.ledger import load_ledger_state
from carpool_orchestrator.home import OrchestratorHome
from carpool_policy.agreements import render_agreement
from tests.support.commands import run_cli
from tests.support.federation import FederationFixture

EXAMPLE_PATH = Path(__file__).parents[3] / "examples/cabs_and_agencies.py"
SITE_NAMES = ("city-cabs", "county-roads", "tunnel-company")
TIMEZONE = "Europe/London"


def build_federation(directory, fork_server_fd):
    """Return a federation of one fleet and two detector sites, loaded with the example's data."""
    subprocess.run([sys.executable, EXAMPLE_PATH], cwd=directory, check=True)
    (directory / "relay").mkdir()
    orchestrator = OrchestratorHome(create_home(directory / "orchestrator", "orchestrator", "orchestrator").root)
    cabs, *agencies = sites = [SiteHome(create_home(directory / name, "site", name).root) for name in SITE_NAMES]
    for party in (orchestrator, *sites):
        party.trusted.add_cards([peer.card for peer in (orchestrator, *sites)])
        join_relay(party, FilesystemAddress(path=directory / "relay"))
    for site in sites:
        site.set_policy(render_agreement("city-consortium", site.card.name, {}, {"code.custom": True}), "an agreement")
    run_cli(
        "site", "add-points", directory / "city-cabs.csv", "--fleet", "speed", "--timezone", TIMEZONE, home=cabs.root
    )
    for site in agencies:
        imported = read_readings([directory / f"{site.card.name}.csv"], ReadOptions(timezone=TIMEZONE))
        operations.import_readings(site, "speed", imported.table)
    # The study's unit, interval and dates come from the fleet's table.
    partition = SensorPartition({name: [column] for column, name in enumerate(SITE_NAMES)}, "by their owners")
    return FederationFixture(LocalFederation(orchestrator, sites), cabs.store.load("speed"), partition, fork_server_fd)


async def test_fleet_trains_with_detector_sites_and_erases_vehicle(tmp_path, fork_server_fd):
    federation = build_federation(tmp_path, fork_server_fd)
    datasets = [site.store.list_datasets()[0] for site in federation.sites]
    assert [(dataset.unit, dataset.interval) for dataset in datasets] == [("km/h", 900), ("mph", 900), ("km/h", 300)]
    request = ForecastRequest(as_of="latest", recent=96)

    async with federation.serve():
        study_store = await federation.submit_and_approve()
        run = await federation.run_study(study_store)
        await federation.local_federation.wait_for_models(study_store, federation.fork_server)
        services = [ForecastService(site, federation.fork_server) for site in federation.sites]
        cabs, county, tunnel = [await service.forecast(request) for service in services]
        run_cli("site", "erase", "--device", "cab-77", "--yes", home=federation.sites[0].root)
        after_erasure = await services[0].forecast(request)

    assert [record.survivors for record in run.rounds] == [3, 3, 3]
    assert [len(load_ledger_state(site).charges) for site in federation.sites] == [1, 1, 1]
    assert federation.get_finalized_states(study_store) == [run.state] * 3
    for forecast in (cabs, county, tunnel):
        assert (forecast.unit, forecast.interval_minutes, {row.source for row in forecast.rows}) == (
            "km/h",
            15,
            {"model"},
        )
    county_speeds = pd.read_csv(tmp_path / "county-roads.csv").query("sensor == 'C0'")["speed (mph)"]
    assert county.sensors[0].recent[-1][1] == pytest.approx(county_speeds.iloc[-1] * 1.609344, abs=0.01)
    tunnel_speeds = pd.read_csv(tmp_path / "tunnel-company.csv").query("sensor == 'T0'")["speed (km/h)"]
    assert tunnel.sensors[0].recent[-1][1] == pytest.approx(tunnel_speeds.iloc[-3:].mean(), abs=0.01)

    # The cells must equal those of a fleet imported without cab-77, and the forecast must have changed.
    remaining_path = tmp_path / "remaining.csv"
    pd.read_csv(tmp_path / "city-cabs.csv").query("vehicle != 'cab-77'").to_csv(remaining_path, index=False)
    reference_site = SiteHome(create_home(tmp_path / "elsewhere/other", "site", "other").root)
    run_cli("site", "add-points", remaining_path, "--fleet", "speed", "--timezone", TIMEZONE, home=reference_site.root)
    np.testing.assert_allclose(
        federation.sites[0].store.load("speed").values, reference_site.store.load("speed").values
    )
    assert after_erasure.sensors != cabs.sensors and after_erasure.rows != cabs.rows
    assert b"cab-77" not in (federation.sites[0].root / "readings.sqlite").read_bytes()
    assert verify_logs(tmp_path).findings == []
