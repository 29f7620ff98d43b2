"""An empirical audit of the private copy, and the time to make it compared with loading its readings.

The audit gives an attacker who knows every other reading many copies with and without one worst-case trip. The
attacker thresholds the sum of the readings that the trip changes, which is the likelihood-ratio test. Confidence
bounds on its two rates give a lower bound on epsilon. Each copy goes through `add_noise`, as a site's does.
"""

import argparse
import asyncio
import math
import secrets
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from carpool_core.privacy.accounting import get_noise_scale, get_steps_per_unit
from carpool_core.privacy.parameters import PrivacyParameters
from carpool_core.privacy.sensor_mechanism import add_noise
from carpool_core.timeseries.table import Measure, ReadingTable
from carpool_datasite.data.operations import import_readings
from tests.integration.privacy.private_site import PrivateSite, build_table

PARAMETERS = PrivacyParameters()
# A quarter of the readings per trip halves the noise. The audited trip still changes 16.
HALF_NOISE = PrivacyParameters(max_readings_per_trip=PARAMETERS.max_readings_per_trip // 4)
BATCH_TRIALS = 250_000
ERROR_PROBABILITY = 0.001  # that any reported lower bound exceeds the true epsilon
THRESHOLDS = np.arange(2.5, 5.1, 0.25)  # in standard deviations of the attacker's sum


def count_detections(measure: Measure, parameters: PrivacyParameters, has_trip: bool, trial_count: int) -> np.ndarray:
    """Return, for each of THRESHOLDS, in how many copies the attacker reports the trip. A row is one trial."""
    reading_count, unit = PARAMETERS.max_readings_per_trip, "vehicles" if measure == "flow" else "km/h"
    change = (1 if measure == "flow" else PARAMETERS.speed_sensitivity_kmh) * has_trip
    table = build_table(1, reading_count, measure, unit)
    values = np.full((BATCH_TRIALS, reading_count), 50 + change, np.float32)
    table = replace(table, times=np.arange(BATCH_TRIALS) * table.interval, values=values)
    sum_std = get_noise_scale(parameters, measure) / get_steps_per_unit(measure, unit) * math.sqrt(reading_count)
    counts = np.zeros(len(THRESHOLDS), np.int64)
    for _ in range(trial_count // BATCH_TRIALS):
        copy = add_noise(table, parameters, [secrets.token_bytes(32)] * BATCH_TRIALS)
        scores = (copy.values.sum(axis=1) - 50 * reading_count) / sum_std
        counts += (scores[scores > THRESHOLDS[0], None] > THRESHOLDS).sum(axis=0)
    return counts


def bound_rate(count: int, trial_count: int, limit: float) -> float:
    """Return the Chernoff confidence bound on a binomial rate, in the direction of `limit` (0 or 1)."""
    observed, log_odds = count / trial_count, math.log(2 * len(THRESHOLDS) / ERROR_PROBABILITY)
    inside, outside = observed, limit
    while (rate := (inside + outside) / 2) not in (inside, outside) and abs(outside - inside) > 1e-15:
        divergence = sum(p * math.log(p / q) for p, q in ((observed, rate), (1 - observed, 1 - rate)) if p)
        inside, outside = (rate, outside) if trial_count * divergence < log_odds else (inside, rate)
    return outside


def audit_epsilon(measure: Measure, parameters: PrivacyParameters, trial_count: int) -> float:
    """Return a lower bound on the epsilon of a copy made with `parameters`, for a trip of 16 readings."""
    absent, present = (count_detections(measure, parameters, has_trip, trial_count) for has_trip in (False, True))
    ratios = [
        (bound_rate(true_count, trial_count, 0) - parameters.delta) / bound_rate(false_count, trial_count, 1)
        for false_count, true_count in zip(absent.tolist(), present.tolist(), strict=True)
    ]
    return math.log(max(1, *ratios))


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    """Return the lowest CPU time of three calls."""
    durations = []
    for _ in range(3):
        start = time.process_time()
        function()
        durations.append(time.process_time() - start)
    return min(durations)


def report_speed(table: ReadingTable) -> None:
    """Print the CPU time of loading `table` from a site's store, and of loading its private copy."""
    data = {"dataset": table.measure, "measure": table.measure, "unit": table.unit, "interval_minutes": 5}
    with tempfile.TemporaryDirectory() as directory:
        owner = PrivateSite.create(Path(directory))
        import_readings(owner.site, table.measure, table)
        start = time.process_time()
        access = owner.charge_study(**data)
        charge_seconds = time.process_time() - start
        load_seconds = measure_cpu_seconds(lambda: asyncio.run(access.load()))
        noise_seconds = measure_cpu_seconds(lambda: asyncio.run(access.load_private())) - load_seconds
    print(
        f"{table.reading_count:,} readings of {table.measure}: load {load_seconds:.3f} s, making the copy "
        f"{noise_seconds:.3f} s more ({noise_seconds / load_seconds:.2f} x the load); "
        f"approval and the first charge {charge_seconds:.3f} s"
    )


def main() -> None:
    """Run both benchmarks. Exit with an error if a bound is on the wrong side of the claim."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=5_000_000, help="copies with the trip, and copies without")
    trial_count = max(1, parser.parse_args().trials // BATCH_TRIALS) * BATCH_TRIALS
    report_speed(build_table(35, 1000, "flow", "vehicles", 300, "Europe/Berlin"))
    report_speed(build_table(350, 100, "speed", "mph", 300, "Europe/Berlin"))
    measures: tuple[Measure, ...] = "flow", "speed"
    for measure in measures:
        bound, half_bound = (audit_epsilon(measure, parameters, trial_count) for parameters in (PARAMETERS, HALF_NOISE))
        print(f"{measure}: epsilon {PARAMETERS.epsilon:g}, lower bound {bound:.2f}; half the noise {half_bound:.2f}")
        if not bound < PARAMETERS.epsilon < half_bound:
            raise SystemExit("The claimed epsilon does not lie between the two bounds")


if __name__ == "__main__":
    main()
