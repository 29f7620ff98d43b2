"""The epoch configuration that a handshake produces, and each round's threshold, weights and context."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from typing import Annotated, Self

from pydantic import Field

from carpool_core.common.serialization import Digest, FrozenModel, Key, PartyId, Signature
from carpool_core.identity.keys import DomainTag
from carpool_core.identity.party_certificate import PartyCertificate
from carpool_core.secure_aggregation.hazmat.bfv import MAX_COHORT_SIZE as MAX_COHORT_SIZE
from carpool_core.secure_aggregation.participants import MAX_ROSTER_SIZE as MAX_ROSTER_SIZE
from carpool_core.secure_aggregation.participants import MIN_COHORT_SIZE as MIN_COHORT_SIZE
from carpool_core.secure_aggregation.participants import CohortPool, PoolDeclaration
from carpool_core.secure_aggregation.participants import ParticipantParameters as ParticipantParameters
from carpool_core.secure_aggregation.release_limits import ReleaseLimits
from carpool_core.secure_aggregation.weight_capping import cap_weights
from carpool_core.transport.messages import Digestible, UInt63, compute_digest, require

type Roster = Annotated[tuple[PartyId, ...], Field(max_length=MAX_ROSTER_SIZE)]


class ParticipantStatement(Digestible):
    """A site's parameters, bound to one study, epoch and roster."""

    digest_tag = "Statement"

    study: Digest
    epoch: UInt63
    roster_hash: Key
    site: PartyId
    parameters: Annotated[ParticipantParameters, Field(alias="stake")]
    departed: dict[PartyId, ReleaseLimits]  # limits of former members, which stay in force
    # Both are None only in a statement stored in format version 1, whose epoch runs no further sum.
    ephemeral_key: Key | None = None
    pool: PoolDeclaration | None = None


class SignedStatement(FrozenModel):
    """A statement with the signature of the site that it names."""

    statement: ParticipantStatement
    signature: Signature

    def is_bound_to(self, study: str, epoch: int, roster_hash: bytes) -> bool:
        """Return whether the statement is for this study, epoch and roster."""
        return (self.statement.study, self.statement.epoch, self.statement.roster_hash) == (study, epoch, roster_hash)

    def is_complete(self, name: str) -> bool:
        """Return whether the statement has an ephemeral key, and declares a candidate called `name`."""
        statement = self.statement
        return bool(statement.ephemeral_key and statement.pool and statement.pool.candidate.name == name)

    def verify_signer(self, card: PartyCertificate) -> bool:
        """Return whether `card` belongs to the statement's site and verifies the signature."""
        is_signed = card.verify_signature(DomainTag.STATEMENT, compute_digest(self.statement), self.signature)
        return is_signed and card.id == self.statement.site


class StatementSet(Digestible):
    """The signed statements of all members, in roster order."""

    digest_tag = "Statements"

    signed: Annotated[tuple[SignedStatement, ...], Field(min_length=1, max_length=MAX_ROSTER_SIZE)]

    @cached_property
    def roster(self) -> tuple[str, ...]:
        """The members' ids, in the order of their statements."""
        return tuple(signed.statement.site for signed in self.signed)


class Epoch(Digestible):
    """The record that the dealer signs, committing to the statements and the epoch secrets."""

    digest_tag = "Epoch"

    study: Digest
    number: UInt63
    dealer: PartyId
    statements_hash: Key
    key_hash: Key


class _RosterDigestInput(Digestible):
    digest_tag = "_RosterOnly"

    roster: Roster


def hash_roster(roster: Sequence[str]) -> bytes:
    """Return the digest of the ordered site ids."""
    return compute_digest(_RosterDigestInput(roster=tuple(roster)))


class RoundContext(Digestible):
    """One round's parameters. Each site derives them; `hash` binds every signature, share and mask."""

    digest_tag = "Context"

    epoch: Epoch
    round: UInt63
    cohort: Roster
    weights: tuple[float, ...]
    largest_shares: tuple[float, ...]
    threshold: int
    state: Key
    query: Annotated[bytes, Field(alias="work")]

    @cached_property
    def hash(self) -> bytes:
        """The digest of all fields."""
        return compute_digest(self)

    @cached_property
    def cohort_indices(self) -> dict[str, int]:
        """Each site's index in `cohort`, by id."""
        return {site: index for index, site in enumerate(self.cohort)}

    def get_weight_fraction(self, sites: Iterable[str]) -> float:
        """Return the combined weight of `sites` as a fraction of the cohort's weight."""
        return math.fsum(self.weights[self.cohort_indices[site]] for site in sites) / math.fsum(self.weights)

    def get_max_share(self, site: str) -> float:
        """Return the maximum fraction of the sum that `site` can have, over all survivor sets."""
        return self.largest_shares[self.cohort_indices[site]]


class EpochConfig(FrozenModel):
    """The public result of a handshake: all statements and the epoch signed by the dealer."""

    statements: StatementSet
    epoch: Epoch
    dealer_signature: Signature

    @property
    def roster(self) -> tuple[str, ...]:
        """The members' ids, in the order of their statements."""
        return self.statements.roster

    @cached_property
    def parameters_by_site(self) -> dict[str, ParticipantParameters]:
        """Each member's signed parameters, by id."""
        return {signed.statement.site: signed.statement.parameters for signed in self.statements.signed}

    @cached_property
    def limits_by_site(self) -> dict[str, ReleaseLimits]:
        """The release limits of every current or former member."""
        limits: dict[str, ReleaseLimits] = {}
        for signed in self.statements.signed:
            for site, release in signed.statement.departed.items():
                limits[site] = release.intersect(limits.get(site, release))
        return limits | {site: parameters.release for site, parameters in self.parameters_by_site.items()}

    @cached_property
    def release_limits(self) -> ReleaseLimits:
        """The intersection of all current and former members' limits."""
        return reduce(ReleaseLimits.intersect, self.limits_by_site.values())

    @cached_property
    def ephemeral_keys(self) -> dict[str, bytes]:
        """Each member's public key for this epoch's secrets and shares, by id."""
        statements = (signed.statement for signed in self.statements.signed)
        return {statement.site: statement.ephemeral_key for statement in statements if statement.ephemeral_key}

    @cached_property
    def pool(self) -> CohortPool | None:
        """The sites and the seed that cohorts are drawn from; None for an epoch stored in format version 1."""
        statements = (signed.statement for signed in self.statements.signed)
        if not (declarations := {statement.site: statement.pool for statement in statements if statement.pool}):
            return None
        return CohortPool.from_declarations(declarations, self.parameters_by_site, self.release_limits.clusters)

    def verify_dealer(self, card: PartyCertificate) -> bool:
        """Return whether `card` is the dealer's, is on the roster, and signed these statements' epoch."""
        return (
            card.id == self.epoch.dealer
            and card.id in self.parameters_by_site
            and self.epoch.statements_hash == compute_digest(self.statements)
            and card.verify_signature(DomainTag.EPOCH, compute_digest(self.epoch), self.dealer_signature)
        )

    @cached_property
    def get_context(self) -> Callable[[int, tuple[str, ...], bytes, bytes, int], RoundContext]:
        """`_build_context` with its last result cached, because decrypting the sum needs it again."""
        return lru_cache(maxsize=1)(self._build_context)

    def _build_context(
        self, round: int, cohort: tuple[str, ...], state: bytes, query: bytes, min_threshold: int
    ) -> RoundContext:
        members = self.parameters_by_site
        require(list(cohort) == sorted(set(cohort) & members.keys()), "cohort must be a sorted subset of the roster")
        parameters = CohortParameters.from_participants([members[site] for site in cohort], min_threshold)
        require(parameters, "the cohort does not meet its members' limits")
        assert parameters
        return RoundContext(
            epoch=self.epoch,
            round=round,
            cohort=cohort,
            weights=parameters.weights,
            largest_shares=parameters.max_shares,
            threshold=parameters.threshold,
            state=state,
            query=query,
        )


@dataclass(frozen=True)
class CohortParameters:
    """The survivor threshold and capped weights of one cohort."""

    threshold: int
    weights: tuple[float, ...]
    max_shares: tuple[float, ...]  # each site's maximum fraction of the sum, over all survivor sets

    @classmethod
    def from_participants(cls, participants: Sequence[ParticipantParameters], min_threshold: int = 0) -> Self | None:
        """Derive the parameters, or return None if no cohort of these sites meets the limits.

        The threshold is over two thirds of the cohort, and at least `min_threshold` and every
        site's `smallest_cohort`.
        """
        cohort_size = len(participants)
        threshold = max([2 * cohort_size // 3 + 1, min_threshold, *(site.smallest_cohort for site in participants)])
        if not threshold <= cohort_size <= MAX_COHORT_SIZE:
            return None
        capped = cap_weights(tuple((site.samples, site.largest_share) for site in participants), threshold)
        return cls(threshold, *capped) if capped else None


def check_statements(statements: StatementSet, study: str, epoch: int, cards: Mapping[str, PartyCertificate]) -> None:
    """Raise `RequestRefusedError` unless the statements are sorted, unique, current and validly signed."""
    roster = statements.roster
    require(list(roster) == sorted(set(roster)), "the roster repeats a site or is out of order")
    roster_hash = hash_roster(roster)
    for site, signed in zip(roster, statements.signed, strict=True):
        require(signed.is_bound_to(study, epoch, roster_hash), "a statement has a stale study, epoch or roster_hash")
        require(site in cards and signed.verify_signer(cards[site]), "a statement is not signed by a trusted site")
        require(signed.is_complete(cards[site].name), "a statement lacks its ephemeral_key or its site's name")
