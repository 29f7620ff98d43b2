"""Arbitrary input bytes raise only the documented exceptions, and valid input is still accepted."""

import struct
import tracemalloc
from collections import Counter
from compression import zstd
from contextlib import suppress
from functools import cache
from unittest.mock import patch

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import carpool_core.study.messages  # noqa: F401 (its kinds are fuzzed too)
from carpool_core.secure_aggregation import server
from carpool_core.secure_aggregation.hazmat import bfv
from carpool_core.secure_aggregation.messages import MaskedInputResponse, UnmaskRequest, UnmaskResponse
from carpool_core.transport.messages import Message, RequestRefusedError, pack_record, unpack_record
from tests.support.mutation_strategies import arbitrary_values, mutate_bytes, mutate_one_value
from tests.unit.secure_aggregation.protocol_harness import STUDY, ProtocolHarness, build_settings, round_trip


@cache
def build_sample_messages():
    harness, messages = ProtocolHarness(3), []

    def record_messages(protocol):
        for batch in protocol:
            for site, request in batch.requests.items():
                batch.receive(site, response := harness.by_id[site].handle_request(request))
            messages.extend([request, response])

    record_messages(server.run_handshake(STUDY, 1, harness.ids, harness.cards))
    epoch_config = harness.sites[0].membership.terms
    record_messages(
        server.run_aggregation(
            epoch_config, harness.build_request(harness.ids, epoch=1), harness.encoding, harness.cards
        )
    )
    signatures = dict.fromkeys(harness.ids, messages[-1].signature)
    return [
        *messages,
        UnmaskRequest(round=1, signatures=signatures),
        UnmaskResponse(round=1, shares=messages[-1].shares),
    ]


def test_mutated_message_parses_or_raises_value_error():
    outcomes = Counter()

    @build_settings(150, 30_000)
    @given(st.data())
    def parse_mutation(data):
        message = build_sample_messages()[data.draw(st.integers(0, 13))]
        assert round_trip(message) == message
        message_type = data.draw(
            st.just(type(message)) | st.sampled_from(sorted(Message._types_by_kind)).map(Message.get_message_type)
        )
        content = data.draw(
            mutate_bytes(pack_record(message))
            | mutate_one_value(message.model_dump()).map(msgpack.packb)
            | arbitrary_values.map(msgpack.packb)
        )
        try:
            parsed = unpack_record(message_type, content)
        except ValueError:
            outcomes["rejected"] += 1
            return
        outcomes["parsed"] += parsed != message
        assert round_trip(parsed) == parsed

    parse_mutation()
    assert outcomes["parsed"] and outcomes["rejected"], outcomes


def run_mutated_protocol(step_index, in_request, data):
    """Run a handshake and a sum in which one message to or from one site is mutated; assert a decrypted sum correct.

    Return whether the message changed, and whether the sum was decrypted.
    """
    harness, is_changed = ProtocolHarness(4), False
    target = harness.sites[0]
    original_respond, counter = target.respond, iter(range(7))

    def mutate_message(message):
        nonlocal is_changed
        fields = data.draw(mutate_one_value(message.model_dump()))
        try:
            mutated = unpack_record(type(message), msgpack.packb(fields))
        except ValueError:
            return message
        is_changed = pack_record(mutated) != pack_record(message)
        return mutated

    def respond(request):
        if next(counter) != step_index:
            return original_respond(request)
        return original_respond(mutate_message(request)) if in_request else mutate_message(original_respond(request))

    target.respond = respond
    if harness.run_handshake() and (result := harness.run_aggregation()):
        with suppress(RequestRefusedError):
            harness.assert_sum_correct(result[0], harness.sites[1].decrypt_sum(*result))
            return is_changed, True
    return is_changed, False


@pytest.mark.filterwarnings("ignore:Generating overly large repr")
def test_mutated_message_yields_refusal_or_correct_sum():
    outcomes = Counter()

    @build_settings(120, 3000)
    @given(st.integers(0, 5), st.booleans(), st.data())
    def run_example(step_index, in_request, data):
        is_changed, is_decrypted = run_mutated_protocol(step_index, in_request, data)
        assert is_changed or is_decrypted, "no message changed, but the sum was refused"
        outcomes["unchanged" if not is_changed else "tolerated" if is_decrypted else "refused"] += 1

    run_example()
    print(dict(outcomes))
    assert outcomes.keys() == {"unchanged", "tolerated", "refused"}, outcomes


@cache
def get_sample_ciphertext():
    """Return a cipher and one ciphertext, both the same in every run: a separate SEAL context has a fixed seed."""
    api = bfv._get_context().api
    parameters = api.EncryptionParameters(api.SCHEME_TYPE.BFV)
    parameters.set_random_generator(api.Blake2xbPRNGFactory([0] * 8))
    with patch.object(api, "EncryptionParameters", return_value=parameters):
        seeded_context = bfv._BfvContext()
    with patch.object(bfv, "_get_context", return_value=seeded_context):
        cipher = bfv.BfvCipher(bfv.generate_secret_key())
    return cipher, cipher.encrypt(np.arange(bfv.SLOTS_PER_BLOCK, dtype=np.uint64))[0]


def test_only_the_sample_ciphertext_is_deterministic():
    assert get_sample_ciphertext.__wrapped__()[1] == get_sample_ciphertext()[1]
    assert bfv.generate_secret_key() != bfv.generate_secret_key()


def compress_block(payload):
    frame = zstd.compress(payload)
    return get_sample_ciphertext()[1][:8] + struct.pack("<Q", 16 + len(frame)) + frame


@build_settings(150, 30_000)
@given(st.data())
def test_corrupt_ciphertext_is_added_atomically(data):
    cipher, valid_block = get_sample_ciphertext()
    payload = zstd.decompress(valid_block[16:])
    block = data.draw(
        mutate_bytes(valid_block)
        | mutate_bytes(payload[:120]).map(lambda start: compress_block(start + payload[120:]))
        | mutate_bytes(payload[-120:]).map(lambda end: compress_block(payload[:-120] + end))
    )
    total = bfv.CiphertextAccumulator(2 * bfv.SLOTS_PER_BLOCK)
    total.add([valid_block, valid_block])
    try:
        total.add([valid_block, block])
        added_count = 2
    except bfv.MalformedCiphertextError:
        added_count = 1
    assert cipher.decrypt(total.subtract_masks(np.zeros(2 * bfv.SLOTS_PER_BLOCK, np.uint64)))[7] == 7 * added_count


def test_oversized_ciphertext_is_not_decompressed():
    cipher, valid_block = get_sample_ciphertext()
    payload = zstd.decompress(valid_block[16:])
    assert cipher.decrypt([compress_block(payload)])[7] == 7
    with pytest.raises(bfv.MalformedCiphertextError, match=r"at most \d+ bytes decompressed"):
        cipher.decrypt([compress_block(payload + bytes(10**7))])


@pytest.mark.parametrize(
    "frame",
    [  # a header that declares 1,000 bytes, 100 blocks that each expand to 65,536 bytes, and an end marker
        bytes.fromhex("28b52ffd 8038 e8030000" + "020008 00" * 100 + "010000"),
        bytes.fromhex("27b52ffd 8038 e8030000" + "000005 f100000000" * 100 + "c00000"),
    ],
    ids=["current format", "legacy format 0.7"],
)
def test_ciphertext_is_not_decompressed_beyond_its_declared_size(frame):
    cipher, valid_block = get_sample_ciphertext()
    tracemalloc.start()
    try:
        with pytest.raises(bfv.MalformedCiphertextError):
            cipher.decrypt([valid_block[:16] + frame])
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("content", "max_bytes"),
    [
        (b"\xdc\xff\xff" * 1000, 10**6),
        (b"\x91" * 100_000, 10**6),
        (b"\xdc\x00\x64" + (b"\xdc\xff\xff" + b"\x00" * 0xFFFF) * 100, 25 * 10**6),
    ],
    ids=["claimed lengths", "nesting", "millions of values"],
)
def test_unpack_memory_is_bounded(content, max_bytes):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError):
            unpack_record(MaskedInputResponse, content)
        assert tracemalloc.get_traced_memory()[1] < max_bytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("mode", [1, 2], ids=["zlib", "zstd"])
@pytest.mark.parametrize("header_offset", [73, -81], ids=["coefficients", "seed"])
def test_compressed_object_inside_a_ciphertext_is_rejected_before_seal_reads_it(header_offset, mode):
    cipher, valid_block = get_sample_ciphertext()
    payload = bytearray(zstd.decompress(valid_block[16:]))
    assert payload[header_offset:].startswith(valid_block[:5])
    payload[header_offset + 5] = mode
    with pytest.raises(bfv.MalformedCiphertextError, match="nested"):
        cipher.decrypt([compress_block(payload)])


def test_compressed_object_inside_a_secret_key_is_rejected_before_seal_reads_it():
    key = bfv.generate_secret_key()
    payload = bytearray(zstd.decompress(key[16:]))
    payload[payload.index(key[:5]) + 5] = 2
    with pytest.raises(bfv.MalformedCiphertextError, match="nested"):
        bfv.BfvCipher(compress_block(payload))


def test_secret_key_cannot_declare_more_words_than_it_has():
    key = bfv.generate_secret_key()
    payload = bytearray(zstd.decompress(key[16:]))
    struct.pack_into("<Q", payload, payload.index(key[:5]) + 16, 2**40)
    with pytest.raises(bfv.MalformedCiphertextError, match=f"declares {2**40} words"):
        bfv.BfvCipher(compress_block(payload))


def test_empty_ciphertext_cannot_declare_an_arbitrary_word_count():
    cipher, valid_block = get_sample_ciphertext()
    payload = bytearray(zstd.decompress(valid_block[16:]))
    struct.pack_into("<Q", payload, 33, 0)  # with no polynomials, SEAL does not limit the word count
    struct.pack_into("<Q", payload, 73 + 16, 100)
    with pytest.raises(bfv.MalformedCiphertextError, match="declares 100 words"):
        cipher.decrypt([compress_block(payload)])


def test_ciphertext_array_size_cannot_hide_a_compressed_seed():
    cipher, valid_block = get_sample_ciphertext()
    payload = bytearray(zstd.decompress(valid_block[16:]))
    struct.pack_into("<Q", payload, 73 + 8, len(payload) - 73)
    payload[-81 + 5] = 2
    # The header check skips the seed, so it relies on SEAL to reject the array's size first.
    with pytest.raises(bfv.MalformedCiphertextError, match="invalid data size"):
        cipher.decrypt([compress_block(payload)])
