"""Console authentication: login URL, session cookie, and Host, Origin and CSRF checks."""

import asyncio
import re
from contextlib import asynccontextmanager

import httpx
import pytest
from playwright.async_api import expect

from carpool_console.app import ROUTE_MODULES
from tests.integration.console.browser_helpers import (
    click_and_wait,
    create_http_client,
    get_root_url,
    open_console_client,
    open_tab,
    receive_request,
    run_console,
)

pytestmark = pytest.mark.asyncio(loop_scope="session")  # the event loop that owns `browser`


def list_routes(digest):
    routes = [
        (method, route.path) for module in ROUTE_MODULES for route in module.router.routes for method in route.methods
    ]
    assert len(routes) > 20
    return [(method, path.format(digest=digest)[1:]) for method, path in routes]


@asynccontextmanager
async def run_other_server(body):
    """Serve `body` on another loopback port; yield its URL and the list of raw requests received."""
    requests = []

    async def handle_connection(reader, writer):
        requests.append(await reader.read(65_536))
        writer.write(f"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n{body}".encode())
        writer.close()

    server = await asyncio.start_server(handle_connection, "127.0.0.1", 0)
    try:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/", requests
    finally:
        server.close()
        server.close_clients()


async def test_login_url_is_single_use_and_needs_no_javascript(browser, finished_site):
    async with (
        run_console(finished_site) as login_url,
        open_tab(browser, java_script_enabled=False) as owner_page,
        open_tab(browser) as other_page,
    ):
        assert (await owner_page.goto(get_root_url(login_url))).status == 403
        assert (await owner_page.goto(login_url)).status == 200
        assert owner_page.url == get_root_url(login_url)
        await click_and_wait(owner_page, "Studies")
        await expect(owner_page.locator("h1")).to_have_text("Studies")
        assert (await owner_page.goto(login_url)).status == 200

        assert (await other_page.goto(login_url)).status == 403
        await expect(other_page.locator("h1")).to_have_text("This link has been used")
        assert (await other_page.goto(get_root_url(login_url) + "studies")).status == 403
        assert "alder" not in await other_page.content()


async def test_login_succeeds_from_cross_site_link(browser, finished_site, tmp_path):
    async with run_console(finished_site) as login_url, open_tab(browser) as page:
        (tmp_path / "terminal.html").write_text(f'<a href="{login_url}">Open</a>')
        await page.goto((tmp_path / "terminal.html").as_uri())
        await click_and_wait(page, "Open")
        await expect(page.locator("h1")).to_have_text("Inbox")


async def test_session_cookie_is_scoped_to_one_console(browser, federation):
    async with (
        run_console(federation.sites[0]) as first_url,
        run_console(federation.sites[1]) as second_url,
        run_other_server("hello") as (url, requests),
        open_tab(browser) as page,
    ):
        await page.goto(first_url)
        await page.goto(second_url)
        for login_url, name in ((first_url, "alder"), (second_url, "birch")):
            await page.goto(get_root_url(login_url))
            await expect(page.locator(".page-header")).to_contain_text(name)
        await page.goto(url)
    assert b"GET / " in b"".join(requests)
    assert b"cookie" not in b"".join(requests).lower()


async def test_every_route_returns_403_without_login(federation):
    site = federation.sites[0]
    store = receive_request(federation, site)
    async with run_console(site) as login_url, create_http_client() as client:
        root = httpx.URL(get_root_url(login_url))
        for method, path in [*list_routes(store.digest), ("GET", "console.css"), ("GET", "?key=é"), ("GET", "docs")]:
            for url in (root.join(path), root.join(f"/{path}")):
                response = await client.request(method, url, headers={"Cookie": "carpool_console="})
                assert response.status_code == 403
                assert root.path.strip("/") not in response.text
        assert (await client.head(login_url)).status_code == 403  # a link preview must not consume the token
        assert (await client.get(login_url)).status_code == 200


async def test_invalid_host_origin_or_csrf_token_is_rejected(federation):
    site = federation.sites[0]
    store = receive_request(federation, site)
    before = site.log.path.read_bytes()
    async with open_console_client(site) as client:
        port, approve_path = client.base_url.port, f"requests/{store.digest}/approve"
        form = {"token": client.token, "seen": "waiting"}
        for name, value in [
            ("Host", f"rebound.example:{port}"),
            ("Origin", "http://elsewhere.example"),
            ("Origin", f"http://127.0.0.1:{port + 1}"),
            ("Origin", "null"),
        ]:
            assert (await client.get("", headers={name: value})).status_code == 403
            assert (await client.post(approve_path, data=form, headers={name: value})).status_code == 403
        for path in [path for method, path in list_routes(store.digest) if method == "POST"]:
            for token in ({}, {"token": ""}, {"token": "é" * 64}):
                assert (await client.post(path, data={"seen": "waiting"} | token)).status_code == 403
        assert site.log.path.read_bytes() == before
        await client.post(approve_path, data=form, headers={"Origin": f"http://127.0.0.1:{port}"})
    assert store.get_status() == "approved"


async def test_error_pages_have_cause_remedy_and_security_headers(finished_site):
    digest = finished_site.find_study_store("trial").digest
    async with open_console_client(finished_site) as client:
        for path, status in {
            "nothing": 404,
            "openapi.json": 404,
            f"requests/{digest[:12]}": 404,
            "studies/..%2F..": 404,
            "data/check": 405,
            "audit?before=soon": 400,
            "audit?since=yesterday": 400,
            "forecast?study=other": 400,
        }.items():
            response = await client.get(path)
            assert response.status_code == status, path
            assert re.search(r'role="alert"><p><strong>.+\.</strong></p><p>.+\.</p>', response.text)
            assert response.headers["Content-Security-Policy"].startswith("default-src 'none'")
            assert "unsafe" not in response.headers["Content-Security-Policy"]
            assert response.headers["Cache-Control"] == "no-store"
        for path in [path for method, path in list_routes(digest) if method == "POST" and "revoke" not in path]:
            assert (await client.submit(path)).status_code < 500, path
