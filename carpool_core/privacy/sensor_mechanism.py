"""The discrete Gaussian mechanism for fixed sensors: where their readings get noise."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from carpool_core.privacy.accounting import get_noise_scale, get_steps_per_unit
from carpool_core.privacy.discrete_gaussian import derive_nonces, sample_noise
from carpool_core.privacy.parameters import PrivacyParameters
from carpool_core.timeseries.table import ReadingTable

_CHUNK_SIZE = 2**17  # values; the temporary arrays stay in the processor's cache


def add_noise(table: ReadingTable, parameters: PrivacyParameters, row_keys: Sequence[bytes]) -> ReadingTable:
    """Return `table` rounded to integer steps, plus noise from each row's key in `row_keys`.

    A key must never be used for two different values of one reading. Values can be negative: clipping them
    would bias small counts upwards.
    """
    if len(row_keys) != len(table.times):
        raise ValueError(f"row_keys has {len(row_keys)} keys for {len(table.times)} rows")
    scale, steps_per_unit = get_noise_scale(parameters, table.measure), get_steps_per_unit(table.measure, table.unit)
    nonces, slots = derive_nonces(table.sensor_ids), table.times // table.interval
    values, chunk_rows = np.empty(table.values.shape, np.float32), max(8, _CHUNK_SIZE // max(1, len(nonces)))
    run_end = 0
    for key, run in groupby(row_keys):
        run_start, run_end = run_end, run_end + len(list(run))
        for start in range(run_start, run_end, chunk_rows):
            rows = slice(start, min(start + chunk_rows, run_end))
            # Not round-half-even, which can move two values one step further apart.
            steps = np.multiply(table.values[rows], steps_per_unit, dtype=np.float64)
            steps += 0.5
            np.floor(steps, out=steps)
            # Both terms are integers, so the sum is exact and no floating-point bit depends on the reading alone.
            steps += sample_noise(key, scale, slots[rows], nonces)
            np.multiply(steps, 1 / steps_per_unit, out=values[rows])
    return replace(table, values=values)
