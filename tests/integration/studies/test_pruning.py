"""What is deleted after a study closes, and what a user can still ask for."""

import pytest

from carpool_core.syft_adapter import orchestrator_endpoint, site_endpoint
from carpool_datasite.approval import decisions
from carpool_orchestrator.status import get_status
from tests.support.federation import wait_until


@pytest.fixture(autouse=True)
def archive_each_job(monkeypatch):
    for module in (orchestrator_endpoint, site_endpoint):
        monkeypatch.setattr(module, "ARCHIVE_BATCH_SIZE", 1)


async def test_pruned_study_keeps_its_status_and_can_be_continued_and_revoked(federation):
    async with federation.serve():
        store = await federation.submit_and_approve()
        run = await federation.run_study(store)
        status = get_status(store)
        federation.connection.syft.request_sync()
        await wait_until(lambda: not store.initial_weights_path.exists())
        for site in federation.sites:
            site_store = site.get_study_store(store.digest)
            await wait_until(site_store.model_path.exists)
            directory = site_store.checkpoint_directory
            site.wakeup_pipe.notify()
            await wait_until(lambda: [path.name[-64:] for path in directory.iterdir()] == [run.state])  # noqa: B023

    async with federation.serve():
        renewal = await federation.submit_and_approve(name="renewal", start_from=store.digest, training={"rounds": 1})
        assert len((await federation.run_study(renewal)).rounds) == 1
        assert get_status(store) == status
        decisions.revoke_study(site := federation.sites[0], store.digest)
        await wait_until(lambda: store.load_responses().by_site[site.card.id].status == "revoked")
    assert store.load_responses().by_site[site.card.id].receipt
    assert [site.status for site in get_status(store).sites] == ["revoked", "finished", "finished", "finished"]
