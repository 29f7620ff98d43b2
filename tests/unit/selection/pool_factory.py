"""Builds specs and pools for cohort draws, without keys or a handshake."""

from carpool_core.forecasting import kmeans
from carpool_core.secure_aggregation.participants import Candidate, ClusterPoint, CohortPool, ParticipantParameters
from carpool_core.study.cohorts import CohortPlan
from carpool_core.study.spec import StudySpec

SITES = [f"{index:032x}" for index in range(32)]
NAMES = {site: f"s{index:02}" for index, site in enumerate(SITES)}
# Four districts, one degree of latitude apart.
DISTRICTS = dict(zip(SITES, [0] * 16 + [1] * 8 + [2] * 6 + [3] * 2, strict=True))
PARAMETERS = {site: ParticipantParameters(samples=100 + 10 * index) for index, site in enumerate(SITES)}
_DATA = {
    "dataset": "flow",
    "measure": "flow",
    "unit": "vehicles",
    "interval_minutes": 15,
    "horizon": 2,
    "validation_from": "2024-03-20T00:00:00",
    "test_from": "2024-03-25T00:00:00",
}


def build_spec(invited=SITES, **selection):
    """Return a spec that invites the ids in `invited`, or "any", with cohorts of 8 unless `selection` differs."""
    sites = invited if invited == "any" else [NAMES[site] for site in invited]
    fields = {"name": "trial", "orchestrator": "operator", "purpose": "forecasting", "expires": "2099-01-01"}
    return StudySpec.model_validate(
        fields | {"sites": sites, "data": _DATA, "selection": {"cohort_size": 8, "clusters": 4} | selection}
    )


def build_pool(sites=SITES, former=(), seed=bytes(32)):
    """Return a pool of `sites`, of which those in `former` have left."""
    candidates = {
        site: Candidate(
            name=NAMES[site],
            point=ClusterPoint(position=kmeans.to_meters(50 + DISTRICTS[site], 8).tolist(), profile=(100,) * 8),
        )
        for site in sites
    }
    members = {site: PARAMETERS[site] for site in sites if site not in former}
    return CohortPool(seed=seed, candidates=candidates, members=members, allows_clustering=True)


def build_plan(sites=SITES, former=(), seed=bytes(32), **selection):
    """Return the plan of a study that invites `sites`."""
    return CohortPlan(build_spec(sites, **selection), build_pool(sites, former, seed))
