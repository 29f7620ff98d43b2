"""Approving, denying and revoking, in a real browser."""

import re

import pytest
from playwright.async_api import expect

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_datasite.approval import decisions
from carpool_datasite.models.builder import wait_for_model
from carpool_datasite.models.results import load_test_errors
from tests.integration.console.browser_helpers import (
    click_and_wait,
    get_field_value,
    open_console_client,
    open_console_page,
    receive_request,
)
from tests.support.federation import SMALL_MODEL, build_fast_draft, edit_policy, read_log_entries, wait_until

pytestmark = pytest.mark.asyncio(loop_scope="session")  # the event loop that owns `browser`

MARKUP = "\"'></pre></textarea><img src=x onerror=alert(1)><script>alert(2)</script>{{7*7}}"


async def test_approved_study_shows_live_progress_until_finished(browser, federation):
    site = federation.sites[0]
    async with federation.serve(), open_console_page(browser, site) as page:
        await expect(page.get_by_text("No request is waiting")).to_be_visible()
        store = await federation.submit_study()
        await click_and_wait(page, "Review")  # the request appeared without a reload
        await expect(page.locator(".definition-rows")).to_contain_text(federation.orchestrator.card.fingerprint)
        await expect(page.locator(".numbered .keyword").first).to_have_text("import")
        assert await page.locator(".numbered").text_content() == SMALL_MODEL

        await click_and_wait(page, "Approve")
        await expect(page.locator("h1")).to_have_text("trial approved")
        await expect(page.locator("#serving")).to_have_text("Serving")
        await federation.local_federation.approve_study(federation.connection, store, federation.sites[1:])
        await federation.run_study(store)
        await wait_for_model(site, site_store := site.get_study_store(store.digest), federation.fork_server)
        await expect(page.locator("h1")).to_have_text(re.compile("trial (finished|worse than)"))
        progress, test_errors = site_store.load_progress(), load_test_errors(site_store)
        for model, label in {"federated": "federated model", "persistence": "last value"}.items():
            await expect(page.get_by_role("row", name=label)).to_contain_text(f"{test_errors[model].mae:.3f}")
        await expect(page.get_by_text(f"Its part in {progress.sums} sums")).to_be_visible()
    (granted,) = read_log_entries(site, "granted")
    assert (granted["study"], granted["data"]["grant"]["approver"]) == (store.digest, "owner")
    assert verify_logs(site.root).findings == []


async def test_denial_reason_reaches_orchestrator(browser, federation):
    site = federation.sites[0]
    async with federation.serve(), open_console_page(browser, site) as page:
        store = await federation.submit_study()
        await click_and_wait(page, "Review")
        await page.get_by_label("Reason").fill("Ask again in May")
        await page.get_by_label("Your name").last.fill("Legal department")
        await page.get_by_label("Comment").last.fill("internal remark")
        await click_and_wait(page, "Deny")
        await expect(page.get_by_role("row", name="trial")).to_contain_text("denied")
        await expect(page.get_by_role("row", name="trial")).to_contain_text("Legal department (user ")
        await wait_until(
            lambda: (response := store.load_responses().by_site.get(site.card.id)) and response.status == "denied"
        )
    assert store.load_responses().by_site[site.card.id].reason == "Ask again in May"
    assert [entry["kind"] for entry in read_log_entries(site, "denied", "granted")] == ["denied"]
    assert read_log_entries(site, "denied")[0]["data"]["attribution"]["comment"] == "internal remark"
    received = b"".join(path.read_bytes() for path in federation.orchestrator.root.rglob("*") if path.is_file())
    assert b"Ask again in May" in received
    assert b"internal remark" not in received
    assert b"Legal department" not in received


async def test_revocation_by_keyboard_disables_forecasts(browser, finished_site):
    async def activate_by_keyboard(name):
        for _ in range(20):
            await page.keyboard.press("Tab")
            if await page.evaluate("document.activeElement.textContent") == name:
                async with page.expect_navigation():
                    return await page.keyboard.press("Enter")
        raise AssertionError(f"20 Tab presses did not focus {name!r}")

    async with open_console_page(browser, finished_site) as page:
        for name in ("Studies", "trial", "Revoke…"):
            await activate_by_keyboard(name)
        assert finished_site.find_study_store("trial").get_status() == "finished"
        await activate_by_keyboard("Revoke the grant")
        await expect(page.locator("h1")).to_have_text("trial revoked")
        await click_and_wait(page, "Forecast")
        await expect(page.get_by_role("alert")).to_contain_text(re.compile("No model is active.*is revoked"))
    assert finished_site.find_study_store("trial").load_grant() is None
    assert len(read_log_entries(finished_site, "revoked")) == 1


async def test_markup_in_request_is_escaped(browser, federation):
    site, control_text = federation.sites[0], "\N{RIGHT-TO-LEFT OVERRIDE}\N{ZERO WIDTH SPACE}\x1b[2J"
    decisions.approve_study(site, receive_request(federation, site, name="earlier").digest)
    code = f"# {MARKUP}{control_text}\nx = '''{MARKUP[2:]}\n{'w' * 3000}'''\n"
    receive_request(federation, site, code=code, description=MARKUP + control_text + "w" * 1500, purpose=MARKUP)

    async def assert_markup_escaped(min_count):
        text = await page.locator("main").text_content()
        assert text.count(MARKUP) >= min_count
        assert not set(control_text[:3]) & set(text)
        assert await page.locator("main img, main script").count() == 0
        assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    async with open_console_page(browser, site) as page:
        await assert_markup_escaped(1)
        await click_and_wait(page, "Review")
        await assert_markup_escaped(4)  # purpose, description, diff and code
        await expect(page.locator(".numbered .comment")).to_contain_text("<U+202E><U+200B><U+001B>[2J")
        await expect(page.get_by_text("not allowed", exact=True)).to_be_visible()
        assert await page.get_by_role("button", name="Approve").count() == 0
        await page.get_by_label("Reason").fill(MARKUP)
        await click_and_wait(page, "Deny")
        await click_and_wait(page, "Audit")
        await assert_markup_escaped(1)


async def test_approval_fails_if_files_changed_after_page_load(browser, federation):
    site = federation.sites[0]
    store = receive_request(federation, site)
    async with open_console_page(browser, site) as page:
        await click_and_wait(page, "Review")
        (store.directory / "request" / "model.py").write_text("import os\n")
        await click_and_wait(page, "Approve")
        await expect(page.get_by_role("alert")).to_contain_text("were changed after it was submitted")
        assert not read_log_entries(site, "granted")
        await click_and_wait(page, "Deny")
    assert store.get_status() == "denied"


async def test_approval_binds_to_displayed_digest(browser, federation):
    site = federation.sites[0]
    displayed_store = receive_request(federation, site)
    async with open_console_page(browser, site) as page:
        await click_and_wait(page, "Review")
        newer_store = receive_request(federation, site, code=SMALL_MODEL + "import os\n")
        await click_and_wait(page, "Approve")
        await click_and_wait(page, "Inbox")
        await click_and_wait(page, "Review")
        await expect(page.locator(".added").last).to_have_text("+import os")
    assert (displayed_store.get_status(), newer_store.get_status()) == ("approved", "waiting")


async def test_stale_page_cannot_override_denial_or_new_policy(browser, federation):
    site = federation.sites[0]
    store = receive_request(federation, site)
    async with open_console_page(browser, site) as page:
        await click_and_wait(page, "Review")
        decisions.deny_study(site, store.digest, "a colleague said no")
        await click_and_wait(page, "Approve")
        await expect(page.get_by_role("alert")).to_contain_text("became denied after this page was loaded")
        edit_policy(site, 'datasets = "all"', "datasets = []")
        await click_and_wait(page, "Approve after all")
        await expect(page.get_by_role("alert")).to_contain_text("The policy does not allow")
    assert not read_log_entries(site, "granted")


async def test_request_that_cannot_run_is_not_shown_as_allowed(browser, federation):
    site = federation.sites[0]
    data = build_fast_draft(federation.table, federation.partition).spec.data.model_dump()
    receive_request(federation, site, data=data | {"dataset": "other"})
    async with open_console_page(browser, site) as page:
        await expect(page.locator("h2 .badge")).to_have_text("cannot run here")
        await click_and_wait(page, "Review")
        row = page.locator(".definition-rows > div").filter(has_text="On which data")
        await expect(row.locator(".badge")).to_have_text("cannot run")
        await expect(row).to_contain_text("this site has no dataset called other")


async def test_policy_error_names_line_that_editor_numbers(browser, federation):
    site = federation.sites[0]
    text = site.policy_path.read_text().replace("smallest_cohort = 3", "smallest_cohort = 2")
    line_index = text[: text.index("smallest_cohort")].count("\n")
    async with open_console_page(browser, site, viewport={"width": 390, "height": 800}) as page:
        await click_and_wait(page, "Policy")
        await click_and_wait(page, "Edit the policy")
        await page.get_by_label("policy.toml").fill(text)
        await click_and_wait(page, "Check")
        await expect(page.get_by_role("alert")).to_contain_text(f"it must be at least 3 (line {line_index + 1})")
        line_top = await page.locator("textarea").evaluate(
            """(area, index) => area.getBoundingClientRect().top + area.clientTop
                + parseFloat(getComputedStyle(area).paddingTop)
                + index * parseFloat(getComputedStyle(area).lineHeight)""",
            line_index,
        )
        number_box = await page.locator(".line-numbers > span").nth(line_index).bounding_box()
        assert number_box["y"] == pytest.approx(line_top, abs=2)


async def test_repeated_form_succeeds_and_is_logged_once(federation):
    site = federation.sites[0]
    approved, denied = receive_request(federation, site), receive_request(federation, site, seed=1)
    text = site.policy_path.read_text().replace("most_sums = 5000", "most_sums = 4000")
    async with open_console_client(site) as client:
        shown = get_field_value((await client.submit("policy/check", text=text)).text, "shown")
        for path, fields in [
            (f"requests/{approved.digest}/approve", {"seen": "waiting", "by": "Operations"}),
            (f"requests/{denied.digest}/deny", {}),
            ("policy/save", {"text": text, "shown": shown}),
        ] * 2:
            assert (await client.submit(path, **fields)).status_code == 200, path
    kinds = [entry["kind"] for entry in read_log_entries(site, "granted", "denied", "policy")]
    assert kinds == ["policy", "granted", "denied", "policy"]
    assert approved.load_decision().attribution.by == "Operations"
