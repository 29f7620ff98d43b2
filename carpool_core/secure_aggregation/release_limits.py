"""What the orchestrator may learn: the `[release]` section of a policy."""

from typing import Literal, get_args

from pydantic import Field, StrictBool, StrictInt

from carpool_core.common.serialization import FrozenModel

type ReleaseCategory = Literal["errors", "clusters", "model", "statistics"]
RELEASE_CATEGORIES: tuple[ReleaseCategory, ...] = get_args(ReleaseCategory.__value__)


class ReleaseLimits(FrozenModel):
    """Which results may be released to the orchestrator, and the minimum coarseness of clustering."""

    errors: StrictBool = True
    clusters: StrictBool = True
    model: StrictBool = False
    # Omitted when false, so that policies and statements that predate this key keep their digests.
    statistics: StrictBool = Field(False, exclude_if=lambda is_released: not is_released)
    grid_km: float = Field(2.0, ge=0.1, le=1000, strict=True)
    profile_levels: StrictInt = Field(4, ge=1, le=16)

    def allows(self, category: ReleaseCategory) -> bool:
        """Return whether results of `category` may be released."""
        return bool(getattr(self, category))

    def intersect(self, other: ReleaseLimits) -> ReleaseLimits:
        """Return the stricter value of each limit."""
        return ReleaseLimits(
            errors=self.errors and other.errors,
            clusters=self.clusters and other.clusters,
            model=self.model and other.model,
            statistics=self.statistics and other.statistics,
            grid_km=max(self.grid_km, other.grid_km),
            profile_levels=min(self.profile_levels, other.profile_levels),
        )
