"""A site's four steps in one secure sum. Each step is authorized; the worker runs in the background."""

import asyncio
from contextlib import suppress
from typing import Self

from carpool_core.secure_aggregation.client import AggregationClient, get_round_context
from carpool_core.secure_aggregation.messages import (
    ConsistencyCheckRequest,
    MaskedInputRequest,
    ShareKeysRequest,
    ShareKeysResponse,
    UnmaskRequest,
)
from carpool_core.study.bundle import Study
from carpool_core.transport.messages import Message, RefusalReason, RequestRefusedError, require
from carpool_datasite.authorization import Authorization
from carpool_datasite.data.shared_runtime import SharedRuntime
from carpool_datasite.protocol.study_context import MessageDeferred, StudyContext
from carpool_datasite.queries.registry import create_handler
from carpool_policy.context import AggregationParameters

StepRequest = MaskedInputRequest | ConsistencyCheckRequest | UnmaskRequest


class AggregationRound:
    """A site's state in one secure sum, from key sharing to unmasking. Create it with `start_round`."""

    def __init__(self, context: StudyContext, study: Study, request: ShareKeysRequest) -> None:
        self._context, self.request = context, request
        is_new = request.round > context.counters.last_round
        require(is_new, "the round number has already been used", RefusalReason.SITTING_OUT)
        self._round_context, _ = get_round_context(context.membership, request)
        require(context.site_id in request.cohort, "this site is not in the cohort")
        self.handler = create_handler(context, study, request)
        share, tag = self._round_context.get_max_share(context.site_id), self.handler.single_use_tag
        self.handler.check_cohort(self._round_context.threshold)
        is_unused = tag is None or tag not in context.single_use
        require(is_unused, "this site has already uploaded these statistics", RefusalReason.SITTING_OUT)
        threshold, number = self._round_context.threshold, context.counters.sums + 1
        self._action = self.handler.prepare_contribution()  # checked against the policy again at every step
        self._action["sum"] = AggregationParameters(threshold=threshold, share=share, number=number)

    def share_keys(self, authorization: Authorization, runtime: SharedRuntime) -> Self:
        """Run step 1, set `key_shares` to its response, and start `contribution_task`."""
        context, round_context, self._runtime = self._context, self._round_context, runtime
        context.require_unchanged_parameters(authorization, runtime)
        authorization = authorization.check_with(runtime.get_context_fields, **self._action)
        identity = context.build_identity(authorization)
        self._client = AggregationClient(identity, context.membership, self.request, self.handler.get_encoding())
        counters, event_fields = self.handler.describe_draw(context.counters)
        step = self._client.share_keys(counters, self.handler.query.kind)
        indices = tuple(index for index, site in enumerate(context.roster) if site in round_context.cohort_indices)
        event_fields |= {"indices": indices, "single_use": self.handler.single_use_tag}
        response = context.commit_step(authorization, step, **event_fields)
        assert isinstance(response, ShareKeysResponse)
        self.key_shares = response
        weight = round_context.weights[round_context.cohort_indices[context.site_id]] / runtime.sample_count
        self.contribution_task = asyncio.create_task(self.handler.compute_contribution(runtime, weight))
        return self

    def handle_step(self, request: StepRequest) -> Message:
        """Authorize and run step 2, 3 or 4. Raise MessageDeferred if the contribution is not ready."""
        if isinstance(request, MaskedInputRequest) and not self.contribution_task.done():
            raise MessageDeferred
        with self._context.authorize(provider=self._runtime.get_context_fields, **self._action) as authorization:
            self._context.require_unchanged_parameters(authorization, self._runtime)
            match request:
                case MaskedInputRequest():
                    own = self.contribution_task.result()
                    step = self._client.mask_input(request, own.values, own.statistics, is_clipped=own.is_clipped)
                    if tag := self.handler.single_use_tag:
                        self._context.single_use.add_tag(tag)
                case ConsistencyCheckRequest():
                    step = self._client.sign_survivors(request)
                case UnmaskRequest():
                    step = self._client.unmask(request)
            return self._context.commit_step(authorization, step)

    def discard_secrets(self) -> None:
        """Cancel the contribution and drop the round's secrets, even if a traceback still refers to this object."""
        self.contribution_task.cancel()
        del self._client


async def start_round(context: StudyContext, request: ShareKeysRequest) -> AggregationRound:
    """Validate `request`, share keys, and start computing the contribution.

    Raise RequestRefusedError, or StateMissing if a model state must be fetched first.
    """
    with context.authorize() as authorization:
        aggregation = AggregationRound(context, authorization.study, request)
        config = aggregation.handler.training_config
        if runtime := context.runtimes.get_cached(authorization, config):
            return aggregation.share_keys(authorization, runtime)
    runtime = await context.runtimes.get_runtime(config)  # slow, so authorize again
    with context.authorize() as authorization:
        return aggregation.share_keys(authorization, runtime)


def try_start_round(context: StudyContext, request: ShareKeysRequest) -> AggregationRound | None:
    """Like `start_round`, but return None where that would refuse or wait. The orchestrator then sends `request`."""
    with suppress(RequestRefusedError, MessageDeferred), context.authorize() as authorization:
        aggregation = AggregationRound(context, authorization.study, request)
        if runtime := context.runtimes.get_cached(authorization, aggregation.handler.training_config):
            return aggregation.share_keys(authorization, runtime)
    return None
