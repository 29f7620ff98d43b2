"""A site's side of the handshake: sign its parameters, then generate or receive the epoch secrets."""

import secrets
from dataclasses import dataclass, field

from carpool_core.common.serialization import FrozenModel
from carpool_core.identity.audit_events import AuditEvent, EpochJoined, SecretsDealt, StatementSigned
from carpool_core.identity.keys import DomainTag
from carpool_core.secure_aggregation import messages
from carpool_core.secure_aggregation.epoch import (
    Epoch,
    EpochConfig,
    ParticipantParameters,
    ParticipantStatement,
    SignedStatement,
    StatementSet,
    check_statements,
    hash_roster,
)
from carpool_core.secure_aggregation.hazmat import bfv
from carpool_core.secure_aggregation.hazmat.ephemeral_keys import EphemeralKey, encrypt_to_key
from carpool_core.secure_aggregation.membership import (
    EpochMembership,
    EpochSecrets,
    ParticipantIdentity,
    ReplayCounters,
)
from carpool_core.secure_aggregation.participants import Candidate, ClusterPoint, PoolDeclaration
from carpool_core.transport.messages import (
    Message,
    RefusalReason,
    RequestRefusedError,
    compute_digest,
    pack_record,
    require,
    unpack_record,
)


@dataclass(frozen=True)
class StepResult:
    """The effects of one step, in the required order: save `state`, log the events, send `response`."""

    state: FrozenModel | None
    events: tuple[AuditEvent, ...]
    response: Message = field(repr=False)


@dataclass(frozen=True)
class HandshakeOffer:
    """What a site declares about itself. `seed` is its proposal for drawing cohorts, used in a first epoch."""

    parameters: ParticipantParameters
    seed: bytes
    point: ClusterPoint | None = None


def handle_handshake(
    identity: ParticipantIdentity,
    membership: EpochMembership | None,
    request: messages.StatementRequest | messages.KeyGenerationRequest | messages.JoinEpochRequest,
    offer: HandshakeOffer,
    counters: ReplayCounters,
) -> StepResult:
    """Handle one handshake request; raise `RequestRefusedError` if it is stale or invalid."""
    # Otherwise a statement collected in advance for a later epoch could undo limits tightened since.
    require(request.round >= counters.last_epoch, "the epoch is less than last_epoch", RefusalReason.SITTING_OUT)
    step = _HandshakeStep(identity, membership, offer, epoch_number=request.round)
    match request:
        case messages.StatementRequest():
            return step.sign_statement(request.roster, counters)
        case messages.KeyGenerationRequest():
            return step.deal_secrets(request.statements)
        case messages.JoinEpochRequest():
            return step.join_epoch(request.terms, request.sealed_key)


@dataclass(frozen=True)
class _HandshakeStep:
    """A site's state when it receives a request for the epoch `epoch_number`."""

    identity: ParticipantIdentity
    membership: EpochMembership | None
    offer: HandshakeOffer
    epoch_number: int

    def sign_statement(self, roster: tuple[str, ...], counters: ReplayCounters) -> StepResult:
        """Step 1: sign the site's parameters for this epoch and `roster`."""
        require(self.identity.site in roster, "this site is not on the roster")
        self._require_new_epoch()
        number, keys = self.epoch_number, self.identity.ephemeral_keys
        self._retain_keys(number, self.membership.terms.epoch.number if self.membership else number)
        keys.setdefault(number, EphemeralKey())
        statement = self._build_statement(roster)
        signature = self.identity.keys.sign(DomainTag.STATEMENT, compute_digest(statement))
        signed = SignedStatement(statement=statement, signature=signature)
        events = (StatementSigned(epoch=number, parameters=self.offer.parameters.model_dump()),)
        response = messages.StatementResponse(round=number, signed=signed)
        return StepResult(counters.replace(last_epoch=number), events, response)

    def deal_secrets(self, statements: StatementSet) -> StepResult:
        """Step 2: generate the epoch secrets, unless the request is a repeat, and encrypt them to each member."""
        identity, membership, site = self.identity, self.membership, self.identity.site
        if not (membership and membership.terms.statements == statements and membership.terms.epoch.dealer == site):
            self._check_roster(statements)
            key = EpochSecrets(decryption=bfv.generate_secret_key(), check=secrets.token_bytes(32))
            epoch = Epoch(
                study=identity.study,
                number=self.epoch_number,
                dealer=site,
                statements_hash=compute_digest(statements),
                key_hash=compute_digest(key),
            )
            signature = identity.keys.sign(DomainTag.EPOCH, compute_digest(epoch))
            config = EpochConfig(statements=statements, epoch=epoch, dealer_signature=signature)
            membership = EpochMembership(terms=config, key=key)
        if membership.key is None:
            raise RequestRefusedError(RefusalReason.HANDSHAKE, "the epoch secrets were retired")
        config, packed, binding = membership.terms, pack_record(membership.key), compute_digest(membership.terms.epoch)
        try:
            sealed_keys = tuple(encrypt_to_key(config.ephemeral_keys[site], binding, packed) for site in config.roster)
        except ValueError:
            raise RequestRefusedError(RefusalReason.PROTOCOL, "a member's ephemeral_key is degenerate") from None
        response = messages.KeyGenerationResponse(
            round=self.epoch_number, epoch=config.epoch, signature=config.dealer_signature, sealed_keys=sealed_keys
        )
        return StepResult(membership, (SecretsDealt(epoch=config.epoch.number),), response)

    def join_epoch(self, config: EpochConfig, sealed_key: bytes) -> StepResult:
        """Step 3: verify `config` and decrypt the epoch secrets, unless the site is already in that epoch."""
        identity, membership, epoch = self.identity, self.membership, config.epoch
        if not (membership and membership.terms.epoch == epoch):
            is_expected = (epoch.study, epoch.number) == (identity.study, self.epoch_number)
            require(is_expected, "epoch.study or epoch.number does not match the request")
            self._check_roster(config.statements)
            dealer = identity.cards.get(epoch.dealer)
            require(dealer and config.verify_dealer(dealer), "dealer_signature is not a roster member's signature")
            packed = identity.ephemeral_keys[epoch.number].decrypt(compute_digest(epoch), sealed_key)
            try:
                key = unpack_record(EpochSecrets, packed or b"")
                require(compute_digest(key) == epoch.key_hash and key.cipher, "the key does not match epoch.key_hash")
            except ValueError:
                raise RequestRefusedError(RefusalReason.PROTOCOL, "sealed_key does not decrypt to a key") from None
            membership = EpochMembership(terms=config, key=key)
        require(membership.key, "the epoch secrets were retired", RefusalReason.HANDSHAKE)
        self._retain_keys(epoch.number)
        event = EpochJoined(epoch=epoch.number, dealer=epoch.dealer, key_hash=epoch.key_hash.hex())
        return StepResult(membership, (event,), messages.JoinEpochResponse(round=self.epoch_number))

    def _build_statement(self, roster: tuple[str, ...]) -> ParticipantStatement:
        limits = {**self.identity.inherited_limits, **(self.membership.terms.limits_by_site if self.membership else {})}
        return ParticipantStatement(
            study=self.identity.study,
            epoch=self.epoch_number,
            roster_hash=hash_roster(roster),
            site=self.identity.site,
            parameters=self.offer.parameters,
            departed={site: limits[site] for site in sorted(limits.keys() - set(roster))},
            ephemeral_key=self.identity.ephemeral_keys[self.epoch_number].public_key,
            pool=self._build_pool_declaration(roster),
        )

    def _build_pool_declaration(self, roster: tuple[str, ...]) -> PoolDeclaration:
        candidate = Candidate(name=self.identity.cards[self.identity.site].name, point=self.offer.point)
        if (pool := self.membership.terms.pool if self.membership else None) is None:
            return PoolDeclaration(candidate=candidate, seed=self.offer.seed)
        former = {site: pool.candidates[site] for site in sorted(pool.candidates.keys() - set(roster))}
        return PoolDeclaration(candidate=candidate, seed=pool.seed, is_seed_established=True, former_candidates=former)

    def _retain_keys(self, *epoch_numbers: int) -> None:
        for number in self.identity.ephemeral_keys.keys() - set(epoch_numbers):
            del self.identity.ephemeral_keys[number]

    def _require_new_epoch(self) -> None:
        """Refuse an old epoch with SITTING_OUT, not PROTOCOL: the relay may redeliver a message much later."""
        is_new = self.membership is None or self.epoch_number > self.membership.terms.epoch.number
        require(is_new, "the epoch is not later than the current epoch", RefusalReason.SITTING_OUT)

    def _check_roster(self, statements: StatementSet) -> None:
        self._require_new_epoch()
        check_statements(statements, self.identity.study, self.epoch_number, self.identity.cards)
        has_key = self.epoch_number in self.identity.ephemeral_keys
        require(has_key, "this site has restarted since it signed its statement", RefusalReason.HANDSHAKE)
        expected = self._build_statement(statements.roster)
        is_current = any(signed.statement == expected for signed in statements.signed)
        require(is_current, "the statements lack this site's current statement", RefusalReason.HANDSHAKE)
