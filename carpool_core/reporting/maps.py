"""SVG maps without tiles: markers drawn to scale, with north up."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from carpool_core.forecasting.kmeans import EARTH_RADIUS_KM
from carpool_core.reporting.axes import round_step
from carpool_core.reporting.marker_layout import separate_points
from carpool_core.reporting.templates import render_fragment

COLOR_COUNT = 10
_ASPECT_RATIO = np.array([4 / 3, 1])  # width and height; must match style.css
_MIN_HEIGHT_KM = 1.0
_FRAME_SIZE = (100.0, 75.0)  # marker distances are in percent of the map's width
_RADIUS_PERCENT_BASE = float(np.hypot(*_FRAME_SIZE)) / 2**0.5  # what SVG measures a radius in percent against
_MAX_SEPARATED_MARKERS = 2500


class MapMarker(NamedTuple):
    """A labeled point on a map, optionally linked to `url`."""

    latitude: float
    longitude: float
    label: str
    css_class: str = ""
    url: str = ""
    symbol: str = ""  # one or two characters, drawn inside a ring


def get_color_class(index: int) -> str:
    """Return the CSS class of color `index`; colors repeat after COLOR_COUNT."""
    return f"c{index % COLOR_COUNT}"


def render_map(title: str, markers: Sequence[MapMarker]) -> Markup:
    """Return an SVG map, or empty markup if no marker has finite coordinates.

    Up to _MAX_SEPARATED_MARKERS, a marker that would cover another is moved aside, with a line to its position.
    """
    positions = np.radians(np.array([marker[:2] for marker in markers], np.float64).reshape(-1, 2))
    located = np.flatnonzero(np.isfinite(positions).all(axis=1))
    if not len(located):
        return Markup()
    latitude, longitude = positions[located].T
    east = (longitude - longitude[0] + np.pi) % (2 * np.pi) - np.pi  # wrap at the antimeridian
    points = EARTH_RADIUS_KM * np.column_stack([east * np.cos(latitude.mean()), -latitude])
    low, high = points.min(axis=0), points.max(axis=0)
    size = _ASPECT_RATIO * max(((high - low) / _ASPECT_RATIO).max() / 0.82, _MIN_HEIGHT_KM)
    percentages = 50 + 100 * (points - (low + high) / 2) / size
    scale_km = round_step(size[0] / 10)
    radius, leader_path = float(np.clip(13 / len(located) ** 0.5, 0.4, 1.5)), ""
    dots = np.flatnonzero([not markers[index].symbol for index in located.tolist()])
    if len(dots) <= _MAX_SEPARATED_MARKERS:
        origins = percentages[dots] * _FRAME_SIZE / 100
        separated = separate_points(origins, 2 * radius + 0.15, _FRAME_SIZE)  # the margin covers rounding
        percentages[dots] = separated * 100 / _FRAME_SIZE
        moves = np.hstack([origins, separated])[(origins != separated).any(axis=1)]
        leader_path = "".join("M{:.1f},{:.1f} {:.1f},{:.1f}".format(*move) for move in moves.tolist())
    rows = zip(located.tolist(), percentages, strict=True)
    return render_fragment(
        "map.html",
        title=title,
        markers=[(markers[index], f"{x:.1f}%", f"{y:.1f}%") for index, (x, y) in rows],
        radius=f"{100 * radius / _RADIUS_PERCENT_BASE:.2f}%",
        leader_path=leader_path,
        scale=f"{scale_km:,g} km",
        scale_end=f"{3 + 100 * scale_km / size[0]:.2f}%",
    )
