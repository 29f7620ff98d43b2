"""A site discards its secrets however a study ends, and a lost close is repeated."""

import gc
from datetime import UTC, datetime, timedelta

from carpool_core.secure_aggregation.client import AggregationClient
from carpool_core.study.messages import AggregateNotification, CloseRequest, StateRequest
from carpool_datasite.approval import decisions
from carpool_datasite.protocol.study_context import StudyContext
from carpool_orchestrator.workflows.study_runner import StudyRunner
from tests.support.federation import FAST_TRAINING, read_log_entries, wait_until
from tests.support.relay_interceptor import RelayInterceptor, build_one_shot_rule


def get_context(site):
    (context,) = (each for each in gc.get_objects() if type(each) is StudyContext and each.site.root == site.root)
    return context


def has_secrets(site):
    """Return whether the study at `site` has its epoch secrets, or any round with `site` in its cohort has them."""
    clients = [each for each in gc.get_objects() if type(each) is AggregationClient]
    cohorts = [client.context.cohort for client in clients if hasattr(client, "context")]  # a constructor may raise
    return bool(get_context(site).membership.key) or any(site.card.id in cohort for cohort in cohorts)


def get_sum_number(interceptor, packet):
    """Return the number of sums that have been published if `packet` notifies a site of one, else None."""
    rounds = {each.message.round for each in interceptor.filter_packets(AggregateNotification)}
    return len(rounds) if packet.message_type is AggregateNotification else None


async def test_secrets_are_discarded_while_a_close_waits_for_the_final_state(federation):
    site, interceptor = federation.sites[3], RelayInterceptor(federation)

    def withhold_final_state(packet):
        is_last_sum = get_sum_number(interceptor, packet) == FAST_TRAINING["rounds"]
        is_peer_request = packet.message_type is StateRequest and packet.recipient != federation.orchestrator.card.name
        return [] if is_peer_request or (is_last_sum and packet.recipient == site.card.name) else None

    interceptor.rule = withhold_final_state
    async with federation.with_connector(interceptor.connect).serve() as served:
        store = await served.submit_and_approve()
        await StudyRunner(served.connection, store, 8).run_study()
        await wait_until(lambda: not has_secrets(site))
        assert site.get_study_store(store.digest).load_receipt() is None


async def test_revocation_discards_the_secrets_and_a_lost_close_is_repeated(federation):
    site, interceptor = federation.sites[3], RelayInterceptor(federation)
    async with federation.with_connector(interceptor.connect).serve() as served:
        store = await served.submit_and_approve()

        def revoke():
            assert has_secrets(site)
            decisions.revoke_study(site, store.digest)

        def drop_close(packet):
            return [] if (packet.message_type, packet.recipient) == (CloseRequest, site.card.name) else None

        revoke_at_first_sum = build_one_shot_rule(AggregateNotification, site.card.name, revoke)
        interceptor.rule = lambda packet: revoke_at_first_sum(packet) or drop_close(packet)
        await StudyRunner(served.connection, store, 8).run_study()
        await wait_until(lambda: not has_secrets(site))
        await wait_until(lambda: store.load_responses().by_site[site.card.id].status == "revoked")
        assert site.get_study_store(store.digest).load_receipt() is None

        interceptor.rule = lambda packet: None
        assert await served.connection.resend_close_requests(store)
        await wait_until(lambda: store.load_responses().by_site[site.card.id].receipt)


async def test_new_approval_after_a_revocation_costs_a_handshake_and_no_round(federation):
    site, interceptor = federation.sites[3], RelayInterceptor(federation)
    async with federation.with_connector(interceptor.connect).serve() as served:
        store = await served.submit_and_approve()
        runner = StudyRunner(served.connection, store, 60)
        async with runner.dispatcher.subscribe():
            config, _ = await runner.aggregator.wait_for_cohort(lambda ready, _: len(ready) == 4)
            decisions.revoke_study(site, store.digest)
            await wait_until(lambda: get_context(site).membership.key is None)
            decisions.approve_study(site, store.digest)
            await wait_until(lambda: runner.dispatcher.availability.is_epoch_stale(config.roster, config.roster))
            await runner.training.run_remaining_rounds()

    assert [result.survivors for result in runner.run_state.rounds] == [4] * FAST_TRAINING["rounds"]
    assert not read_log_entries(federation.orchestrator, "dropped")


def test_polling_every_minute_for_a_day_repeats_a_close_only_a_few_times(federation):
    store, start_time = federation.orchestrator.get_study_store("0" * 64), datetime.now(UTC)
    store.directory.mkdir(parents=True)
    minutes = [minute for minute in range(24 * 60) if store.claim_close_resend(start_time + timedelta(minutes=minute))]
    assert minutes == [0, 1, 2, 3, 5, 8, 14, 25, 47, 90, 176, 347, 689, 1372]
