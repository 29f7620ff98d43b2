import math
import re
from datetime import datetime
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool_core.common import text
from carpool_core.common.time import to_seconds
from carpool_core.errors import CarpoolError
from carpool_core.reporting.axes import build_count_axis, build_time_axis, build_value_axis
from carpool_core.reporting.charts import BandSeries, LineSeries, render_line_chart
from carpool_core.reporting.maps import MapMarker, render_map
from carpool_core.reporting.templates import render_fragment, write_page


def render_chart(*values, label="a", **options):
    line = LineSeries(label, "c0", range(len(values)), values)
    return render_line_chart(
        "t", [line], build_count_axis(0, max(len(values) - 1, 0)), x_label="x", y_label="y", **options
    )


def parse_paths(markup):
    return [path.get("d") for path in ElementTree.fromstring(markup).find(".//svg/svg").iter("path")]


def parse_circle_centers(markup):
    circles = ElementTree.fromstring(f"<div>{markup}</div>").iter("circle")
    return [(float(circle.get("cx")[:-1]), float(circle.get("cy")[:-1])) for circle in circles]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.floats(-1e9, 1e9), st.floats(0, 1e9))
def test_value_axis_covers_range_with_few_distinct_labels(low, width):
    axis = build_value_axis(low, low + width)
    assert all(-1e-6 <= fraction <= 1 + 1e-6 for fraction in axis.normalize([low, low + width]))
    assert 2 <= len(set(axis.ticks.values())) == len(axis.ticks) <= 8


def test_time_axis_uses_local_time_across_dst_change():
    start, end = (to_seconds(datetime(2024, 3, 31, hour), "Europe/Berlin") for hour in (0, 23))
    ticks = build_time_axis(start, end, "Europe/Berlin").ticks
    hours = {(time - start) / 3600: label for time, label in ticks.items()}
    assert hours == {0: "31 Mar", 5: "06:00", 11: "12:00", 17: "18:00"}


def test_line_path_matches_values():
    assert parse_paths(render_chart(0, 5, 10))[0] == "M0.0,1000 500.0,500 1000.0,0"


@pytest.mark.parametrize("missing", [None, math.nan, math.inf])
def test_missing_value_leaves_gap_in_line(missing):
    assert parse_paths(render_chart(10, 10, missing, 10, 10))[0] == "M0.0,0 250.0,0M750.0,0 1000.0,0"


def test_single_value_renders_dot_and_no_value_renders_nothing():
    assert parse_paths(render_chart(10))[1] == "M500.0,0h0"
    assert not render_chart()
    assert not render_chart(None, None)


def test_band_path_spans_low_to_high():
    assert parse_paths(render_chart(5, 5, bands=[BandSeries("b", "c0", [0, 1], [0, 2], [8, 10])]))[0] == (
        "M0.0,1000 1000.0,800 1000.0,0 0.0,200Z"
    )


@pytest.mark.parametrize("west", [10, 179.99])
def test_map_is_to_scale_with_north_up(west):
    """At 60° north a degree of longitude is half as long, so the markers form two equal sides of a square."""
    east = (west + 0.2 + 180) % 360 - 180
    markup = render_map("t", [MapMarker(60, west, "a"), MapMarker(60, east, "b"), MapMarker(60.1, west, "c")])
    corner, right, top = parse_circle_centers(markup)
    width, height = (right[0] - corner[0]) * 4 / 3, corner[1] - top[1]
    assert width == pytest.approx(height, rel=0.01)
    assert height > 50
    end, km = re.search(r'x2="([\d.]+)%".*?>(\d+) km', markup).groups()
    assert (right[0] - corner[0]) / (float(end) - 3) * int(km) == pytest.approx(11.1, rel=0.01)


@pytest.mark.parametrize(("marker_count", "position_count"), [(28, 11), (300, 1), (600, 600)])
def test_map_markers_never_cover_each_other(marker_count, position_count):
    positions = np.random.default_rng(0).normal([48, 11], 0.05, (position_count, 2)).tolist()
    markup = render_map("t", [MapMarker(*positions[index % position_count], "a") for index in range(marker_count)])
    centers = np.array(parse_circle_centers(markup)) * [1, 0.75]
    radius = float(re.search(r' r="([\d.]+)%"', markup)[1]) * math.hypot(1, 0.75) / math.sqrt(2)
    distances = np.linalg.norm(centers[:, None] - centers, axis=2)[np.triu_indices(marker_count, 1)]
    assert distances.min() >= 2 * radius
    assert ((centers > 0) & (centers < [100, 75])).all()


def test_map_omits_markers_without_coordinates():
    nan_marker = MapMarker(math.nan, math.nan, "a")
    assert parse_circle_centers(render_map("t", [nan_marker, MapMarker(1, 2, "b")])) == [(50, 50)]
    assert not render_map("t", [nan_marker])
    assert not render_map("t", [])


def test_label_markup_and_control_characters_are_escaped():
    label = '</title><script>"\N{RIGHT-TO-LEFT OVERRIDE}'
    root = ElementTree.fromstring(render_map(label, [MapMarker(1, 2, label)]))
    assert root.find(".//title").text == root.get("aria-label") == '</title><script>"<U+202E>'


def test_write_page_overwrites_only_reports(tmp_path):
    report_path, keys_path, html = (tmp_path / "report.html", tmp_path / "keys.json", render_fragment("document.html"))
    write_page(report_path, f"{html}first")
    write_page(report_path, f"{html}second")
    assert report_path.read_text().endswith("second")
    keys_path.write_text("precious")
    for existing_path in (keys_path, tmp_path):
        with pytest.raises(CarpoolError, match="is not a report"):
            write_page(existing_path, html)
    with pytest.raises(CarpoolError, match="Cannot write"):
        write_page(keys_path / "report.html", html)
    assert keys_path.read_text() == "precious"


def test_sizes_and_frequencies_are_formatted_with_units():
    assert [text.format_size(value) for value in (0, 999, 1000, 312_400, 999_600, 3e12)] == [
        "0 bytes",
        "999 bytes",
        "1.0 kB",
        "312 kB",
        "1.0 MB",
        "3,000 GB",
    ]
    assert [text.format_frequency(value) for value in (90, 900, 3600)] == [
        "every 90 seconds",
        "every 15 minutes",
        "every hour",
    ]
