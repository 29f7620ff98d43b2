"""`site add-data` with a corrected export, and its report of suspect readings."""

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from carpool_cli.commands.site.data import app


@pytest.fixture
def add_data(site_home, tmp_path):
    def run_command(values, *arguments, header="time,site,count", minutes=60):
        times = pd.date_range("2024-01-15", periods=len(values), freq=f"{minutes}min")
        rows = "".join(f"{time},A,{value}\n" for time, value in zip(times, values, strict=True))
        (path := tmp_path / "counts.csv").write_text(f"{header}\n{rows}")
        return CliRunner().invoke(app, ["add-data", str(path), *arguments, "--home", str(site_home.root)])

    return run_command


def test_corrected_export_is_refused_then_previewed_then_replaces(add_data, site_home):
    corrected = ["", 2, 30, ""]
    assert "Added 4 readings" in add_data([500, 2, 3, 400]).stdout
    assert "disagrees with the store" in str(add_data(["", 2, 3, ""]).exception)
    unconfirmed = add_data(corrected, "--replace").exception
    assert ("1 reading changed and 2 removed" in unconfirmed.cause, "--yes" in unconfirmed.remedy) == (True, True)
    assert site_home.store.load("flow").reading_count == 4
    assert "1 reading changed and 2 removed" in add_data(corrected, "--replace", "--yes").stdout
    assert site_home.store.load("flow").values.tolist() == [[2], [30]]
    assert "Added 0 readings to flow; 2 were there already" in add_data(corrected).stdout


def test_hourly_totals_cannot_join_a_dataset_of_quarter_hours(add_data):
    add_data([""] * 200 + [1, 2, 3], minutes=15)
    assert "--interval" not in add_data([10, 20, 30, 40]).exception.remedy
    assert "every 60 min" in add_data([10, 20, 30, 40], "--interval", "15").exception.cause


def test_suspect_readings_are_named_on_import_and_in_the_listing(add_data, site_home):
    values = np.random.default_rng(0).integers(20, 60, 24 * 10).tolist()
    values[200] = 16_383
    listing_arguments = ["datasets", "--home", str(site_home.root)]
    for result in (add_data(values), CliRunner().invoke(app, listing_arguments)):
        assert "Sensor A" in result.stderr
        assert "at 2024-01-23 08:00" in result.stderr
