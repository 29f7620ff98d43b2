"""The sampler's distribution and addressing, and the sensitivity that each mechanism relies on."""

import math
from bisect import bisect_right
from collections import Counter
from itertools import accumulate

import h3
import numpy as np
import opendp.prelude as dp
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from carpool_core.privacy.discrete_gaussian import compute_weights, derive_nonces, sample_noise
from carpool_core.privacy.fleet_mechanism import release_day, select_contributions
from carpool_core.privacy.parameters import PrivacyParameters
from carpool_core.privacy.sensor_mechanism import add_noise
from carpool_core.timeseries.table import ReadingTable

dp.enable_features("contrib")
KEY, DEFAULTS = bytes(range(32)), PrivacyParameters()
NONCES = derive_nonces([f"S{index}" for index in range(200)])
CELLS = [h3.cell_to_center_child(area) for area in h3.grid_disk(h3.latlng_to_cell(52.2, 0.12, 7), 1)]


def get_cdf(samples, values):
    return np.searchsorted(np.sort(samples, axis=None), values, "right") / np.size(samples)


@pytest.mark.parametrize("scale", [0.4, 5.07, 25.4])
def test_distribution_agrees_with_opendp(scale):
    mechanism = dp.m.make_gaussian(dp.vector_domain(dp.atom_domain(T=int)), dp.l2_distance(T=float), scale)
    expected, actual = mechanism([0] * 10_000), sample_noise(KEY, scale, np.arange(2000), NONCES)
    values = np.arange(-200, 200)
    # OpenDP cannot be seeded. By the Dvoretzky-Kiefer-Wolfowitz inequality this fails less than once in 1e9 runs.
    assert np.abs(get_cdf(actual, values) - get_cdf(expected, values)).max() < 0.036


@pytest.mark.parametrize("scale", [0.4, 5.07, 264.0])
def test_distribution_agrees_with_formula(scale):
    weights = compute_weights(scale)
    values = np.arange(len(weights)) - len(weights) // 2
    densities = np.exp(-(values**2) / (2 * scale**2))
    probabilities = densities / math.fsum(densities)
    assert sum(weights) == 2**256
    np.testing.assert_allclose([weight / 2**256 for weight in weights], probabilities, rtol=1e-12, atol=2.0**-256)
    samples = sample_noise(KEY, scale, np.arange(5000), NONCES)
    assert np.abs(get_cdf(samples, values) - probabilities.cumsum()).max() < 0.002
    for first, second in ((samples[1:], samples[:-1]), (samples[:, 1:], samples[:, :-1]), (samples[8:], samples[:-8])):
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.004


def test_samples_equal_scalar_inversion_of_keystream():
    """At this scale a seventh of the samples need more than their prefix. It also fixes the stored key's noise."""
    scale, slots, encryptor = 2000.0, range(-100, 200), Cipher(algorithms.AES(KEY), modes.ECB()).encryptor()
    nonce, weights = NONCES[0].tobytes(), compute_weights(scale)
    totals = list(accumulate(weights))

    def encrypt_counter(counter):
        low_half = int.from_bytes(nonce[8:], "little") ^ (counter % 2**64)
        return encryptor.update(nonce[:8] + low_half.to_bytes(8, "little"))

    def sample_slot(slot):
        prefix = encrypt_counter(slot // 8 * 4)[slot % 8 * 2 :][:2][::-1]
        uniform = int.from_bytes(prefix + encrypt_counter(4 * slot + 1)[2:] + encrypt_counter(4 * slot + 2))
        return bisect_right(totals, uniform) - len(weights) // 2

    assert sample_noise(KEY, scale, np.array(slots), NONCES[:1])[:, 0].tolist() == list(map(sample_slot, slots))


def test_sample_depends_only_on_key_slot_and_sensor():
    rng, complete = np.random.default_rng(0), sample_noise(KEY, 25.4, np.arange(1000), NONCES)
    slots, columns = np.sort(rng.choice(1000, 300, replace=False)), rng.permutation(200)[:70]
    np.testing.assert_array_equal(sample_noise(KEY, 25.4, slots, NONCES[columns]), complete[slots][:, columns])
    assert np.mean(sample_noise(bytes(32), 25.4, np.arange(1000), NONCES) == complete) < 0.02


@pytest.mark.parametrize(
    ("measure", "unit", "change", "steps_per_unit", "max_step_count"),
    [("flow", "vehicles", 1, 1, 1), ("speed", "km/h", 0.5, 10, 5), ("speed", "mph", 0.3106, 16.09344, 5)],
)
def test_output_is_on_integer_grid_and_rounding_keeps_sensitivity(
    measure, unit, change, steps_per_unit, max_step_count
):
    def get_noisy_steps(values):
        times, values = np.arange(len(values)) * 900, values.astype(np.float32)[:, None]
        table = ReadingTable(times, values, ("S",), np.zeros((1, 2)), 900, None, measure, unit)
        return add_noise(table, DEFAULTS, [KEY] * len(times)).values[:, 0] * steps_per_unit

    values = np.append(np.arange(0, 100, 1 / 64), np.nan)
    steps, neighbor_steps = get_noisy_steps(values), get_noisy_steps(values + change)
    assert np.isnan(steps).tolist() == np.isnan(values).tolist()
    np.testing.assert_allclose(steps, steps.round(), atol=1e-3)
    assert np.nanmax(np.abs(neighbor_steps - steps).round()) == max_step_count


@pytest.mark.parametrize("interval", [300, 900, 3600])
def test_vehicle_hour_changes_at_most_four_contributions(interval):
    rng = np.random.default_rng(interval)
    visits = [
        (vehicle, slot, cell, int(rng.integers(1, 4)), 30.0)
        for vehicle in range(3)
        for slot in range(0, 3 * 3600, interval)
        for cell in CELLS
    ]

    def count_contributions(visits):
        return Counter(zip(*select_contributions(visits, 0), strict=True))

    complete = count_contributions(visits)
    neighbor = count_contributions([visit for visit in visits if (visit[0], visit[1] // 3600) != (1, 1)])
    assert not neighbor - complete
    assert list((complete - neighbor).values()) == [1] * 4


def test_vehicle_counts_once_in_area_and_its_speed_is_clipped():
    crowd = [(vehicle, 0, CELLS[0], 1, 50.0) for vehicle in range(40)]
    fast_vehicle = [(40, 0, cell, 10, 2500.0) for cell in h3.cell_to_children(h3.cell_to_parent(CELLS[0]))]
    [without], [with_vehicle] = (release_day(visits, 0, DEFAULTS, KEY) for visits in (crowd, crowd + fast_vehicle))
    assert (with_vehicle["count"] - without["count"], with_vehicle["speed_sum"] - without["speed_sum"]) == (1, 60)
