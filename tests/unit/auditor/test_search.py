import csv
import io
import json
from datetime import timedelta

import pytest

from carpool_auditor.log import search
from carpool_auditor.log.search import LogFilter, parse_datetime, read_page, search_logs
from carpool_auditor.output.descriptions import DESCRIPTIONS, NameResolver
from carpool_auditor.output.formats import iter_csv_lines, iter_json_lines, iter_table_lines
from carpool_core.errors import CarpoolError
from carpool_core.identity.home import PartyHome
from tests.support.audit_log import append_raw_entry
from tests.unit.auditor.log_builder import read_entries


def test_every_logged_kind_has_description(finished_study_directory):
    rows = list(search_logs(finished_study_directory, LogFilter()))
    assert {row.kind for row in rows} <= DESCRIPTIONS.keys()
    assert [row.time for row in rows] == sorted(row.time for row in rows)
    fallback_descriptions = [row.what for row in rows if row.what.lower().startswith(f"{row.kind.replace('_', ' ')}:")]
    assert fallback_descriptions == []
    assert "orchestrator asked to run trial" in {row.what for row in rows}


def test_unknown_kind_is_described_by_its_fields(site_directory):
    append_raw_entry(PartyHome(site_directory).log, "gate_opened", lane="north", count=3)
    (row,) = search_logs(site_directory, LogFilter(["gate_opened"]))
    assert row.what == "Gate opened: lane north, count 3"


def test_search_filters_by_kind_study_and_time(finished_study_directory, site_directory):
    entries = read_entries(site_directory)

    def search_indices(log_filter, **options):
        return [row.index for row in search_logs(finished_study_directory, log_filter, party="Birch", **options)]

    def select_indices(predicate):
        return [entry["index"] for entry in entries if predicate(entry)]

    middle_time = entries[15]["time"]
    assert search_indices(LogFilter(["shared", "closed"])) == select_indices(
        lambda entry: entry["kind"] in ("shared", "closed")
    )
    assert search_indices(LogFilter(), study="trial") == select_indices(lambda entry: entry["study"])
    assert search_indices(LogFilter(since=parse_datetime(middle_time))) == select_indices(
        lambda entry: entry["time"] >= middle_time
    )
    assert search_indices(LogFilter(until=parse_datetime(middle_time))) == select_indices(
        lambda entry: entry["time"] < middle_time
    )
    assert parse_datetime("2027-01-31", end_of_day=True) - parse_datetime("2027-01-31T01:00+01:00") == timedelta(days=1)


def test_party_without_log_selects_entries_that_name_it(site_directory):
    kinds = {row.kind for row in search_logs(site_directory, LogFilter(), party="orchestrator")}
    assert {"trusted", "requested", "granted"} <= kinds
    assert not kinds & {"policy", "witnessed", "closed"}


@pytest.mark.parametrize(
    ("log_filter", "options"),
    [(LogFilter(["grnted"]), {}), (LogFilter(), {"study": "x"}), (LogFilter(), {"party": "x"})],
)
def test_search_rejects_unknown_kind_study_or_party(site_directory, log_filter, options):
    with pytest.raises(CarpoolError):
        search_logs(site_directory, log_filter, **options)


@pytest.mark.parametrize("block_size", [100, 5000, 1 << 18])
@pytest.mark.parametrize("kinds", [(), ("created", "applied", "granted")])
def test_pagination_returns_each_entry_once_while_log_grows(site_directory, monkeypatch, block_size, kinds):
    monkeypatch.setattr(search, "_BLOCK_BYTES", block_size)
    expected = [entry["index"] for entry in read_entries(site_directory) if not kinds or entry["kind"] in kinds]
    indices, before = [], None
    while before or not indices:
        log_page = read_page(
            site_directory / "audit.jsonl", LogFilter(kinds), NameResolver(), before=before, page_size=2
        )
        indices, before = indices + [row.index for row in log_page.rows], log_page.next_offset
        append_raw_entry(PartyHome(site_directory).log, "applied")
    assert indices == expected[::-1]


def test_untrusted_text_is_escaped_in_every_format(site_directory):
    home, reason = PartyHome(site_directory), "no;=1+1\n\x1b[2J\u202e\udc80"
    append_raw_entry(home.log, "requested", "a" * 64, name="=HYPERLINK(1)", orchestrator="@x")
    append_raw_entry(home.log, "denied", "a" * 64, reason=reason)
    rows = list(search_logs(site_directory, LogFilter(), study="aaaa"))
    _, requested_row, denied_row = csv.reader(io.StringIO("".join(iter_csv_lines(rows))))
    assert requested_row[5:7] == ["'=HYPERLINK(1)", "'@x asked to run =HYPERLINK(1)"]
    assert denied_row[6].endswith("no;'=1+1<U+000A><U+001B>[2J<U+202E><U+DC80>")
    assert all(line[:-1].isprintable() for line in iter_table_lines(rows))
    assert json.loads("".join(iter_json_lines(rows)))[1]["data"] == {"reason": reason}
    assert json.loads("".join(iter_json_lines([]))) == []
