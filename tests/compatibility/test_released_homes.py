"""Homes, exports and command output of commit f8bf01a, as `record.py` recorded them."""

import json
import tarfile
from pathlib import Path

import pytest

from tests.compatibility.scenario import ADD_DEVICE_COMMAND, PARTIES, READ_ONLY_COMMANDS, SITES, TUNE_COMMAND, Cli
from tests.support.commands import CLI_PATH

RELEASE_DIRECTORY = Path(__file__).with_name("f8bf01a")
OUTPUTS = json.loads((RELEASE_DIRECTORY / "outputs.json").read_text())
# Sentences for people, which a release may reword, and values that depend on the current date.
UNCOMPARED_KEYS = {"what", "question", "answer", "policy", "notes", "limits", "measured_on"}
UNCOMPARED_KEYS |= {"low", "high"}  # an interval adapts to the model's recent errors


@pytest.fixture
def cli(tmp_path):
    with tarfile.open(RELEASE_DIRECTORY / "homes.tar.xz") as archive:
        archive.extractall(tmp_path, filter="tar")
    return Cli(CLI_PATH, tmp_path)


def assert_matches(actual, expected, path="", *, compare_values=True):
    """Assert that `actual` has every key of `expected`, at any depth. A release may add keys."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), path
        for key, value in expected.items():
            is_compared = compare_values and key not in UNCOMPARED_KEYS
            assert_matches(actual[key], value, f"{path}.{key}", compare_values=is_compared)
    elif isinstance(expected, list):
        assert len(actual) >= len(expected) or not compare_values, path  # a review may add points
        for index, pair in enumerate(zip(actual, expected, strict=compare_values and path != ".points")):
            assert_matches(*pair, f"{path}[{index}]", compare_values=compare_values)
    elif compare_values:
        # Forecasts are rounded, and their last digit depends on the CPU.
        assert actual == (pytest.approx(expected, 1e-3, 0.1) if type(expected) is float else expected), path


def allow_custom_code(cli, site):
    """Apply the changelog's upgrade step for owners who approve custom code."""
    path = cli.directory / site / "policy.toml"
    path.write_text(path.read_text().replace("[code]", "[code]\ncustom = true"))


def assert_logs_verify(cli):
    for party in PARTIES:
        cli.run(f"audit export --out later-exports/{party} --home {party}")
    assert cli.run_json("audit verify later-exports --home watchdog")["findings"] == []


def run_study(cli, name):
    """Submit, approve and run the draft `name`, and return its status."""
    cli.submit_study(name)
    cli.approve_study(name)
    cli.run(f"study run {name} --home hub")
    return cli.run_json(f"study status {name} --home hub")


def test_every_command_and_option_still_exists(cli):
    options = cli.list_options()
    for command, expected in json.loads((RELEASE_DIRECTORY / "options.json").read_text()).items():
        assert set(expected) <= set(options[command]), command


@pytest.mark.parametrize("command", READ_ONLY_COMMANDS)
def test_json_output_is_unchanged(cli, command):
    if command.startswith("site review"):  # of a request with custom code
        assert not cli.run_json(command)["allowed"]
        allow_custom_code(cli, "city-cabs")
    assert_matches(cli.run_json(command), OUTPUTS[command])


def test_new_device_has_the_same_json_keys(cli):
    assert_matches(cli.run_json(ADD_DEVICE_COMMAND), OUTPUTS[ADD_DEVICE_COMMAND], compare_values=False)


def test_studies_resume_and_new_ones_start_from_the_released_model(cli):
    cli.join_relay()
    with cli.serve_sites():
        assert_matches(cli.run_json(TUNE_COMMAND), OUTPUTS[TUNE_COMMAND])
        cli.run("study run interrupted --home hub")
        resumed = cli.run_json("study status interrupted --home hub")
        cli.run("study new continued --start-from finished --dataset flow --rounds 2 --home hub")
        continued = run_study(cli, "continued")

    assert resumed["rounds"] > OUTPUTS["study status interrupted --wait 0 --home hub"]["rounds"] > 0
    assert continued["rounds"] == 2
    for status in (resumed, continued):
        assert [site["status"] for site in status["sites"]] == ["finished"] * len(SITES)
    assert cli.run_json("site forecast --study continued --as-of latest --home north-roads")["rows"]
    assert_logs_verify(cli)
