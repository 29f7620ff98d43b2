"""An operator who chooses cohorts and repeats sums learns no site's error, position or profile beyond the review."""

from itertools import combinations

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_core.secure_aggregation.messages import MaskedInputResponse, StatementResponse
from carpool_core.timeseries.storage.store import ErasureFilter
from carpool_datasite.approval import decisions
from carpool_datasite.data import operations
from tests.support.federation import FederationFixture, read_log_entries
from tests.support.malicious_operator import open_operator
from tests.support.relay_interceptor import RelayInterceptor, build_one_shot_rule

COHORTS_OF_THREE = {"strategy": "representative", "cohort_size": 3}


async def test_one_state_gives_one_validation_error_and_sums_end_with_the_plan(tmp_path, fork_server_fd, observed):
    async with FederationFixture.build(tmp_path, fork_server_fd, site_count=5).serve() as federation:
        store = await federation.submit_and_approve()
        async with open_operator(federation, store) as operator:
            assert await operator.run_sum([0, 1, 2], has_validation=True) is None
            assert await operator.run_sum(range(4), min_size=3, has_validation=True) is None, "one could be dropped"
            results = [await operator.run_sum(cohort, has_validation=True) for cohort in combinations(range(5), 4)]
            retries = [await operator.run_sum(range(5)) for _ in range(10)]

    assert [bool(result) for result in results] == [True, False, False, False, False]
    assert store.spec.max_sum_count == 15
    assert [bool(result) for result in retries] == [True] * 8 + [False] * 2
    assert {result.report.validation_error for result in retries[:8]} == {None}
    assert [bool(total.statistics[:2].any()) for total in observed.sums] == [True] + [False] * 8
    assert verify_logs(tmp_path).findings == []


async def test_restart_does_not_allow_a_second_validation_error(federation):
    async with federation.serve():
        store = await federation.submit_and_approve()
        async with open_operator(federation, store) as operator:
            assert (await operator.run_sum(range(4), has_validation=True)).report.validation_error
        for site in federation.sites:
            await federation.stop_site(site)
            federation.start_site(site)
        async with open_operator(federation, store) as operator:
            assert await operator.run_sum(range(3), has_validation=True) is None
            assert await operator.run_sum(range(3))


async def test_operator_cannot_choose_replace_or_reuse_a_cohort(tmp_path, fork_server_fd):
    async with FederationFixture.build(tmp_path, fork_server_fd, site_count=6).serve() as federation:
        store = await federation.submit_and_approve(selection=COHORTS_OF_THREE, training={"rounds": 10})
        async with open_operator(federation, store) as operator:
            drawn = await operator.get_drawn_sites(1)
            substitute = min(set(range(6)) - set(drawn))
            assert await operator.run_sum([*drawn[:2], substitute], draw_index=1) is None
            assert await operator.run_sum(drawn, draw_index=1)
            assert await operator.run_sum(drawn, draw_index=1) is None
            beyond_plan = store.spec.max_draw_index + 1
            assert await operator.run_sum(await operator.get_drawn_sites(beyond_plan), draw_index=beyond_plan) is None

            # Nor does a roster of only the chosen sites make them the cohort.
            draws = [await operator.get_drawn_sites(index) for index in (2, 3)]
            chosen = next(cohort for cohort in combinations(range(6), 3) if list(cohort) not in draws)
        for index in set(range(6)) - set(chosen):
            decisions.revoke_study(federation.sites[index], store.digest)
        async with open_operator(federation, store, roster_size=3) as operator:
            assert [await operator.get_drawn_sites(index) for index in (2, 3)] == draws
            assert len(store.load_epoch_config().roster) == 3
            assert await operator.run_sum(chosen, draw_index=2) is None

    assert sum(len(read_log_entries(site, "uploaded")) for site in federation.sites) == 3


async def test_study_finishes_with_its_present_state_when_its_sums_are_used(federation):
    async with federation.serve():
        store = await federation.submit_and_approve()
        async with open_operator(federation, store) as operator:
            first = await operator.runner.training.run_round(operator.initial_state, {})
            operator.runner.progress.update_run_state(state=first.state.hex(), rounds=(first.result,))
            operator.aggregator.sequence._update_counters(
                round=store.spec.max_sum_count - 1
            )  # as after 13 failed rounds
        run_state = await federation.run_study(store)

    assert (len(run_state.rounds), run_state.phase) == (1, "closed")
    assert "used all its approved sums" in run_state.ending
    assert federation.get_finalized_states(store) == [first.state.hex()] * 4


def list_points(interceptor, name):
    statements = (packet.message.signed.statement for packet in interceptor.filter_packets(StatementResponse, name))
    return [statement.pool.candidate.point for statement in statements]


async def test_site_discloses_one_point_which_an_erasure_does_not_change(federation):
    site, sensors = federation.sites[1], federation.table.sensor_ids[2:4]
    rule = build_one_shot_rule(
        MaskedInputResponse, "orchestrator", lambda: operations.erase_readings(site, ErasureFilter(sensors=sensors))
    )
    interceptor = RelayInterceptor(federation, rule)
    async with federation.with_connector(interceptor.connect).serve() as federation:
        store = await federation.submit_and_approve(selection=COHORTS_OF_THREE, training={"rounds": 6})
        run_state = await federation.run_study(store)

    first, *later = list_points(interceptor, "birch")
    assert later and set(later) == {first}
    assert set(first.profile) <= {0, 33, 66, 100}
    assert len(run_state.clustering.main) == 4
    assert {entry["data"]["work"] for entry in read_log_entries(site, "shared")} == {"train", "score"}


async def test_no_point_is_disclosed_when_clustering_cannot_change_the_cohort(federation):
    interceptor = RelayInterceptor(federation)
    async with federation.with_connector(interceptor.connect).serve() as federation:
        store = await federation.submit_and_approve(selection={"strategy": "representative"}, training={"rounds": 1})
        run_state = await federation.run_study(store)

    assert (list_points(interceptor, "birch"), run_state.clustering) == ([None], None)
