"""The seed and the candidates that cohorts are drawn from persist across handshakes."""

import pytest

from carpool_core.secure_aggregation.participants import Candidate, ClusterPoint, CohortPool, ParticipantParameters
from tests.unit.secure_aggregation.protocol_harness import ProtocolHarness

POINT = ClusterPoint(position=(1, 2, 3), profile=(100,) * 8)


def merge_with_altered_declaration(epoch_config, index, **changes):
    """Return the pool that results if member number `index` declares `changes`."""
    declarations = {signed.statement.site: signed.statement.pool for signed in epoch_config.statements.signed}
    declarations[epoch_config.roster[index]] = declarations[epoch_config.roster[index]].replace(**changes)
    return CohortPool.from_declarations(declarations, epoch_config.parameters_by_site, True)


def test_members_and_orchestrator_derive_the_same_pool():
    harness = ProtocolHarness(4)
    harness.sites[1].point = POINT
    harness.sites[3].parameters = ParticipantParameters(samples=0)
    pool = harness.run_handshake().pool
    assert all(site.membership.terms.pool == pool for site in harness.sites)
    assert pool.seed == min(site.proposed_seed for site in harness.sites)
    assert tuple(pool.members) == harness.ids
    assert pool.candidates == {
        site.id: Candidate(name=harness.cards[site.id].name, point=site.point, is_idle=site is harness.sites[3])
        for site in harness.sites
    }


@pytest.mark.parametrize("step", ["call", "deal", "welcome"])
def test_repeating_the_first_handshake_does_not_redraw_the_seed(step):
    harness = ProtocolHarness(3)
    assert harness.run_handshake(dropped={(step, harness.ids[0])}) is None
    assert harness.run_handshake().pool.seed == ProtocolHarness.with_epoch(3).epoch_config.pool.seed


def test_seed_survives_restarts_late_joiners_and_full_turnover():
    harness = ProtocolHarness(7)
    seed = harness.run_handshake(harness.ids[:3]).pool.seed
    for site in harness.sites:
        site.proposed_seed = bytes(32)  # the lowest, which would win a first epoch
    for start in (2, 4):  # one member of the previous epoch and two late joiners
        harness.sites[start].restart()
        assert harness.run_handshake(harness.ids[start : start + 3]).pool.seed == seed
    assert harness.epoch_config.pool.candidates.keys() == set(harness.ids)


@pytest.mark.parametrize("index", range(3))
def test_one_member_cannot_replace_the_seed(index):
    harness = ProtocolHarness.with_epoch(3)
    seed = harness.epoch_config.pool.seed
    assert merge_with_altered_declaration(harness.run_handshake(), index, seed=bytes(32)).seed == seed


def test_former_member_stays_a_candidate_until_it_returns():
    harness = ProtocolHarness(4)
    leaver = harness.sites[0]
    leaver.point = POINT
    candidates = harness.run_handshake().pool.candidates
    for _ in range(2):
        pool = harness.run_handshake(harness.ids[1:]).pool
        assert (pool.candidates, tuple(pool.members)) == (candidates, harness.ids[1:])
    leaver.point = None
    assert harness.run_handshake().pool.candidates[leaver.id].point is None


@pytest.mark.parametrize("case", ["omits", "renames", "invents"])
@pytest.mark.parametrize("index", range(3))
def test_one_member_cannot_alter_the_former_candidates(index, case):
    harness = ProtocolHarness.with_epoch(4)
    epoch_config, forged = harness.run_handshake(harness.ids[1:]), Candidate(name="forged")
    former = {"omits": {}, "renames": {harness.ids[0]: forged}, "invents": {"f" * 32: forged}}[case]
    pool = merge_with_altered_declaration(epoch_config, index, former_candidates=former)
    assert pool.candidates == epoch_config.pool.candidates


def test_former_members_limit_still_forbids_clustering():
    harness = ProtocolHarness(4)
    strict = harness.sites[0]
    assert harness.run_handshake().pool.allows_clustering
    strict.parameters = strict.parameters.replace(release=strict.parameters.release.replace(clusters=False))
    assert not harness.run_handshake().pool.allows_clustering
    assert not harness.run_handshake(harness.ids[1:]).pool.allows_clustering
