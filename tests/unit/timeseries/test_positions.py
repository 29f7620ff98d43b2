import json

import numpy as np
import pytest

from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.sensor_positions import attach_positions

EXPECTED_POSITIONS = [[-37.867, 145.091], [-37.851, 145.094]]


@pytest.fixture
def position_loader(reader, tmp_path):
    table = reader("time,007,7\n2024-01-15 00:00,1,2\n2024-01-15 00:15,3,4\n", measure="flow").table

    def load_positions(content):
        (tmp_path / "sensors.csv").write_text(content)
        return attach_positions(table, tmp_path / "sensors.csv")

    return load_positions


@pytest.mark.parametrize(
    "content",
    [
        "sensor_id,latitude,longitude\n7,-37.851,145.094\n007,-37.867,145.091\n8,1,1\n",
        "\ufeffSites\n\nLNG;LAT;Detector No\n145,091;-37,867;007\n\n145,094;-37,851;7\n",
        "name,code,x,y\nElm,007,145.091,-37.867\nOak,7,145.094,-37.851\nOak,7,145.094,-37.851\n",
        "id\tNB_LATITUDE\tNB_LONGITUDE\n007\t37.867 S\t145.091 E\n7\t\u221237.851°\t145.094°\n",
        "id,geometry\n007,POINT (145.091 -37.867)\n7,SRID=4326;POINT Z(145.094 -37.851 12)\n",
        'id,WKT\n007,"LINESTRING (145.09 -37.866, 1 1, 145.092 -37.868)"\n7,"MULTIPOINT ((145.094 -37.851))"\n',
        'id,Location\n007,"(-37.867, 145.091)"\n7,"(-37.851, 145.094)"\n',
        "id;geo_point_2d\n007;-37.867, 145.091\n7;-37.851, 145.094\n",
        "id;lon_lat\n007;145.091,-37.867\n7;145.094,-37.851\n",
        "id,x,y,the_geom\n007,332000,5807000,POINT(145.091 -37.867)\n7,332300,5809000,POINT(145.094 -37.851)\n",
        "id,from_lat,from_lon,to_lat,to_lon\n007,-37.866,145.09,-37.868,145.092\n7,-37.851,145.094,,\n",
        json.dumps(
            {
                "type": "FeatureCollection",
                "features": [
                    {"properties": {"id": "007"}, "geometry": {"type": "Point", "coordinates": [145.091, -37.867, 40]}},
                    {"properties": {"id": 7}, "geometry": {"coordinates": [[[145.093, -37.85], [145.095, -37.852]]]}},
                    {"properties": {"id": 8}, "geometry": None},
                ],
            }
        ),
    ],
)
def test_position_file_formats_give_same_positions(position_loader, content):
    table, notes = position_loader(content)
    assert table.positions.round(9).tolist() == EXPECTED_POSITIONS
    assert [note for note in notes if "are read as latitude, longitude" not in note] == []


@pytest.mark.parametrize(
    ("row", "reason"), [("", "not in"), ("7,,\n", "empty"), ("7,0,0.0\n", "0,0"), ("7,5,\n", "empty")]
)
def test_sensor_without_position_is_reported(position_loader, row, reason):
    table, (note,) = position_loader(f"id,lat,lon\n007,-37.867,145.091\n{row}")
    assert np.isnan(table.positions).tolist() == [[False, False], [True, True]]
    assert reason in note
    assert "'7'" in note


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id,lat,lon\n7,145.09,-37.86\n", "swapped"),
        ("id,lat,lon\n7,-74.0,40.7\n", "swapped"),
        ("id,y,x\n7,5812000,320000\n", "WGS 84"),
        ("id,wkt\n7,POINT (320000 5812000)\n", "projected"),
        ("id,lat,lon\n7,1,2\n7,1,3\n", "row 3 puts sensor '7' at a second position"),
        ("id,lat,lon\n07,1,2\n", "No id"),
        ("id,lat\n7,1\n", "one of longitudes"),
        ("id,lat,lon\n7,48,1,11,5\n", "more cells"),
    ],
)
def test_invalid_position_file_is_rejected(position_loader, content, cause):
    with pytest.raises(CarpoolError, match=cause):
        position_loader(content)
