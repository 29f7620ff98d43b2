"""Successor cards, and the rotation of a home's keys."""

import pytest

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_core.errors import AuditLogWriteError, CarpoolError
from carpool_core.identity.audit_events import HeadsWitnessed
from carpool_core.identity.audit_log import AuditLog
from carpool_core.identity.home import PartyHome
from carpool_core.identity.key_rotation import rotate_keys
from carpool_core.identity.keys import DomainTag, PrivateKeys
from carpool_core.identity.party_certificate import MAX_CARD_BYTES, MAX_ROTATIONS, PartyCertificate
from carpool_core.syft_adapter.enrollment import create_home

KEYS = PrivateKeys.generate()
CARD = PartyCertificate.issue("bob", "site", KEYS)


def issue_successor(card=CARD, keys=KEYS, is_stolen=False):
    new_keys = keys.generate_successor(is_stolen=is_stolen)
    return card.issue_successor(keys, new_keys, is_stolen=is_stolen), new_keys


def test_retired_key_verifies_only_stored_records():
    successor, _ = issue_successor()
    accepted = [domain for domain in DomainTag if successor.verify_signature(domain, b"x", KEYS.sign(domain, b"x"))]
    assert accepted == [DomainTag.GRANT, DomainTag.RECEIPT]


def test_successor_needs_the_retired_key():
    with pytest.raises(ValueError, match="did not sign the next key"):
        issue_successor(keys=PrivateKeys.generate())


def test_trust_extends_only_forwards_and_never_across_a_theft(home):
    (first, keys), (rival, _), (after_theft, _) = issue_successor(), issue_successor(), issue_successor(is_stolen=True)
    renamed = PartyCertificate.issue("eve", "site", keys, retired_keys=first.retired_keys)
    home.trusted.add_cards([CARD])
    assert [home.trusted.follow_successor(card) for card in (after_theft, renamed, first, rival, CARD)] == [
        *(False, False, True, False, False)
    ]
    assert home.trusted.add_cards([CARD]) == []
    with pytest.raises(CarpoolError, match="untrust bob"):
        home.trusted.add_cards([after_theft])
    home.trusted.remove_card("bob")
    home.trusted.add_cards([after_theft])
    assert not home.trusted.follow_successor(issue_successor(first, keys)[0])
    assert home.trusted.load_cards() == {CARD.id: after_theft}


def test_card_with_the_most_rotations_is_within_the_size_limit(tmp_path):
    home = create_home(tmp_path / "home", "site", "n" * 63)
    card, keys = home.card, home.keys
    for _ in range(MAX_ROTATIONS):
        card, keys = issue_successor(card, keys)
    assert len(card.to_json()) < MAX_CARD_BYTES
    with pytest.raises(CarpoolError, match="rotations"):
        issue_successor(card, keys)


@pytest.mark.parametrize(
    ("owner", "method"), [(AuditLog, "append_rotation"), (PrivateKeys, "save"), (PartyCertificate, "save")]
)
def test_interrupted_rotation_is_completed_once(tmp_path, monkeypatch, owner, method):
    home = create_home(tmp_path / "home", "site", "ann")

    def crash(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, method, crash)
        rotate_keys(home)
    reopened = PartyHome(home.root)
    assert reopened.card.is_successor_of(home.card)
    assert (reopened.keys.signing_key, reopened.log.get_head().index) == (reopened.card.signing_key, 1)
    assert verify_logs(home.root).ok


def test_process_with_retired_keys_cannot_append(tmp_path):
    home = create_home(tmp_path / "home", "site", "ann")
    home.log.get_head()
    rotate_keys(PartyHome(home.root))
    with pytest.raises(AuditLogWriteError, match="just rotated"):
        home.log.append(HeadsWitnessed())
