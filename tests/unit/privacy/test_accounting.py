"""Parameters, calibration and composition, checked against OpenDP."""

import json
import math

import opendp.prelude as dp
import pytest
from pydantic import ValidationError

from carpool_core.common.serialization import to_canonical_json
from carpool_core.privacy.accounting import compose_epsilon, get_noise_scale, get_noise_std, get_release_cost
from carpool_core.privacy.fleet_mechanism import CENTER_KMH, MAX_CONTRIBUTIONS, calibrate_fleet
from carpool_core.privacy.parameters import PrivacyParameters

dp.enable_features("contrib")
DEFAULTS = PrivacyParameters()


def make_gaussian(scale):
    """Return OpenDP's discrete Gaussian mechanism on a vector of integers."""
    return dp.m.make_gaussian(dp.vector_domain(dp.atom_domain(T=int)), dp.l2_distance(T=float), scale)


@pytest.mark.parametrize(("epsilon", "delta"), [(0.1, 1e-12), (1, 1e-6), (4, 1e-6), (16, 1e-3), (100, 1e-9)])
@pytest.mark.parametrize(("measure", "step_count"), [("flow", 1), ("speed", 5)])
def test_calibration_agrees_with_opendp(epsilon, delta, measure, step_count):
    scale = get_noise_scale(PrivacyParameters(epsilon=epsilon, delta=delta, total_epsilon=math.inf), measure)
    profile = dp.c.make_zCDP_to_approxDP(make_gaussian(scale)).map(math.sqrt(16) * step_count)
    assert epsilon * 0.9999 < profile.epsilon(delta) <= epsilon


def test_composition_agrees_with_opendp():
    three_releases = dp.c.make_composition([make_gaussian(get_noise_scale(DEFAULTS, "flow"))] * 3)
    expected = dp.c.make_zCDP_to_approxDP(three_releases).map(4.0).epsilon(1e-6)
    assert compose_epsilon([get_release_cost(DEFAULTS)] * 3, 1e-6) == pytest.approx(expected, rel=1e-4)


def test_fleet_calibration_agrees_with_opendp():
    calibration, cost = calibrate_fleet(DEFAULTS), get_release_cost(DEFAULTS, is_fleet=True)
    norm = math.sqrt(MAX_CONTRIBUTIONS)
    rho = make_gaussian(calibration.count_scale).map(norm) + make_gaussian(calibration.sum_scale).map(norm * CENTER_KMH)
    assert rho == pytest.approx(cost.rho)
    assert 3.999 < compose_epsilon([cost], 1e-6) <= 4

    def get_tail_probability(threshold):
        densities = {noise: math.exp(-(noise**2) / (2 * calibration.count_scale**2)) for noise in range(-99, 100)}
        return sum(density for noise, density in densities.items() if 1 + noise >= threshold) / sum(densities.values())

    max_probability = cost.threshold_delta / MAX_CONTRIBUTIONS
    assert get_tail_probability(calibration.threshold) <= max_probability
    assert get_tail_probability(calibration.threshold - 1) > max_probability


def test_default_noise():
    assert get_noise_std(DEFAULTS, "flow", "vehicles") == pytest.approx(5.07, abs=0.01)
    assert get_noise_std(DEFAULTS, "speed", "km/h") == get_noise_std(DEFAULTS, "speed", "")
    assert get_noise_std(DEFAULTS, "speed", "km/h") == pytest.approx(2.54, abs=0.01)
    assert get_noise_std(PrivacyParameters(epsilon=math.inf), "flow", "vehicles") == 0


@pytest.mark.parametrize("is_fleet", [False, True])
@pytest.mark.parametrize(("epsilon", "total_epsilon", "release_count"), [(4, 8, 3), (1, 2, 3), (4, 4, 1)])
def test_number_of_releases_within_cap(epsilon, total_epsilon, release_count, is_fleet):
    cost = get_release_cost(PrivacyParameters(epsilon=epsilon, total_epsilon=total_epsilon), is_fleet=is_fleet)
    assert compose_epsilon([cost] * release_count, 1e-6) <= total_epsilon
    assert compose_epsilon([cost] * (release_count + 1), 1e-6) > total_epsilon


def test_infinite_epsilon_round_trips_through_canonical_json():
    parameters = PrivacyParameters(epsilon=math.inf, total_epsilon=math.inf)
    content = to_canonical_json(parameters.model_dump(mode="json"))
    assert PrivacyParameters.model_validate_json(content) == parameters
    assert PrivacyParameters.model_validate(json.loads(content)) == parameters


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"epsilon": 10}, "set total_epsilon to at least 10"),
        ({"epsilon": 0}, "use 0.1 to 100"),
        ({"epsilon": math.nan}, "use 0.1 to 100"),
        ({"epsilon": -math.inf}, "use 0.1 to 100"),
        ({"epsilon": True}, "valid number"),
        ({"delta": 0.5}, "less than or equal to 0.001"),
        ({"delta": math.nan}, "delta"),
        ({"speed_sensitivity_kmh": math.inf}, "less than or equal to 10"),
    ],
)
def test_invalid_parameters_are_rejected(fields, message):
    with pytest.raises(ValidationError, match=message):
        PrivacyParameters(**fields)
