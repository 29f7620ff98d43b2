"""Decrypts a completed sum, and decides whether its result is released to the orchestrator."""

from carpool_core.identity.audit_events import SecretsDiscarded, SumDecrypted
from carpool_core.secure_aggregation.client import decrypt_sum, get_round_context
from carpool_core.secure_aggregation.messages import EncryptedSum
from carpool_core.study.messages import AggregateNotification, AggregateReport
from carpool_core.transport.messages import RefusalReason, RequestRefusedError, require, unpack_record
from carpool_datasite.protocol.study_context import StudyContext
from carpool_datasite.queries.registry import create_handler


def handle_aggregate(context: StudyContext, message: AggregateNotification, content: bytes | None) -> AggregateReport:
    """Decrypt and verify the sum in `content`, and pass it to its query's handler.

    `content` must have the hash `message.sum_hash`, or be None if the relay no longer has the object. Raise
    StateMissing if a model state must be fetched first, and RequestRefusedError if the sum is stale, invalid or
    not authorized.
    """
    certificate, request, survivors = message.certificate, message.certificate.invite, message.certificate.survivors
    require(request.round == message.round, "the certificate and the message name different rounds")
    with context.authorize() as authorization:
        # 1. Reject another epoch, or a cohort that was not drawn, before fetching anything for it.
        round_context, _ = get_round_context(context.membership, request)
        handler = create_handler(context, authorization.study, request)
        draw = handler.check_cohort(round_context.threshold)
        handler.prepare_result(survivors)
        if not content:
            raise RequestRefusedError(RefusalReason.SITTING_OUT, "the relay no longer has the sum")

        # 2. Decrypt. A failed integrity check tells the sender something about the secrets, so discard them.
        context.claim_ciphertext(request.round, message.sum_hash)
        identity, encrypted = context.build_identity(authorization), _parse_sum(content)
        try:
            total = decrypt_sum(identity, context.membership, handler.get_encoding(), certificate, encrypted)
        except RequestRefusedError as refusal:
            if refusal.reason is RefusalReason.BAD_SUM:
                context.site.log.append(SecretsDiscarded(round=request.round), context.store.digest)
                context.discard_epoch_secrets()
            raise

        # 3. Release only what every member and the current policy allow, and only if enough sites' readings are in it.
        config, category = context.get_epoch_config(), handler.query.release_category
        limits = config.release_limits.intersect(authorization.policy.pseudonymized.release)
        min_count = max(draw.min_size, *(config.parameters_by_site[site].smallest_cohort for site in survivors))
        is_released = limits.allows(category) and handler.count_contributors(total) >= min_count
        authorization = authorization.check_with(released=(category,) if is_released else ())
        return handler.apply_result(authorization, SumDecrypted(round=request.round, survivors=len(survivors)), total)


def _parse_sum(content: bytes) -> EncryptedSum:
    try:
        return unpack_record(EncryptedSum, content)
    except ValueError:
        return EncryptedSum(blocks=())  # fails the length check, like any other invalid sum
