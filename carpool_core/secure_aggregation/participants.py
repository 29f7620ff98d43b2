"""What members declare in a handshake, and the pool that every party draws the same cohorts from."""

from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import Field

from carpool_core.common.serialization import FrozenModel, Key, Name, PartyId
from carpool_core.secure_aggregation.hazmat.bfv import MAX_COHORT_SIZE
from carpool_core.secure_aggregation.release_limits import ReleaseLimits

MIN_COHORT_SIZE = 3
MAX_ROSTER_SIZE = 1024

type _Meters = Annotated[int, Field(ge=-6_400_000, le=6_400_000)]
type _Percent = Annotated[int, Field(ge=0, le=100)]


class ParticipantParameters(FrozenModel):
    """A site's sample count, and the limits that every member enforces on its behalf."""

    samples: int = Field(ge=0, lt=2**48)
    smallest_cohort: int = Field(MIN_COHORT_SIZE, ge=MIN_COHORT_SIZE, le=MAX_COHORT_SIZE)
    largest_share: float = Field(0.75, gt=0, le=1)
    release: ReleaseLimits = ReleaseLimits()


class ClusterPoint(FrozenModel):
    """A site's snapped centroid in Earth-centered coordinates, and its coarse mean daily profile."""

    position: tuple[_Meters, _Meters, _Meters]
    profile: Annotated[tuple[_Percent, ...], Field(min_length=8, max_length=8)]


class Candidate(FrozenModel):
    """A site that cohorts are drawn from. `point` is None unless it takes part in clustering."""

    name: Name
    point: ClusterPoint | None = None
    is_idle: bool = False  # it declared no samples, so it is never drawn


class PoolDeclaration(FrozenModel):
    """A member's part of the pool: itself, and what it carries over from its previous epoch."""

    candidate: Candidate
    seed: Key  # the previous epoch's or, before the site's first epoch, its proposal
    is_seed_established: bool = False
    former_candidates: Annotated[dict[PartyId, Candidate], Field(max_length=MAX_ROSTER_SIZE)] = {}


class CohortPool(FrozenModel):
    """Every site that has been a member of this study. A former member stays, so that it is never replaced."""

    seed: Key
    candidates: dict[PartyId, Candidate]
    members: dict[PartyId, ParticipantParameters]  # the current roster
    allows_clustering: bool

    @classmethod
    def from_declarations(
        cls,
        declarations: Mapping[str, PoolDeclaration],
        members: dict[str, ParticipantParameters],
        allows_clustering: bool,
    ) -> Self:
        """Merge the members' declarations. The seed is the first epoch's lowest proposal, which then stays.

        The members of earlier epochs vote on the seed and the former sites, so that no single one can alter them.
        """
        established = [declaration for declaration in declarations.values() if declaration.is_seed_established]
        votes = Counter(declaration.seed for declaration in established)
        seeds = votes or (declaration.seed for declaration in declarations.values())
        former = Counter(item for declaration in established for item in declaration.former_candidates.items())
        candidates = {
            site: candidate
            for (site, candidate), count in former.items()
            if 2 * count > len(established) and site not in members
        }
        candidates |= {
            site: declarations[site].candidate.replace(is_idle=not members[site].samples) for site in members
        }
        seed = min(seeds, key=lambda seed: (-votes[seed], seed))
        return cls(seed=seed, candidates=candidates, members=members, allows_clustering=allows_clustering)
