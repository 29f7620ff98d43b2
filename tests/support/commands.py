"""Run the `carpool` command as a subprocess."""

import os
import subprocess
import sys
import time
from pathlib import Path

CLI_PATH = str(Path(sys.executable).with_name("carpool"))


def run_cli(*arguments, home=None, cwd=None, check=True):
    """Return the completed process. With `check`, assert that its exit status is 0."""
    result = subprocess.run(
        [CLI_PATH, *map(str, arguments)],
        env=build_environment(home),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def run_cli_expecting_error(*arguments, **options):
    """Assert that the command fails without a traceback, and return its error line."""
    result = run_cli(*arguments, check=False, **options)
    assert result.returncode != 0, result.stdout
    assert "Traceback" not in result.stderr, result.stderr
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("carpool: "), result.stderr
    return last_line


def wait_until(condition, timeout=120):
    """Block until `condition` holds, as a user would by rerunning a command. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def build_environment(home=None):
    """Return the current environment with CARPOOL_HOME set to `home`, or unset."""
    inherited = {name: value for name, value in os.environ.items() if name != "CARPOOL_HOME"}
    return inherited | ({"CARPOOL_HOME": str(home)} if home else {})
