"""Console upload, erasure and device routes."""

import asyncio
import gzip
import io
import tempfile
from dataclasses import replace

import pandas as pd
import pytest
from playwright.async_api import expect

from carpool_console import pending_upload, request_context
from carpool_core.timeseries.storage.store import ErasureFilter
from carpool_datasite.data import operations
from carpool_datasite.ingestion.registry import DatasetOverrides, add_roadside, list_devices
from tests.integration.console.browser_helpers import (
    click_and_wait,
    get_field_value,
    open_console_client,
    open_console_page,
)
from tests.support.federation import edit_policy, read_log_entries

pytestmark = pytest.mark.asyncio(loop_scope="session")  # the event loop that owns `browser`

SENSOR = "Quay<b>&Street"
COUNTS_CSV = "time,sensor,count\n" + "".join(
    f"2024-05-{day:02} {hour:02}:00,{SENSOR},{-1 if hour == 3 else hour}\n" for day in (1, 2, 5) for hour in range(24)
)


@pytest.fixture
def site(federation, tmp_path, monkeypatch):
    """The first site, with temporary files redirected into `tmp_path` so that one search finds any leak."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return federation.sites[0]


def find_files_containing(directory, text):
    return [path for path in directory.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def count_readings(site):
    return {dataset.name: dataset.readings for dataset in site.store.list_datasets()}


def post_upload(client, content=COUNTS_CSV, name="counts.csv", **options):
    content = content.encode() if isinstance(content, str) else content
    return client.submit("data/check", files={"files": (name, content)}, **{"measure": "flow"} | options)


async def test_uploaded_file_is_stored_then_erased(browser, site, tmp_path):
    def build_file_payload(name, text):
        return {"name": name, "mimeType": "text/csv", "buffer": text.encode()}

    before = count_readings(site)
    async with open_console_page(browser, site, java_script_enabled=False) as page:
        await click_and_wait(page, "Data")
        await click_and_wait(page, "Add a file")
        await page.locator("[name=files]").set_input_files(build_file_payload("counts.csv", COUNTS_CSV))
        await page.get_by_label("Positions").set_input_files(
            build_file_payload("at.csv", f"id,lat,lon\n{SENSOR},48.1,11.5\n")
        )
        await page.get_by_label("The readings are").select_option("flow")
        await click_and_wait(page, "Check the file")
        await expect(page.locator(".upload-summary")).to_contain_text("69, which sum to 819")
        await expect(page.locator(".upload-summary")).to_contain_text(f"{SENSOR}' (1 with a position)")
        await expect(page.locator(".notice li")).to_contain_text(["3 values below zero"])
        assert count_readings(site) == before
        assert not find_files_containing(tmp_path, SENSOR)

        await page.get_by_label("Dataset").fill("quay")
        await click_and_wait(page, "Store 69 readings")
        await expect(page.get_by_text("2 days have none. Longest gap: 2024-05-03 to 2024-05-04.")).to_be_visible()
        assert site.store.load("quay").positions.tolist() == [[48.1, 11.5]]

        await click_and_wait(page, "Erase…")
        await page.get_by_label("Sensors").fill(SENSOR)
        await page.get_by_label("From").fill("2024-05-02T00:00")
        await click_and_wait(page, "Preview the erasure")
        await expect(page.locator("h1")).to_have_text("Erase 46 readings permanently?")
        await expect(page.locator(".facts")).to_contain_text("46 readings of 1 sensor")
        assert count_readings(site)["quay"] == 69
        await click_and_wait(page, "Erase permanently")
        assert count_readings(site) == before | {"quay": 23}

        await click_and_wait(page, "Erase…")
        await page.get_by_label("Dataset").select_option("quay")
        await click_and_wait(page, "Preview the erasure")
        await click_and_wait(page, "Erase permanently")
        await expect(page.get_by_text("Erased 23 readings.")).to_be_visible()
    assert count_readings(site) == before
    assert not find_files_containing(tmp_path, SENSOR)
    assert [entry["data"]["readings"] for entry in read_log_entries(site, "data_adding", "erased")[-3:]] == [69, 46, 23]


async def upload_in_browser(page, text):
    await click_and_wait(page, "Data")
    await click_and_wait(page, "Add a file")
    await page.locator("[name=files]").set_input_files(
        {"name": "a.csv", "mimeType": "text/csv", "buffer": text.encode()}
    )
    await page.get_by_label("The readings are").select_option("flow")
    await click_and_wait(page, "Check the file")


async def test_column_question_keeps_the_upload_and_a_correction_replaces(browser, site, tmp_path):
    content = "time,site,cars,<b>bikes\n" + "".join(f"2024-05-01 0{hour}:00,A,{hour},7\n" for hour in range(5))
    async with open_console_page(browser, site, java_script_enabled=False) as page:
        await upload_in_browser(page, content)
        await expect(page.locator(".first-rows th")).to_have_text(["time", "site", "cars", "<b>bikes"])
        await expect(page.locator(".first-rows tbody tr")).to_have_count(5)
        await expect(page.locator("[name=value] option")).to_have_text(["choose", "cars", "<b>bikes"])
        assert "--" not in await page.locator("main").inner_text()
        await page.get_by_label("Column of readings").select_option("cars")
        await click_and_wait(page, "Check the file again")
        for navigate in (page.reload, page.go_back, page.go_back, page.go_forward):
            assert (await navigate()).request.method == "GET"
        await expect(page.locator(".upload-summary")).to_contain_text("5, which sum to 10")
        await page.get_by_label("Dataset").fill("quay")
        await click_and_wait(page, "Store 5 readings")

        await upload_in_browser(
            page, content.replace(",A,4", ",A,").replace(",A,2", ",A,20").replace("cars,<b>bikes", "count,status")
        )
        await page.get_by_label("Dataset").fill("quay")
        await click_and_wait(page, "Store 4 readings")
        await expect(page.locator(".replacement dd")).to_have_text(
            ["1 reading", "1 reading", "0 readings", "3 readings"]
        )
        assert count_readings(site)["quay"] == 5
        await click_and_wait(page, "Replace the period")
        await expect(page.get_by_text("1 reading changed and 1 removed")).to_be_visible()
    assert site.store.load("quay").values.ravel().tolist() == [0, 1, 20, 3]


async def test_double_click_on_store_succeeds_and_logs_once(site):
    entry_count = len(read_log_entries(site, "data_adding"))
    async with open_console_client(site) as client:
        ticket = get_field_value((await post_upload(client)).text, "ticket")
        responses = await asyncio.gather(
            *(client.submit("data/store", ticket=ticket, dataset="quay") for _ in range(2))
        )
        assert [(response.status_code, response.url.path[-5:]) for response in responses] == [(200, "/data")] * 2
        assert "Added 69" in (await client.submit("data/store", ticket=ticket, dataset="quay")).text
    assert len(read_log_entries(site, "data_adding")) == entry_count + 1


async def test_replacement_is_asked_again_if_the_store_changed(site):
    async with open_console_client(site) as client:
        await client.submit(
            "data/store", ticket=get_field_value((await post_upload(client)).text, "ticket"), dataset="q"
        )
        ticket = get_field_value((await post_upload(client, COUNTS_CSV.replace(",23\n", ",24\n"))).text, "ticket")
        shown = get_field_value((await client.submit("data/store", ticket=ticket, dataset="q")).text, "replacement")
        table = site.store.load("q")
        operations.import_readings(
            site, "q", replace(table, times=table.times[:1] + 2 * 86_400, values=table.values[:1])
        )
        response = await client.submit("data/store", ticket=ticket, dataset="q", replacement=shown)
    assert get_field_value(response.text, "replacement") != shown
    assert (count_readings(site)["q"], site.store.load("q").values.max()) == (70, 23)


def serialize_counts(write):
    buffer = io.BytesIO()
    write(pd.read_csv(io.StringIO(COUNTS_CSV)), buffer, index=False)
    return buffer.getvalue()


async def test_upload_reads_every_format_without_path_traversal(site, tmp_path):
    contents_by_name = {
        "counts.csv.gz": gzip.compress(COUNTS_CSV.encode()),
        "counts.xlsx": serialize_counts(pd.DataFrame.to_excel),
        "counts.parquet": serialize_counts(pd.DataFrame.to_parquet),
        "Zählung 2024.txt": ("\ufeff" + COUNTS_CSV.replace(",", ";").replace("\n", "\r\n")).encode(),
        "../../outside.csv": COUNTS_CSV.encode(),
    }
    async with open_console_client(site) as client:
        for name, content in contents_by_name.items():
            html = (await post_upload(client, content, name)).text
            assert "69, which sum to 819" in html, name
            assert str(tmp_path) not in html
        same_name_files = [
            ("files", ("a.csv", COUNTS_CSV.encode())),
            ("files", ("a.csv", COUNTS_CSV.replace("-05-", "-06-").encode())),
        ]
        assert "138, which" in (await client.submit("data/check", files=same_name_files, measure="flow")).text
    assert not list((tmp_path / "tmp").iterdir())
    assert not find_files_containing(tmp_path, SENSOR)


async def test_invalid_upload_error_uses_original_filename(site):
    async with open_console_client(site) as client:
        for overrides, expected in [
            ({"content": b""}, "<strong>counts.csv is empty."),
            ({"name": ".."}, "cannot be the name of a file"),
            ({"name": "x" * 300}, "cannot be the name of a file"),
            ({"timezone": "Mars/Olympus"}, "no time zone called"),
            ({"interval": "often"}, "An option is wrong (interval"),
            ({"measure": "", "name": "a.csv"}, "flow or speed"),
        ]:
            response = await post_upload(client, **{"content": COUNTS_CSV.replace("count", "value")} | overrides)
            assert (response.status_code, expected in response.text) == (200 if "flow or" in expected else 400, True), (
                expected
            )
        assert "66, which" in (await post_upload(client, error_codes="23 255")).text


async def test_oversized_upload_is_rejected_before_parsing(site, monkeypatch):
    async def stream_chunked_body():
        yield b"token=1"

    monkeypatch.setattr(request_context, "MAX_FILE_BYTES", len(COUNTS_CSV))
    async with open_console_client(site) as client:
        response = await post_upload(client)
        assert (response.status_code, "a few at a time" in response.text) == (413, True)
        assert (await client.post("data/check", content=stream_chunked_body())).status_code == 411


async def test_pending_upload_survives_rejection_and_is_stored_once(site):
    async with open_console_client(site) as client:
        upload_id = get_field_value((await post_upload(client)).text, "ticket")
        assert "The interval of dataset" in (await client.submit("data/store", ticket=upload_id, dataset="flow")).text
        assert "Added 69" in (await client.submit("data/store", ticket=upload_id, dataset="quay")).text
        assert "no longer waiting" in (await client.submit("data/store", ticket=upload_id, dataset="again")).text


@pytest.mark.parametrize("cause", ["dropped", "replaced", "erased", "expired"])
async def test_pending_upload_is_invalidated(site, federation, monkeypatch, cause):
    timers = []
    monkeypatch.setattr(pending_upload.threading.Timer, "start", lambda timer: timers.append(timer))
    async with open_console_client(site) as client:
        upload_id = get_field_value((await post_upload(client)).text, "ticket")
        if cause == "dropped":
            await client.submit("data/drop", ticket=upload_id)
        elif cause == "replaced":
            await post_upload(client)
        elif cause == "expired":
            (timer,) = (timer for timer in timers if timer.interval == 30 * 60)
            timer.function(*timer.args)
        elif cause == "erased":
            operations.erase_readings(site, ErasureFilter(sensors=federation.table.sensor_ids[:1]))
        response = await client.submit("data/store", ticket=upload_id, dataset="quay")
    assert "no longer waiting" in response.text
    assert "quay" not in count_readings(site)


async def test_upload_is_subject_to_retention_policy(site):
    edit_policy(site, "# keep_days = 730", "keep_days = 30")
    async with open_console_client(site) as client:
        upload_id = get_field_value((await post_upload(client)).text, "ticket")
        response = await client.submit("data/store", ticket=upload_id, dataset="quay")
    assert "older than the policy keeps" in response.text
    assert not count_readings(site).get("quay")


async def test_invalid_erasure_form_erases_nothing(site):
    before = count_readings(site)
    async with open_console_client(site) as client:
        assert (await client.submit("data/erase")).status_code == 400
        for invalid_fields in ({"sensors": " \r\n"}, {"sensors": "none"}, {"device": " "}, {"start": "May"}):
            assert (await client.submit("data/erase", dataset="flow", **invalid_fields)).status_code == 400, (
                invalid_fields
            )
    assert count_readings(site) == before


async def test_device_is_removed_and_erased_by_exact_name(browser, site):
    add_roadside(site, '"unit" <א>', "flow", {"bridge": None}, DatasetOverrides())
    async with open_console_page(browser, site) as page:
        await click_and_wait(page, "Data")
        await click_and_wait(page, "Remove")
        await click_and_wait(page, "Remove the device")
        await expect(page.get_by_role("row", name="unit")).to_contain_text("removed")
        async with page.expect_navigation():
            await page.get_by_role("button", name="Erase").click()
        await expect(page.get_by_text("the registration of 1 device")).to_be_visible()
        await click_and_wait(page, "Erase permanently")
    assert list_devices(site) == []
