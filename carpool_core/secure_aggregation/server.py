"""The orchestrator's side of the handshake and of one secure sum.

Each protocol is a generator that yields one `RequestBatch` per step. The caller sends the requests, passes
the responses to `receive`, and resumes the generator when the batch is complete or has timed out.
"""

from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from carpool_core.identity.keys import DomainTag
from carpool_core.identity.party_certificate import PartyCertificate
from carpool_core.secure_aggregation import messages
from carpool_core.secure_aggregation.encoding import VectorEncoding
from carpool_core.secure_aggregation.epoch import EpochConfig, RoundContext, SignedStatement, StatementSet, hash_roster
from carpool_core.secure_aggregation.hazmat import shamir
from carpool_core.secure_aggregation.hazmat.bfv import CiphertextAccumulator, MalformedCiphertextError
from carpool_core.secure_aggregation.hazmat.masks import MaskAccumulator
from carpool_core.secure_aggregation.hazmat.share_encryption import ENCRYPTED_SHARE_BYTES
from carpool_core.secure_aggregation.messages import ConsistencyCheckResponse, ShareKeysResponse, UnmaskResponse
from carpool_core.transport.messages import Message, Refusal


@dataclass
class RequestBatch[M: Message, T]:
    """The requests and responses of one protocol step, by site id.

    `parse_response` returns the value to store in `responses`, or None for an invalid response.
    """

    step: str
    requests: Mapping[str, Message]
    response_type: type[M]
    parse_response: Callable[[str, M], T | None]
    min_responses: int = 0  # the protocol fails with fewer valid responses
    is_sufficient: Callable[[Collection[T]], object] | None = None  # true when no more responses are needed
    responses: dict[str, T] = field(default_factory=dict)
    refusals: dict[str, Refusal] = field(default_factory=dict)

    def receive(self, site: str, message: Message) -> None:
        """Store the site's first refusal or valid response for this step; ignore any other message."""
        request = self.requests.get(site)
        if request is None or request.round != message.round or site in self.responses or site in self.refusals:
            return
        if isinstance(message, Refusal) and message.request_kind == request.kind:
            self.refusals[site] = message
        elif isinstance(message, self.response_type) and (parsed := self.parse_response(site, message)) is not None:
            self.responses[site] = parsed

    @property
    def pending_sites(self) -> list[str]:
        """The sites that have not responded, or none once `is_sufficient` holds."""
        if self.is_sufficient and self.is_sufficient(self.responses.values()):
            return []
        return [site for site in self.requests if site not in self.responses and site not in self.refusals]

    @property
    def quorum_impossible(self) -> bool:
        """Whether too many sites have refused for `min_responses` to be reached."""
        return len(self.requests) - len(self.refusals) < self.min_responses

    @property
    def failed(self) -> bool:
        """Whether there are fewer than `min_responses` valid responses so far."""
        return len(self.responses) < self.min_responses


type ProtocolRun[R] = Generator[RequestBatch[Any, Any], None, R | None]
type Cards = Mapping[str, PartyCertificate]  # by site id


def run_handshake(study: str, epoch: int, sites: Sequence[str], cards: Cards) -> ProtocolRun[EpochConfig]:
    """Collect statements, have the first site generate the epoch secrets, and distribute them encrypted.

    Return the new epoch's configuration, or None unless every site completes every step.
    """
    roster = tuple(sorted(sites))
    roster_hash = hash_roster(roster)

    # 1. Collect statements.
    def parse_statement(site: str, response: messages.StatementResponse) -> SignedStatement | None:
        signed = response.signed
        is_valid = signed.is_bound_to(study, epoch, roster_hash) and signed.is_complete(cards[site].name)
        return signed if is_valid and signed.verify_signer(cards[site]) else None

    requests: Mapping[str, Message] = dict.fromkeys(roster, messages.StatementRequest(round=epoch, roster=roster))
    yield (statement_batch := RequestBatch("call", requests, messages.StatementResponse, parse_statement, len(roster)))
    if statement_batch.failed:
        return None
    statements = StatementSet(signed=tuple(statement_batch.responses[site] for site in roster))

    # 2. Ask the dealer, the first site, for the epoch secrets.
    def parse_keys(site: str, response: messages.KeyGenerationResponse) -> tuple[EpochConfig, tuple[bytes, ...]] | None:
        config = EpochConfig(statements=statements, epoch=response.epoch, dealer_signature=response.signature)
        matches = (config.epoch.study, config.epoch.number, len(response.sealed_keys)) == (study, epoch, len(roster))
        return (config, response.sealed_keys) if matches and config.verify_dealer(cards[site]) else None

    requests = {roster[0]: messages.KeyGenerationRequest(round=epoch, statements=statements)}
    yield (key_batch := RequestBatch("deal", requests, messages.KeyGenerationResponse, parse_keys, 1))
    if key_batch.failed:
        return None
    config, sealed_keys = key_batch.responses[roster[0]]

    # 3. Deliver them.
    requests = {
        site: messages.JoinEpochRequest(round=epoch, terms=config, sealed_key=sealed_key)
        for site, sealed_key in zip(roster, sealed_keys, strict=True)
    }
    yield (join_batch := RequestBatch("welcome", requests, messages.JoinEpochResponse, lambda *_: True, len(roster)))
    return None if join_batch.failed else config


def run_aggregation(
    epoch_config: EpochConfig, request: messages.ShareKeysRequest, encoding: VectorEncoding, cards: Cards
) -> ProtocolRun[tuple[messages.QuorumCertificate, messages.EncryptedSum]]:
    """Run one secure sum and return its quorum certificate and the unmasked, still encrypted sum.

    Return None if a step gets fewer than `threshold` valid responses or the masks cannot be reconstructed.
    """
    context = request.get_context(epoch_config)
    threshold, indices = context.threshold, context.cohort_indices

    # 1. Share keys.
    def parse_key_shares(site: str, response: ShareKeysResponse) -> ShareKeysResponse | None:
        binding = messages.build_key_binding(context, site, response.round_key, response.sealing_key)
        is_signed = cards[site].verify_signature(DomainTag.ROUND_KEY, binding, response.signature)
        return response if is_signed and len(response.sealed) == len(indices) * ENCRYPTED_SHARE_BYTES else None

    requests: Mapping[str, Message] = dict.fromkeys(context.cohort, request)
    yield (share_batch := RequestBatch("share", requests, ShareKeysResponse, parse_key_shares, threshold))
    if share_batch.failed:
        return None
    shares_by_site = dict(sorted(share_batch.responses.items()))

    # 2. Collect masked inputs. Only their running sum is stored.
    accumulator = CiphertextAccumulator(encoding.slot_count)

    def accumulate_input(_: str, response: messages.MaskedInputResponse) -> bool | None:
        try:
            accumulator.add(response.blocks)
        except MalformedCiphertextError:
            return None
        return True

    def build_input_request(holder: str) -> Message:
        peers = {site: response.get_peer_share(indices[holder]) for site, response in shares_by_site.items()}
        return messages.MaskedInputRequest(round=context.round, peers=peers)

    requests = {site: build_input_request(site) for site in shares_by_site}
    yield (input_batch := RequestBatch("upload", requests, messages.MaskedInputResponse, accumulate_input, threshold))
    if input_batch.failed:
        return None
    survivors = tuple(sorted(input_batch.responses))

    # 3. Check consistency. Without dropouts no key shares are needed, so seed shares come in this step.
    survivors_hash, early_unmask = messages.hash_survivors(context, survivors), _has_no_dropouts(context, survivors)

    def parse_shares(_: str, response: ConsistencyCheckResponse | UnmaskResponse) -> list[bytes] | None:
        shares, share_size = response.shares, shamir.SECRET_BYTES
        if len(shares) != len(shares_by_site) * share_size:
            return None
        return [shares[start : start + share_size] for start in range(0, len(shares), share_size)]

    def parse_signature(site: str, response: ConsistencyCheckResponse) -> ConsistencyCheckResponse | None:
        is_signed = cards[site].verify_signature(DomainTag.SURVIVORS, survivors_hash, response.signature)
        return response if is_signed and (not early_unmask or parse_shares(site, response)) else None

    def has_quorum(responses: Collection[object]) -> bool:
        return len(responses) >= threshold

    check_request = messages.ConsistencyCheckRequest(round=context.round, survivors=survivors, unmask=early_unmask)
    requests, is_sufficient = dict.fromkeys(survivors, check_request), has_quorum if early_unmask else None
    check_batch = RequestBatch("agree", requests, ConsistencyCheckResponse, parse_signature, threshold, is_sufficient)
    yield check_batch
    if check_batch.failed:
        return None
    quorum = dict(sorted(check_batch.responses.items())[:threshold])
    signatures = {site: response.signature for site, response in quorum.items()}

    # 4. Unmask.
    if early_unmask:
        shares_by_holder = {site: parse_shares(site, response) or [] for site, response in quorum.items()}
    else:
        unmask_request = messages.UnmaskRequest(round=context.round, signatures=signatures)
        requests = dict.fromkeys(check_batch.responses, unmask_request)
        yield (unmask_batch := RequestBatch("unmask", requests, UnmaskResponse, parse_shares, threshold, has_quorum))
        if unmask_batch.failed:
            return None
        shares_by_holder = unmask_batch.responses
    secrets = shamir.combine_shares({indices[site]: shares for site, shares in shares_by_holder.items()})
    masks = MaskAccumulator(context.hash, encoding.slot_count)
    survivor_keys = {indices[site]: shares_by_site[site].round_key for site in survivors}
    try:
        for site, secret in zip(shares_by_site, secrets, strict=True):
            if site in survivors:
                masks.add_self_mask(secret)
            else:  # each survivor added the negative of this site's pairwise mask
                masks.add_pairwise_masks(secret, indices[site], survivor_keys, sign=-1)
    except ValueError:
        return None
    certificate = messages.QuorumCertificate(invite=request, survivors=survivors, signatures=signatures)
    return certificate, messages.EncryptedSum(blocks=accumulator.subtract_masks(masks.get_total()))


def _has_no_dropouts(context: RoundContext, survivors: tuple[str, ...]) -> bool:
    return survivors == context.cohort
