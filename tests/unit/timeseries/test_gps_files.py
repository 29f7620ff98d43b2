"""Taxi traces in the forms that fleets publish."""

import pytest

from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.gps_tracks import read_tracks
from carpool_core.timeseries.importers.options import ReadOptions

POINTS = [[41.88, 12.48], [41.881, 12.482], [41.882, 12.484]]
EPOCH = 1_705_305_600  # 2024-01-15 08:00 UTC


@pytest.fixture
def trace_reader(tmp_path):
    def read_trace(template, header="", **options):
        for vehicle in ("7", "8"):
            rows = [
                template.format(id=vehicle, lat=lat, lon=lon, epoch=EPOCH + n, time=f"2024-01-15 08:00:0{n}")
                for n, (lat, lon) in enumerate(POINTS)
            ]
            (tmp_path / f"{vehicle}.txt").write_text(header + "\r\n".join(rows) + "\r\n")
        (tmp_path / "9.txt").write_text("")
        (tmp_path / "_cabs.txt").write_text('<cab id="7" updates="3"/>\n')
        return read_tracks([tmp_path], ReadOptions(**options))

    return read_trace


def assert_expected_tracks(result):
    assert sorted(result.by_vehicle) == ["7", "8"]
    for times, points, _ in result.by_vehicle.values():
        assert (times.tolist(), points.tolist()) == ([EPOCH, EPOCH + 1, EPOCH + 2], POINTS)


@pytest.mark.parametrize(
    ("template", "options"),
    [
        ("{id},{time},{lon},{lat}", {"columns": "vehicle,time,longitude,latitude"}),
        ("{lat} {lon} 1 {epoch}", {"columns": "latitude,longitude,_,time", "sensor": "filename"}),
        ("{id} {time} {lat} {lon}", {"columns": "vehicle,date,time,latitude,longitude"}),
        ("{id};{time}.239166+00;POINT({lat} {lon})", {"columns": "vehicle,time,latlon"}),
        ("{id};{time};POINT({lon} {lat})", {"columns": "vehicle,time,lonlat"}),
    ],
)
def test_trace_without_header_is_read_with_the_suggested_option(trace_reader, template, options):
    with pytest.raises(CarpoolError, match="--columns"):
        trace_reader(template)
    assert_expected_tracks(trace_reader(template, **options))


def test_wkt_order_is_asked_unless_the_title_gives_it(trace_reader):
    with pytest.raises(CarpoolError, match="latlon if the latitude is first"):
        trace_reader("{id};{time};POINT({lat} {lon})", "taxi;time;position\n")
    assert_expected_tracks(
        trace_reader("{id};{time};POINT({lat} {lon})", "taxi;time;position\n", columns="vehicle,time,latlon")
    )
    assert_expected_tracks(trace_reader("{id};{time};POINT({lon} {lat})", "taxi;time;geometry\n"))


@pytest.mark.parametrize(
    ("template", "header", "cause"),
    [
        (
            'T{epoch},{id},{epoch},False,"[[{lon},{lat}],[{lon},{lat}]]"',
            "TRIP_ID,TAXI_ID,TIMESTAMP,MISSING,POLYLINE\n",
            "polyline",
        ),
        ("{id},{time},290000.5,4640000.5", "cab,time,x,y\n", "projected"),
        ("{id},{time},290000.5,4640000.5", "cab,time,easting,northing\n", "projected"),
    ],
)
def test_unsupported_trace_is_named(trace_reader, template, header, cause):
    with pytest.raises(CarpoolError, match=cause):
        trace_reader(template, header)
