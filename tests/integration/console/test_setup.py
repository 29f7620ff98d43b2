"""A new owner sets up a site in the console alone, and it trains over NATS while a device sends readings."""

import asyncio
import io

import pandas as pd
import pytest
from playwright.async_api import expect

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_core.common.task_group import run_in_background
from carpool_core.common.time import to_datetime, to_datetime_index
from carpool_core.identity.party_certificate import read_card
from carpool_core.syft_adapter.enrollment import create_home
from carpool_core.transport.relay_config import join_relay
from carpool_datasite.home import SiteHome
from carpool_datasite.http_server.bind_address import BindAddress
from carpool_datasite.ingestion.registry import DatasetOverrides, add_roadside
from carpool_datasite.service import run_site_service
from tests.integration.console.browser_helpers import click_and_wait, create_http_client, open_console_page
from tests.support.federation import FederationFixture, wait_until
from tests.support.nats_servers import NatsServers

pytestmark = pytest.mark.asyncio(loop_scope="session")  # the event loop that owns `browser`


def build_file(name, content):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": content}


async def choose_agreement(page, name):
    await page.get_by_role("radio", name=name).check()
    await click_and_wait(page, "Read it first")


async def test_strict_without_partners_is_flagged_and_terms_survive_another_agreement(browser, tmp_path):
    site = SiteHome(create_home(tmp_path / "new", "site", "new").root)
    async with open_console_page(browser, site) as page:
        await page.get_by_label("Card files").set_input_files(build_file("notes.txt", b"hello"))
        await click_and_wait(page, "Compare")
        await expect(page.get_by_role("alert")).to_contain_text("notes.txt is not a card")
        await click_and_wait(page, "Policy")
        assert not await page.locator("[type=radio]:checked").count()
        await page.get_by_label("Controller").fill("Roads agency")
        await page.get_by_label("Legal basis").fill("legal obligation")
        await choose_agreement(page, "strict")
        await expect(page.locator(".notice.bad")).to_contain_text("would refuse every study")
        await click_and_wait(page, "Save")
        await expect(page.locator(".notice.bad")).to_contain_text("refuses every study")
        assert not await page.locator(".notice.good").count()
        await choose_agreement(page, "research")
        await click_and_wait(page, "Save")
    terms = site.read_policy().original.terms
    assert (terms.controller, terms.legal_basis) == ("Roads agency", "legal obligation")


async def test_new_site_joins_nats_trains_and_receives_device_readings(browser, tmp_path, fork_server_fd):
    federation = FederationFixture.build(tmp_path, fork_server_fd, site_count=3)
    site = SiteHome(create_home(tmp_path / "new", "site", "new").root)
    partners, table = [federation.orchestrator, *federation.sites], federation.sites[0].store.load("flow")
    frame = pd.DataFrame(table.values, to_datetime_index(table.times, table.timezone), ["north", "south"])
    frame.rename_axis("time").to_csv(readings := io.BytesIO())
    with NatsServers(tmp_path / "nats") as servers:
        async with open_console_page(browser, site) as page:
            async with page.expect_download() as download:
                await page.get_by_text("Download the card").click()
            card = read_card(await (await download.value).path())
            for partner in partners:
                partner.trusted.add_cards([card])
                join_relay(partner, servers.address)
            servers.directory.admit_parties([card, *(partner.card for partner in partners)])
            await asyncio.to_thread(servers.start)

            stranger = create_home(tmp_path / "stranger", "site", "stranger")
            cards = [build_file("a.card", party.card.to_json()) for party in (*partners, stranger)]
            await page.get_by_label("Card files").set_input_files(cards)
            await click_and_wait(page, "Compare")
            for partner in partners:
                await page.get_by_label(partner.card.fingerprint).check()
            await click_and_wait(page, "Trust the ticked")
            assert site.trusted.load_cards().keys() == {partner.card.id for partner in partners}
            await page.get_by_label("Join file").set_input_files(servers.join_file)
            await page.get_by_role("button", name="Join", exact=True).click()
            await expect(page.locator(".notice.good")).to_contain_text("It accepts this site")
            await click_and_wait(page, "Add a file")
            await page.locator("[name=files]").set_input_files(build_file("counts.csv", readings.getvalue()))
            await page.get_by_label("The readings are").select_option("flow")
            await page.locator("[name=timezone]").fill(table.timezone or "")
            for name in ("Check the file", "Store", "Inbox", "Start from an agreement"):
                await click_and_wait(page, name)
            await page.get_by_label("Controller").fill("Roads agency")
            await page.get_by_label("Legal basis").fill("public interest")
            await choose_agreement(page, "research")
            for name in ("Save", "Inbox"):
                await click_and_wait(page, name)
            assert not await page.locator("#setup").count()

            token, urls = add_roadside(site, "unit", "flow", {"north": None}, DatasetOverrides()), []
            async with federation.serve():
                address = BindAddress.parse("127.0.0.1:0")
                service = run_site_service(
                    site, federation.fork_server, ingestion_address=address, on_listening=urls.append
                )
                async with run_in_background(service):
                    study = await federation.submit_and_approve(sites="any")
                    for name in ("Review", "Approve"):
                        await click_and_wait(page, name)
                    time = to_datetime(table.times[-1] + table.interval, table.timezone)
                    async with create_http_client(headers={"Authorization": f"Bearer {token}"}) as device:
                        batch = {"readings": [{"sensor": "north", "time": time.isoformat(), "value": 12}]}
                        response = await device.post((await wait_until(lambda: urls))[0] + "/v1/readings", json=batch)
                        assert response.status_code == 200
                    await federation.run_study(study)
                    await expect(page.locator(".figures")).to_contain_text("Error against training alone")
                    await click_and_wait(page, "Data")
                    await expect(page.get_by_role("row", name="unit")).to_contain_text(f"{time:%Y-%m-%d %H:%M}")
                    await click_and_wait(page, "Privacy")
                    await expect(page.locator("tbody td")).to_have_text(["1", "4.00", "allowed"])
                    await click_and_wait(page, "Forecast")
                    await page.get_by_label("Sensor").select_option("north")
                    await page.get_by_role("button", name="Forecast").click()
                    await expect(page.locator(".forecast-result")).to_contain_text(f"{time:%Y-%m-%d %H:%M}")
    assert verify_logs(site.root).findings == []
