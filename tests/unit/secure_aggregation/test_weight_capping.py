from fractions import Fraction
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from carpool_core.secure_aggregation.epoch import CohortParameters, ParticipantParameters
from tests.unit.secure_aggregation.protocol_harness import build_settings

participant_parameters = st.builds(
    ParticipantParameters,
    samples=st.integers(1, 20) | st.integers(1, 2**48 - 1),
    largest_share=st.sampled_from([0.1, 0.2, 0.25, 0.3, 0.3333, 0.3334, 0.5, 0.75, 1.0]) | st.floats(0.01, 1),
    smallest_cohort=st.sampled_from([3, 3, 3, 4]),
)


@build_settings(200, 10_000)
@given(st.lists(participant_parameters, min_size=4, max_size=8), st.integers(0, 8))
def test_capping_is_minimal_and_meets_limits_for_any_survivors(participants, min_threshold):
    min_threshold = min(min_threshold, len(participants))
    size, cohort = len(participants), CohortParameters.from_participants(participants, min_threshold)
    threshold = max(min_threshold, 2 * size // 3 + 1, *(participant.smallest_cohort for participant in participants))
    # Survivors' shares sum to 1, so their limits must; weights proportional to the limits then suffice.
    feasible = sum(sorted(Fraction(str(participant.largest_share)) for participant in participants)[:threshold]) >= 1
    assert (cohort is not None) == feasible
    if cohort is None:
        return
    assert cohort.threshold == threshold
    for index, (participant, weight) in enumerate(zip(participants, cohort.weights, strict=True)):
        share = max(
            weight / sum(cohort.weights[site] for site in survivors)
            for survivors in combinations(range(size), threshold)
            if index in survivors
        )
        assert share == pytest.approx(cohort.max_shares[index], rel=1e-12)
        assert cohort.max_shares[index] <= participant.largest_share  # exact, as in the policy evaluator
        assert 0 < weight <= participant.samples
        assert weight == participant.samples or cohort.max_shares[index] == participant.largest_share
    # At least one weight is uncapped, so they cannot all be scaled up.
    assert any(weight == participant.samples for weight, participant in zip(cohort.weights, participants, strict=True))


@pytest.mark.parametrize(
    ("samples", "limits", "weights"),
    [
        ([100, 200, 300], [0.75] * 3, [100, 200, 300]),
        ([100, 200, 9000], [0.75] * 3, [100, 200, 900]),
        ([100, 200, 9000, 9000], [0.75] * 4, [100, 200, 900, 900]),
        ([1, 1, 1], [0.2, 0.75, 0.75], [0.5, 1, 1]),
        ([3333, 10**9, 10**9], [0.3333, 0.3333, 0.3334], [3333, 3333, 3334]),
        ([5] + [10**14] * 148, [0.01] * 149, [5] * 149),
    ],
)
def test_capped_weights_match_expected_values(samples, limits, weights):
    participants = [
        ParticipantParameters(samples=count, largest_share=limit) for count, limit in zip(samples, limits, strict=True)
    ]
    assert list(CohortParameters.from_participants(participants).weights) == weights


def test_cohort_with_zero_samples_or_below_min_size_is_infeasible():
    peers = [ParticipantParameters(samples=10)] * 3
    assert CohortParameters.from_participants([*peers, ParticipantParameters(samples=0)]) is None
    assert CohortParameters.from_participants([*peers, ParticipantParameters(samples=10, smallest_cohort=5)]) is None
    assert CohortParameters.from_participants(peers, min_threshold=4) is None
    assert CohortParameters.from_participants([]) is None
