"""Stale, forged or swapped statements, epochs and keys are rejected, and release limits persist."""

from dataclasses import replace

import pytest

from carpool_core.identity.keys import DomainTag
from carpool_core.secure_aggregation.epoch import EpochConfig, ParticipantParameters, StatementSet
from carpool_core.secure_aggregation.hazmat import bfv
from carpool_core.secure_aggregation.hazmat.ephemeral_keys import encrypt_to_key
from carpool_core.secure_aggregation.membership import EpochSecrets
from carpool_core.secure_aggregation.messages import JoinEpochRequest, KeyGenerationRequest, StatementRequest
from carpool_core.secure_aggregation.participants import Candidate
from carpool_core.secure_aggregation.release_limits import ReleaseLimits
from carpool_core.transport.messages import RefusalReason, RequestRefusedError, compute_digest, pack_record
from tests.unit.secure_aggregation.protocol_harness import ProtocolHarness, re_sign_statement

PERMISSIVE = ReleaseLimits(model=True)
STRICT = ReleaseLimits(errors=False, clusters=False, grid_km=9.0, profile_levels=2)
INCOMPLETE_STATEMENTS = {
    "without an ephemeral key": lambda statement: statement.replace(ephemeral_key=None),
    "without a pool": lambda statement: statement.replace(pool=None),
    "with another name": lambda statement: statement.replace(
        pool=statement.pool.replace(candidate=Candidate(name="another"))
    ),
}


def collect_statements(sites, epoch):
    request = StatementRequest(round=epoch, roster=tuple(site.id for site in sites))
    return [site.handle_request(request).signed for site in sites]


def build_join_request(dealer, signed, recipient, epoch=1, key=None, hashed_key=None):
    """Return the join request that a dealer would produce without validating the statements."""
    template = ProtocolHarness.with_epoch(3).sites[0].membership
    statements, key = StatementSet(signed=tuple(signed)), key or template.key
    new_epoch = template.terms.epoch.replace(
        number=epoch,
        dealer=dealer.id,
        statements_hash=compute_digest(statements),
        key_hash=compute_digest(hashed_key or key),
    )
    signature = dealer.identity.keys.sign(DomainTag.EPOCH, compute_digest(new_epoch))
    return JoinEpochRequest(
        round=epoch,
        terms=EpochConfig(statements=statements, epoch=new_epoch, dealer_signature=signature),
        sealed_key=encrypt_to_key(
            recipient.identity.ephemeral_keys[epoch].public_key, compute_digest(new_epoch), pack_record(key)
        ),
    )


def test_epoch_secrets_are_shared_but_hidden_from_orchestrator():
    harness = ProtocolHarness.with_epoch(4)
    key = harness.sites[0].membership.key
    assert all(site.membership.key == key for site in harness.sites)
    transcript = b"".join(pack_record(response) for step in harness.responses.values() for response in step.values())
    assert key.check not in transcript
    assert key.decryption[100:132] not in transcript
    assert repr(key.check) not in repr(harness.sites[0].membership)


@pytest.mark.parametrize("step", ["call", "deal", "welcome"])
def test_handshake_requires_all_responses_and_can_be_retried(step):
    harness = ProtocolHarness(3)
    assert harness.run_handshake(dropped={(step, harness.ids[0])}) is None
    assert harness.run_handshake()
    assert harness.run_aggregation()


def test_dealer_resends_same_key_unless_retired_or_restarted():
    dealer, *_ = sites = ProtocolHarness(3).sites
    request = KeyGenerationRequest(round=1, statements=StatementSet(signed=tuple(collect_statements(sites, 1))))
    epoch = dealer.handle_request(request).epoch
    assert dealer.handle_request(request).epoch == epoch
    retired = replace(dealer, membership=dealer.membership.without_secrets())
    dealer.restart()
    for site in (retired, dealer):
        with pytest.raises(RequestRefusedError, match="retired"):
            site.handle_request(request)


def test_replayed_join_request_does_not_restore_retired_key():
    harness = ProtocolHarness(3)
    dealer, site, _ = harness.sites
    request = build_join_request(dealer, collect_statements(harness.sites, 1), site)
    site.handle_request(request)
    site.membership = site.membership.without_secrets()
    assert site.respond(request).reason is RefusalReason.HANDSHAKE
    assert site.membership.key is None


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("an earlier epoch's", "stale"),
        ("another roster's", "stale"),
        ("another study's", "stale"),
        ("omitted", "stale"),
        ("repeated", "repeats"),
        ("edited", "not signed by a trusted site"),
        ("signed by another", "not signed by a trusted site"),
        ("an untrusted site's", "not signed by a trusted site"),
        *((case, "lacks its ephemeral_key or its site's name") for case in INCOMPLETE_STATEMENTS),
    ],
)
def test_invalid_statement_is_rejected_by_dealer_and_member(case, message):
    harness = ProtocolHarness(4)
    dealer, member, peer = sites = harness.sites[:3]
    earlier, signed = collect_statements(sites, 1)[2], collect_statements(sites, 2)
    valid, foreign_peer = signed[2], replace(peer, identity=replace(peer.identity, study="6" * 64))
    signed[2:] = {
        "an earlier epoch's": [earlier],
        "another roster's": [collect_statements(harness.sites, 2)[2]],
        "another study's": [collect_statements([dealer, member, foreign_peer], 2)[2]],
        "omitted": [],
        "repeated": [valid, valid],
        "edited": [
            valid.replace(
                statement=valid.statement.replace(parameters=ParticipantParameters(samples=1, release=PERMISSIVE))
            )
        ],
        "signed by another": [
            valid.replace(signature=dealer.identity.keys.sign(DomainTag.STATEMENT, compute_digest(valid.statement)))
        ],
        "an untrusted site's": [valid],
        **{name: [re_sign_statement(peer, alter(valid.statement))] for name, alter in INCOMPLETE_STATEMENTS.items()},
    }[case]
    if case == "an untrusted site's":
        del harness.cards[peer.id]
    with pytest.raises(RequestRefusedError, match=message):
        dealer.handle_request(KeyGenerationRequest(round=2, statements=StatementSet(signed=tuple(signed))))
    with pytest.raises(RequestRefusedError, match=message):
        member.handle_request(build_join_request(dealer, signed, member, 2))


@pytest.mark.parametrize("case", INCOMPLETE_STATEMENTS)
def test_incomplete_statement_is_ignored_by_orchestrator(case):
    harness = ProtocolHarness(3)

    def alter_response(step, site, response):
        statement = INCOMPLETE_STATEMENTS[case](response.signed.statement)
        return response.replace(signed=re_sign_statement(harness.by_id[site], statement))

    assert harness.run_handshake(alter=alter_response) is None
    assert list(harness.responses) == ["call"]


def test_dealer_rejects_degenerate_ephemeral_key():
    dealer, _, peer = sites = ProtocolHarness(3).sites
    *signed, valid = collect_statements(sites, 1)
    signed.append(re_sign_statement(peer, valid.statement.replace(ephemeral_key=bytes(32))))
    with pytest.raises(RequestRefusedError, match="degenerate"):
        dealer.handle_request(KeyGenerationRequest(round=1, statements=StatementSet(signed=tuple(signed))))
    assert dealer.membership is None


def test_join_accepts_only_key_signed_by_member_dealer():
    harness = ProtocolHarness(4)
    dealer, member, peer, outsider = harness.sites
    signed = collect_statements(harness.sites[:3], 1)
    valid, key = (
        build_join_request(dealer, signed, member),
        EpochSecrets(decryption=bfv.generate_secret_key(), check=bytes(32)),
    )
    peer.parameters = ParticipantParameters(samples=1)
    swapped = StatementSet(signed=tuple(collect_statements(harness.sites[:3], 1)))
    for invalid, message in [
        (build_join_request(outsider, signed, member), "not a roster member's signature"),
        (valid.replace(terms=valid.terms.replace(dealer_signature=bytes(64))), "not a roster member's signature"),
        (valid.replace(terms=valid.terms.replace(statements=swapped)), "not a roster member's signature"),
        (valid.replace(round=2), "does not match the request"),
        (build_join_request(dealer, signed, member, hashed_key=key), "does not match epoch.key_hash"),
        (build_join_request(dealer, signed, peer), "does not decrypt"),
        (build_join_request(dealer, signed, member, key=key.replace(decryption=b"junk")), "does not decrypt"),
    ]:
        with pytest.raises(RequestRefusedError, match=message):
            member.handle_request(invalid)
        assert member.membership is None
    member.handle_request(valid)


def test_join_requires_current_participant_parameters():
    dealer, member, _ = sites = ProtocolHarness(3).sites
    request = build_join_request(dealer, collect_statements(sites, 1), member)
    member.parameters = member.parameters.replace(release=STRICT)
    with pytest.raises(RequestRefusedError, match="current statement"):
        member.handle_request(request)


def test_stale_epoch_is_skipped_without_protocol_error():
    harness = ProtocolHarness(3)
    dealer, member, _ = harness.sites
    old = build_join_request(dealer, collect_statements(harness.sites, 1), member)
    harness.epoch = 1
    harness.run_handshake()
    for request in (
        old,
        StatementRequest(round=2, roster=harness.ids),
        KeyGenerationRequest(round=1, statements=old.terms.statements),
    ):
        assert member.respond(request).reason is RefusalReason.SITTING_OUT
    assert member.respond(harness.build_request(epoch=1)).reason is RefusalReason.HANDSHAKE


def test_early_statement_cannot_undo_tightened_limits():
    harness = ProtocolHarness([ParticipantParameters(samples=10, release=PERMISSIVE)] * 3)
    dealer, member, strict_site = harness.sites
    early = strict_site.handle_request(StatementRequest(round=3, roster=harness.ids)).signed
    strict_site.parameters = strict_site.parameters.replace(release=STRICT)
    attempts = harness.run_handshake(), harness.run_handshake()
    assert attempts == (None, None)  # the site refuses every epoch before that of its early statement
    assert harness.run_handshake().release_limits == STRICT
    with pytest.raises(RequestRefusedError, match="not later than the current epoch"):
        member.handle_request(
            build_join_request(dealer, [*harness.epoch_config.statements.signed[:2], early], member, 3)
        )


def test_departed_member_cannot_decrypt_later_sums():
    harness = ProtocolHarness.with_epoch(4)
    old_key = harness.sites[0].membership.key
    harness.run_handshake(harness.ids[1:])
    _, encrypted = harness.run_aggregation()
    key = harness.sites[1].membership.key
    assert not (old_key.cipher.decrypt(encrypted.blocks) == key.cipher.decrypt(encrypted.blocks)).any()
    assert old_key.check != key.check


def test_release_limits_persist_after_full_roster_turnover():
    harness = ProtocolHarness(
        [
            ParticipantParameters(samples=10, release=STRICT),
            *[ParticipantParameters(samples=10, release=PERMISSIVE)] * 6,
        ]
    )
    for first in range(5):
        harness.run_handshake(harness.ids[first : first + 3])
        for site in harness.sites[first : first + 3]:
            site.restart()
            assert site.membership.terms.release_limits == STRICT


def test_member_can_relax_only_its_own_limits():
    harness = ProtocolHarness.with_epoch(
        [ParticipantParameters(samples=10, release=STRICT)] * 2
        + [ParticipantParameters(samples=10, release=PERMISSIVE)]
    )
    for site, release in zip(harness.sites, [STRICT, PERMISSIVE], strict=False):
        site.parameters = site.parameters.replace(release=PERMISSIVE)
        assert harness.run_handshake().release_limits == release


def test_derived_study_inherits_release_limits():
    harness = ProtocolHarness([ParticipantParameters(samples=10, release=PERMISSIVE)] * 3)
    harness.sites[1].identity = replace(harness.sites[1].identity, inherited_limits={"e" * 32: STRICT})
    assert harness.run_handshake().release_limits == STRICT
