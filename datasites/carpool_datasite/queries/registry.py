"""The queries that a site answers. Any other kind is refused."""

from typing import Any

from carpool_core.queries.base import Query
from carpool_core.queries.codec import unpack_query
from carpool_core.queries.evaluation import EvaluationQuery
from carpool_core.queries.statistics import StatisticsQuery
from carpool_core.queries.training import TrainingQuery
from carpool_core.secure_aggregation.messages import ShareKeysRequest
from carpool_core.study.bundle import Study
from carpool_core.transport.messages import RefusalReason, RequestRefusedError, require
from carpool_datasite.protocol.study_context import StudyContext
from carpool_datasite.queries.base import QueryHandler
from carpool_datasite.queries.evaluation import EvaluationHandler
from carpool_datasite.queries.statistics import StatisticsHandler
from carpool_datasite.queries.training import TrainingHandler

HANDLERS: dict[type[Query], type[QueryHandler[Any]]] = {
    TrainingQuery: TrainingHandler,
    EvaluationQuery: EvaluationHandler,
    StatisticsQuery: StatisticsHandler,
}


def create_handler(context: StudyContext, study: Study, request: ShareKeysRequest) -> QueryHandler[Query]:
    """Return the handler of `request.query`. Raise RequestRefusedError if it is unknown, malformed or unapproved."""
    max_count = study.spec.max_sum_count
    require(request.round <= max_count, f"only {max_count} sums were approved, failed ones included")
    try:
        query = unpack_query(request.query)
        require(type(query) in HANDLERS, f"no handler exists for the query kind {query.kind!r}")
        is_planned = study.spec.has_model != isinstance(query, StatisticsQuery)
        require(is_planned, f"a {study.spec.task} study has no query of the kind {query.kind!r}")
        return HANDLERS[type(query)](context, study, request, query)
    except ValueError as error:
        raise RequestRefusedError(RefusalReason.PROTOCOL, f"the query was not approved: {error!s:.200}") from None
