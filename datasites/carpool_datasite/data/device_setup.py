"""Register a device, or import GPS points, from an owner's options."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.options import ReadOptions
from carpool_core.timeseries.storage.h3_aggregation import FleetSettings
from carpool_datasite.home import SiteHome
from carpool_datasite.ingestion import registry

if TYPE_CHECKING:
    from carpool_core.timeseries.importers.formats.discovery import ReadInput


def to_interval_seconds(minutes: float | None) -> int | None:
    """Convert `minutes` to seconds. Raise CarpoolError unless it is None or from a second to a day."""
    if minutes is not None and not (math.isfinite(minutes) and 1 <= round(minutes * 60) <= 86_400):
        raise CarpoolError(f"An interval cannot be {minutes:g} minutes", "Give from a second to a day")
    return None if minutes is None else round(minutes * 60)


def add_device(
    site: SiteHome,
    name: str,
    dataset: str | None,
    fleet: str | None,
    sensors: dict[str, tuple[float, float] | None],
    overrides: registry.DatasetOverrides,
) -> tuple[str, str]:
    """Register a vehicle of `fleet`, or else a roadside unit, and return its dataset and token.

    A unit without `sensors` reports one sensor with its own name.
    """
    if fleet is not None:
        if dataset or sensors or overrides.measure or overrides.unit:
            cause = "--dataset, --sensor, --measure and --unit are for a roadside unit"
            raise CarpoolError(cause, "Drop them or --fleet")
        return fleet, registry.add_vehicle(site, name, fleet, overrides)
    if overrides.resolution is not None or overrides.fewest_vehicles is not None:
        raise CarpoolError("--resolution and --fewest-vehicles are for a fleet", "Add --fleet NAME")
    dataset = dataset or overrides.measure or registry.get_only_dataset_name(site)
    return dataset, registry.add_roadside(site, name, dataset, sensors or {name: None}, overrides)


def import_points(
    site: SiteHome, inputs: Sequence[ReadInput], fleet: str, options: ReadOptions, overrides: registry.DatasetOverrides
) -> tuple[list[str], list[str]]:
    """Store the GPS points of `inputs` in `fleet`. Return lines on the result, and notes on omitted points."""
    from carpool_core.timeseries.importers.gps_tracks import read_tracks

    stored_settings = registry.load_fleet_settings(site, fleet)
    timezone = options.timezone or (stored_settings and stored_settings.timezone)
    tracks = read_tracks(inputs, replace(options, timezone=timezone))
    overrides = replace(overrides, timezone=tracks.timezone)
    settings = registry.resolve_fleet_settings(site, fleet, overrides, FleetSettings(timezone=tracks.timezone))
    result = registry.add_points(site, fleet, tracks.by_vehicle, settings)
    omitted = (
        (result.conflicting, "differ from the point stored for that vehicle and time, which stays"),
        (result.set_aside, "were dropped: their time is impossible, or their vehicle was removed or erased"),
        (result.expired, "are older than the policy keeps, and were not stored"),
    )
    repeated_text = f"; {result.repeated:,} were there already" if result.repeated else ""
    lines = [f"Added {result.new:,} points to {fleet}{repeated_text}"]
    for dataset in site.store.list_datasets():
        if dataset.name == fleet:
            summary = f"{dataset.readings:,} speeds in {dataset.sensors:,} cells"
            lines.append(f"It has {summary}, each from at least {settings.fewest_vehicles} vehicles")
    return lines, tracks.notes + [f"{count:,} points {description}" for count, description in omitted if count]
