"""A round that is announced with the previous sum is subject to every rule of a separately requested one."""

from functools import partial

import pytest

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_core.queries.training import TrainingQuery
from carpool_core.secure_aggregation.messages import MaskedInputRequest, ShareKeysRequest, ShareKeysResponse
from carpool_core.study.messages import AggregateNotification, AggregateReport
from carpool_core.transport.messages import Refusal
from carpool_core.transport.messenger import MAX_TRANSIENT_BYTES
from carpool_core.transport.relay import Relay
from carpool_datasite.approval import decisions
from carpool_orchestrator.coordination.aggregator import PlannedRound, can_inline_sum
from carpool_orchestrator.coordination.cohort_selection import Cohort
from tests.support.federation import FederationFixture, edit_policy, read_log_entries, wait_until
from tests.support.malicious_operator import open_operator
from tests.support.relay_interceptor import RelayInterceptor, build_one_shot_rule


def announce(operator, site_indices=range(4), min_size=None, **fields):
    """Return a `plan_next` for any cohort and query. By default, they are the honest ones."""

    def plan_next(_, config):
        sites, draw_index = [operator.site_ids[index] for index in site_indices], operator.aggregator.sequence.last_draw
        query = TrainingQuery(**{"draw_index": draw_index + 1, "has_validation": True} | fields)
        return PlannedRound(config, Cohort(sites, min_size or len(sites), draw_index + 1), query)

    return plan_next


def list_logged_rounds(site, kind):
    return [entry["data"]["round"] for entry in read_log_entries(site, kind)]


async def collect_refusals(federation, interceptor, store, request, sites):
    """Send `request` to `sites` twice, since a site ignores one that crosses its report. Return their reasons."""

    def list_codes(site):
        refusals = interceptor.filter_messages(Refusal, site.card.name)
        return [each.code for each in refusals if (each.request_kind, each.round) == (request.kind, request.round)]

    for site in sites * 2:
        await federation.connection.messenger.send(site.card.id, store.digest, request)
    await wait_until(lambda: all(map(list_codes, sites)))
    return [list_codes(site)[0] for site in sites]


async def test_later_rounds_need_no_share_step_and_no_object(federation, tmp_path, monkeypatch):
    monkeypatch.setattr(Relay, "burst_bytes", 10**7)
    interceptor = RelayInterceptor(federation)
    async with federation.with_connector(interceptor.connect).serve() as federation:
        run_state = await federation.run_study(await federation.submit_and_approve())

    assert [(result.number, result.survivors) for result in run_state.rounds] == [(1, 4), (2, 4), (3, 4)]
    assert all(result.validation_error for result in run_state.rounds)
    assert {packet.message.round for packet in interceptor.filter_packets(ShareKeysResponse)} == {1, 4}
    assert interceptor.stored_objects == []
    assert list_logged_rounds(federation.sites[0], "shared") == [1, 2, 3, 4]
    assert verify_logs(tmp_path).findings == []


async def test_resent_notification_leaves_no_sum_in_a_mailbox(federation, monkeypatch):
    monkeypatch.setattr(Relay, "burst_bytes", 10**7)
    notifications = {"alder": [], "birch": []}  # two of four, so that the others are no quorum

    def drop_first_notification(packet):
        if packet.message_type is AggregateNotification and packet.recipient in notifications:
            notifications[packet.recipient].append(packet.message)
            return [] if len(notifications[packet.recipient]) == 1 else None
        return None

    interceptor = RelayInterceptor(federation, drop_first_notification)
    async with federation.with_connector(interceptor.connect).serve() as federation:
        run_state = await federation.run_study(await federation.submit_and_approve(), 12)

    for first, resent, *_ in notifications.values():
        assert first.content and resent == first.replace(content=b"")
    assert [(result.number, result.survivors) for result in run_state.rounds] == [(1, 4), (2, 4), (3, 4)]


@pytest.mark.parametrize(
    ("size", "recipient_count", "expected"), [(430_000, 8, True), (430_000, 20, False), (MAX_TRANSIENT_BYTES, 1, False)]
)
def test_sum_is_inline_only_if_it_fits_the_link_and_a_transient_message(size, recipient_count, expected):
    assert can_inline_sum(size, recipient_count, burst_bytes=8_000_000) is expected


async def test_announced_round_must_follow_the_draw_and_the_plan(tmp_path, fork_server_fd):
    async with FederationFixture.build(tmp_path, fork_server_fd, site_count=5).serve() as federation:
        store = await federation.submit_and_approve(training={"rounds": 2})
        async with open_operator(federation, store) as operator:
            everyone = range(5)
            for plan_next in (
                announce(operator, range(3)),  # below the minimum cohort size
                announce(operator, range(4), min_size=3),
                announce(operator, everyone, draw_index=1),
                announce(operator, everyone, draw_index=store.spec.max_draw_index + 1),
                announce(operator, everyone, tuned={"learning_rate": 0.5}),
            ):
                assert (result := await operator.run_sum(everyone, plan_next=plan_next))
            # After the last approved round, and then beyond the approved number of sums.
            assert await operator.run_sum(everyone, state=result.report.state, plan_next=announce(operator, everyone))
            operator.aggregator.sequence._update_counters(round=store.spec.max_sum_count - 1)
            assert await operator.run_sum(everyone, plan_next=announce(operator, everyone))

    for site in federation.sites:
        assert list_logged_rounds(site, "shared") == [1, 3, 5, 7, 9, 11, store.spec.max_sum_count]


async def test_abandoned_round_uses_up_its_number_and_draw_and_cannot_be_resumed(federation, tmp_path):
    interceptor = RelayInterceptor(federation)
    async with federation.with_connector(interceptor.connect).serve() as federation:
        store = await federation.submit_and_approve()
        async with open_operator(federation, store) as operator:
            state = (await operator.run_sum(range(4), plan_next=announce(operator))).report.state
            await wait_until(lambda: len(interceptor.filter_packets(AggregateReport)) == 4)
            announced = interceptor.filter_messages(ShareKeysRequest)[-1].replace(state=state)
            send = partial(collect_refusals, federation, interceptor, store, sites=federation.sites)
            altered = await send(announced.replace(state=operator.initial_state))
            assert await operator.run_sum(range(4), state=state, draw_index=2) is None
            assert (await operator.run_sum(range(4), state=state, has_validation=True)).report.validation_error
            resumed = await send(MaskedInputRequest(round=2, peers={}))
            repeated = await send(interceptor.filter_messages(AggregateNotification)[0])

    assert altered == resumed == repeated == ["SITTING_OUT"] * 4
    for site in federation.sites:
        assert (list_logged_rounds(site, "shared"), list_logged_rounds(site, "uploaded")) == ([1, 2, 4], [1, 4])
    assert verify_logs(tmp_path).findings == []


async def test_lost_report_is_replaced_by_the_same_shares(federation):
    def drop_report(packet):
        return (
            [] if (packet.sender, packet.message_type, packet.message.round) == ("alder", AggregateReport, 1) else None
        )

    interceptor = RelayInterceptor(federation, drop_report)
    async with federation.with_connector(interceptor.connect).serve() as federation:
        run_state = await federation.run_study(await federation.submit_and_approve(), 12)

    shares = [message for message in interceptor.filter_messages(ShareKeysResponse, "alder") if message.round == 2]
    assert len(shares) >= 2 and len(set(shares)) == 1
    assert [(result.number, result.survivors) for result in run_state.rounds] == [(1, 4), (2, 4), (3, 4)]


async def test_announced_round_is_checked_against_the_grant_and_the_policy(federation):
    limited, revoking = federation.sites[:2]
    edit_limit = build_one_shot_rule(
        AggregateNotification, "alder", lambda: edit_policy(limited, "most_sums = 5000", "most_sums = 1")
    )
    interceptor = RelayInterceptor(federation, edit_limit)
    async with federation.with_connector(interceptor.connect).serve() as federation:
        store = await federation.submit_and_approve()
        async with open_operator(federation, store) as operator:
            state = (await operator.run_sum(range(4), plan_next=announce(operator))).report.state
            await wait_until(lambda: len(interceptor.filter_packets(AggregateReport)) == 4)
            decisions.revoke_study(revoking, store.digest)
            announced = interceptor.filter_messages(ShareKeysRequest)[-1].replace(state=state)
            codes = await collect_refusals(federation, interceptor, store, announced, [limited, revoking])

    assert codes == ["POLICY", "NO_GRANT"]
    assert (list_logged_rounds(limited, "applied"), list_logged_rounds(limited, "shared")) == ([1], [1])
