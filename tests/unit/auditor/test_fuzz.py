"""Arbitrary log content produces findings and rows, never an unhandled exception."""

import copy
import random

import pytest

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_auditor.log.search import LogFilter, read_page, search_logs
from carpool_auditor.output.descriptions import NameResolver
from carpool_auditor.output.formats import iter_csv_lines, iter_json_lines, iter_table_lines
from carpool_auditor.output.report import render_report
from carpool_core.identity.log_format import MAX_LINE_BYTES
from tests.unit.auditor.log_builder import find_entry_index, re_sign_log, read_entries

EDGE_CASE_VALUES = [
    None,
    True,
    -1,
    0,
    2**70,
    10**400,
    0.5,
    "",
    "../keys.json",
    "\udc80<b>",
    "0" * 64,
    [],
    [[]],
    {},
    {"a": {}},
]
EDGE_CASE_VALUES += [
    "0001-01-01T00:00:00.000+00:00",
    "9999-12-31T23:59:59.999+00:00",
    "2027-01-01",
    float("nan"),
    [None] * 3,
]


def run_all_log_readers(directory):
    result = verify_logs(directory)
    assert render_report(result).encode()
    rows = list(search_logs(directory, LogFilter()))
    for formatter in (iter_csv_lines, iter_json_lines, iter_table_lines):
        "".join(formatter(rows)).encode()
    read_page(directory / "audit.jsonl", LogFilter(), NameResolver())
    return result


def test_corrupted_byte_is_reported_at_its_line(site_directory):
    rng, log_path = random.Random(1), site_directory / "audit.jsonl"
    content = b"".join(log_path.read_bytes().splitlines(keepends=True)[:14])
    for _ in range(80):
        offset = rng.randrange(len(content) - 1)
        replacement = rng.choice(
            [b"", content[offset : offset + 1] * 2, bytes([content[offset] ^ 1 << rng.randrange(8)])]
        )
        log_path.write_bytes(content[:offset] + replacement + content[offset + 1 :])
        line_index = content[:offset].count(b"\n") + (replacement == b"\n\n")
        assert [finding.entry for finding in run_all_log_readers(site_directory).findings] == [line_index]


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda line: b"\xff" * (2 * MAX_LINE_BYTES + 5),
        lambda line: line.replace(b'"data":{', b'"data":{"a":' + b"[" * 200_000 + b"]" * 200_000 + b","),
        lambda line: line.replace(b'"index":2', b'"index":' + b"9" * 5000),
        lambda line: line.replace(b'"version":2', b'"version":3'),
        lambda line: b"null",
    ],
)
def test_line_exceeding_parser_limits_is_reported(site_directory, corrupt):
    lines = (site_directory / "audit.jsonl").read_bytes().splitlines()
    (site_directory / "audit.jsonl").write_bytes(b"\n".join([*lines[:2], corrupt(lines[2]), *lines[3:], b""]))
    assert [finding.entry for finding in run_all_log_readers(site_directory).findings] == [2]


def iter_nested_keys(container):
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        yield container, key
        if isinstance(value, dict | list):
            yield from iter_nested_keys(value)


def test_signed_malformed_entries_raise_no_exception(site_directory):
    rng, original, failure_count = random.Random(2), read_entries(site_directory), 0
    original = [
        *original[: find_entry_index(original, "applied") + 1],
        *original[find_entry_index(original, "finishing") :],
    ]
    for _ in range(120):
        entries = copy.deepcopy(original)
        for entry in rng.sample(entries, 2):
            container, key = rng.choice(list(iter_nested_keys(entry)))
            container[key] = rng.choice(EDGE_CASE_VALUES)
        re_sign_log(site_directory, entries)
        failure_count += not run_all_log_readers(site_directory).ok
    assert failure_count > 60
