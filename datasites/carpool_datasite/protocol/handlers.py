"""Site-side handlers for the study messages outside an aggregation round."""

from contextlib import suppress
from datetime import UTC, datetime

from carpool_core.identity.audit_events import ModelReleased, StudyClosed
from carpool_core.secure_aggregation import handshake
from carpool_core.secure_aggregation.epoch import MAX_COHORT_SIZE
from carpool_core.secure_aggregation.messages import JoinEpochRequest, KeyGenerationRequest, StatementRequest
from carpool_core.study.grants import Receipt
from carpool_core.study.messages import (
    CloseRequest,
    CloseResponse,
    FinalizeRequest,
    FinalizeResponse,
    ModelRequest,
    ModelResponse,
    ReadinessRequest,
    ReadinessResponse,
)
from carpool_core.transport.messages import Message, RefusalReason, RequestRefusedError, require
from carpool_datasite.authorization import Authorization
from carpool_datasite.models.builder import log_model_build
from carpool_datasite.protocol.state_transfer import get_checkpoint
from carpool_datasite.protocol.study_context import StudyContext
from carpool_datasite.queries.evaluation import compute_shared_test_errors
from carpool_policy.context import AggregationParameters


def compute_config_fingerprint(context: StudyContext, authorization: Authorization) -> str:
    """Return a keyed hash that changes with the site's policy or trusted parties, and with its `session_id`."""
    config = authorization.policy.digest + "".join(sorted(authorization.trusted_parties)) + context.session_id
    return authorization.site.keys.pseudonymize(config)


async def handle_readiness(context: StudyContext, request: ReadinessRequest) -> ReadinessResponse:
    """Load the runtime and report readiness. Raise RequestRefusedError if no further sum is allowed."""
    await context.runtimes.get_runtime()
    best_case_sum = AggregationParameters(threshold=MAX_COHORT_SIZE, share=0, number=context.counters.sums + 1)
    with context.authorize(roster=(), sum=best_case_sum) as authorization:
        fingerprint = compute_config_fingerprint(context, authorization)
    latest = context.checkpoints.latest if context.progress.rounds else None  # never a tuning trial's state
    return ReadinessResponse(
        round=request.round,
        config_fingerprint=fingerprint,
        last_round=max(context.counters.last_round, latest.round if latest else 0),
        last_draw=context.counters.last_draw,
        latest_state=latest and (latest.state.round_count, latest.state.digest),
    )


async def handle_handshake(
    context: StudyContext, request: StatementRequest | KeyGenerationRequest | JoinEpochRequest
) -> Message:
    """Run one authorized handshake step and return its response."""
    runtime = await context.runtimes.get_runtime()
    with context.authorize(roster=request.roster) as authorization:
        identity = context.build_identity(authorization)
        release, point = authorization.policy.pseudonymized.release, None
        pool = context.membership and context.membership.terms.pool
        site_count = len({*request.roster, *(pool.candidates if pool else ())})
        if release.clusters and runtime.sample_count and authorization.study.spec.needs_points(site_count):
            grid = release.grid_km, release.profile_levels
            authorization = authorization.check_with(runtime.get_context_fields, released=("clusters",), grid=grid)
            point = runtime.get_cluster_point(grid)
        parameters = context.get_participant_parameters(authorization, runtime)
        offer = handshake.HandshakeOffer(parameters, context.store.derive_secret("cohort seed"), point)
        step = handshake.handle_handshake(identity, context.membership, request, offer, context.counters)
        if isinstance(request, JoinEpochRequest) and (pool := request.terms.pool):
            return context.commit_step(authorization, step, pool=context.site.blobs.put(pool.to_json()))
        return context.commit_step(authorization, step)


async def handle_finalize(context: StudyContext, request: FinalizeRequest) -> FinalizeResponse:
    """Accept `request.state` as final if the signed parameters are unchanged, and score it for the test errors."""
    runtime = await context.runtimes.get_runtime()
    with context.authorize() as authorization:
        context.require_unchanged_parameters(authorization, runtime)
    accept_final_state(context, request.state)
    if runtime.sample_count and context.get_epoch_config().release_limits.errors:
        # Now and not during the sum, where a site that times out could not be added by a retry.
        await compute_shared_test_errors(context, runtime, request.state)
    return FinalizeResponse(round=request.round)


def accept_final_state(context: StudyContext, state_id: bytes) -> None:
    """End training at `state_id`, and log the build of the site's own model, which then runs in the background.

    Repeating the call has no effect. Raise RequestRefusedError if another state was already accepted.
    """
    if finalized_state := context.progress.finalized_state:
        # If the model is released, a second final state would reveal the aggregate between the two.
        require(finalized_state == state_id.hex(), "another state is already the final one")
        return
    with context.authorize("finish", roster=()) as authorization:
        checkpoint = get_checkpoint(context, authorization.study, state_id, context.roster)
        log_model_build(context.store, authorization, state_id)
    context.save_progress(finalized_state=state_id.hex(), rounds=checkpoint.state.round_count, last_error=None)


def handle_model_request(context: StudyContext, request: ModelRequest) -> ModelResponse:
    """Return the final shared weights. Raise RequestRefusedError unless every member releases them."""
    with context.authorize(released=("model",)) as authorization:
        membership = context.membership
        require(membership and membership.terms.release_limits.model, "a member does not release the model")
        checkpoint = context.checkpoints.find_checkpoint(authorization.study, request.state)
        if checkpoint is None or context.progress.finalized_state != request.state.hex():
            raise RequestRefusedError(RefusalReason.SITTING_OUT, "the requested state is not the final one")
        authorization.log_events(ModelReleased(state=request.state.hex()))
    return ModelResponse(round=request.round, weights=checkpoint.state.serialize_final_weights())


async def handle_close(context: StudyContext, request: CloseRequest) -> CloseResponse:
    """Accept a final state if possible, and sign a receipt.

    Closing needs no authorization: it only ends the study, and the receipt reveals nothing about the
    readings.
    """
    site, store, latest = context.site, context.store, context.checkpoints.latest
    if store.load_receipt() is None:
        trained = latest if context.progress.rounds else None  # a tuning trial's state is never finalized
        if state := (request.state if context.membership else None) or (trained and trained.state.digest):
            context.save_progress(final_state=state.hex())  # a failed finalization is retried later
            with suppress(RequestRefusedError):
                accept_final_state(context, state)
        await context.runtimes.close()
        with site.lock_decisions():
            head, sum_count, finalized = site.log.get_head(), context.counters.sums, context.progress.finalized_state
            receipt = Receipt(
                study=store.digest,
                site=site.card.id,
                time=datetime.now(UTC),
                sums=sum_count,
                state=finalized,
                log_index=head.index,
                log_hash=head.hash.hex(),
            ).with_signature(site.keys)
            event = StudyClosed(sums=sum_count, state=finalized)
            site.journal.commit(store.receipt_path, receipt, event, store.digest)
        context.save_progress()
    return CloseResponse(round=request.round)
