"""Builds a simulation's study draft from its options and its table."""

from typing import Any

import numpy as np

from carpool.simulation.inputs import SimulationOptions
from carpool.simulation.local_federation import ORCHESTRATOR_NAME
from carpool.simulation.partitioning import SensorPartition
from carpool_core.common.time import to_datetime
from carpool_core.errors import CarpoolError
from carpool_core.forecasting.holiday_calendar import check_holidays
from carpool_core.forecasting.metrics import compute_split_times, find_test_origins
from carpool_core.secure_aggregation.epoch import MIN_COHORT_SIZE
from carpool_core.study.spec import StudySpec
from carpool_core.study.spec_writer import serialize_spec
from carpool_core.study.templates import TEMPLATES, read_template
from carpool_core.study.toml_reader import ConfigValidationError, validate_config
from carpool_core.timeseries.table import ReadingTable, format_interval
from carpool_datasite.data.shared_runtime import MIN_TRAINING_WINDOWS
from carpool_orchestrator.authoring.drafts import DEFAULT_PURPOSE, StudyDraft, get_default_expiry, get_default_horizon
from carpool_policy.schema import RoundsPolicy

_INPUT_STEP_COUNT = 12  # past steps that one forecast uses as input


def build_draft(table: ReadingTable, partition: SensorPartition, options: SimulationOptions, name: str) -> StudyDraft:
    """Return the draft to simulate; raise CarpoolError if the options or the table do not allow a study.

    `options.study_directory`, if set, supplies the code and settings. The sites always come from `partition`
    and the data settings from `table`.
    """
    base = StudyDraft.from_directory(options.study_directory) if options.study_directory else None
    fields: dict[str, Any] = (
        base.spec.model_dump() if base else {"name": name, "training": dict(TEMPLATES["lstm"]), "selection": {}}
    )
    if fields.get("start_from"):
        raise CarpoolError("Simulated sites hold no earlier study's model", "Remove `start_from` from study.toml")
    default_horizon = base.spec.data.horizon if base else get_default_horizon(table.interval)
    horizon = default_horizon if options.horizon is None else options.horizon
    _check_history(table, partition, horizon)
    validation_from, test_from = (to_datetime(time, table.timezone) for time in compute_split_times(table.times))
    fields |= _drop_none(seed=options.seed) | {
        "orchestrator": ORCHESTRATOR_NAME,
        "purpose": DEFAULT_PURPOSE,
        "sites": list(partition.sensors_by_site),
        "expires": get_default_expiry(),
        "ranges": None,
        "training": fields["training"] | _drop_none(rounds=options.rounds),
        "selection": fields["selection"] | _drop_none(strategy=options.strategy, cohort_size=options.cohort_size),
        "data": {
            "dataset": table.measure,
            "measure": table.measure,
            "unit": table.unit,
            "interval_minutes": table.interval / 60,
            "horizon": horizon,
            # Use a fixed UTC offset: TOML datetimes cannot carry a time zone name.
            "validation_from": validation_from.isoformat(),
            "test_from": test_from.isoformat(),
            "holidays": check_holidays(options.holidays) if options.holidays else base and base.spec.data.holidays,
        },
    }
    try:
        spec = validate_config(StudySpec, fields, "")
    except ConfigValidationError as error:
        raise CarpoolError(f"The options give an invalid study ({'; '.join(error.errors)})", "Correct them") from None
    if spec.planned_sum_count > (max_sums := RoundsPolicy().most_sums):
        raise CarpoolError(f"The sites' policies allow {max_sums:,} sums in a study", "Ask for fewer --rounds")
    code_file, pretrained = (base.code_file, base.pretrained) if base else (read_template("lstm"), None)
    return StudyDraft(code_file, serialize_spec(spec), pretrained)


def _drop_none(**options: object) -> dict[str, object]:
    return {name: value for name, value in options.items() if value is not None}


def _check_history(table: ReadingTable, partition: SensorPartition, horizon: int) -> None:
    """Raise CarpoolError if `table` has too few readings to train and test at `horizon`."""
    min_row_count = max(10 * horizon, 2 * (_INPUT_STEP_COUNT + horizon))
    horizon_text = f"{horizon} steps of {format_interval(table.interval)}"
    if len(table.times) < min_row_count:
        raise CarpoolError(
            f"There is too little history: {len(table.times)} timestamps, and a horizon of {horizon_text} "
            f"needs {min_row_count}",
            "Use a longer period or a shorter --horizon",
        )
    validation_from, test_from = compute_split_times(table.times)
    if horizon > 0 and not len(find_test_origins(table.times, test_from, horizon, table.interval)):
        raise CarpoolError(f"No test reading has another within {horizon_text} before it", "Check the timestamps")
    counts = (~np.isnan(table.values[table.times < validation_from])).sum(axis=0)  # training readings per sensor
    trainable_count = sum(
        counts[sensors].sum() > MIN_TRAINING_WINDOWS for sensors in partition.sensors_by_site.values()
    )
    if trainable_count < MIN_COHORT_SIZE:
        raise CarpoolError(
            f"There is too little history: only {trainable_count} sites have over {MIN_TRAINING_WINDOWS} readings "
            f"to train on before {to_datetime(validation_from, table.timezone)}",
            "Use fewer --sites, or a table with more readings in its first 70%",
        )
