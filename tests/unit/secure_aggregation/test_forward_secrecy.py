"""Epoch secrets and the keys that open shares exist only in memory: no backup or long-term key recovers them."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from carpool_core.secure_aggregation.hazmat.ephemeral_keys import EphemeralKey
from carpool_core.secure_aggregation.hazmat.share_encryption import decrypt_shares
from carpool_core.secure_aggregation.membership import EpochMembership
from carpool_core.secure_aggregation.messages import (
    ConsistencyCheckRequest,
    JoinEpochRequest,
    KeyGenerationRequest,
    StatementRequest,
    build_key_binding,
)
from carpool_core.transport.messages import Refusal, RefusalReason, RequestRefusedError, compute_digest, pack_record
from carpool_datasite.protocol.study_context import load_membership
from tests.unit.secure_aggregation.protocol_harness import ProtocolHarness, build_input_request


def find_join_request(harness, site_index):
    return [message for message in harness.transcript if isinstance(message, JoinEpochRequest)][site_index]


def open_shares(key, context, sender, response, holder_index):
    binding = build_key_binding(context, sender, response.round_key, response.sealing_key)
    return decrypt_shares(
        key, response.sealing_key, binding, holder_index, response.get_peer_share(holder_index).sealed
    )


def load_long_term_key(site):
    """Return the site's stored X25519 key behind the interface of an EphemeralKey."""
    key = EphemeralKey()
    key._key = X25519PrivateKey.from_private_bytes(site.identity.keys.sealing)
    assert key._key.public_key().public_bytes_raw() == site.identity.cards[site.id].sealing_key
    return key


@pytest.mark.parametrize("backup_time", ["before the handshake", "before the round"])
def test_restored_site_cannot_open_shares_of_a_round_again(backup_time):
    """Having disclosed the victim's seed share, it would otherwise disclose the key share too."""
    harness = ProtocolHarness(4)
    site, backups = harness.sites[2], {}
    backups["before the handshake"] = replace(site)
    harness.run_handshake()
    backups["before the round"] = replace(site)
    request = harness.build_request()
    shares = {member.id: member.handle_request(request) for member in harness.sites}
    site.handle_request(build_input_request(shares, request, site.id))
    assert site.handle_request(ConsistencyCheckRequest(round=1, survivors=harness.ids, unmask=True)).shares
    context, restored = site.client.context, backups[backup_time]
    restored.restart()
    assert restored.counters.last_round == 0

    # Replaying the handshake gives it a new ephemeral key, which is not in the epoch's statements.
    restored.respond(StatementRequest(round=1, roster=harness.ids))
    deal_request = KeyGenerationRequest(round=1, statements=harness.epoch_config.statements)
    assert isinstance(restored.respond(deal_request), Refusal)
    for replayed in (find_join_request(harness, 2), request):
        assert restored.respond(replayed).reason is RefusalReason.HANDSHAKE

    # In a new epoch it accepts the round number, but not the recorded shares.
    harness.by_id[site.id] = restored
    assert harness.run_handshake()
    shares[site.id] = restored.handle_request(request.replace(epoch=2))
    with pytest.raises(RequestRefusedError, match="signature does not match"):
        restored.handle_request(build_input_request(shares, request, site.id))
    victim = harness.ids[0]
    assert open_shares(restored.identity.ephemeral_keys[2], context, victim, shares[victim], 2) is None


def test_transcript_with_long_term_keys_and_stored_files_opens_no_sum_or_share():
    harness = ProtocolHarness.with_epoch(4)
    result, shares = harness.run_aggregation(), harness.responses["share"]
    context, binding = harness.sites[0].client.context, compute_digest(harness.epoch_config.epoch)

    def count_opened(key, index):
        opened = [open_shares(key, context, sender, response, index) for sender, response in shares.items()]
        opened.append(key.decrypt(binding, find_join_request(harness, index).sealed_key))
        return sum(content is not None for content in opened)

    for index, site in enumerate(harness.sites):
        assert count_opened(site.identity.ephemeral_keys[1], index) == 5  # four shares and the epoch secrets
        assert count_opened(load_long_term_key(site), index) == 0
        assert site.decrypt_sum(*result)
        site.restart()  # leaves exactly what is stored
        for message in harness.transcript:
            response = site.respond(message) if type(message).__name__.endswith("Request") else None
            assert response is None or isinstance(response, Refusal)
        with pytest.raises(RequestRefusedError, match="no secrets"):
            site.decrypt_sum(*result)


def test_saved_membership_holds_no_secret(tmp_path):
    harness = ProtocolHarness.with_epoch(3)
    for site in harness.sites:
        site.membership.save(path := tmp_path / "membership.json")
        assert json.loads(path.read_bytes()).keys() == {"version", "terms"}
        assert EpochMembership.load(path) == site.membership.without_secrets() != site.membership
        assert site.membership.key.check not in pack_record(site.membership)


def test_loading_version_1_membership_deletes_its_secrets(tmp_path):
    membership, path = ProtocolHarness.with_epoch(3).sites[0].membership, tmp_path / "membership.json"
    fields = json.loads(membership.to_json()) | {"version": 1, "key": json.loads(membership.key.to_json())}
    path.write_text(json.dumps(fields))
    assert EpochMembership.load(path).key == membership.key
    loaded = load_membership(SimpleNamespace(membership_path=path))
    assert (loaded.terms, loaded.key, EpochMembership.load(path).key) == (membership.terms, None, None)


def test_restart_forces_a_handshake():
    harness = ProtocolHarness.with_epoch(3)
    site, result = harness.sites[1], harness.run_aggregation()
    site.restart()
    assert site.respond(harness.build_request()).reason is RefusalReason.HANDSHAKE
    with pytest.raises(RequestRefusedError) as refusal:
        site.decrypt_sum(*result)
    assert refusal.value.reason is RefusalReason.HANDSHAKE

    assert harness.run_handshake()
    result = harness.run_aggregation()
    harness.assert_sum_correct(result[0], site.decrypt_sum(*result))


def test_restart_during_a_handshake_forces_another():
    harness = ProtocolHarness(3)

    def restart_after_statement(step, site, response):
        if (step, site) == ("call", harness.ids[1]):
            harness.by_id[site].restart()
        return response

    assert harness.run_handshake(alter=restart_after_statement) is None
    assert harness.responses["welcome"][harness.ids[1]].reason is RefusalReason.HANDSHAKE
    assert harness.run_handshake()


def test_site_retains_ephemeral_keys_of_only_current_and_proposed_epoch():
    harness = ProtocolHarness.with_epoch(3)
    site = harness.sites[1]
    for _ in range(2):
        assert harness.run_handshake(dropped={("call", harness.ids[0])}) is None
    assert site.identity.ephemeral_keys.keys() == {1, 3}
    public_keys = {key.public_key for key in site.identity.ephemeral_keys.values()}
    assert harness.run_handshake().ephemeral_keys[site.id] not in public_keys
    assert site.identity.ephemeral_keys.keys() == {4}


def test_state_salt_is_equal_among_members_and_differs_by_round_and_epoch_secrets():
    harness, salts = ProtocolHarness.with_epoch(4), []
    for _ in range(2):
        result = harness.run_aggregation(harness.build_request(harness.ids[:3]))
        (salt,) = {site.decrypt_sum(*result).salt for site in harness.sites}
        salts.append(salt)
    assert not any(salt in pack_record(message) for message in harness.transcript for salt in salts)

    # The same public context with another MAC key: the salt cannot be computed from the transcript.
    harness.round -= 1
    for site in harness.sites:
        site.membership = site.membership.replace(key=site.membership.key.replace(check=bytes(32)))
        site.counters = site.counters.replace(last_round=harness.round)
    repeated = harness.run_aggregation(harness.build_request(harness.ids[:3]))
    assert repeated[0].invite == result[0].invite
    assert len({*salts, harness.sites[0].decrypt_sum(*repeated).salt}) == 3
