"""Test errors are rounded at each site and again on release, so that a difference reveals no reading."""

import numpy as np
import pytest

from carpool_core.forecasting.metrics import ErrorSums
from carpool_core.queries.evaluation import EVALUATED_MODELS, EvaluationQuery
from carpool_core.queries.rounding import round_count, round_ratio
from tests.unit.selection.pool_factory import build_spec

QUERY, SPEC = EvaluationQuery(), build_spec()


def compute_sums(readings, forecast=100.0):
    """Return the sums of a constant `forecast` of `readings`, with twice the error at the second step."""
    readings = np.asarray(readings, float)[:, None]
    errors, counts = np.abs(readings - forecast) * [1, 2], np.full(2, float(len(readings)))
    return ErrorSums(counts, errors.sum(0), np.square(errors).sum(0), (100 * errors / readings).sum(0), counts)


def encode_site(sums, weight=1.0):
    return QUERY.encode_errors(dict.fromkeys(EVALUATED_MODELS, sums), weight)


def release_metrics(*uploads):
    return QUERY.decode_errors(SPEC, QUERY.release_statistics(sum(uploads)))


def generate_readings(count, seed=0):
    return np.random.default_rng(seed).integers(20, 200, count).astype(float)


@pytest.mark.parametrize(("value", "expected"), [(0, 0), (0.00123456, 0.00123), (9.9951, 10), (372_458, 372_000)])
def test_ratio_has_three_significant_digits(value, expected):
    assert round_ratio(value) == expected


@pytest.mark.parametrize(("count", "expected"), [(0, 0), (7, 7), (99, 99), (504, 500), (996, 1000), (123_456, 120_000)])
def test_count_has_two_significant_digits(count, expected):
    assert (round_count(count), type(round_count(float(count)))) == (expected, int)


def test_released_metrics_are_rounded_and_close_to_the_exact_ones():
    sums = [compute_sums(generate_readings(count, seed)) for seed, count in enumerate((517, 2345, 10_987))]
    exact, released = sum(sums[1:], sums[0]), release_metrics(*map(encode_site, sums))
    assert tuple(released) == EVALUATED_MODELS
    for metrics in released.values():
        ratios = [metrics.mae, metrics.rmse, metrics.mape, *metrics.mae_by_step]
        assert ratios == pytest.approx([exact.mae, exact.rmse, exact.mape, *exact.mae_by_step], rel=0.01)
        assert (ratios, metrics.scored) == (list(map(round_ratio, ratios)), 28_000)


def test_sites_input_is_rounded_before_the_sum():
    """Members see the exact total, so rounding only on release would not protect a site from them."""
    sums = ErrorSums(*np.array([[1234.0], [9876.54], [123_456.7], [5432.1], [987]]).repeat(2, axis=1))
    *encoded, is_contributor = encode_site(sums, weight=0.5)
    expected = np.repeat([1200, 8.0 * 1200, 100 * 1200, 5.5 * 990, 990], 2) * 0.5
    assert (encoded, is_contributor) == (pytest.approx(np.tile(expected, len(EVALUATED_MODELS))), 1)


def test_difference_of_two_studies_does_not_determine_an_added_reading():
    """With exact sums, 100 * (difference in absolute error) / (difference in percent error) is the reading."""
    readings = generate_readings(504)
    exact = compute_sums([*readings, 90]).to_vector() - compute_sums(readings).to_vector()
    assert 100 * exact[2] / exact[6] == pytest.approx(90)

    baseline = encode_site(compute_sums(readings))
    differences = [tuple(encode_site(compute_sums([*readings, reading])) - baseline) for reading in range(20, 200)]
    assert differences.count(differences[90 - 20]) >= 5
    assert len(set(differences)) < len(differences) / 4


def test_site_without_test_readings_is_no_contributor():
    empty, scored = encode_site(ErrorSums.create_empty(2)), encode_site(compute_sums(generate_readings(600)), 0.1)
    assert len(empty) == QUERY.get_encoding(SPEC, 0).statistic_count
    assert (empty.any(), QUERY.count_contributors(empty + scored + scored)) == (False, 2)
    metrics = release_metrics(empty)["federated"]
    assert (metrics.scored, metrics.mae, metrics.rmse, metrics.mae_by_step) == (0, None, None, (None, None))


def test_negative_total_from_a_faulty_member_gives_finite_metrics():
    upload = encode_site(compute_sums(generate_readings(600)))
    assert np.isfinite(QUERY.release_statistics(-upload)).all()


@pytest.mark.parametrize("released", [(), (1.0,) * 17])
def test_withheld_or_misshapen_statistics_decode_to_nothing(released):
    assert QUERY.decode_errors(SPEC, released) == {}
