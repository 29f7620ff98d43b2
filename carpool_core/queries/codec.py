"""Queries as bytes. A kind that `_QueryEnvelope` does not list cannot be sent or parsed."""

from functools import lru_cache
from typing import Annotated

from pydantic import Field

from carpool_core.common.serialization import FrozenModel
from carpool_core.queries.base import Query
from carpool_core.queries.evaluation import EvaluationQuery
from carpool_core.queries.statistics import StatisticsQuery
from carpool_core.queries.training import TrainingQuery
from carpool_core.transport.messages import pack_record, unpack_record


class _QueryEnvelope(FrozenModel):
    query: Annotated[TrainingQuery | EvaluationQuery | StatisticsQuery, Field(alias="work", discriminator="kind")]


def pack_query(query: Query) -> bytes:
    """Serialize `query` as MessagePack."""
    return pack_record(_QueryEnvelope.model_validate({"query": query}))


@lru_cache(maxsize=4)  # consecutive rounds usually repeat the query
def unpack_query(content: bytes) -> Query:
    """Parse the output of `pack_query`. Raise ValueError if `content` is invalid."""
    return unpack_record(_QueryEnvelope, content).query
