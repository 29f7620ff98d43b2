"""Helpers that run a console on a free port and access it with a browser or an HTTP client."""

import asyncio
import re
from contextlib import asynccontextmanager

import httpx
from playwright.async_api import expect

from carpool_console.server import serve_console
from carpool_core.study.bundle import Study
from carpool_datasite.approval import decisions
from carpool_datasite.home import SiteHome
from tests.support.federation import build_fast_draft


@asynccontextmanager
async def run_console(site):
    """Serve the console of `site` and yield its unused login URL."""
    login_url = asyncio.get_running_loop().create_future()
    server_task = asyncio.create_task(serve_console(SiteHome(site.root), 0, login_url.set_result))
    await asyncio.wait([login_url, server_task], return_when=asyncio.FIRST_COMPLETED)
    try:
        yield login_url.result() if login_url.done() else server_task.result()
    finally:
        server_task.cancel()
        await asyncio.wait([server_task])


def get_root_url(login_url):
    """Return `login_url` without its query string."""
    return login_url.partition("?")[0]


@asynccontextmanager
async def open_tab(browser, **options):
    """Yield a page in a new context; fail on a CSP violation, a script error or a request to another host."""
    async with await browser.new_context(**options) as context:
        context.set_default_timeout(60_000)
        page, errors = await context.new_page(), []
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        allowed_prefixes = ("http://127.0.0.1:", "file:", "data:")
        context.on("request", lambda request: request.url.startswith(allowed_prefixes) or errors.append(request.url))
        yield page
        assert not errors


@asynccontextmanager
async def open_console_page(browser, site, **options):
    """Yield a browser page that is logged in to a new console for `site`."""
    async with run_console(site) as login_url, open_tab(browser, **options) as page:
        await page.goto(login_url)
        yield page


async def click_and_wait(page, name):
    """Click the first button or link whose name starts with `name`, and wait for the navigation."""
    async with page.expect_navigation():
        pattern = re.compile(f"^{re.escape(name)}")
        await page.get_by_role("button", name=pattern).or_(page.get_by_role("link", name=pattern)).first.click()


async def submit_repeatedly(page, name, message):
    """Submit the form of the button `name` three times, twice at once, and expect `message` for the last."""
    button = page.get_by_role("button", name=name)
    # A real double click cancels its first request at a random point, so the earlier ones are sent by script.
    statuses = await button.evaluate(
        """button => Promise.all([1, 2].map(async () => {
            const body = new URLSearchParams(new FormData(button.form));
            return (await fetch(button.form.action, {method: "POST", body})).status;
        }))"""
    )
    assert statuses == [200, 200]
    await click_and_wait(page, name)
    await expect(page.locator("main > .notice.good")).to_contain_text(message)


def create_http_client(**options):
    """Return an HTTP client that has no session and ignores proxy variables."""
    return httpx.AsyncClient(trust_env=False, follow_redirects=True, timeout=120, **options)


@asynccontextmanager
async def open_console_client(site):
    """Yield a logged-in HTTP client, whose `submit` posts a form with the CSRF token."""
    async with run_console(site) as login_url, create_http_client(base_url=get_root_url(login_url)) as client:
        await client.get(login_url)
        client.token = get_field_value((await client.get("data/erase")).text, "token")

        async def submit_form(path, files=None, **fields):
            return await client.post(path, data={"token": client.token, **fields}, files=files)

        client.submit = submit_form
        yield client


def get_field_value(html, name):
    """Return the value of the form input `name` in `html`."""
    return re.search(f'name="{name}" value="([^"]*)"', html)[1]


def receive_request(federation, site, **changes):
    """Deliver a study request to `site` without a running orchestrator, and return its study store."""
    draft = build_fast_draft(federation.table, federation.partition, **changes)
    study = Study(draft.code_file, draft.spec_file, "0" * 64)
    return decisions.receive_request(site, federation.orchestrator.card.id, study.digest, study.files)
