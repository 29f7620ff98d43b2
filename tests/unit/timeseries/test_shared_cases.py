"""The synthetic cases, through the real commands. Skipped without the data, which is not in the repository."""

import json
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from carpool_cli.commands import data
from carpool_cli.commands.site import devices
from carpool_core.errors import CarpoolError

CASES_PATH = Path(__file__).parents[4] / "shared" / "data" / "cases" / "cases.json"
CASES = json.loads(CASES_PATH.read_text()) if CASES_PATH.exists() else []


@pytest.mark.parametrize("case", CASES, ids=lambda case: " ".join([case["file"], *case["options"][-1:]]))
def test_case_gives_stated_result(case, request, monkeypatch):
    monkeypatch.chdir(CASES_PATH.parent)
    arguments = [case["file"], *case["options"]]
    if case["command"] == "data check":
        result = CliRunner().invoke(data.app, ["check", *arguments, "--json"])
    else:
        home = str(request.getfixturevalue("site_home").root)
        result = CliRunner().invoke(devices.app, ["add-points", *arguments, "--fleet", "cabs", "--home", home])
    if "refusal_matches" in case:
        assert isinstance(result.exception, CarpoolError)
        assert re.search(case["refusal_matches"], str(result.exception).replace(case["file"], ""))
    elif "points" in case["expected"]:
        assert f"Added {case['expected']['points']} points" in result.stdout, result.exception
    else:
        assert result.exit_code == 0, result.exception
        statistics = json.loads(result.stdout)
        assert {key: statistics[key] for key in case["expected"]} == case["expected"]
