"""A site's side of one secure sum: the four protocol steps, then decryption of the result.

No refusal detail includes the round number, because a site logs a refusal only when the detail changes.
"""

from collections.abc import Mapping, Sized
from dataclasses import dataclass

import numpy as np

from carpool_core.common.arrays import DoubleArray
from carpool_core.identity.audit_events import AuditEvent, InputUploaded, KeysShared, SharesDisclosed, SurvivorsSigned
from carpool_core.identity.keys import DomainTag
from carpool_core.secure_aggregation import messages
from carpool_core.secure_aggregation.encoding import Reals, VectorEncoding
from carpool_core.secure_aggregation.epoch import RoundContext
from carpool_core.secure_aggregation.handshake import StepResult
from carpool_core.secure_aggregation.hazmat import shamir
from carpool_core.secure_aggregation.hazmat.bfv import SLOTS_PER_BLOCK, MalformedCiphertextError
from carpool_core.secure_aggregation.hazmat.ephemeral_keys import EphemeralKey
from carpool_core.secure_aggregation.hazmat.homomorphic_mac import MAC_SLOTS, compute_mac
from carpool_core.secure_aggregation.hazmat.masks import MaskAccumulator, derive_round_key
from carpool_core.secure_aggregation.hazmat.prg import derive_key
from carpool_core.secure_aggregation.hazmat.share_encryption import decrypt_shares, encrypt_shares
from carpool_core.secure_aggregation.membership import (
    EpochMembership,
    EpochSecrets,
    ParticipantIdentity,
    ReplayCounters,
)
from carpool_core.transport.messages import Message, RefusalReason, RequestRefusedError, require


def get_round_context(
    membership: EpochMembership | None, request: messages.ShareKeysRequest
) -> tuple[RoundContext, EpochSecrets]:
    """Return the round's context and epoch secrets; refuse if the site has no key for `request.epoch`."""
    if membership is None or membership.key is None or membership.terms.epoch.number != request.epoch:
        raise RequestRefusedError(RefusalReason.HANDSHAKE, "this site has no secrets for request.epoch")
    return request.get_context(membership.terms), membership.key


class AggregationClient:
    """One site's state in one sum. Each step raises `RequestRefusedError` for an invalid request.

    The seeds are held only in memory, so a site that restarts skips the rest of the round.
    """

    def __init__(
        self,
        identity: ParticipantIdentity,
        membership: EpochMembership | None,
        request: messages.ShareKeysRequest,
        encoding: VectorEncoding,
    ) -> None:
        context, secrets = get_round_context(membership, request)
        assert membership
        self._holder_keys, self._ephemeral_key = membership.terms.ephemeral_keys, identity.ephemeral_keys[request.epoch]
        require(identity.site in context.cohort_indices, "this site is not in the cohort")
        self._identity, self.context, self._secrets, self._encoding = identity, context, secrets, encoding
        self._cohort_index = context.cohort_indices[identity.site]
        self._seed, self._key_seed = shamir.generate_secret(), shamir.generate_secret()
        self._peer_shares: dict[str, bytes] = {}  # by peer: its seed share, then its key share
        self._survivors: tuple[str, ...] = ()
        self._last_step = 0

    def _begin_step(self, step: int) -> None:
        """Require that steps run once and in order; after a step fails, every later step is refused."""
        last_step, self._last_step = self._last_step, -1
        require(last_step == step - 1, f"step {step} is repeated or out of order", RefusalReason.SITTING_OUT)

    def _complete_step(
        self, step: int, response: Message, *events: AuditEvent, state: ReplayCounters | None = None
    ) -> StepResult:
        self._last_step = step
        return StepResult(state, events, response)

    def share_keys(self, counters: ReplayCounters, query_kind: str) -> StepResult:
        """Step 1: sign a new round key and encrypt Shamir shares of both seeds to each cohort member."""
        self._begin_step(1)
        identity, context = self._identity, self.context
        require(context.round > counters.last_round, "round must exceed last_round", RefusalReason.SITTING_OUT)
        round_key = derive_round_key(self._key_seed, context.hash).public_key().public_bytes_raw()
        cohort_size, sender_key = len(context.cohort), EphemeralKey()
        sealing_key = sender_key.public_key
        binding = messages.build_key_binding(context, identity.site, round_key, sealing_key)
        seed_shares = shamir.split_secret(self._seed, context.threshold, cohort_size)
        key_shares = shamir.split_secret(self._key_seed, context.threshold, cohort_size)
        sealed = b"".join(
            encrypt_shares(sender_key, self._holder_keys[site], binding, index, seed_shares[index] + key_shares[index])
            for site, index in context.cohort_indices.items()
        )
        signature = identity.keys.sign(DomainTag.ROUND_KEY, binding)
        response = messages.ShareKeysResponse(
            round=context.round, round_key=round_key, sealing_key=sealing_key, signature=signature, sealed=sealed
        )
        event = KeysShared(
            round=context.round,
            context=context.hash.hex(),
            epoch=context.epoch.number,
            cohort=cohort_size,
            weight=context.weights[self._cohort_index],
            query=query_kind,
        )
        new_counters = counters.replace(last_round=context.round, sums=counters.sums + 1)
        return self._complete_step(1, response, event, state=new_counters)

    def mask_input(
        self, request: messages.MaskedInputRequest, values: Reals, statistics: Reals, *, is_clipped: bool = False
    ) -> StepResult:
        """Step 2: verify the peers' keys and shares, then encode, tag, mask and encrypt the input."""
        self._begin_step(2)
        identity, context = self._identity, self.context
        require(identity.site in request.peers, "request.peers must include this site")
        require(request.peers.keys() <= context.cohort_indices.keys(), "request.peers must be a subset of the cohort")
        _require_threshold(context, request.peers, "peers")
        for site, peer in sorted(request.peers.items()):
            binding = messages.build_key_binding(context, site, peer.round_key, peer.sealing_key)
            is_signed = identity.cards[site].verify_signature(DomainTag.ROUND_KEY, binding, peer.signature)
            require(is_signed, "a peer's signature does not match its keys and this round's context")
            shares = decrypt_shares(self._ephemeral_key, peer.sealing_key, binding, self._cohort_index, peer.sealed)
            require(shares, "a peer's shares fail authentication")
            self._peer_shares[site] = shares or b""

        masks = MaskAccumulator(context.hash, self._encoding.slot_count)
        masks.add_self_mask(self._seed)
        round_keys = {context.cohort_indices[site]: peer.round_key for site, peer in request.peers.items()}
        try:
            masks.add_pairwise_masks(self._key_seed, self._cohort_index, round_keys)
        except ValueError:
            raise RequestRefusedError(RefusalReason.PROTOCOL, "a peer's round key is degenerate") from None
        encoded = self._encoding.encode(values, context.get_weight_fraction([identity.site]), statistics)
        slots = np.concatenate([encoded, compute_mac(self._secrets.check, context.hash, encoded, [self._cohort_index])])
        blocks = self._secrets.cipher.encrypt(masks.apply_masks(slots))
        event = InputUploaded(round=context.round, byte_count=sum(map(len, blocks)), is_clipped=is_clipped)
        return self._complete_step(2, messages.MaskedInputResponse(round=context.round, blocks=blocks), event)

    def sign_survivors(self, request: messages.ConsistencyCheckRequest) -> StepResult:
        """Step 3: sign the survivor list, and also disclose shares if `request.unmask` is set."""
        self._begin_step(3)
        context, survivors = self.context, request.survivors
        _check_survivors(context, survivors)
        require(self._identity.site in survivors, "this site is not among the survivors")
        require(self._peer_shares.keys() >= set(survivors), "a survivor is not among the peers of step 2")
        require(survivors == context.cohort or not request.unmask, "unmask requires that the whole cohort survives")
        self._survivors = survivors
        survivors_hash = messages.hash_survivors(context, survivors)
        signature = self._identity.keys.sign(DomainTag.SURVIVORS, survivors_hash)
        response = messages.ConsistencyCheckResponse(round=context.round, signature=signature)
        event = SurvivorsSigned(round=context.round, survivors=len(survivors), survivors_hash=survivors_hash.hex())
        if not request.unmask:
            return self._complete_step(3, response, event)
        # Safe without the peers' signatures: if any other survivor list reaches the threshold, too few sites
        # have signed this one for their shares to reconstruct a seed.
        shares, disclosure = self._disclose_shares()
        return self._complete_step(4, response.replace(shares=shares), event, disclosure)

    def unmask(self, request: messages.UnmaskRequest) -> StepResult:
        """Step 4: disclose shares, provided that `threshold` survivors signed the same survivor list."""
        self._begin_step(4)
        _check_signatures(self._identity, self.context, self._survivors, request.signatures)
        shares, disclosure = self._disclose_shares()
        return self._complete_step(4, messages.UnmaskResponse(round=self.context.round, shares=shares), disclosure)

    def _disclose_shares(self) -> tuple[bytes, SharesDisclosed]:
        """Return the survivors' seed shares and the dropouts' key shares, with their audit event."""
        peer_shares, self._peer_shares = self._peer_shares, {}
        survivors, size, indices = set(self._survivors), shamir.SECRET_BYTES, self.context.cohort_indices
        shares = b"".join(pair[:size] if site in survivors else pair[size:] for site, pair in peer_shares.items())
        seeds_of = tuple(indices[site] for site in peer_shares if site in survivors)
        keys_of = tuple(indices[site] for site in peer_shares if site not in survivors)
        return shares, SharesDisclosed(round=self.context.round, seeds_of=seeds_of, keys_of=keys_of)


@dataclass(frozen=True)
class DecryptedSum:
    """The survivors' weighted average and their summed statistics."""

    average: DoubleArray
    statistics: DoubleArray
    salt: bytes  # equal at every member, and unknown to anyone else


def decrypt_sum(
    identity: ParticipantIdentity,
    membership: EpochMembership | None,
    encoding: VectorEncoding,
    certificate: messages.QuorumCertificate,
    encrypted: messages.EncryptedSum,
) -> DecryptedSum:
    """Verify the certificate, decrypt the sum and check its MAC; raise `RequestRefusedError` on failure.

    On BAD_SUM the caller must retire the epoch secrets: each result leaks information on them to the sender.
    """
    context, epoch_secrets = get_round_context(membership, certificate.invite)
    _check_survivors(context, certificate.survivors)
    _check_signatures(identity, context, certificate.survivors, certificate.signatures)
    if (slot_count := len(encrypted.blocks) * SLOTS_PER_BLOCK) != encoding.slot_count:
        raise RequestRefusedError(RefusalReason.BAD_SUM, f"the sum has {slot_count=}, expected {encoding.slot_count}")
    try:
        slots = epoch_secrets.cipher.decrypt(encrypted.blocks)
    except MalformedCiphertextError:
        raise RequestRefusedError(RefusalReason.BAD_SUM, "the sum is not a valid BFV ciphertext") from None
    encoded, tag = slots[:-MAC_SLOTS], slots[-MAC_SLOTS:]
    indices = [context.cohort_indices[site] for site in certificate.survivors]
    expected = compute_mac(epoch_secrets.check, context.hash, encoded, indices)
    require(np.array_equal(tag, expected), "the sum's MAC does not match the survivors", RefusalReason.BAD_SUM)
    average, statistics = encoding.decode(encoded, context.get_weight_fraction(certificate.survivors))
    return DecryptedSum(average, statistics, derive_key(epoch_secrets.check, context.hash, "state salt"))


def _require_threshold(context: RoundContext, sites: Sized, name: str) -> None:
    require(len(sites) >= context.threshold, f"too few {name} for threshold={context.threshold}")


def _check_survivors(context: RoundContext, survivors: tuple[str, ...]) -> None:
    is_valid = list(survivors) == sorted(set(survivors) & context.cohort_indices.keys())
    require(is_valid, "survivors must be a sorted subset of the cohort, without duplicates")
    _require_threshold(context, survivors, "survivors")


def _check_signatures(
    identity: ParticipantIdentity, context: RoundContext, survivors: tuple[str, ...], signatures: Mapping[str, bytes]
) -> None:
    _require_threshold(context, signatures, "signatures")
    require(signatures.keys() <= set(survivors), "a signer of the survivor list is not a survivor")
    survivors_hash = messages.hash_survivors(context, survivors)
    for site, signature in signatures.items():
        is_signed = identity.cards[site].verify_signature(DomainTag.SURVIVORS, survivors_hash, signature)
        require(is_signed, "a signature does not match the survivor list")
