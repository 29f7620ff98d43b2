"""Cohort selection in a whole study, with real parties."""

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_core.study.cohorts import CohortPlan
from carpool_datasite.protocol.study_context import load_membership
from tests.support.federation import FederationFixture, read_log_entries


def list_draws(site):
    return [entry["data"]["draw"] for entry in read_log_entries(site, "shared") if entry["data"]["work"] == "train"]


async def test_sites_and_orchestrator_compute_the_same_clusters_and_cohorts(tmp_path, fork_server_fd):
    async with FederationFixture.build(tmp_path, fork_server_fd, site_count=5).serve() as federation:
        study_store = await federation.submit_and_approve(
            selection={"strategy": "representative", "cohort_size": 3, "clusters": 3}
        )
        run = await federation.run_study(study_store)

    assert (len(run.clustering.main), len(run.clustering.centres)) == (5, 3)
    for site in federation.sites:
        plan = CohortPlan(study_store.spec, load_membership(site.get_study_store(study_store.digest)).terms.pool)
        assert plan.cluster_by_site == run.clustering.main
        assert list_draws(site) == [index for index in (1, 2, 3) if site.card.id in plan.draw_cohort(index).sites]
    assert [round_result.survivors for round_result in run.rounds] == [3, 3, 3]
    assert federation.get_finalized_states(study_store) == [run.state] * 5
    assert not verify_logs(tmp_path).findings


async def test_site_outside_every_cohort_receives_final_model(federation):
    async with federation.serve():
        study_store = await federation.submit_and_approve(
            selection={"strategy": "random", "cohort_size": 3}, training={"rounds": 1}
        )
        run = await federation.run_study(study_store)

    assert sorted(map(list_draws, federation.sites)) == [[], [1], [1], [1]]
    assert federation.get_finalized_states(study_store) == [run.state] * 4
    assert not any(candidate.point for candidate in study_store.load_epoch_config().pool.candidates.values())
