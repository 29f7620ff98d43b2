"""The cohort draws that the orchestrator, the sites and the auditor all compute."""

from collections import Counter

import pytest

from carpool_core.secure_aggregation.epoch import MAX_COHORT_SIZE
from carpool_core.secure_aggregation.participants import Candidate, ClusterPoint
from carpool_core.study.cohorts import CohortDraw, CohortPlan
from tests.unit.selection.pool_factory import DISTRICTS, NAMES, SITES, build_plan, build_pool, build_spec


def list_cohorts(plan, count=12):
    return [plan.draw_cohort(index).sites for index in range(1, count + 1)]


@pytest.mark.parametrize("seed", range(5))
def test_representative_cohorts_are_stratified_and_select_sites_equally(seed):
    cohorts = list_cohorts(build_plan(seed=bytes([seed]) * 32))
    for cohort in cohorts:
        counts = Counter(DISTRICTS[site] for site in cohort)
        assert len(cohort) == 8 and 3 <= counts[0] <= 5 and 1 <= counts[1] <= 3 and 1 <= counts[2] <= 2
    assert Counter(site for cohort in cohorts for site in cohort) == dict.fromkeys(SITES, 3)


@pytest.mark.parametrize("strategy", ["representative", "random"])
@pytest.mark.parametrize(("cohort_size", "cycle_length"), [(3, 11), (5, 7), (16, 2), (31, 2)])
def test_every_site_is_drawn_in_each_cycle(strategy, cohort_size, cycle_length):
    cohorts = list_cohorts(build_plan(strategy=strategy, cohort_size=cohort_size), 2 * cycle_length)
    assert {len(set(cohort)) for cohort in cohorts} == {cohort_size}
    first_cycle, second_cycle = cohorts[:cycle_length], cohorts[cycle_length:]
    assert set().union(*first_cycle) == set().union(*second_cycle) == set(SITES)
    assert first_cycle != second_cycle


def test_small_roster_and_strategy_all_select_every_site():
    assert build_plan(SITES[:8]).draw_cohort(1).sites == tuple(SITES[:8])
    assert build_plan(strategy="all").draw_cohort(1).sites == build_plan().get_whole_pool().sites == tuple(SITES)


def test_strategy_all_samples_a_pool_above_the_max_cohort_size():
    sites = [f"{index:032x}" for index in range(300)]
    pool = build_pool().replace(candidates={site: Candidate(name=f"s{site}") for site in sites})
    first, second = list_cohorts(CohortPlan(build_spec("any", strategy="all"), pool), 2)
    assert (len(first), {*first, *second}) == (MAX_COHORT_SIZE, set(sites))


def test_selection_is_random_without_clustering():
    pool, random_cohorts = build_pool(), list_cohorts(build_plan(strategy="random"))
    without_points = {site: candidate.replace(point=None) for site, candidate in pool.candidates.items()}
    for unclustered in (pool.replace(allows_clustering=False), pool.replace(candidates=without_points)):
        assert list_cohorts(CohortPlan(build_spec(), unclustered)) == random_cohorts
    assert random_cohorts != list_cohorts(build_plan())
    assert len(set(random_cohorts)) == len(random_cohorts)


def test_site_without_a_point_is_still_drawn():
    pool = build_pool()
    pool = pool.replace(candidates=pool.candidates | {SITES[0]: Candidate(name=NAMES[SITES[0]])})
    assert set().union(*list_cohorts(CohortPlan(build_spec(), pool), 4)) == set(SITES)


def test_draws_depend_on_seed_and_names_but_not_on_ids():
    pool, new_ids = build_pool(), dict(zip(SITES, reversed(SITES), strict=True))
    rekeyed = pool.replace(candidates={new_ids[site]: pool.candidates[site] for site in SITES})
    expected = [tuple(new_ids[site] for site in cohort) for cohort in list_cohorts(build_plan())]
    assert list_cohorts(CohortPlan(build_spec(), rekeyed)) == expected
    assert list_cohorts(build_plan(seed=b"1" * 32)) != list_cohorts(build_plan())


@pytest.mark.parametrize("strategy", ["representative", "random", "all"])
def test_former_member_is_never_replaced(strategy):
    complete, reduced = build_plan(strategy=strategy), build_plan(former=SITES[::3], strategy=strategy)
    assert all(complete.draw_cohort(index) == reduced.draw_cohort(index) for index in range(1, 13))
    assert complete.get_whole_pool() == reduced.get_whole_pool()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, SITES[:16]),
        ({"cluster": 2}, SITES[16:24]),
        ({"cluster": 32}, SITES[24:]),
        ({"near": (52.2, 8)}, SITES[24:30]),
        ({"near": (54, 8)}, SITES[24:]),
        ({"near": (52.2, 8), "min_cohort_size": 7}, SITES[24:]),
        ({"near": (52.2, 8), "former": SITES[24:27]}, SITES[24:30]),
        ({"near": (52.2, 8), "former": SITES[24:28]}, SITES[24:]),
    ],
)
def test_region_expands_from_one_cluster_until_cohort_is_feasible(options, expected):
    assert build_plan(strategy="region", cohort_size=16, **options).draw_cohort(1).sites == tuple(expected)


def test_region_above_cohort_size_is_sampled():
    cohorts = list_cohorts(build_plan(strategy="region", cohort_size=4), 4)
    assert sorted(site for cohort in cohorts for site in cohort) == SITES[:16]


@pytest.mark.parametrize(
    ("site_count", "selection", "expected"),
    [
        (3, {}, 3),
        (4, {}, 3),
        (5, {}, 4),
        (8, {}, 6),
        (32, {}, 6),
        (32, {"cohort_size": 16}, 11),
        (32, {"strategy": "all"}, 22),
        (32, {"strategy": "region", "cluster": 3}, 4),
        (32, {"min_cohort_size": 3}, 3),
        (32, {"min_cohort_size": 8}, 8),
        (32, {"strategy": "region", "cluster": 3, "min_cohort_size": 6}, 6),
    ],
)
def test_min_size_defaults_to_two_thirds_of_the_cohort(site_count, selection, expected):
    assert build_plan(SITES[:site_count], **selection).draw_cohort(1).min_size == expected


def test_min_size_follows_invited_sites_and_not_the_roster():
    spec, pool = build_spec(SITES[:8], strategy="all"), build_pool(SITES[:3])
    assert CohortPlan(spec, pool).draw_cohort(1).min_size == CohortPlan(spec, pool).get_whole_pool().min_size == 6
    idle = {site: Candidate(name=NAMES[site], is_idle=True) for site in SITES[3:6]}  # even after they have left
    draw = CohortPlan(spec, pool.replace(candidates=pool.candidates | idle)).draw_cohort(1)
    assert (draw.sites, draw.min_size) == (tuple(SITES[:3]), 4)
    assert CohortPlan(build_spec("any"), build_pool()).draw_cohort(1).min_size == 3


def test_tuned_size_replaces_cohort_size():
    draw = build_plan().draw_cohort(1, tuned_size=12)
    assert (len(draw.sites), draw.min_size) == (12, 8)


def test_draw_allows_only_subsets_that_reach_min_size():
    draw = CohortDraw(tuple(SITES[:6]), 4)
    assert draw.find_violation(SITES[:6], 5) is draw.find_violation(SITES[1:5], 4) is None
    assert "did not draw" in draw.find_violation(SITES[1:7], 5)
    assert "min_cohort_size is 4" in draw.find_violation(SITES[:4], 3)


def draw_known_cohorts(selection):
    """Draw from irregular points built with integer arithmetic, so that every step of clustering matters."""
    candidates = {
        site: Candidate(
            name=NAMES[site],
            point=ClusterPoint(
                position=(
                    4_000_000 + index**2 * 977 % 9001,
                    560_000 + index**3 * 31 % 7001,
                    4_900_000 + index % 3 * 4000,
                ),
                profile=tuple((index * part + index // 5) % 4 * 100 // 3 for part in range(8)),
            ),
        )
        for index, site in enumerate(SITES)
    }
    pool = build_pool(seed=bytes(range(32))).replace(candidates=candidates)
    plan = CohortPlan(build_spec(**{"cohort_size": 5} | selection), pool)
    return [[SITES.index(site) for site in plan.draw_cohort(index).sites] for index in (1, 7, 8)]


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ({"strategy": "random"}, [[22, 16, 4, 10, 25], [26, 24, 22, 16, 4], [8, 0, 19, 3, 11]]),
        ({"clusters": None}, [[22, 16, 13, 4, 1], [26, 24, 22, 16, 13], [8, 0, 19, 3, 11]]),
        ({"clusters": 4}, [[1, 13, 17, 22, 16], [24, 8, 1, 13, 17], [11, 19, 8, 0, 17]]),
        ({"strategy": "region", "cluster": 2}, [[22, 4, 3, 0, 6], [24, 22, 4, 3, 6], [0, 21, 27, 24, 22]]),
        ({"strategy": "region", "near": (50.5, 8)}, [[16, 10, 25, 9, 5], [8, 16, 10, 5, 25], [9, 8, 16, 10, 5]]),
    ],
)
def test_draws_match_known_answers(selection, expected):
    """Auditors replay stored logs with these draws, so a different answer needs a new version of the rules."""
    assert draw_known_cohorts(selection) == expected
