"""Real nats-server processes on loopback, configured as `carpool relay init` would."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

from carpool_core.transport.nats.admin.node_addresses import build_nodes
from carpool_core.transport.nats.admin.server_directory import RelayServerDirectory
from carpool_core.transport.relay_factory import read_address
from tests.support.throttling_proxy import Link, ThrottlingProxy

# Debian installs it in /usr/sbin, which is not on every user's PATH.
NATS_SERVER = shutil.which("nats-server", path=os.environ.get("PATH", "") + os.pathsep + "/usr/sbin")
# Written by scripts/current-nats-server. The relay tests run against it too.
CURRENT_NATS_SERVER = Path(__file__).parents[2] / ".tools" / "nats-server"


def find_free_ports(count):
    """Return `count` distinct loopback ports that are currently unused."""
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


class NatsServers:
    """One server or a cluster of three. Creates the directory unless `relay init` already has.

    Use it as a context manager, which kills the servers on exit; `start` must be called explicitly.
    """

    def __init__(self, path: Path, node_count=1, host="127.0.0.1", executable=NATS_SERVER):
        assert executable, "nats-server is not installed"
        self._executable = executable
        self.directory = RelayServerDirectory(path)
        if not self.directory.join_file.exists():
            ports = find_free_ports(2 * node_count)
            self.directory.create(build_nodes([host] * node_count, ports[:node_count], ports[node_count:], host))
        self.nodes = self.directory.config.nodes
        assert all(node.listen == host for node in self.nodes), "a test's server listens on one address only"
        self.join_file = self.directory.join_file
        self.address = read_address(self.join_file)
        self.processes = {}

    def start(self, *nodes):
        """Start `nodes` (indices 0 to 2), or all stopped nodes, and wait until they accept connections."""
        nodes = nodes or [node for node in range(len(self.nodes)) if node not in self.processes]
        ready_counts = {node: self.read_log(node).count("Server is ready") for node in nodes}
        for node in nodes:
            config = self.directory.config_files[node]
            with config.with_suffix(".log").open("ab") as log:
                self.processes[node] = subprocess.Popen(
                    [self._executable, "-c", config], stdout=log, stderr=log, cwd=config.parent
                )
        for node in nodes:
            self._wait_for_log_line(node, "Server is ready", ready_counts[node])
        return self

    def kill(self, *nodes, signal_number=signal.SIGKILL):
        """Signal `nodes`, or all running nodes, and wait until they exit."""
        for node in nodes or list(self.processes):
            process = self.processes.pop(node)
            process.send_signal(signal_number)
            process.wait()

    def restart(self, *nodes):
        self.kill(*nodes)
        self.start(*nodes)

    @contextlib.contextmanager
    def wait_for_reload(self):
        """Yield the server directory, then wait until the running nodes have loaded the change to it."""
        line = "Reloaded server configuration"
        reload_counts = {node: self.read_log(node).count(line) for node in self.processes}
        yield self.directory
        for node, count in reload_counts.items():
            self._wait_for_log_line(node, line, count + 1)  # each change causes two reloads

    def read_log(self, node=0):
        """Return the output of `node`, including that of earlier starts."""
        path = self.directory.config_files[node].with_suffix(".log")
        return path.read_text(errors="replace") if path.exists() else ""

    def count_stored_bytes(self):
        """Return the total size of the JetStream files of all nodes."""
        return sum(file.stat().st_size for file in self.directory.path.glob("*-store/**/*") if file.is_file())

    def _wait_for_log_line(self, node, line, previous_count):
        deadline = time.monotonic() + 30
        while self.read_log(node).count(line) <= previous_count:
            assert self.processes[node].poll() is None and time.monotonic() < deadline, self.read_log(node)
            time.sleep(0.01)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def run_delay_proxy(address, delay_seconds, bytes_per_second=float("inf")):
    """Serve a `ThrottlingProxy` to `address` that has the same delay and rate in each direction."""
    return ThrottlingProxy(Link(bytes_per_second, delay_seconds), Link(bytes_per_second, delay_seconds)).serve(address)
