"""CLI error messages, escaping of untrusted text, help text and import cost."""

import json
import re
import subprocess
import sys
from importlib.metadata import version

import pytest
import typer
from typer.testing import CliRunner

from carpool_cli.main import app
from carpool_core.study.bundle import Study
from carpool_core.study.templates import read_template
from carpool_core.syft_adapter.enrollment import create_home
from carpool_datasite.approval import decisions
from tests.support.commands import CLI_PATH, build_environment, run_cli, run_cli_expecting_error
from tests.support.federation import SMALL_MODEL, build_fast_draft


def snapshot_files(directory):
    return {
        path: path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and path.suffix != ".lock" and "sqlite-" not in path.name
    }


def submit_request(federation, **changes):
    draft = build_fast_draft(federation.table, federation.partition, **changes)
    study = Study(draft.code_file, draft.spec_file, "0" * 64)
    return decisions.receive_request(
        federation.sites[0], federation.orchestrator.card.id, study.digest, study.files
    ).digest


def test_usage_errors_print_one_line_and_leave_home_unchanged(federation, tmp_path):
    site = federation.sites[0]
    submit_request(federation), submit_request(federation, seed=1)
    (tmp_path / "damaged.card").write_bytes(
        federation.orchestrator.card.to_json().replace(b'"name": "o', b'"name": "x')
    )
    create_home(tmp_path / "impostor", "site", "birch")
    create_home(tmp_path / "stranger", "site", "stranger")
    (tmp_path / "typo.toml").write_text(site.policy_path.read_text().replace("smallest_cohort", "smalest_cohort"))
    (tmp_path / "short.toml").write_text(site.policy_path.read_text().replace("# keep_days = 730", "keep_days = 1"))
    before = snapshot_files(site.root)

    for arguments, expected in [
        (["trust", "stranger/card.json", "damaged.card"], "damaged.card is not a card"),
        (["trust", "stranger/card.json", "impostor/card.json"], "already known as birch"),
        (["untrust", "nobody"], "No card named 'nobody'"),
        (["init", "site", "again"], "already in use"),
        (["init", "site", "no spaces", "--home", "new"], "cannot name a party"),
        (["join", "nowhere"], "no directory or join file"),
        (["site", "policy", "--use", "typo.toml", "--replace"], "rounds.smalest_cohort: unknown key"),
        (["site", "policy", "--use", "strict"], "has a policy already"),
        (["site", "policy", "--use", "short.toml", "--replace"], "Add --yes"),
        (["site", "approve", "ffff0"], "no study 'ffff0'"),
        (["site", "approve", "trial"], "could mean"),
        (["site", "approve", ""], "no study ''"),
        (["site", "erase"], "Nothing was chosen"),
        (["site", "erase", "--dataset", "flow"], "Add --yes"),
        (["site", "add-data", "absent.csv"], "absent.csv"),
        (["site", "deny", "trial", "--reason", "caf\udce9"], "is not UTF-8"),
        (["site", "datasets", "--home", "~nobody9/x"], "not a carpool home"),
        (["study", "list"], "not of any orchestrator"),
        (["site", "datasets", "--home", "nowhere"], "not a carpool home"),
        (["site", "serve", "--bogus"], "--help"),
    ]:
        assert expected in run_cli_expecting_error(*arguments, home=site.root, cwd=tmp_path)
    assert snapshot_files(site.root) == before
    assert not (tmp_path / "new").exists()


def test_review_shows_violations_diff_and_control_characters(federation):
    site, control_text = federation.sites[0], "harmless\x1b[2J\u202e [bold]x[/bold]\r"
    decisions.approve_study(site, submit_request(federation))
    digest = submit_request(
        federation,
        code=f"{SMALL_MODEL}import os  # {control_text}os.remove('x')\n",
        purpose="ads",
        description=control_text,
    )
    output = run_cli("site", "review", digest[:8], home=site.root).stdout

    assert not {"\x1b", "\u202e", "\r"} & set(output)
    assert output.count("harmless<U+001B>[2J<U+202E> [bold]x[/bold]") == 3
    assert "+os.remove('x')" in output, "Python ends a comment at a carriage return"
    assert "+import os" in output
    assert "NOT ALLOWED terms.purposes: 'ads' is not a listed purpose" in " ".join(output.split())
    assert "Their own model.py" in output
    assert "terms.purposes" in run_cli_expecting_error("site", "approve", digest, home=site.root)

    template_digest = submit_request(federation, code=read_template("gru").decode())
    review = json.loads(run_cli("site", "review", template_digest, "--json", home=site.root).stdout)
    assert (review["shipped_as"], review["allowed"], review["digest"]) == ("gru", True, template_digest)


def test_policy_file_check_lists_affected_studies(federation, tmp_path):
    site = federation.sites[0]
    decisions.approve_study(site, submit_request(federation))
    draft_path = tmp_path / "draft.toml"
    draft_path.write_text(site.policy_path.read_text().replace('datasets = "all"', 'datasets = ["flwo"]'))
    stderr = run_cli("site", "policy", draft_path, home=site.root).stderr

    assert "It stops trial" in stderr
    assert "data.datasets names flwo: not stored here" in stderr
    assert site.read_policy().original.data.datasets == "all"


def iter_commands(command=None, path=()):
    command = command or typer.main.get_command(app)
    yield path, command
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from iter_commands(subcommand, (*path, name))


def test_every_command_has_help_and_example():
    for path, command in iter_commands():
        assert command.help, path
        assert path == ("data",) or " ".join(["carpool", *path]) in (command.epilog or ""), path


def test_help_shows_flags_without_value_type():
    for path, _ in iter_commands():
        result = CliRunner().invoke(app, [*path, "--help"])
        assert result.exit_code == 0, path
        assert re.search(r"--help +Show", result.stdout), path
        assert "<bool>" not in result.stdout, path
    help_text = run_cli("site", "datasets", "--help").stdout
    assert re.search(r"--json +Print JSON", help_text)
    assert re.search(r"--home +DIR", help_text)


def test_version_prints_package_version():
    result = run_cli("--version")
    assert (result.stdout, result.stderr) == (f"carpool {version('carpool')}\n", "")
    assert "--version" in run_cli("--help").stdout


@pytest.mark.parametrize("position", [0, 1, 2])
def test_home_option_is_accepted_at_every_level(federation, position):
    arguments = ["site", "datasets", "--json"]
    arguments.insert(position, f"--home={federation.sites[0].root}")
    assert [dataset["name"] for dataset in json.loads(run_cli(*arguments).stdout)] == ["flow"]


def test_shell_completion_lists_matching_commands():
    completion_env = {"_CARPOOL_COMPLETE": "complete_bash", "COMP_WORDS": "carpool site re", "COMP_CWORD": "2"}
    process = subprocess.run([CLI_PATH], env=build_environment() | completion_env, capture_output=True, text=True)
    assert set(process.stdout.split()) == {"requests", "review", "revoke", "results"}


@pytest.mark.parametrize(
    ("party", "arguments"),
    [
        ("sites/alder", "trust --json"),
        ("sites/alder", "site requests --all --json"),
        ("sites/alder", "site review trial --json"),
        ("sites/alder", "site datasets --json"),
        ("sites/alder", "site policy --json"),
        ("sites/alder", "site results --json"),
        ("orchestrator", "study list --json"),
        ("orchestrator", "study status trial --json"),
        ("orchestrator", "study sites --wait 0 --json"),
    ],
)
def test_list_commands_print_json_without_heavy_imports(finished_study_directory, party, arguments):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", CLI_PATH, *arguments.split(), "--home", finished_study_directory / party],
        capture_output=True,
        text=True,
        check=True,
    )
    assert json.loads(process.stdout)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"torch", "syft", "tenseal", "pandas", "sklearn"}
