"""How parties learn of a peer's new keys, and of their own home being an earlier copy."""

import json
import shutil
from dataclasses import replace

import pytest

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_core.errors import AuditLogWriteError, CarpoolError
from carpool_core.identity.backup.restore import restore_in_place
from carpool_core.identity.home import PartyHome
from carpool_core.identity.key_rotation import rotate_keys
from carpool_core.identity.keys import DomainTag
from carpool_core.identity.log_format import SignedLogHead
from carpool_core.identity.rollback_detection import ROLLBACK_FILE, RollbackRecord, require_no_rollback
from carpool_core.secure_aggregation.messages import JoinEpochResponse
from carpool_core.transport.card_updates import announce_card
from carpool_core.transport.messenger import Messenger
from carpool_core.transport.witnessed_heads import WitnessedHeads
from tests.support.audit_log import append_raw_entry
from tests.unit.secure_aggregation.protocol_harness import STUDY
from tests.unit.transport.test_messenger import build_chunk, create_parties, encrypt_for_bob


@pytest.fixture
def parties(tmp_path):
    return create_parties(tmp_path)


async def receive_as(parties, home):
    """Start a messenger for `home`, deliver the mailbox to it, and leave only its replies in the mailbox."""
    packets, replies = list(parties.relay.mailbox), []
    messenger, parties.relay.mailbox = Messenger(home, parties.relay), packets

    async def send(recipient, packet, transient=False):
        replies.append(packet)

    parties.relay.send = send
    try:
        return [inbound async for inbound in messenger.receive_messages()]
    finally:
        await messenger.close()
        del parties.relay.send
        parties.relay.mailbox = replies


async def send_as(parties, sender, recipient):
    await Messenger(sender, parties.relay).send(recipient.card.id, STUDY, JoinEpochResponse())


def append_entries(home, count):
    for _ in range(count):
        append_raw_entry(home.log, "note")


@pytest.mark.parametrize("new_entry_count", [0, 3, 20])
async def test_copy_is_detected_however_far_its_log_has_grown(parties, tmp_path, new_entry_count):
    copy = PartyHome(shutil.copytree(parties.bob.root, tmp_path / "copy"))
    append_entries(parties.bob, 3)
    await send_as(parties, parties.bob, parties.ann)
    await receive_as(parties, parties.ann)

    append_entries(copy, new_entry_count)
    await send_as(parties, copy, parties.ann)
    await receive_as(parties, parties.ann)
    (notice,) = parties.relay.mailbox
    with pytest.raises(AuditLogWriteError, match="ann saw an entry 4"):
        await receive_as(parties, copy)
    with pytest.raises(AuditLogWriteError, match="--in-place"):
        require_no_rollback(copy.root)

    restore_in_place(copy, lambda home: [])
    require_no_rollback(copy.root)
    parties.relay.mailbox = [notice]
    assert await receive_as(parties, copy) == []


async def test_every_own_head_is_accepted_and_no_made_up_head_stops_the_home(parties):
    heads = []
    for size in (1, 5000, 1, 300, 1):
        append_raw_entry(parties.bob.log, "note", text="x" * size)
        heads.append(parties.bob.log.get_head())
    bob_id, last = parties.bob.card.id, heads[-1]
    signature = parties.ann.keys.sign(DomainTag.ENTRY, SignedLogHead.build_signed_bytes(bob_id, 99, bytes(32)))
    made_up = [replace(last, index=99), replace(last, branch=1), SignedLogHead(bob_id, 99, bytes(32), signature)]
    chunks = [build_chunk(parties.ann, witnessed_head=head) for head in (*made_up, *heads)]
    parties.relay.mailbox += [encrypt_for_bob(parties, parties.ann, chunk) for chunk in chunks]
    assert len(await receive_as(parties, parties.bob)) == len(chunks)


async def test_peer_that_missed_a_rotation_is_heard_and_corrected(parties):
    rotate_keys(parties.bob)
    await send_as(parties, parties.ann, parties.bob)
    assert len(await receive_as(parties, parties.bob)) == 1
    await receive_as(parties, parties.ann)
    assert parties.ann.trusted.load_cards()[parties.bob.card.id] == parties.bob.card


async def test_retired_keys_are_refused_and_their_holder_is_told(parties, tmp_path):
    copy = PartyHome(shutil.copytree(parties.bob.root, tmp_path / "copy"))
    rotate_keys(parties.bob)
    await announce_card(parties.bob, parties.relay)
    await send_as(parties, copy, parties.ann)
    assert await receive_as(parties, parties.ann) == []
    with pytest.raises(AuditLogWriteError, match="rotate-keys --stolen"):
        await receive_as(parties, copy)


async def test_malformed_or_untrusted_card_changes_nothing(parties):
    cards = parties.ann.trusted.load_cards()
    rotate_keys(parties.eve)
    rotate_keys(parties.bob, is_stolen=True)
    for home in (parties.eve, parties.bob):
        await announce_card(home, parties.relay)
    parties.relay.mailbox += [b"card", b"card\xff", b"card" + b"[" * 100_000]
    assert await receive_as(parties, parties.ann) == []
    assert parties.ann.trusted.load_cards() == cards


async def test_head_that_a_thief_signed_does_not_stop_witnessing(parties):
    ann, bob = parties.ann, parties.bob
    signature = ann.keys.sign(DomainTag.ENTRY, SignedLogHead.build_signed_bytes(ann.card.id, 99, bytes(32), 7))
    chunk = replace(build_chunk(ann), head=SignedLogHead(ann.card.id, 99, bytes(32), signature, 7))
    parties.relay.mailbox.append(encrypt_for_bob(parties, ann, chunk))
    assert len(await receive_as(parties, bob)) == 1

    rotate_keys(ann, is_stolen=True)
    bob.trusted.remove_card("ann")
    bob.trusted.add_cards([ann.card])
    await send_as(parties, ann, bob)
    assert len(await receive_as(parties, bob)) == 1
    assert WitnessedHeads(bob.root).get_head(ann.card.id) == ann.log.get_head()
    assert ann.log.get_head().hash.hex() in bob.log.path.read_text()


@pytest.mark.parametrize("branch", [10**18, 2**64 - 1])
def test_restore_leaves_a_valid_log_whatever_branch_a_thief_signed(parties, branch):
    RollbackRecord(witness="ann", index=99, branch=branch).save(parties.bob.root / ROLLBACK_FILE)
    restore_in_place(parties.bob, lambda home: [])
    rotate_keys(parties.bob, is_stolen=True)
    assert verify_logs(parties.bob.root).findings == []


@pytest.mark.parametrize("is_absolute", [False, True])
def test_restored_revocation_record_cannot_reach_outside_the_home(parties, is_absolute):
    def recover_role(home):
        with home.lock_decisions():
            return []

    (outside_path := parties.bob.root.parent / "outside.txt").touch()
    path = str(outside_path) if is_absolute else "../outside.txt"
    record = {"version": 1, "path": path, "content": None, "kind": "witnessed", "study": None, "facts": {}}
    (parties.bob.root / "intent.json").write_text(json.dumps(record))
    with pytest.raises(CarpoolError, match=r"intent\.json"):
        restore_in_place(parties.bob, recover_role)
    assert outside_path.exists()
