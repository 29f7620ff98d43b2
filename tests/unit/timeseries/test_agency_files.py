"""Import of real traffic agency exports. Skipped without the data, which is not in the repository."""

from pathlib import Path

import pytest

from carpool_core.timeseries.importers.options import ReadOptions
from carpool_core.timeseries.importers.readings import read_readings

DATA_DIRECTORY = Path(__file__).parents[4] / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA_DIRECTORY.is_dir(), reason="the agencies' data is not here")
BERLIN_OPTIONS = {"timezone": "Europe/Berlin"}


@pytest.mark.parametrize(
    ("name", "options", "expected", "period"),
    [
        (
            "vicroads_day_per_row.csv",
            {"sensor": "Location"},
            (5, 11_904, 1_748_368),
            "2006-10-01T00:00 2006-10-31T23:45",
        ),
        (
            "highways_england_title_rows.csv",
            {"value": "Total Carriageway Flow"},
            (1, 2_016, 195_534),
            "2014-01-01T00:00 2014-01-21T23:45",
        ),
        (
            "paris_semicolons_offsets.csv",
            {"value": "Débit horaire"},
            (1, 1_487, 634_594),
            "2022-11-02T00:00 2023-11-13T23:00",
        ),
        ("caltrans_day_first.csv", {}, (1, 3_456, 228_998), "2016-01-04T00:00 2016-01-29T23:55"),
        (
            "caltrans_report.xlsx",
            {"value": "Flow (Veh/5 Minutes)"},
            (1, 1_497, 214_332),
            "2023-10-27T00:00 2023-11-01T04:40",
        ),
        ("muenster_clock_forward.csv", BERLIN_OPTIONS, (37, 851, 682_683), "2015-03-29T00:00 2015-03-29T23:00"),
        ("muenster_clock_back.csv", BERLIN_OPTIONS, (38, 891, 411_628), "2015-10-25T00:00 2015-10-25T23:00"),
    ],
)
def test_agency_export_matches_expected_statistics(name, options, expected, period):
    statistics = read_readings([DATA_DIRECTORY / "exports" / name], ReadOptions(**options)).get_statistics()
    assert (statistics["sensors"], statistics["readings"], statistics["sum"]) == expected
    assert f"{statistics['start'][:16]} {statistics['end'][:16]}" == period


def test_dataset_is_read_with_sensor_positions():
    directory = DATA_DIRECTORY / "boroondara"
    result = read_readings([directory / "flow.csv.gz"], ReadOptions(), sensors_path=directory / "sensors.csv")
    assert result.table.values.shape == (2976, 140)
    assert "No position for 1 sensor" in result.notes[-1]
