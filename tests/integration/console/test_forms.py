"""Double clicks, Back, and confirmations that are out of date."""

import asyncio
from dataclasses import replace

import pytest
from playwright.async_api import expect

from carpool_console.command_names import replace_commands
from carpool_datasite.data import operations
from carpool_datasite.ingestion.registry import DatasetOverrides, add_roadside
from tests.integration.console.browser_helpers import click_and_wait, open_console_page, submit_repeatedly
from tests.support.federation import read_log_entries

pytestmark = pytest.mark.asyncio(loop_scope="session")  # the event loop that owns `browser`


async def test_double_click_succeeds_and_logs_once(browser, finished_site):
    site, sensor = finished_site, finished_site.store.get_sensor_ids("flow")[0]
    add_roadside(site, "unit", "flow", {"bridge": None}, DatasetOverrides())
    async with open_console_page(browser, site) as page:
        for name in ("Studies", "trial", "Revoke…"):
            await click_and_wait(page, name)
        await page.get_by_label("Your name").fill("Legal department")
        await page.get_by_label("Comment").fill("contract ended")
        await submit_repeatedly(page, "Revoke the grant", "Revoked trial")
        await expect(page.get_by_text("Revoked by Legal department")).to_contain_text("contract ended")

        for name in ("Data", "Remove"):
            await click_and_wait(page, name)
        await submit_repeatedly(page, "Remove the device", "Removed unit")

        await click_and_wait(page, "Erase…")
        await page.get_by_label(sensor, exact=True).check()
        await click_and_wait(page, "Preview the erasure")
        await submit_repeatedly(page, "Erase permanently", "Erased ")
        await page.go_back()
        await expect(page.locator("h1")).to_have_text("This step is over")

        for name in ("Partners", "Stop trusting birch"):
            await click_and_wait(page, name)
        await submit_repeatedly(page, "Stop trusting it", "Stopped trusting birch")
    kinds = ["revoked", "device_removing", "erased", "untrusted"]
    assert [entry["kind"] for entry in read_log_entries(site, *kinds)] == kinds
    assert sensor not in site.store.get_sensor_ids("flow")


async def test_erasure_asks_again_if_more_readings_match(browser, federation):
    site = federation.sites[0]
    table = site.store.load("flow")
    async with open_console_page(browser, site) as page:
        for name in ("Data", "Erase…"):
            await click_and_wait(page, name)
        await page.get_by_label("Dataset").select_option("flow")
        await click_and_wait(page, "Preview the erasure")
        await expect(page.locator("h1")).to_contain_text(f"Erase {table.reading_count:,} readings")
        await asyncio.to_thread(operations.import_readings, site, "flow", replace(table, times=table.times + 864_000))
        await click_and_wait(page, "Erase permanently")
        await expect(page.get_by_role("alert")).to_contain_text("changed after the preview, so nothing was erased")
        assert not read_log_entries(site, "erased")
        await expect(page.locator("h1")).to_contain_text(f"Erase {2 * table.reading_count:,} readings")
        await click_and_wait(page, "Erase permanently")
        await expect(page.get_by_text(f"Erased {2 * table.reading_count:,} readings.")).to_be_visible()


async def test_back_and_reload_resubmit_nothing_and_errors_name_pages(browser, federation):
    async with open_console_page(browser, federation.sites[0]) as page:
        for name in ("Policy", "Edit the policy", "Check", "Edit it", "Data", "Erase…"):
            await click_and_wait(page, name)
        await page.get_by_label("Before").fill("1990-01-01T00:00")
        await click_and_wait(page, "Preview the erasure")
        await expect(page.get_by_role("alert")).to_contain_text("the dates against the Data page")
        titles = []
        for navigate in (page.reload, *[page.go_back] * 4):
            assert (await navigate()).request.method == "GET"
            titles.append(await page.locator("h1").inner_text())
    assert titles == ["Erase readings", "Erase readings", "Data", "Edit the policy", "Save this policy?"]


async def test_only_commands_with_a_page_are_replaced():
    assert replace_commands("Run `carpool join DIR-OR-FILE`") == "Use the Partners page"
    assert replace_commands("Spent. `carpool site privacy` shows it") == "Spent. The Privacy page shows it"
    assert replace_commands("Restart `carpool site serve`") == "Restart `carpool site serve`"
