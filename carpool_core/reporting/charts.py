"""Line charts as inline SVG. Paths scale with the viewport; text keeps its size."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from markupsafe import Markup

from carpool_core.common.arrays import DoubleArray
from carpool_core.reporting.axes import Axis, Numbers, build_value_axis
from carpool_core.reporting.templates import render_fragment

_VIEWBOX_SIZE = 1000  # side length of the square coordinate system of the paths
_MAX_MARKED_POINTS = 16


@dataclass(frozen=True)
class LineSeries:
    """A line through the points (`x`, `y`)."""

    label: str
    css_class: str
    x: Numbers
    y: Numbers  # NaN or None leaves a gap


@dataclass(frozen=True)
class BandSeries:
    """A shaded area between `low` and `high` at each `x`."""

    label: str
    css_class: str
    x: Numbers
    low: Numbers
    high: Numbers


def render_line_chart(
    title: str,
    lines: Sequence[LineSeries],
    x_axis: Axis,
    *,
    x_label: str,
    y_label: str,
    bands: Sequence[BandSeries] = (),
    from_zero: bool = True,
    y_max: float | None = None,
) -> Markup:
    """Return an SVG chart with the first line on top, or empty markup if no value is finite.

    `title` is the accessible name for screen readers.
    """
    y_series = [line.y for line in lines] + [edge for band in bands for edge in (band.low, band.high)]
    values = np.concatenate([np.empty(0), *(np.asarray(series, np.float64) for series in y_series)])
    if not len(values := values[np.isfinite(values)]):
        return Markup()
    y_axis = build_value_axis(min(values.min(), 0) if from_zero else values.min(), y_max or values.max())

    def split_segments(x: Numbers, *ys: Numbers) -> list[DoubleArray]:
        """Return the runs of finite points, each an array with a column for `x` and for each of `ys`."""
        points = np.column_stack([x_axis.normalize(x), *(1 - y_axis.normalize(y) for y in ys)]) * _VIEWBOX_SIZE
        finite_rows = np.flatnonzero(np.isfinite(points).all(axis=1))
        return np.split(points[finite_rows], np.flatnonzero(np.diff(finite_rows) > 1) + 1) if len(finite_rows) else []

    shapes = []
    for line in lines:
        if segments := split_segments(line.x, line.y):
            mark_all = sum(map(len, segments)) <= _MAX_MARKED_POINTS
            marked = (point for segment in segments if mark_all or len(segment) == 1 for point in segment)
            dots = "".join(_format_path(point[None]) + "h0" for point in marked)
            shapes.append((line.label, f"line {line.css_class}", "".join(map(_format_path, segments)), dots))
    for band in bands:
        if segments := split_segments(band.x, band.low, band.high):
            shapes.append((band.label, f"band {band.css_class}", "".join(map(_format_band_path, segments)), ""))
    return render_fragment(
        "chart.html", title=title, shapes=shapes, x_axis=x_axis, y_axis=y_axis, x_label=x_label, y_label=y_label
    )


def _format_path(points: DoubleArray) -> str:
    return "M" + " ".join(f"{x:.1f},{y:.0f}" for x, y in points.tolist())


def _format_band_path(points: DoubleArray) -> str:
    return _format_path(np.concatenate([points[:, [0, 1]], points[::-1, [0, 2]]])) + "Z"
