"""What `record.py` and the tests share: the parties, the compared commands, and serving sites."""

import json
import re
import subprocess
from contextlib import ExitStack, contextmanager

SITES = ("city-cabs", "north-roads", "harbour-transit")
PARTIES = ("hub", *SITES)

# These change nothing that another one prints, so their values are compared as well as their keys.
READ_ONLY_COMMANDS = (
    "data check city/city-cabs/flow.csv --sensors city/city-cabs/sensors.csv --measure flow",
    "trust --home city-cabs",
    "relay list --dir server",
    "audit verify exports --home watchdog",
    "audit log exports/city-cabs --kind granted --kind revoked --home watchdog",
    "site datasets --home city-cabs",
    "site policy --home city-cabs",
    "site device list --home city-cabs",
    "site requests --all --home city-cabs",
    "site review waiting --home city-cabs",
    "site results --home city-cabs",
    "site sensors --study finished --home city-cabs",
    "site forecast --study finished --as-of latest --home city-cabs",
    "study sites --wait 0 --home hub",
    "study list --home hub",
    "study status finished --wait 0 --home hub",
    "study status interrupted --wait 0 --home hub",
)
ADD_DEVICE_COMMAND = "site device add unit-9 --dataset flow --sensor new@51.5,-0.1 --home north-roads"
TUNE_COMMAND = "study tune tuned --home hub"


class Cli:
    """A `carpool` executable, run in the directory that holds the homes."""

    def __init__(self, executable, directory):
        self.executable, self.directory = executable, directory

    def start(self, command):
        return subprocess.Popen(
            [self.executable, *command.split()],
            cwd=self.directory,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, command):
        """Return the command's standard output. Fail unless it exits with status 0."""
        with self.start(command) as process:
            output, errors = process.communicate(timeout=600)
        assert process.returncode == 0, f"{command}\n{output}{errors}"
        return output

    def run_json(self, command):
        """Return the `--json` output, with the directory's path replaced by a placeholder."""
        return json.loads(self.run(f"{command} --json").replace(str(self.directory), "DIRECTORY"))

    def list_options(self, command=""):
        """Return the options that `--help` shows for `command` and each of its subcommands."""
        text, _, subcommands = self.run(f"{command} --help").partition("─ Commands ─")
        options = {command: sorted(re.findall(r"^│ [* ]{0,3}(--[a-z-]+)", text, re.MULTILINE))}
        for name in re.findall(r"^│ ([a-z-]+)", subcommands, re.MULTILINE):
            options |= self.list_options(f"{command} {name}".strip())
        return options

    def join_relay(self):
        (self.directory / "relay").mkdir(exist_ok=True)
        for party in PARTIES:
            self.run(f"join relay --home {party}")

    @contextmanager
    def serve_sites(self):
        with ExitStack() as stack:
            servers = [stack.enter_context(self.start(f"site serve --home {site}")) for site in SITES]
            for server in servers:
                stack.callback(server.terminate)
            for server in servers:
                assert "is serving" in server.stderr.readline()
            yield

    def submit_study(self, name):
        self.run(f"study submit {name} --wait 60 --home hub")

    def approve_study(self, name):
        for site in SITES:
            self.run(f"site approve {name} --home {site}")
