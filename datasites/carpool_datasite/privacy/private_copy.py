"""Construction of the private copy, the only form of a site's readings that shared work receives."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date
from functools import cache, partial

import h3
import numpy as np

from carpool_core.common.time import DAY, to_local_seconds
from carpool_core.errors import CarpoolError
from carpool_core.privacy import fleet_mechanism
from carpool_core.privacy.accounting import get_noise_std
from carpool_core.privacy.ledger import format_days
from carpool_core.privacy.parameters import PrivacyParameters
from carpool_core.privacy.sensor_mechanism import add_noise
from carpool_core.study.spec import DataConfig
from carpool_core.timeseries.storage.released_days import RELEASED_DTYPE, ReleasedCells, ReleasedDays, Visits
from carpool_core.timeseries.table import KMH_PER_UNIT, ReadingTable, format_interval
from carpool_datasite.home import SiteHome
from carpool_datasite.privacy.release_plan import ReleasePlan, TimeBounds

_EPOCH_ORDINAL = date(1970, 1, 1).toordinal()
_warn_once = cache(logging.getLogger(__name__).warning)  # `site serve` prints it; a study reloads its copy often


@dataclass(frozen=True)
class PrivatizedDataset:
    """A private copy: every field but `notes` may reach shared work."""

    # In the study's interval and unit, with pseudonymous sensor ids. Rows can be absent and values negative.
    table: ReadingTable
    # In the study's unit; 0 without noise. For a fleet's speeds, at the median noisy count.
    noise_std: float
    epsilon: float
    delta: float
    # Sentences for the owner alone, about what the copy leaves out.
    notes: tuple[str, ...] = ()


def privatize_sensors(site: SiteHome, plan: ReleasePlan, table: ReadingTable, data: DataConfig) -> PrivatizedDataset:
    """Return the copy of `table`, which holds stored readings that were loaded after `plan` was charged."""
    dataset = plan.dataset
    # Generations only grow, so one that is unchanged after the load was unchanged during it.
    generations = site.store.get_day_generations(dataset.name)
    schema = table.measure, table.unit, table.interval, table.timezone
    if schema != dataset.schema or (table.times % dataset.interval != dataset.phase).any():
        raise CarpoolError(f"The dataset {dataset.name} was replaced while it was read", "Try again")
    stream_keys = {release: plan.noise_key.derive_stream_key(release) for release in set(plan.releases.values())}
    day_keys = {
        day.toordinal() - _EPOCH_ORDINAL: stream_keys[release]
        for day, release in plan.releases.items()
        if generations.get(day, 0) == plan.generations.get(day, 0)
    }
    # Filter before resampling: the plan has checked only for its own days that no step spans midnight.
    row_days = to_local_seconds(table.times, table.timezone) // DAY
    if not (row_mask := np.isin(row_days, list(day_keys))).all():
        table, row_days = replace(table, times=table.times[row_mask], values=table.values[row_mask]), row_days[row_mask]
    if plan.parameters.adds_noise:
        stored_times, table = table.times, table.resample_and_convert(plan.interval, table.unit)
        row_days = row_days[np.searchsorted(stored_times, table.times)]
        table = add_noise(table, plan.parameters, [day_keys[day] for day in row_days.tolist()])
    table = table.resample_and_convert(data.interval, data.unit)
    noise_std = get_noise_std(plan.parameters, data.measure, data.unit, data.interval // plan.interval)
    return _build_copy(site, plan, table, noise_std, describe_omissions(plan))


def privatize_fleet(
    site: SiteHome, plan: ReleasePlan, bounds: TimeBounds, data: DataConfig, are_allowed: Callable[[list[str]], bool]
) -> PrivatizedDataset:
    """Return a fleet's copy, drawing and storing the days of the charged `plan` that are not yet drawn.

    A coarse cell is left out unless `are_allowed` accepts all of the fleet's own cells inside it.
    """
    assert plan.released_days, f"dataset {plan.dataset.name!r} is not a fleet with noise"
    content = b"".join(
        plan.released_days.load_or_draw(day, release, partial(_draw_day, plan, release))
        for day, release in plan.releases.items()
    )
    released, notes = np.frombuffer(content, RELEASED_DTYPE), describe_omissions(plan)
    if plan.releases and not len(released):
        notes.append(describe_small_fleet(plan.released_days, plan.parameters))
    indices = np.unique(released["cell"]).tolist()
    allowed = [index for index in indices if are_allowed(h3.cell_to_children(h3.int_to_str(index)))]
    if len(allowed) < len(indices):
        notes.append(f"{len(indices) - len(allowed)} of {len(indices)} areas hold a cell that the policy excludes.")
    start, end = -math.inf if bounds[0] is None else bounds[0], math.inf if bounds[1] is None else bounds[1]
    released = released[np.isin(released["cell"], allowed) & (released["time"] >= start) & (released["time"] < end)]

    table = _build_fleet_table(plan, released).resample_and_convert(data.interval, data.unit)
    calibration, step_count = fleet_mechanism.calibrate_fleet(plan.parameters), data.interval // plan.interval
    if data.measure == "flow":
        noise_std = calibration.count_scale * math.sqrt(step_count)
    else:
        median_count = float(np.median(released["count"])) if len(released) else calibration.threshold
        noise_std = calibration.sum_scale / median_count / math.sqrt(step_count) / KMH_PER_UNIT[data.unit]
    return _build_copy(site, plan, table, noise_std, notes)


def describe_omissions(plan: ReleasePlan) -> list[str]:
    """Return a sentence for each kind of day that `plan` leaves out."""
    notes = []
    if plan.days_over_cap:
        notes.append(
            f"Left out of shared training: {format_days(plan.days_over_cap)}, where another release would exceed "
            f"privacy.total_epsilon = {plan.parameters.total_epsilon:g}. `carpool site privacy` shows what was spent."
        )
    if plan.incomplete_days:
        notes.append(f"Left out of shared training until the day has ended: {format_days(plan.incomplete_days)}.")
    return notes


def _draw_day(plan: ReleasePlan, release: str, visits: Visits, day_start: int) -> bytes:
    # With the salt, a day that a backup holds reserved but not drawn gets fresh noise after the restore.
    key = plan.noise_key.derive_stream_key(release, plan.state.salt)
    return fleet_mechanism.release_day(visits, day_start, plan.parameters, key).tobytes()


def _build_fleet_table(plan: ReleasePlan, released: ReleasedCells) -> ReadingTable:
    times, rows = np.unique(released["time"], return_inverse=True)
    indices, columns = np.unique(released["cell"], return_inverse=True)
    cells = tuple(map(h3.int_to_str, indices.tolist()))
    values = np.full((len(times), len(cells)), np.nan, np.float32)
    is_flow = plan.dataset.measure == "flow"
    values[rows, columns] = released["count"] if is_flow else fleet_mechanism.estimate_speeds(released)
    positions = np.array([h3.cell_to_latlng(cell) for cell in cells], np.float64).reshape(-1, 2)
    return ReadingTable(times, values, cells, positions, **plan.dataset.schema._asdict())


def describe_small_fleet(released_days: ReleasedDays, parameters: PrivacyParameters) -> str:
    """Return why a fleet's released days are empty, and what its owner can change."""
    threshold, fleet = fleet_mechanism.calibrate_fleet(parameters).threshold, released_days.fleet
    name, interval, resolution = fleet.speeds.name, format_interval(fleet.speeds.interval), fleet.resolution
    return (
        f"The fleet {name} adds nothing to shared training, and still gets the model: hiding a driver "
        f"takes about {threshold} vehicles in one area within {interval}, and no area had that "
        f"many. To contribute, add vehicles, start a fleet with a longer interval or a resolution below {resolution}, "
        "or raise privacy.epsilon in the policy (inf turns the protection off)."
    )


def _build_copy(
    site: SiteHome, plan: ReleasePlan, table: ReadingTable, noise_std: float, notes: list[str]
) -> PrivatizedDataset:
    for note in notes:
        _warn_once(note)
    table = replace(table, sensor_ids=tuple(map(site.keys.pseudonymize, table.sensor_ids)))
    return PrivatizedDataset(table, noise_std, plan.parameters.epsilon, plan.parameters.delta, tuple(notes))
