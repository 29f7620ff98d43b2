"""The models page, suspect readings, and partners' forecasts."""

from dataclasses import replace

import pytest
import tomlkit
from playwright.async_api import expect

from carpool_core.common.task_group import run_in_background
from carpool_datasite.data import operations
from carpool_datasite.inference.request import ForecastRequest
from carpool_datasite.models.status import list_active_models
from carpool_datasite.service import run_site_service
from carpool_datasite.sharing.lookup import list_partner_forecasts
from tests.integration.console.browser_helpers import click_and_wait, open_console_page, submit_repeatedly
from tests.support.federation import FederationFixture, read_log_entries, wait_until

pytestmark = pytest.mark.asyncio(loop_scope="session")  # the event loop that owns `browser`


async def test_models_are_promoted_measured_rolled_back_and_shared(browser, tmp_path, fork_server_fd):
    federation = FederationFixture.build(tmp_path, fork_server_fd, site_count=3)
    site, partner = federation.sites[:2]
    policy = tomlkit.parse(partner.policy_path.read_text())
    policy["sharing"].update(partners=[site.card.name], sensors="all")
    partner.set_policy(tomlkit.dumps(policy).encode(), "a test's policy")
    async with federation.serve(), open_console_page(browser, site) as page:
        for name in ("first", "second"):
            await federation.run_study(await federation.submit_and_approve(name=name, training={"rounds": 1}))
        for name in ("Models", "Promote second"):
            await click_and_wait(page, name)
        await page.get_by_label("Your name").fill("Operations")
        await submit_repeatedly(page, "Promote it", "second is the active model of flow")
        await click_and_wait(page, "Roll back")
        await submit_repeatedly(page, "Roll back", "first is the active model of flow again")
        changes = [entry["data"] for entry in read_log_entries(site, "model_activated")]
        assert [(change["action"], change["attribution"]["by"]) for change in changes] == [
            ("promote", "Operations"),
            ("rollback", ""),
        ]

        for home in (site, partner):
            await federation.stop_site(home)
        async with run_in_background(*(run_site_service(home, federation.fork_server) for home in (site, partner))):
            accuracy = await wait_until(lambda: list_active_models(site)[0].accuracy)
            (shared,) = await wait_until(lambda: list_partner_forecasts(site, ForecastRequest(as_of="latest")))
            await page.reload()
            await expect(page.locator(".figures > div").first).to_contain_text(f"Live error{accuracy.mae:.2f}")
            await click_and_wait(page, "Forecast")
            await expect(page.locator(".map circle.c2")).to_have_count(3)
            await page.locator(".map circle").filter(has_text="birch#2").click()
            await expect(page.locator(".forecast-result h2")).to_have_text("Sensor birch#2 from birch")
            values = [f"{row.value:,.1f}" for row in shared.rows if row.sensor == "birch#2"]
            await expect(page.locator("tbody td:nth-child(2)")).to_have_text(values)


async def test_data_page_names_a_stuck_sensor(browser, federation):
    site = federation.sites[0]
    table = site.store.load("flow")
    values = table.values.copy()
    values[200:400, 0] = 77
    operations.import_readings(site, "stuck", replace(table, values=values))
    async with open_console_page(browser, site) as page:
        await click_and_wait(page, "Data")
        await expect(page.locator(".suspect")).to_contain_text(f"stuck: Sensor {table.sensor_ids[0]} is")
