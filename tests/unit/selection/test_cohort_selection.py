"""The orchestrator invites the present sites of a drawn cohort, and never a replacement."""

from carpool_core.secure_aggregation.participants import ParticipantParameters
from carpool_core.study.cohorts import CohortDraw
from carpool_orchestrator.coordination.cohort_selection import select_present_sites, select_training_cohort
from tests.unit.selection.pool_factory import PARAMETERS, SITES, build_plan


def select_cohort(plan, absent=(), timed_out=(), last_draw=0, tuned_size=None):
    return select_training_cohort(plan, set(SITES) - set(absent), PARAMETERS, timed_out, last_draw, tuned_size)


def test_cohort_is_the_next_draw():
    plan = build_plan()
    assert select_cohort(plan, last_draw=4) == (list(plan.draw_cohort(5).sites), 6, 5)
    assert select_cohort(plan, tuned_size=12) == (list(plan.draw_cohort(1, 12).sites), 8, 1)


def test_absent_sites_are_left_out_and_not_replaced():
    plan = build_plan()
    drawn = list(plan.draw_cohort(1).sites)
    assert select_cohort(plan, absent=drawn[:2]) == (drawn[2:], 6, 1)


def test_draw_with_too_few_present_sites_is_skipped():
    plan = build_plan()
    assert select_cohort(plan, absent=plan.draw_cohort(1).sites[:3]) == (list(plan.draw_cohort(2).sites), 6, 2)
    assert select_cohort(plan, absent=SITES[5:]) is None


def test_sites_with_unsatisfiable_limits_are_excluded():
    parameters = PARAMETERS | {
        SITES[0]: ParticipantParameters(samples=9, smallest_cohort=7),
        SITES[1]: ParticipantParameters(samples=9, largest_share=0.1),
        SITES[2]: ParticipantParameters(samples=0),
    }
    draw = CohortDraw(tuple(SITES[:6]), 3)
    assert select_present_sites(draw, SITES, parameters).sites == SITES[3:6]
    assert select_present_sites(draw, SITES[:5], parameters) is None
    assert select_present_sites(CohortDraw(draw.sites, 4), SITES, parameters) is None


def test_cohort_includes_one_timed_out_site_unless_more_are_required():
    cohorts = [select_cohort(build_plan(SITES[:6]), timed_out=SITES[:2], last_draw=index) for index in range(2)]
    assert sorted(cohort.sites for cohort in cohorts) == [[SITES[0], *SITES[2:6]], SITES[1:6]]
    assert select_cohort(build_plan(SITES[:4]), timed_out=SITES[:2]).sites == SITES[:4]
