"""The status of a study says what it did at this site."""

import asyncio

import pytest
from playwright.async_api import expect

from carpool_core.transport.messages import RefusalReason, RequestRefusedError
from carpool_datasite.approval import decisions
from carpool_datasite.models.results import load_results
from carpool_datasite.protocol.runtime_cache import RuntimeCache
from tests.integration.console.browser_helpers import click_and_wait, open_console_page, receive_request
from tests.support.federation import edit_policy

pytestmark = pytest.mark.asyncio(loop_scope="session")  # the event loop that owns `browser`


async def test_study_that_the_policy_stops_is_not_shown_as_approved(browser, federation):
    site = federation.sites[0]
    decisions.approve_study(site, receive_request(federation, site).digest)
    async with open_console_page(browser, site) as page:
        await expect(page.locator("td .badge.good")).to_have_text("approved")
        edit_policy(site, 'datasets = "all"', "datasets = []")
        await click_and_wait(page, "Studies")
        await expect(page.locator("h2 .badge.bad")).to_have_text("stopped")
        await expect(page.locator(".outcome")).to_contain_text("data.datasets")
        site.trusted.remove_card("orchestrator")
        for name in ("Inbox", "Studies", "trial", "Audit"):
            await click_and_wait(page, name)
            assert federation.orchestrator.card.id[:8] not in await page.locator("main").inner_text()


async def test_finished_study_is_green_only_with_a_useful_model(browser, finished_site):
    store = finished_site.find_study_store("trial")
    results, progress = load_results(store), store.load_progress()

    def save_errors(*models):
        """Assign the error sums to `models` from the lowest MAE to the highest."""
        ranked = sorted(results.test, key=lambda model: results.test[model].mae)
        error_sums = {model: results.error_sums[source] for model, source in zip(models, ranked, strict=True)}
        results.replace(error_sums=error_sums).save(store.results_path)

    async def assert_badge(severity, label):
        await page.reload()
        await expect(page.locator(f"h1 .badge.{severity}")).to_have_text(label)

    async with open_console_page(browser, finished_site) as page:
        for name in ("Studies", "trial"):
            await click_and_wait(page, name)
        save_errors("federated", "local", "persistence", "seasonal")
        await assert_badge("good", "finished")
        test = load_results(store).test
        gain = 1 - test["federated"].mae / test["local"].mae
        await expect(page.locator(".figures > div").first).to_contain_text(f"against training alone{gain:.1%} lower")
        save_errors("persistence", "federated", "local", "seasonal")
        await assert_badge("warn", "worse than the last value")
        progress.replace(rounds=0).save(store.progress_path)
        await assert_badge("warn", "closed untrained")
        store.model_path.unlink()
        progress.replace(finalized_state=None, last_error="data.datasets: not offered").save(store.progress_path)
        await assert_badge("bad", "ended with no model")
        await expect(page.locator(".outcome")).to_contain_text("not offered")


async def test_worker_stopped_by_a_policy_edit_is_no_code_failure(federation):
    site = federation.sites[0]
    async with federation.serve():
        store = site.get_study_store((await federation.submit_and_approve()).digest)
        cache = RuntimeCache(site, store, federation.fork_server)
        runtime = await cache.get_runtime()
        await asyncio.to_thread(edit_policy, site, "memory_mb = ", "memory_mb = 1")
        await cache.close_stale()
        with pytest.raises(RequestRefusedError) as refusal, runtime.use_trainer() as trainer:
            await trainer.train_alone(None)
    assert refusal.value.reason is RefusalReason.HANDSHAKE
    assert not store.worker_output_path.exists()
