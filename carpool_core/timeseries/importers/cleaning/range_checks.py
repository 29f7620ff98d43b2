"""Inference of the measure and unit, and removal of out-of-range values."""

import numpy as np

from carpool_core.common.arrays import BoolArray, DoubleArray, IntArray
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.inference.keywords import detect_unit
from carpool_core.timeseries.importers.inference.parsed_sheet import ParsedSheet
from carpool_core.timeseries.importers.notes import format_quoted_list, quote_text, report_dropped
from carpool_core.timeseries.importers.options import ReadOptions
from carpool_core.timeseries.table import KMH_PER_MPS, Measure

# Sentinel values of faulty counters. Each is dropped unless the sensor's other values make it plausible.
FAULT_CODES = (999, 999.9, 9999, 9999.9, 32767, 65535, 99999)


def infer_measure(sheets: list[ParsedSheet], options: ReadOptions) -> tuple[Measure | None, str]:
    """Return the measure (None if unknown) and the files' unit. Raise CarpoolError if sources conflict."""
    units = {unit for sheet in sheets for unit in sheet.units}
    unit_names = format_quoted_list(sorted(units))
    if options.unit:
        option_unit = "vehicles" if options.unit.casefold() in ("vehicles", "veh") else detect_unit(options.unit)
        if option_unit is None:
            raise CarpoolError(f"{quote_text(options.unit)} is not a known unit", "Pass --unit km/h, mph or vehicles")
        if units - {option_unit, "vehicles/h"}:
            raise CarpoolError(
                f"The file gives its unit as {unit_names}, but --unit says {option_unit}",
                "Leave out --unit; a study converts speeds by itself",
            )
        units = {option_unit}
    if len(units) > 1:
        raise CarpoolError(f"The readings mix units: {unit_names}", "Add each unit as its own dataset")
    unit = min(units, default="")

    unit_measure: Measure | None = "flow" if unit.startswith("vehicles") else "speed" if unit else None
    if options.measure and unit_measure and options.measure != unit_measure:
        raise CarpoolError(f"{options.measure.capitalize()} cannot be in {unit}", "Check --measure and --value")
    file_measures = {sheet.measure for sheet in sheets if sheet.measure}
    if options.measure and file_measures - {options.measure} and not (options.value or options.layout or unit_measure):
        sheet = next(sheet for sheet in sheets if sheet.measure not in (None, options.measure))
        raise CarpoolError(
            f"{sheet.schema.file} calls its readings {sheet.measure}, but --measure says {options.measure}",
            f"Pass --measure {sheet.measure}, or confirm with --layout {sheet.schema.layout}",
        )
    if not options.measure and len(file_measures) > 1:
        raise CarpoolError("Some files hold flow and some speed", "Add each measure as its own dataset")
    measure = options.measure or unit_measure or min(file_measures, default=None)
    return measure, unit or ("" if measure == "speed" else "vehicles")


def get_storage_unit(unit: str, interval: int, notes: list[str]) -> tuple[str, float]:
    """Return the table's unit and the factor that converts values in `unit` to it."""
    if unit == "m/s":
        notes.append("Speeds in m/s are stored in km/h")
        return "km/h", KMH_PER_MPS
    if unit == "vehicles/h":
        if interval != 3600:
            notes.append("Flows per hour are stored as vehicles per interval (--unit vehicles keeps them)")
        return "vehicles", interval / 3600
    return unit, 1.0


def drop_out_of_range(
    sheets: list[ParsedSheet], measure: Measure, max_value: float, error_codes: tuple[float, ...], notes: list[str]
) -> None:
    """Replace `error_codes`, fault codes and values outside [0, `max_value`] with NaN, in place.

    Raise CarpoolError if over 5% of the values, and over 10 distinct ones, exceed `max_value`.
    """

    def drop_values(masks: list[np.ndarray], reason: str) -> int:
        if not any(mask.any() for mask in masks):
            return 0
        dropped = np.concatenate([sheet.values[mask] for sheet, mask in zip(sheets, masks, strict=True)])
        for sheet, mask in zip(sheets, masks, strict=True):
            if mask.any():
                sheet.values = np.where(mask, np.nan, sheet.values)
        examples = ", ".join(f"{value:g}" for value in np.unique(dropped)[:4])
        report_dropped(notes, len(dropped), "value", f"{reason}, such as {examples}")
        return len(np.unique(dropped))

    if error_codes:
        drop_values([np.isin(sheet.values, error_codes) for sheet in sheets], "named by --error-code")
    drop_values([sheet.values < 0 for sheet in sheets], "below zero")
    high_masks = [sheet.values > max_value for sheet in sheets]
    high_fraction = sum(map(np.count_nonzero, high_masks)) / max(1, sum(sheet.values.size for sheet in sheets))
    reason = f"above {max_value:,.0f}, which no {measure} reaches"
    # Many distinct high values indicate a different quantity, not faults.
    if drop_values(high_masks, reason) > 10 and high_fraction > 0.05:
        raise CarpoolError(f"{high_fraction:.0%} of the values are {reason}", "Check --measure, --value and --decimal")
    drop_values([_find_fault_codes(sheet) for sheet in sheets], "that counters write for a fault")


def _find_fault_codes(sheet: ParsedSheet) -> BoolArray:
    """Return a mask of the fault codes that are far from their sensor's other values, or far more frequent."""
    mask = np.zeros(sheet.values.shape, bool)
    values, sensor_codes = sheet.values, np.broadcast_to(sheet.sensor_codes, mask.shape)

    def count_by_sensor(flags: BoolArray) -> IntArray:
        if values.shape[1] > 1:
            return np.bincount(sensor_codes[0], flags.sum(axis=0), len(sheet.sensor_ids)).astype(np.int64)
        return np.bincount(sensor_codes[:, 0].compress(flags[:, 0]), minlength=len(sheet.sensor_ids))

    highest = np.fmax.reduce(values, axis=None, initial=0)
    for code in FAULT_CODES:
        if code > highest or not (is_code := values == code).any():
            continue
        code_counts = count_by_sensor(is_code)
        near_counts = count_by_sensor((values > 0.9 * code) & (values < 1.1 * code)) - code_counts
        is_fault = code_counts > 3 + near_counts / 10
        if (is_isolated := (code_counts > 0) & (near_counts < 2) & ~is_fault).any():
            is_other = ~np.isin(values, FAULT_CODES) & ~np.isnan(values)
            other_counts, high_counts = count_by_sensor(is_other), count_by_sensor(is_other & (values > code / 3))
            # One spike does not make a code plausible.
            is_fault |= is_isolated & (high_counts < np.maximum(np.clip(other_counts, 1, 2), other_counts / 200))
        if is_fault.any():
            mask |= is_code & is_fault[sheet.sensor_codes]
    return mask


def drop_network_zeros(speeds: DoubleArray, notes: list[str]) -> DoubleArray:
    """Return [time, sensor] `speeds` with NaN at the times when every sensor reads 0, which marks an outage."""
    rows = np.flatnonzero(np.fmax.reduce(speeds, axis=1) == 0)
    zero_counts = np.count_nonzero(speeds[rows] == 0, axis=1)
    is_outage = zero_counts >= max(2, speeds.shape[1] / 4)
    if not is_outage.any():
        return speeds
    report_dropped(notes, int(zero_counts[is_outage].sum()), "speed", "of 0 at times when every sensor reads 0")
    speeds = speeds.copy()
    speeds[rows[is_outage]] = np.nan
    return speeds
