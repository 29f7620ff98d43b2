import json
from dataclasses import fields
from inspect import signature

from typer.testing import CliRunner

from carpool_cli.commands.data import app, check_files
from carpool_core.timeseries.importers.options import ReadOptions

EXPORT_CSV = """time;site;count;speed
01/02/2024 00:00;A\x1b[2J;4;50
01/02/2024 00:15;A\x1b[2J;88;51
01/02/2024 01:00;A\x1b[2J;2,5;52
"""
OPTIONS = ["--value", "count", "--date-order", "day-first", "--error-code", "88", "--timezone", "Europe/Berlin"]


def run_check(tmp_path, *arguments):
    (tmp_path / "export.csv").write_text(EXPORT_CSV)
    result = CliRunner().invoke(app, ["check", str(tmp_path / "export.csv"), *OPTIONS, *arguments])
    assert result.exit_code == 0, result.exception
    return result


def test_json_output_contains_only_statistics(tmp_path):
    result = run_check(tmp_path, "--json")
    assert json.loads(result.stdout) == {
        "sensors": 1,
        "positions": 0,
        "suspect": 0,
        "readings": 2,
        "missing": 1,
        "interval_minutes": 15,
        "start": "2024-02-01T00:00:00+01:00",
        "end": "2024-02-01T01:00:00+01:00",
        "sum": 6.5,
    }
    assert "88" in result.stderr


def test_report_shows_inferred_schema_and_notes(tmp_path):
    report = run_check(tmp_path).stdout
    for expected in ("sensor: 'site'; value: 'count'", "15 min", "Europe/Berlin", "the longest 0.75 h", "Dropped 1"):
        assert expected in report
    assert "\x1b" not in report


def test_check_command_exposes_all_read_options():
    assert {field.name for field in fields(ReadOptions)} <= set(signature(check_files).parameters)
    assert "Example" in CliRunner().invoke(app, ["check", "--help"]).stdout
