"""The `carpool site console` process: login URL, signals and port errors."""

import re
import signal
import socket
import subprocess

import httpx
import pytest

from tests.support.commands import CLI_PATH, build_environment, run_cli_expecting_error


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_console_command_prints_login_url_and_exits_on_signal(finished_site, stop_signal):
    with subprocess.Popen(
        [CLI_PATH, "site", "console"],
        env=build_environment(finished_site.root) | {"COLUMNS": "40"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            login_url = process.stdout.readline()
            assert re.fullmatch(r"http://127\.0\.0\.1:\d+/\w+/\?key=\w+\n", login_url)
            with httpx.Client(trust_env=False, follow_redirects=True, timeout=60) as client:
                assert "Inbox" in client.get(login_url.strip()).text
        finally:
            process.send_signal(stop_signal)
        process.wait(30)
        output = process.stdout.read()
    assert process.returncode == 0
    assert len(output.splitlines()) == 1


def test_port_in_use_is_reported(finished_site):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "Cannot listen" in run_cli_expecting_error(
            "site", "console", "--port", listener.getsockname()[1], home=finished_site.root
        )
