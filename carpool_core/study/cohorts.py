"""Draws each round's cohort. The orchestrator, every site and the auditor compute the same draws."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

import numpy as np

from carpool_core.forecasting import kmeans
from carpool_core.secure_aggregation.epoch import MAX_COHORT_SIZE, CohortParameters
from carpool_core.secure_aggregation.participants import ClusterPoint, CohortPool, ParticipantParameters
from carpool_core.study.spec import StudySpec, compute_default_min_cohort_size


@dataclass(frozen=True)
class CohortDraw:
    """The sites that may take part in a sum, of which at least `min_size` must."""

    sites: tuple[str, ...]
    min_size: int

    def find_violation(self, cohort: Collection[str], threshold: int) -> str | None:
        """Return why a sum over `cohort` with this survivor `threshold` is not allowed, or None."""
        if not set(cohort) <= set(self.sites):
            return "the cohort has a site that the approved strategy did not draw"
        if threshold < self.min_size:
            return f"the sum could be of {threshold} sites, and selection.min_cohort_size is {self.min_size}"
        return None


class CohortPlan:
    """The cohorts that `spec` gives for one epoch's `pool`."""

    def __init__(self, spec: StudySpec, pool: CohortPool) -> None:
        self._spec, self._pool, candidates = spec, pool, pool.candidates
        # Ordered by name, so that a seed gives the same cohorts whatever the sites' keys.
        active = (site for site, candidate in candidates.items() if not candidate.is_idle)
        self._sites = sorted(active, key=lambda site: (candidates[site].name, site))
        self._idle_count = len(candidates) - len(self._sites)
        points = {site: point for site in self._sites if (point := candidates[site].point)}
        self.clustering: kmeans.KMeansResult | None = None
        self.cluster_by_site: dict[str, int] = {}
        if points and pool.allows_clustering and spec.selection.needs_clusters:
            self.clustering = _cluster_sites(tuple(points.values()), spec.selection.clusters)
            self.cluster_by_site = dict(zip(points, self.clustering.labels.tolist(), strict=True))

    def get_whole_pool(self) -> CohortDraw:
        """Return the draw of a sum that every site with samples may take part in."""
        return CohortDraw(tuple(self._sites), self._spec.get_min_cohort_size(idle_count=self._idle_count))

    def draw_cohort(self, draw_index: int, tuned_size: int | None = None) -> CohortDraw:
        """Return training cohort number `draw_index`, from 1. `tuned_size` replaces `selection.cohort_size`."""
        spec, selection = self._spec, self._spec.selection
        size = MAX_COHORT_SIZE if selection.strategy == "all" else tuned_size or selection.cohort_size
        sites = self._select_region() if selection.strategy == "region" else self._sites
        if len(sites) > size:
            sites = self._sample_stratified(sites, size, draw_index - 1)
        min_size = spec.get_min_cohort_size(size, self._idle_count)
        if selection.strategy == "region" and not selection.min_cohort_size and spec.sites != "any":
            min_size = compute_default_min_cohort_size(len(self._pool.members.keys() & sites))
        return CohortDraw(tuple(sites), min_size)

    def _sample_stratified(self, sites: Sequence[str], size: int, index: int) -> list[str]:
        """Order `sites` in a ring with each cluster evenly spaced, and return slice number `index`.

        Any slice is representative, and each site is drawn at least once per cycle of slices.
        """
        cycle_index, position = divmod(index, -(-len(sites) // size))

        def generate_number(label: str) -> int:
            return int.from_bytes(hashlib.sha256(self._pool.seed + f"{cycle_index} {label}".encode()).digest()[:4])

        strata: dict[int | None, list[str]] = {}
        for site in sorted(sites, key=lambda site: generate_number(f"site {self._pool.candidates[site].name}")):
            strata.setdefault(self.cluster_by_site.get(site), []).append(site)
        offsets = {
            site: Fraction((rank << 32) + shift, len(members))
            for cluster, members in strata.items()
            for shift in [generate_number(f"cluster {cluster}")]
            for rank, site in enumerate(members)
        }
        ring = sorted(sites, key=offsets.__getitem__)
        return (ring[position * size :] + ring)[:size]

    def _select_region(self) -> list[str]:
        """Add the sites of each cluster, nearest first, until its current members form a feasible cohort."""
        if self.clustering is None:
            return self._sites
        selection, members, centers = self._spec.selection, self._pool.members, self.clustering.centroids[:, :3]
        cluster_index = min(selection.cluster or 1, len(centers)) - 1
        target = kmeans.to_meters(*selection.near) if selection.near else centers[cluster_index]
        order = np.argsort(np.square(centers - target).sum(axis=1), kind="stable").tolist()
        for cluster_count in range(1, len(order) + 1):
            region = [site for site in self._sites if self.cluster_by_site.get(site) in order[:cluster_count]]
            present = [site for site in region if site in members]
            if filter_feasible_cohort(present, members, selection.min_cohort_size or 0):
                return region
        return self._sites


@lru_cache(maxsize=4)  # the points rarely change between epochs
def _cluster_sites(points: tuple[ClusterPoint, ...], cluster_count: int | None) -> kmeans.KMeansResult:
    positions, profiles = np.array([point.position for point in points]), np.array([point.profile for point in points])
    return kmeans.cluster_points(positions, profiles, cluster_count)


def filter_feasible_cohort(
    sites: Sequence[str], parameters: Mapping[str, ParticipantParameters], min_size: int
) -> list[str]:
    """Drop the strictest sites until the rest meet each other's limits; empty if fewer than `min_size` do."""
    cohort = [site for site in sites if parameters[site].samples][:MAX_COHORT_SIZE]
    while cohort and CohortParameters.from_participants([parameters[site] for site in cohort], min_size) is None:
        cohort.remove(
            max(cohort, key=lambda site: max(parameters[site].smallest_cohort, 1 / parameters[site].largest_share))
        )
    return cohort
