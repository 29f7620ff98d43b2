"""A site's side of the sum that pools the test errors."""

from carpool_core.forecasting.metrics import ErrorSums
from carpool_core.queries.evaluation import EvaluationQuery
from carpool_core.secure_aggregation.client import DecryptedSum
from carpool_core.transport.messages import RefusalReason, require
from carpool_datasite.data.shared_runtime import SharedRuntime
from carpool_datasite.protocol.state_transfer import get_checkpoint
from carpool_datasite.protocol.study_context import StudyContext
from carpool_datasite.queries.base import QueryContribution, QueryHandler
from carpool_policy.context import ActionFields


class EvaluationHandler(QueryHandler[EvaluationQuery]):
    """Contributes the error sums of the shared model and the baselines on the private copy, once per study."""

    def prepare_contribution(self) -> ActionFields:
        """Refuse unless the requested state is the final one."""
        is_finalized = self.context.progress.finalized_state == self.request.state.hex()
        require(is_finalized, "the requested state is not the final one", RefusalReason.SITTING_OUT)
        return {}

    async def compute_contribution(self, runtime: SharedRuntime, weight: float) -> QueryContribution:
        """Return the test error sums times `weight`."""
        errors = await compute_shared_test_errors(self.context, runtime, self.request.state)
        return QueryContribution(self.query.encode_errors(errors, weight))

    def count_contributors(self, total: DecryptedSum) -> int:
        """Return the number of sites with test readings."""
        return self.query.count_contributors(total.statistics)


async def compute_shared_test_errors(
    context: StudyContext, runtime: SharedRuntime, state_id: bytes
) -> dict[str, ErrorSums]:
    """Return the error sums of the final state `state_id` on the private copy. The runtime caches them."""
    checkpoint = get_checkpoint(context, runtime.access.study, state_id, context.roster)
    local_state = context.checkpoints.load_local_parameters(checkpoint)
    return await runtime.get_test_errors(checkpoint.state.serialize_final_weights(), local_state)
