"""Every query declares what it releases, and a site answers no query that it does not know."""

import msgpack
import pytest

from carpool_core.queries.base import Query
from carpool_core.queries.codec import pack_query
from carpool_core.queries.evaluation import EvaluationQuery
from carpool_core.queries.statistics import StatisticsQuery
from carpool_core.queries.training import TrainingQuery
from carpool_core.secure_aggregation.messages import ShareKeysRequest
from carpool_core.study.messages import get_initial_state_id
from carpool_core.transport.messages import Refusal
from carpool_datasite.queries import registry
from carpool_orchestrator.workflows.study_runner import StudyRunner
from tests.support.federation import read_log_entries, wait_until
from tests.support.relay_interceptor import RelayInterceptor


@pytest.mark.parametrize("options", [{}, {"release_category": "readings"}, {"release_category": None}])
def test_query_needs_a_valid_release_category(options):
    with pytest.raises(TypeError, match="release_category"):

        class HistogramQuery(Query, **options):
            pass


def test_release_categories_of_the_registered_queries():
    categories = {query_type: query_type.release_category for query_type in registry.HANDLERS}
    assert categories == {TrainingQuery: "errors", EvaluationQuery: "errors", StatisticsQuery: "statistics"}


@pytest.mark.parametrize(
    ("query", "expected_detail"),
    [
        (msgpack.packb({"work": {"kind": "histogram"}}), "the query was not approved"),
        (pack_query(EvaluationQuery()), "no handler exists for the query kind 'score'"),
        (msgpack.packb({"work": {"kind": "cluster"}}), "the query was not approved"),
        (pack_query(StatisticsQuery(min_site_count=3)), "a forecast study has no query of the kind 'statistics'"),
    ],
    ids=["unknown kind", "no handler", "clustering sum", "statistics in a forecast study"],
)
async def test_site_refuses_query_before_sharing_keys(federation, monkeypatch, query, expected_detail):
    monkeypatch.delitem(registry.HANDLERS, EvaluationQuery)
    interceptor = RelayInterceptor(federation)
    async with federation.with_connector(interceptor.connect).serve() as federation:
        site, store = federation.sites[0], await federation.submit_and_approve()
        runner = StudyRunner(federation.connection, store, 60)
        async with runner.dispatcher.subscribe():
            config, cohort = await runner.aggregator.wait_for_cohort(lambda ready, _: ready if len(ready) == 4 else [])
        state = get_initial_state_id(store.digest)
        request = ShareKeysRequest(round=1, epoch=config.epoch.number, cohort=sorted(cohort), state=state, query=query)
        await federation.connection.messenger.send(site.card.id, store.digest, request)
        refusals = await wait_until(lambda: interceptor.filter_packets(Refusal, site.card.name))

    assert [packet.message.code for packet in refusals] == ["PROTOCOL"]
    assert site.get_study_store(store.digest).load_progress().last_error.startswith(expected_detail)
    assert not read_log_entries(site, "shared")
