"""The policy, forecast and audit pages, and the layout of every page."""

import csv
import io
import tarfile
import zipfile
from pathlib import Path

import pytest
from playwright.async_api import expect

from carpool.simulation.report import write_report
from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_core.identity.audit_events import HeadsWitnessed
from carpool_core.syft_adapter.enrollment import create_home
from carpool_datasite.approval import decisions
from carpool_datasite.home import SiteHome
from tests.integration.console.browser_helpers import (
    click_and_wait,
    get_field_value,
    open_console_client,
    open_console_page,
    open_tab,
    receive_request,
)
from tests.support.federation import edit_policy, read_log_entries
from tests.unit.reporting.factories import ERROR_FACTORS, build_simulation

pytestmark = pytest.mark.asyncio(loop_scope="session")  # the event loop that owns `browser`

MENU_ITEMS = ("Inbox", "Studies", "Data", "Forecast", "Models", "Policy", "Partners", "Privacy", "Audit")


async def test_policy_edit_previews_affected_studies_before_saving(browser, federation):
    site = federation.sites[0]
    decisions.approve_study(site, receive_request(federation, site).digest)
    old_text = site.policy_path.read_text()
    new_text = "\n" + old_text.replace('datasets = "all"', 'datasets = ["other"]') + "# </textarea> שלום\n"
    async with open_console_page(browser, site) as page:
        await click_and_wait(page, "Partners")
        await expect(page.get_by_role("row", name="birch")).to_contain_text(federation.sites[1].card.fingerprint)
        await click_and_wait(page, "Policy")
        await click_and_wait(page, "Edit the policy")
        await page.get_by_label("policy.toml").fill(old_text.replace("most_sums", "most_sum"))
        await click_and_wait(page, "Check")
        await expect(page.get_by_role("alert")).to_contain_text("rounds.most_sum: unknown key")
        await page.get_by_label("policy.toml").fill(new_text)
        await click_and_wait(page, "Check")
        await click_and_wait(page, "Edit it")
        await click_and_wait(page, "Check")
        await expect(page.locator(".notice.bad")).to_contain_text("It would stop trial")
        assert site.policy_path.read_text() == old_text
        await click_and_wait(page, "Save")
        await expect(page.locator(".notice.bad")).to_contain_text("It stops trial")
    assert site.policy_path.read_bytes() == new_text.encode()
    assert read_log_entries(site, "policy")[-1]["data"]["policy"] == site.read_policy().digest


async def test_policy_is_saved_only_if_preview_is_current(federation):
    site = federation.sites[0]
    text = site.policy_path.read_text().replace("# keep_days = 730", "keep_days = 30")
    reading_count = site.store.list_datasets()[0].readings
    async with open_console_client(site) as client:
        html = (await client.submit("policy/check", text=text)).text
        assert f"It would erase {reading_count:,} stored readings" in html
        edit_policy(site, "most_sums = 5000", "most_sums = 4000")
        html = (await client.submit("policy/save", text=text, shown=get_field_value(html, "shown"))).text
        assert "nothing was saved" in html
        assert site.store.list_datasets()[0].readings == reading_count
        html = (await client.submit("policy/save", text=text, shown=get_field_value(html, "shown"))).text
        assert f"Erased {reading_count:,}" in html
        assert (await client.submit("policy/agreement", agreement=str(site.policy_path))).status_code == 404


async def test_corrupt_policy_is_reported_and_editable(federation):
    site = federation.sites[0]
    store = receive_request(federation, site)
    site.policy_path.write_bytes(b"\xff[terms")
    async with open_console_client(site) as client:
        assert "cannot be approved" in (await client.get("")).text
        assert "Nothing can be approved" in (await client.get(f"requests/{store.digest}")).text
        assert "The policy cannot be read" in (await client.get("policy")).text
        assert "[terms</textarea>" in (await client.get("policy/edit")).text


async def test_new_site_pages_show_next_steps(browser, tmp_path):
    site = SiteHome(create_home(tmp_path / "new", "site", "new").root)
    hints = ("Start from an agreement", "Requests wait in", "Add a CSV", "Approve a request", "first model")
    async with open_console_page(browser, site) as page:
        for name, hint in zip(MENU_ITEMS, hints, strict=False):
            await click_and_wait(page, name)
            await expect(page.locator("main")).to_contain_text(hint)
        await click_and_wait(page, "Policy")
        await page.get_by_label("city-consortium").check()
        await page.get_by_label("Controller").fill('Cabs "R" Us')
        await page.get_by_label("Legal basis").fill("contract")
        await click_and_wait(page, "Read it first")
        assert not site.policy_path.exists()
        await click_and_wait(page, "Save")
    assert site.read_policy().original.terms.controller == 'Cabs "R" Us'


async def test_clicking_map_marker_shows_sensor_forecast(browser, finished_site):
    sensor = finished_site.store.get_sensor_ids("flow")[1]
    async with open_console_page(browser, finished_site, java_script_enabled=False) as page:
        await click_and_wait(page, "Forecast")
        await page.locator(".map circle").filter(has_text=sensor).click()
        await expect(page.locator(".legend li")).to_have_text(["readings", "forecast", "80% interval"])
        await expect(page.locator(".forecast-result h2")).to_have_text(f"Sensor {sensor}")
        await expect(page.locator("td.source")).to_have_text(["the model"] * 4)
        for row in await page.locator("tbody tr").all():
            value, interval, _ = await row.locator("td").all_text_contents()
            low, high = map(float, interval.split(" to "))
            assert low <= float(value) <= high > low

        await page.get_by_label("From").select_option("now")
        await page.get_by_role("button", name="Forecast").click()
        await expect(page.locator("td.source")).to_have_text(["usual value (stale readings)"] * 4)
        assert "--" not in await page.locator("main").inner_text()
    assert read_log_entries(finished_site, "forecast")[-1]["data"]["sensor"] == finished_site.keys.pseudonymize(sensor)


async def test_audit_log_is_filtered_paginated_and_exported(browser, finished_site, tmp_path):
    decisions.revoke_study(finished_site, "trial", "no;=1+1")
    for _ in range(60):
        finished_site.log.append(HeadsWitnessed())
    async with open_console_page(browser, finished_site) as page:
        await click_and_wait(page, "Audit")
        await expect(page.locator("#verification")).to_contain_text(
            f"The log verifies. {len(read_log_entries(finished_site))} entries"
        )
        indices = await page.locator(".log td:first-child").all_text_contents()
        while await page.get_by_text("Older entries").count():
            await click_and_wait(page, "Older entries")
            indices += await page.locator(".log td:first-child").all_text_contents()
        assert list(map(int, indices)) == [entry["index"] for entry in reversed(read_log_entries(finished_site))]

        await page.get_by_label("Kind").select_option("revoked")
        await click_and_wait(page, "Filter")
        await expect(page.locator(".log td:last-child")).to_contain_text(["no;=1+1"])
        downloads = []
        for name in ("These entries as CSV", "Export for an auditor"):
            async with page.expect_download() as download:
                await page.get_by_text(name).click()
            downloads.append((await (await download.value).path()).read_bytes())
    (row,) = csv.DictReader(io.StringIO(downloads[0].decode()))
    assert "grant: no;'=1+1. Decided by" in row["what"]
    zipfile.ZipFile(io.BytesIO(downloads[1])).extractall(tmp_path / "export")
    verification = verify_logs(tmp_path / "export")
    assert (verification.ok, verification.logs[0].entries) == (True, len(read_log_entries(finished_site)))


async def test_tampered_log_shows_verification_failure(browser, finished_site):
    async with open_console_page(browser, finished_site) as page:
        await click_and_wait(page, "Audit")
        await expect(page.locator("#verification")).to_contain_text("The log verifies")
        finished_site.log.path.write_bytes(finished_site.log.path.read_bytes().replace(b'"owner"', b'"ownex"', 1))
        await click_and_wait(page, "Audit")
        await expect(page.get_by_role("alert")).to_contain_text("The log does not verify")


@pytest.mark.parametrize(("scheme", "background"), [("light", "rgb(247, 247, 244)"), ("dark", "rgb(19, 22, 25)")])
async def test_pages_and_report_fit_narrow_viewport(
    browser, finished_site, finished_study_directory, scheme, background
):
    async def assert_layout():
        assert await page.evaluate("document.documentElement.scrollWidth") <= 340, page.url
        await expect(page.locator("body")).to_have_css("background-color", background)
        fields = "[...document.querySelectorAll('input:not([type=hidden]), select, textarea')]"
        assert await page.evaluate(f"{fields}.every(field => field.labels.length)")

    context_options = {"viewport": {"width": 340, "height": 700}, "color_scheme": scheme}
    async with open_console_page(browser, finished_site, **context_options) as page:
        for name in (*MENU_ITEMS, "Studies", "trial", "Terms and code", "Data", "Erase…", "Data", "Add a file"):
            await click_and_wait(page, name)
            await assert_layout()
    write_report(build_simulation(finished_study_directory, models=ERROR_FACTORS, notes=["<script>" + "x" * 200]))
    async with open_tab(browser, **context_options) as page:
        await page.goto((finished_study_directory / "report.html").as_uri())
        await assert_layout()
        assert await page.locator("script").count() == 0


async def test_every_page_opens_on_a_released_home(tmp_path):
    with tarfile.open(Path(__file__).parents[2] / "compatibility" / "f8bf01a" / "homes.tar.xz") as archive:
        archive.extractall(tmp_path, filter="tar")
    homes = (path.parent for path in sorted(tmp_path.rglob("policy.toml")))
    site = SiteHome(next(home for home in homes if any(home.glob("studies/*/model.safetensors"))))
    study_paths = [f"{page}/{store.digest}" for store in site.list_study_stores() for page in ("requests", "studies")]
    async with open_console_client(site) as client:
        for path in ("", "data", "data/erase", "forecast", "models", "policy", "partners", "privacy", *study_paths):
            assert (await client.get(path)).status_code == 200, path
        assert "The gain over training alone was not measured" in (await client.get("studies")).text
