"""Runs the commands of docs/walkthrough.md verbatim, in separate processes for each party."""

import json
import os
import re
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

from tests.support.commands import CLI_PATH, build_environment, run_cli, run_cli_expecting_error, wait_until

WALKTHROUGH_PATH = Path(__file__).parents[3] / "docs/walkthrough.md"
SITE_NAMES = ["city-cabs", "north-roads", "harbour-transit", "ring-road-authority"]
PARTIES_BY_ROLE = {"operator": ["hub"], "auditor": ["watchdog"], "each owner": SITE_NAMES}


def start_command(command, name, directory):
    search_path = f"{Path(CLI_PATH).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.Popen(
        ["bash", "-c", f"exec {command}"],
        cwd=directory,
        env=build_environment(f"homes/{name}") | {"NAME": name, "PATH": search_path},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_walkthrough_commands_complete_a_study(tmp_path):
    def run_json_command(*arguments, party="hub"):
        return json.loads(run_cli(*arguments, "--json", home=tmp_path / "homes" / party).stdout)

    outputs, servers, owner_commands = {}, [], []
    with ExitStack() as stack:
        for role, block in re.findall(r"```sh\n# (.+?)\n(.*?)```", WALKTHROUGH_PATH.read_text(), re.DOTALL):
            for command in block.splitlines():
                owner_commands += [command] * (role == "each owner")
                processes = [
                    stack.enter_context(start_command(command, name, tmp_path)) for name in PARTIES_BY_ROLE[role]
                ]
                for process in processes:
                    stack.callback(process.kill)
                    if command == "carpool site serve":
                        assert "is serving" in process.stdout.readline()
                        servers.append(process)
                    else:
                        outputs[command] = process.communicate(timeout=600)[0]
                        assert process.returncode == 0, f"{command}\n{outputs[command]}"
                if command == "carpool study sites":
                    wait_until(lambda: all(site["datasets"] for site in run_json_command("study", "sites")))
                if command.startswith("carpool study submit"):
                    wait_until(
                        lambda: all(
                            site["status"] == "waiting"
                            for site in run_json_command("study", "status", "rush-hour")["sites"]
                        )
                    )

        status = run_json_command("study", "status", "rush-hour")
        assert "already running" in run_cli_expecting_error("site", "serve", home=tmp_path / "homes/city-cabs")
        assert "not released by" in run_cli_expecting_error(
            "study", "model", "rush-hour", home=tmp_path / "homes/hub", cwd=tmp_path
        )
        for server, stop_signal in zip(servers, [signal.SIGINT, signal.SIGTERM] * 2, strict=True):
            server.send_signal(stop_signal)
            assert "Traceback" not in server.communicate(timeout=60)[0]
            assert server.returncode == 0

    assert owner_commands.index("carpool site serve") < 6
    assert (status["rounds"], [site["status"] for site in status["sites"]]) == (3, ["finished"] * 4)
    assert status["test"]["federated"]["mae"] < status["test"]["persistence"]["mae"]
    assert len({run_json_command("site", "results", party=name)[0]["kept_state"] for name in SITE_NAMES}) == 1
    assert "The shipped model.py (lstm), unchanged" in outputs["carpool site review rush-hour"]
    assert all(name in outputs["carpool audit verify exports"] for name in [*SITE_NAMES, "hub"])
    assert (tmp_path / "audit.html").stat().st_size and (tmp_path / "rush-hour.html").stat().st_size
