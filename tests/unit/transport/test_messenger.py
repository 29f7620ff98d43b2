"""Packet encryption, chunking and the messenger, with real homes and a fake relay."""

import json
import random
import resource
import signal
from collections import defaultdict
from dataclasses import replace
from hashlib import sha256
from types import SimpleNamespace

import msgpack
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from hypothesis import given
from hypothesis import strategies as st

from carpool_core.errors import CarpoolError
from carpool_core.identity.home import PartyHome
from carpool_core.identity.keys import DomainTag, PrivateKeys
from carpool_core.identity.party_certificate import PartyCertificate
from carpool_core.secure_aggregation.messages import JoinEpochResponse, MaskedInputResponse, ShareKeysRequest
from carpool_core.transport import chunking, envelope
from carpool_core.transport.envelope import Chunk, InvalidPacketError, PacketCodec
from carpool_core.transport.messages import Refusal, SyftPayload, pack_record, unpack_record
from carpool_core.transport.messenger import Messenger
from carpool_core.transport.relay import CHUNK_BYTES, MAX_PACKET_BYTES, Delivery
from tests.support.audit_log import append_raw_entry
from tests.support.mutation_strategies import mutate_bytes
from tests.unit.secure_aggregation.protocol_harness import STUDY, build_settings


class FakeRelay:
    """A relay with one list as its mailbox, which tests can edit. `receive_packets` ends when it is empty."""

    def __init__(self):
        self.mailbox, self.objects, self.acknowledged_count = [], {}, 0

    async def send(self, recipient, packet, transient=False):
        self.mailbox.append(packet)

    async def receive_packets(self):
        while self.mailbox:
            yield Delivery(self.mailbox.pop(0), self._acknowledge)

    async def _acknowledge(self):
        self.acknowledged_count += 1

    async def put_object(self, key, packet):
        self.objects[key] = packet

    async def get_object(self, owner, key):
        return self.objects.get(key)

    async def delete_object(self, key):
        self.objects.pop(key, None)

    async def close(self):
        pass


def create_parties(directory):
    """Create four homes on one fake relay. All trust Ann, Bob and Cy; none trusts Eve."""
    homes, relay = {}, FakeRelay()
    for name in ("ann", "bob", "cy", "eve"):
        keys = PrivateKeys.generate()
        homes[name] = PartyHome.create(directory / name, PartyCertificate.issue(name, "site", keys), keys)
    for home in homes.values():
        home.trusted.add_cards([homes[name].card for name in ("ann", "bob", "cy")])
    messengers = SimpleNamespace(**{name: Messenger(home, relay) for name, home in homes.items()})
    return SimpleNamespace(**homes, messengers=messengers, relay=relay)


@pytest.fixture
def parties(tmp_path):
    """New parties for a test that changes their state."""
    return create_parties(tmp_path)


@pytest.fixture(scope="module")
def shared_parties(tmp_path_factory):
    """Parties shared by the tests that do not change their state."""
    return create_parties(tmp_path_factory.mktemp("parties"))


def build_chunk(home, content=b"\x80", kind=JoinEpochResponse.kind, **changes):
    return replace(Chunk(STUDY, kind, bytes(16), 0, 1, home.log.get_head(), content), **changes)


def encrypt_for_bob(parties, sender, chunk=None):
    return PacketCodec(sender.keys).encrypt_chunk(chunk or build_chunk(sender), parties.bob.card)


def decrypt_as(home, packet):
    return PacketCodec(home.keys).decrypt_packet(packet, home.trusted.load_cards())


async def receive_bob_messages(parties):
    return [inbound async for inbound in parties.messengers.bob.receive_messages()]


def read_log_entries(home):
    return [json.loads(line) for line in home.log.path.read_bytes().splitlines()]


def test_packet_reveals_only_its_sender_to_the_relay(shared_parties):
    chunk = build_chunk(shared_parties.ann, b"planted words".ljust(CHUNK_BYTES))
    packet = encrypt_for_bob(shared_parties, shared_parties.ann, chunk)
    assert decrypt_as(shared_parties.bob, packet) == chunk
    assert len(packet) <= MAX_PACKET_BYTES
    assert not any(secret in packet for secret in (b"planted", bytes.fromhex(STUDY), chunk.head.hash))


KEY_HEADER_BYTES = 161  # version, sender, signature and sealed key


@pytest.mark.parametrize("key_cached", [False, True])
def test_packet_with_any_modified_byte_is_rejected(shared_parties, key_cached):
    packet, bob_codec = encrypt_for_bob(shared_parties, shared_parties.ann), PacketCodec(shared_parties.bob.keys)
    for offset in range(len(packet)):
        if key_cached:
            bob_codec.decrypt_packet(packet, shared_parties.bob.trusted.load_cards())
        with pytest.raises(InvalidPacketError) as error:
            bob_codec.decrypt_packet(
                packet[:offset] + bytes([packet[offset] ^ 1]) + packet[offset + 1 :],
                shared_parties.bob.trusted.load_cards(),
            )
        assert error.value.sender is None  # a change by the relay is not attributed to any party


def re_sign_packet(home, recipient, packet):
    party_ids = packet[:1] + bytes.fromhex(home.card.id + recipient.card.id)
    return party_ids[:17] + home.keys.sign(DomainTag.PACKET, party_ids + packet[81:KEY_HEADER_BYTES]) + packet[81:]


def test_redirected_re_signed_or_reflected_packet_is_rejected(shared_parties):
    ann_codec = PacketCodec(shared_parties.ann.keys)
    packet = ann_codec.encrypt_chunk(build_chunk(shared_parties.ann), shared_parties.bob.card)
    assert re_sign_packet(shared_parties.ann, shared_parties.bob, packet) == packet
    with pytest.raises(InvalidPacketError, match="signature"):
        decrypt_as(shared_parties.cy, packet)
    with pytest.raises(InvalidPacketError, match="does not open"):
        decrypt_as(shared_parties.bob, re_sign_packet(shared_parties.cy, shared_parties.bob, packet))
    with pytest.raises(InvalidPacketError, match="signature"):
        ann_codec.decrypt_packet(
            packet[:1] + bytes.fromhex(shared_parties.bob.card.id) + packet[17:],
            shared_parties.ann.trusted.load_cards(),
        )


def test_packet_key_rotates_per_recipient_and_old_packets_still_decrypt(shared_parties, monkeypatch):
    ann_codec, bob_codec, chunk = (
        PacketCodec(shared_parties.ann.keys),
        PacketCodec(shared_parties.bob.keys),
        build_chunk(shared_parties.ann),
    )
    first, second, for_cy = (
        ann_codec.encrypt_chunk(chunk, home.card)
        for home in (shared_parties.bob, shared_parties.bob, shared_parties.cy)
    )
    monkeypatch.setattr(envelope, "_KEY_LIFETIME_SECONDS", -1)
    rotated = ann_codec.encrypt_chunk(chunk, shared_parties.bob.card)
    assert first[:KEY_HEADER_BYTES] == second[:KEY_HEADER_BYTES]
    assert len({packet[:KEY_HEADER_BYTES] for packet in (first, for_cy, rotated)}) == 3
    assert first[KEY_HEADER_BYTES:][:12] != second[KEY_HEADER_BYTES:][:12]
    assert [
        bob_codec.decrypt_packet(packet, shared_parties.bob.trusted.load_cards()) for packet in (second, rotated, first)
    ] == [chunk] * 3
    with pytest.raises(InvalidPacketError, match="not pinned"):
        bob_codec.decrypt_packet(first, {})


def test_packet_with_invalid_log_head_signature_is_rejected(shared_parties):
    head = replace(shared_parties.ann.log.get_head(), index=99)
    with pytest.raises(InvalidPacketError, match="log"):
        decrypt_as(
            shared_parties.bob,
            encrypt_for_bob(shared_parties, shared_parties.ann, build_chunk(shared_parties.ann, head=head)),
        )


@build_settings(200, 20_000)
@given(st.booleans(), st.data())
def test_mutated_packet_raises_only_invalid_packet_error(shared_parties, mutate_plaintext, data):
    packet = encrypt_for_bob(shared_parties, shared_parties.ann)
    if mutate_plaintext:
        key_header, nonce, encrypted = (
            packet[:KEY_HEADER_BYTES],
            packet[KEY_HEADER_BYTES:][:12],
            packet[KEY_HEADER_BYTES + 12 :],
        )
        party_ids = packet[:17] + bytes.fromhex(shared_parties.bob.card.id)
        cipher = AESGCM(shared_parties.bob.keys.unseal(DomainTag.PACKET, party_ids, key_header[81:]))
        plaintext = data.draw(mutate_bytes(cipher.decrypt(nonce, encrypted, key_header)))
        mutated = key_header + nonce + cipher.encrypt(nonce, plaintext, key_header)
    else:
        mutated = data.draw(mutate_bytes(packet))
    try:
        chunk = decrypt_as(shared_parties.bob, mutated)
    except InvalidPacketError:
        return
    assert chunk.head == shared_parties.ann.log.get_head()
    assert mutate_plaintext or mutated == packet


@pytest.mark.parametrize("offset", [64, 96, -1], ids=["study", "kind", "content"])
def test_recipient_key_cannot_forge_a_packet_from_a_recorded_sender(shared_parties, offset):
    bob, recorded = shared_parties.bob, encrypt_for_bob(shared_parties, shared_parties.ann)
    key_header, nonce = recorded[:KEY_HEADER_BYTES], recorded[KEY_HEADER_BYTES:][:12]
    party_ids = recorded[:17] + bytes.fromhex(bob.card.id)
    cipher = AESGCM(bob.keys.unseal(DomainTag.PACKET, party_ids, key_header[81:]))
    plaintext = bytearray(cipher.decrypt(nonce, recorded[KEY_HEADER_BYTES + 12 :], key_header))
    assert decrypt_as(bob, key_header + nonce + cipher.encrypt(nonce, plaintext, key_header))
    plaintext[offset] ^= 1
    with pytest.raises(InvalidPacketError, match="did not sign") as error:
        decrypt_as(bob, key_header + nonce + cipher.encrypt(nonce, plaintext, key_header))
    assert error.value.sender is None


def test_chunk_signed_for_one_recipient_is_rejected_by_another(shared_parties):
    opened = {}
    for home in (shared_parties.bob, shared_parties.cy):
        packet = PacketCodec(shared_parties.ann.keys).encrypt_chunk(build_chunk(shared_parties.ann), home.card)
        key_header, nonce = packet[:KEY_HEADER_BYTES], packet[KEY_HEADER_BYTES:][:12]
        cipher = AESGCM(home.keys.unseal(DomainTag.PACKET, packet[:17] + bytes.fromhex(home.card.id), key_header[81:]))
        opened[home] = cipher.decrypt(nonce, packet[KEY_HEADER_BYTES + 12 :], key_header)
    with pytest.raises(InvalidPacketError, match="did not sign"):
        decrypt_as(
            shared_parties.cy, key_header + nonce + cipher.encrypt(nonce, opened[shared_parties.bob], key_header)
        )


async def test_large_messages_are_reassembled_from_shuffled_and_duplicate_chunks(parties):
    rng = random.Random(0)
    expected = {
        parties.ann: MaskedInputResponse(blocks=(rng.randbytes(20_000_000),)),
        parties.cy: MaskedInputResponse(blocks=(bytes(10**6),)),
    }
    await parties.messengers.ann.send(parties.bob.card.id, STUDY, expected[parties.ann])
    size = sum(map(len, parties.relay.mailbox))
    parties.relay.mailbox += parties.relay.mailbox[:10]
    await parties.messengers.cy.send(parties.bob.card.id, STUDY, expected[parties.cy])
    rng.shuffle(parties.relay.mailbox)
    messages = {inbound.sender: inbound for inbound in await receive_bob_messages(parties)}
    assert all(messages[home.card.id].message == message for home, message in expected.items())
    assert messages[parties.ann.card.id].size == size
    await parties.messengers.bob.close()


@pytest.mark.parametrize("size", [CHUNK_BYTES - 1, CHUNK_BYTES, CHUNK_BYTES + 1, 2 * CHUNK_BYTES])
async def test_message_at_chunk_boundary_is_delivered_once_per_send(parties, size):
    message = SyftPayload(payload=bytes(size - len(pack_record(SyftPayload(payload=bytes(10**5)))) + 10**5))
    assert len(pack_record(message)) == size
    outbound = parties.messengers.ann.encrypt_message(parties.bob.card.id, STUDY, message)
    parties.relay.mailbox += 2 * outbound.packets
    assert [inbound.message for inbound in await receive_bob_messages(parties)] == [message] * 2


async def test_message_is_acknowledged_only_by_its_consumer(parties):
    await parties.messengers.ann.send(parties.bob.card.id, STUDY, JoinEpochResponse(round=7))
    (inbound,) = await receive_bob_messages(parties)
    assert (inbound.sender, inbound.study, inbound.message.round) == (parties.ann.card.id, STUDY, 7)
    assert parties.relay.acknowledged_count == 0
    await inbound.acknowledge()
    assert parties.relay.acknowledged_count == 1


@pytest.mark.parametrize(
    ("index", "count", "size"),
    [(0, 0, 1), (2, 2, 1), (0, 2, 5), (0, 3, CHUNK_BYTES), (1, 2, CHUNK_BYTES), (0, 65_535, CHUNK_BYTES)],
)
def test_chunk_with_invalid_index_or_size_is_rejected_immediately(shared_parties, tmp_path, index, count, size):
    with pytest.raises(ValueError, match=r"is invalid|exceeds max_bytes"):
        chunking.ChunkAssembler(tmp_path).add_chunk(
            build_chunk(shared_parties.ann, bytes(size), index=index, count=count), 10**6
        )


def build_two_chunks(home, fill):
    content = bytes([fill]) * (CHUNK_BYTES + 1)
    message_id = chunking.compute_message_id(content)
    return [
        build_chunk(home, part, message_id=message_id, index=index, count=2)
        for index, part in enumerate(chunking.split_chunks(content))
    ]


def test_chunks_of_different_messages_fail_the_hash_check(shared_parties, tmp_path):
    assembler, (first, second) = chunking.ChunkAssembler(tmp_path), build_two_chunks(shared_parties.ann, 1)
    assembler.add_chunk(first, 10**6)
    with pytest.raises(ValueError, match="does not match message_id"):
        assembler.add_chunk(replace(second, content=b"x"), 10**6)


def test_partial_messages_are_limited_to_four_per_sender(shared_parties, tmp_path):
    assembler, cy_chunks = chunking.ChunkAssembler(tmp_path), build_two_chunks(shared_parties.cy, 0)
    ann_chunks = [build_two_chunks(shared_parties.ann, fill) for fill in range(6)]
    for first, _ in [cy_chunks, *ann_chunks]:
        assembler.add_chunk(first, 10**6)
    completed = [assembler.add_chunk(second, 10**6) is not None for _, second in [cy_chunks, *ann_chunks[::-1]]]
    assert completed == [True] * 5 + [False] * 2
    assembler.close()
    assert not list(tmp_path.iterdir())


async def test_invalid_packets_are_dropped_and_summarized_in_two_log_entries(parties):
    ann, entry_count = parties.ann, len(read_log_entries(parties.bob))
    invalid_packets = [
        b"",
        bytes(MAX_PACKET_BYTES + 1),
        b"\x02" + bytes(300),
        encrypt_for_bob(parties, parties.eve),
        encrypt_for_bob(parties, ann)[:-1],
        encrypt_for_bob(parties, ann, build_chunk(ann, kind=250)),
        encrypt_for_bob(parties, ann, build_chunk(ann, b"\xc1 garbage")),
        encrypt_for_bob(parties, ann, build_chunk(ann, kind=Refusal.kind)),
        encrypt_for_bob(parties, ann, build_chunk(ann, bytes(JoinEpochResponse.max_bytes + 1))),
    ]
    parties.relay.mailbox += [*invalid_packets * 50, encrypt_for_bob(parties, parties.cy)]
    assert [inbound.sender for inbound in await receive_bob_messages(parties)] == [parties.cy.card.id]
    assert parties.relay.acknowledged_count == 450
    await parties.messengers.bob.close()
    entries, counts = read_log_entries(parties.bob)[entry_count:], defaultdict(int)
    assert [entry["kind"] for entry in entries] == ["set_aside"] * 2
    for entry in entries:
        for reason, count in entry["data"]["packets"].items():
            counts[reason] += count
    assert (sum(counts.values()), counts["a malformed or oversized message (ann)"]) == (450, 200)


async def test_replayed_packets_add_each_head_to_the_log_once(parties):
    old_packet = encrypt_for_bob(parties, parties.ann)
    append_raw_entry(parties.ann.log, "something")
    parties.relay.mailbox += [old_packet, encrypt_for_bob(parties, parties.ann)] * 50
    await receive_bob_messages(parties)
    await parties.messengers.bob.close()
    assert [head[1] for entry in read_log_entries(parties.bob) for head in entry["saw"]] == [1, 2]


async def test_write_failure_during_reassembly_does_not_block_the_next_message(parties):
    await parties.messengers.ann.send(parties.bob.card.id, STUDY, MaskedInputResponse(blocks=(bytes(10**6),)))
    parties.relay.mailbox.append(encrypt_for_bob(parties, parties.cy))
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, limits[1]))
    try:
        messages = await receive_bob_messages(parties)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [inbound.sender for inbound in messages] == [parties.cy.card.id]
    assert "no room" in str(read_log_entries(parties.bob)[-1]["data"])


async def test_received_head_is_logged_before_the_next_send(parties):
    parties.relay.mailbox.append(encrypt_for_bob(parties, parties.ann))
    await receive_bob_messages(parties)
    (packet,) = parties.messengers.bob.encrypt_message(parties.cy.card.id, STUDY, JoinEpochResponse()).packets
    entry = read_log_entries(parties.bob)[decrypt_as(parties.cy, packet).head.index]
    assert entry["saw"] == [parties.ann.log.get_head().to_json()]


async def test_untrusted_party_can_neither_send_nor_receive(parties):
    outbound = parties.messengers.bob.encrypt_message(parties.ann.card.id, STUDY, JoinEpochResponse())
    parties.bob.trusted.remove_card("ann")
    parties.messengers.bob.reload_trusted_parties()
    await parties.messengers.bob.send_packets(outbound)
    await parties.messengers.bob.send(parties.ann.card.id, STUDY, JoinEpochResponse())
    assert parties.relay.mailbox == []
    parties.relay.mailbox.append(encrypt_for_bob(parties, parties.ann))
    assert await receive_bob_messages(parties) == []


def test_oversized_message_is_rejected_by_the_sender(parties):
    with pytest.raises(CarpoolError, match="over the limit"):
        parties.messengers.ann.encrypt_message(
            parties.bob.card.id, STUDY, SyftPayload(payload=bytes(SyftPayload.max_bytes))
        )


async def test_get_object_returns_content_only_if_the_hash_matches(parties):
    content = random.Random(0).randbytes(1_100_000)
    reference = (parties.ann.card.id, STUDY, len(content), sha256(content).digest())
    await parties.messengers.ann.put_object(STUDY, content)
    assert await parties.messengers.bob.get_object(*reference) == content
    parties.relay.objects[f"{STUDY}-1"] = bytes(CHUNK_BYTES)
    assert await parties.messengers.bob.get_object(*reference) is None
    await parties.messengers.ann.delete_object(STUDY, len(content))
    assert parties.relay.objects == {}


def test_aliased_field_has_only_its_stored_key():
    fields = ShareKeysRequest(round=1, epoch=1, cohort=(), state=bytes(32), query=b"query").model_dump()
    assert unpack_record(ShareKeysRequest, msgpack.packb(fields)).query == b"query"
    fields["query"] = fields.pop("work")
    with pytest.raises(ValueError, match="work"):
        unpack_record(ShareKeysRequest, msgpack.packb(fields))
