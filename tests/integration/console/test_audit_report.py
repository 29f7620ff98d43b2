"""The audit report in a browser."""

import pytest

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_auditor.output.report import render_report
from tests.integration.console.browser_helpers import open_tab

OVERFLOWING_ELEMENTS = (
    "[...document.querySelectorAll('html, .scroll')].filter(e => e.scrollWidth > e.clientWidth).length"
)


@pytest.mark.asyncio(loop_scope="session")
async def test_report_tables_fit_a_phone(browser, finished_study_directory, tmp_path):
    log = finished_study_directory / "sites/birch/audit.jsonl"
    log.write_bytes(log.read_bytes().replace(b'"kind":"applied"', b'"kind":"altered"'))
    (path := tmp_path / "audit.html").write_text(render_report(verify_logs(finished_study_directory)))
    async with open_tab(browser, viewport={"width": 390, "height": 800}) as page:
        await page.goto(path.as_uri())
        assert await page.locator("table").count() > 5
        assert await page.evaluate(OVERFLOWING_ELEMENTS) == 0
