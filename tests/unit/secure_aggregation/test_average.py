"""The encrypted average equals the plaintext average, within the documented error and upload size."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from carpool_core.identity.audit_log import SignedLogHead
from carpool_core.secure_aggregation.encoding import STATISTIC_LIMIT, STATISTIC_STEP, VectorEncoding
from carpool_core.secure_aggregation.epoch import CohortParameters, ParticipantParameters
from carpool_core.secure_aggregation.hazmat import bfv
from carpool_core.secure_aggregation.hazmat.bfv import MAX_COHORT_SIZE, PRIME, SLOTS_PER_BLOCK
from carpool_core.secure_aggregation.hazmat.homomorphic_mac import MAC_SLOTS
from carpool_core.secure_aggregation.messages import StatementRequest
from carpool_core.study.messages import AggregateReport
from carpool_core.transport import chunking
from carpool_core.transport.envelope import Chunk, PacketCodec
from carpool_core.transport.messages import RequestRefusedError, pack_record
from tests.unit.secure_aggregation.protocol_harness import (
    STATE,
    STEPS,
    STUDY,
    THOROUGH,
    ProtocolHarness,
    build_settings,
)

BLOCK_CAPACITY = 2 * (SLOTS_PER_BLOCK - MAC_SLOTS)
TRAINING_BLOCK_CAPACITY = BLOCK_CAPACITY - 3 * 9  # training adds three statistics of nine digits
BOUNDARIES = [BLOCK_CAPACITY + base + delta for base in (0, 2 * SLOTS_PER_BLOCK) for delta in (-19, -18, -17, -1, 0, 1)]

participant_parameters = st.builds(
    ParticipantParameters,
    samples=st.integers(1, 10_000) | st.sampled_from([1, 10**6, 2**48 - 1]),
    largest_share=st.sampled_from([0.4, 0.75, 1.0]),
)


@build_settings(40, 1500)
@given(
    participants=st.lists(participant_parameters, min_size=3, max_size=12),
    encoding=st.builds(
        VectorEncoding,
        value_count=st.integers(0, 50) | st.sampled_from(BOUNDARIES),
        bound=st.sampled_from([1e-6, 0.3, 1.0, 1e4]),
        statistic_count=st.sampled_from([0, 2]),
    ),
    extreme=st.sampled_from([None, 1, -1, "signs"]),
    data=st.data(),
)
def test_average_matches_equation_2_over_survivors(participants, encoding, extreme, data):
    harness = ProtocolHarness.with_epoch(participants, encoding)
    for site in harness.sites if extreme else ():
        signs = np.sign(harness.sites[0].values) if extreme == "signs" else np.full(encoding.value_count, extreme)
        site.values = signs * encoding.bound
    threshold = max(3, 2 * len(participants) // 3 + 1)
    dropouts = data.draw(
        st.dictionaries(
            st.sampled_from(harness.ids), st.sampled_from(STEPS), max_size=len(participants) - threshold + 1
        )
    )
    result = harness.run_aggregation(dropped={(step, site) for site, step in dropouts.items()})
    if not set(dropouts.values()) & set(STEPS[:2]):  # all sites survive, so step 4 does not run
        dropouts = {site: step for site, step in dropouts.items() if step != "unmask"}
    if len(participants) - len(dropouts) < threshold:
        assert result is None
        return
    assert result[0].survivors == tuple(site for site in harness.ids if dropouts.get(site) not in STEPS[:2])
    first, last = harness.sites[0].decrypt_sum(*result), harness.sites[-1].decrypt_sum(*result)
    harness.assert_sum_correct(result[0], first)
    assert first.average.tobytes() == last.average.tobytes()


def test_average_is_weighted_by_sample_count():
    harness = ProtocolHarness.with_epoch(
        [ParticipantParameters(samples=samples) for samples in (100, 200, 700)], VectorEncoding(value_count=1)
    )
    for site, value in zip(harness.sites, (1.0, -1.0, 0.5), strict=True):
        site.values = np.array([value])
    assert harness.sites[0].decrypt_sum(*harness.run_aggregation()).average[0] == pytest.approx(0.25, abs=6e-6)


@pytest.mark.usefixtures("separate_unmask_step")
@pytest.mark.parametrize("step", STEPS)
def test_sum_fails_if_dropout_leaves_fewer_than_min_threshold(step):
    harness = ProtocolHarness.with_epoch(5)
    assert harness.run_aggregation(harness.build_request(min_threshold=5), dropped={(step, harness.ids[2])}) is None


@pytest.mark.usefixtures("separate_unmask_step")
@pytest.mark.parametrize("step", STEPS)
def test_malformed_response_excludes_only_its_sender(step):
    corruption = {
        "share": {"sealed": b"short"},
        "upload": {"blocks": (b"no ciphertext",)},
        "agree": {"signature": bytes(64)},
        "unmask": {"shares": b"short"},
    }[step]
    harness = ProtocolHarness.with_epoch(4)
    result = harness.run_aggregation(
        alter=lambda current_step, site, response: (
            response.replace(**corruption) if (current_step, site) == (step, harness.ids[0]) else response
        )
    )
    assert len(result[0].survivors) == (3 if step in STEPS[:2] else 4)
    harness.assert_sum_correct(result[0], harness.sites[1].decrypt_sum(*result))


@pytest.mark.parametrize("shares", [b"", b"short"])
def test_sum_without_dropout_takes_three_steps_despite_withheld_shares(shares):
    harness = ProtocolHarness.with_epoch(4)
    target = ("agree", harness.ids[0])
    result = harness.run_aggregation(
        alter=lambda *args: args[2].replace(shares=shares) if args[:2] == target else args[2]
    )
    assert tuple(harness.responses) == STEPS[:3]
    harness.assert_sum_correct(result[0], harness.sites[1].decrypt_sum(*result))


def count_sent_bytes(harness):
    """Return the bytes that the first site sends to the relay in a round, including its final report."""
    site = harness.sites[0]
    report = AggregateReport(round=2**40, state=STATE, clipped_count=256, validation_error=1.5, step_size=0.5)
    head = SignedLogHead(site.id, 0, bytes(32), bytes(64))
    return sum(
        len(
            PacketCodec(site.identity.keys).encrypt_chunk(
                Chunk(STUDY, message.kind, bytes(16), 0, 1, head, part), harness.cards[site.id]
            )
        )
        for message in [*(responses[site.id] for responses in harness.responses.values()), report]
        for part in chunking.split_chunks(pack_record(message))
    )


@pytest.mark.parametrize("parameter_count", [1, TRAINING_BLOCK_CAPACITY + 1, 51_212, 300_000])
def test_upload_is_at_most_four_bytes_per_parameter_plus_32_kb(parameter_count):
    harness = ProtocolHarness.with_epoch(3, VectorEncoding(value_count=parameter_count, statistic_count=3))
    result = harness.run_aggregation()
    harness.assert_sum_correct(result[0], harness.sites[0].decrypt_sum(*result))
    assert count_sent_bytes(harness) <= 4 * parameter_count + 32_000


@pytest.mark.parametrize("dropout_count", [0, 85][: 1 + THOROUGH])
@pytest.mark.usefixtures("cached_signature_checks")
def test_max_cohort_sums_values_at_the_bound(dropout_count):
    harness = ProtocolHarness(
        [ParticipantParameters(samples=1000)] * MAX_COHORT_SIZE, VectorEncoding(value_count=4, statistic_count=3)
    )
    dealer = harness.sites[0]
    for site in harness.sites:
        site.values, site.statistics = np.array([1.0, 1, -1, -1]), np.array([2.0**40 - 1, -1023, 1])
    for site in harness.sites[2:]:  # for speed, only the second site handles its join request
        site.respond = lambda request, site=site: (
            site.handle_request(request) if isinstance(request, StatementRequest) else request
        )
    harness.run_handshake()
    assert harness.sites[1].membership == dealer.membership
    harness.epoch_config = dealer.membership.terms
    for site in harness.sites[2:]:
        del site.respond
        site.membership = dealer.membership

    result = harness.run_aggregation(
        dropped={(STEPS[index % 4], harness.ids[-1 - index]) for index in range(dropout_count)}
    )
    harness.assert_sum_correct(result[0], dealer.decrypt_sum(*result))
    sent_bytes = count_sent_bytes(harness)
    print(f"{sent_bytes} bytes")
    assert sent_bytes <= 32_000  # a model with no parameters has the most ciphertext padding


def test_cohort_above_max_size_is_rejected():
    assert CohortParameters.from_participants([ParticipantParameters(samples=10)] * MAX_COHORT_SIZE).threshold == 171
    assert CohortParameters.from_participants([ParticipantParameters(samples=10)] * (MAX_COHORT_SIZE + 1)) is None


def test_cohort_of_two_is_rejected():
    harness = ProtocolHarness.with_epoch(3)
    with pytest.raises(RequestRefusedError, match="limits"):
        harness.sites[0].handle_request(harness.build_request(harness.ids[:2]))


def test_max_cohort_leaves_noise_budget():
    cipher, total, rng = (
        bfv.BfvCipher(bfv.generate_secret_key()),
        bfv.CiphertextAccumulator(SLOTS_PER_BLOCK),
        np.random.default_rng(0),
    )
    *uploads, masks = rng.integers(0, PRIME, (MAX_COHORT_SIZE + 1, SLOTS_PER_BLOCK), np.uint64)
    for slots in uploads:
        total.add(cipher.encrypt(slots))
    blocks = total.subtract_masks(masks)
    assert np.array_equal(cipher.decrypt(blocks), (sum(uploads) + PRIME - masks) % PRIME)
    (ciphertext,) = bfv._get_context().load_ciphertexts(blocks)
    budget = cipher._decryptor.invariant_noise_budget(ciphertext)
    print(f"{budget} bits")
    assert budget >= 5


@build_settings(60, 1500)
@given(
    weights=st.lists(st.integers(1, 2**48), min_size=1, max_size=4),
    size=st.integers(3, MAX_COHORT_SIZE) | st.just(MAX_COHORT_SIZE),
    statistic=st.floats(-STATISTIC_LIMIT, STATISTIC_LIMIT, exclude_min=True, exclude_max=True)
    | st.sampled_from([2.0**33 - STATISTIC_STEP, STATISTIC_STEP - 2.0**33]),
)
def test_encoded_sum_does_not_overflow(weights, size, statistic):
    encoding, weights = VectorEncoding(value_count=8, statistic_count=1), (weights * size)[:size]
    values = np.array([1.0, 1, 1, -1, -1, 1, -1, -1])  # covers every pair of signs within a slot
    total = sum(encoding.encode(values, weight / sum(weights), np.array([statistic])) for weight in weights)
    average, statistics = encoding.decode(total % PRIME, 1.0)
    assert np.abs(average - values).max() <= size * encoding.rounding_step / 2 * (1 + 1e-9)
    assert statistics[0] == float(round(statistic / STATISTIC_STEP) * size) * STATISTIC_STEP


@pytest.mark.parametrize(
    ("values", "statistics"),
    [([1.000001], [0]), ([np.nan], [0]), ([-np.inf], [0]), ([0], [np.nan]), ([0], [STATISTIC_LIMIT]), ([0, 0], [0])],
)
def test_encode_rejects_out_of_range_or_misshapen_input(values, statistics):
    with pytest.raises(ValueError, match=r"out of bounds|does not fit"):
        VectorEncoding(value_count=1, statistic_count=1).encode(
            np.array(values, float), 1.0, np.array(statistics, float)
        )


def test_clip_update_preserves_direction_and_reports_scaling():
    encoding = VectorEncoding(value_count=2, bound=0.5)
    values, scaled_down = encoding.clip_update(np.array([2, -1], np.float32))
    assert (values.tolist(), scaled_down) == ([0.5, -0.25], True)
    assert encoding.clip_update(values)[1] is False
