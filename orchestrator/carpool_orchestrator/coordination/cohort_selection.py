"""Select the sites that take part in a sum: those of a drawn cohort that are present."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from carpool_core.secure_aggregation.participants import ParticipantParameters
from carpool_core.study.cohorts import CohortDraw, CohortPlan, filter_feasible_cohort
from carpool_core.study.spec import MAX_SKIPPED_DRAWS

type _ParametersBySite = Mapping[str, ParticipantParameters]


class Cohort(NamedTuple):
    """The sites to invite, and the minimum number of them in the sum."""

    sites: list[str]
    min_size: int
    draw_index: int = 0


def select_present_sites(draw: CohortDraw, present: Collection[str], parameters: _ParametersBySite) -> Cohort | None:
    """Return the `present` sites of `draw` that meet each other's limits, or None if they are too few."""
    sites = filter_feasible_cohort([site for site in draw.sites if site in present], parameters, draw.min_size)
    return Cohort(sites, draw.min_size) if sites else None


def select_training_cohort(
    plan: CohortPlan,
    ready: Collection[str],
    parameters: _ParametersBySite,
    timed_out: Collection[str],
    last_draw: int,
    tuned_size: int | None = None,
) -> Cohort | None:
    """Return the first of the next MAX_SKIPPED_DRAWS cohorts that has enough `ready` sites, or None."""
    for index in range(last_draw + 1, last_draw + MAX_SKIPPED_DRAWS + 1):
        draw = plan.draw_cohort(index, tuned_size)
        present = set(draw.sites).intersection(ready)
        # If the round can do without them, retry only one of the sites that timed out, since each can delay it.
        suspects = [site for site in draw.sites if site in present and site in timed_out]
        if suspects and select_present_sites(draw, present.difference(suspects), parameters):
            present = present.difference(suspects) | {suspects[index % len(suspects)]}
        if cohort := select_present_sites(draw, present, parameters):
            return cohort._replace(draw_index=index)
    return None
