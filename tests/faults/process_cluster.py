"""Four sites, an orchestrator and NATS as real processes that are restarted when they exit."""

import asyncio
import multiprocessing
import subprocess
import time

from carpool_core.study.bundle import compute_sha256
from carpool_core.syft_adapter.enrollment import create_home
from carpool_core.transport.connection import check_relay
from carpool_core.transport.relay_config import join_relay
from tests.faults import party_process
from tests.faults.party_process import run_ip_command
from tests.support.federation import SMALL_MODEL, FederationFixture, edit_policy
from tests.support.nats_servers import NatsServers

RELAY_ADDRESS, SITE_ADDRESS = "10.77.0.1", "10.77.0.2"  # both inside the campaign's own namespaces

process_context = multiprocessing.get_context("forkserver")
process_context.set_forkserver_preload(
    [
        "tests.faults.fault_runner",
        "tests.faults.process_cluster",
        "carpool_core.transport.nats.relay",
        "tenseal.sealapi",
    ]
)


class ProcessCluster:
    """A context manager that runs the relay and the sites in `directory` with the given `topology`."""

    def __init__(self, directory, topology, fork_server_socket):
        self.directory, self.topology, self._fork_server_socket = directory, topology, fork_server_socket
        self.trigger_directory = directory / "triggers"
        self.trigger_directory.mkdir(parents=True)
        self.homes_directory = directory / "parties"
        self.faulty_home = self.homes_directory / "sites/alder"  # gets the small disk or its own network
        self.faulty_home.mkdir(parents=True)
        if topology == "small disk":
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "none", self.faulty_home], check=True)
        if topology == "proxies":
            (self.trigger_directory / "proxies").touch()
        self.federation = FederationFixture.build(self.homes_directory, None)
        self.orchestrator, self.sites = self.federation.orchestrator, self.federation.sites
        self.invalid_senders = {
            "a trusted party": create_home(self.homes_directory / "trusted", "site", "trusted"),
            "an untrusted party": create_home(directory / "untrusted", "site", "untrusted"),
        }
        self.running, self.exit_codes = {}, []
        self.before_restart = lambda home: None

    def __enter__(self):
        if self.topology == "namespaces":
            run_ip_command(f"address replace {RELAY_ADDRESS}/32 dev lo")
        host = RELAY_ADDRESS if self.topology == "namespaces" else "127.0.0.1"
        self.nats = NatsServers(self.directory / "nats", 3 if self.topology == "cluster" else 1, host)
        homes = [self.orchestrator, *self.sites, *self.invalid_senders.values()]
        self.nats.directory.admit_parties([home.card for home in homes])
        self.nats.start()
        for home in homes:
            home.trusted.add_cards([peer.card for peer in homes[:-1]])
            join_relay(home, self.nats.address)
            asyncio.run(check_relay(home))
        for site in self.sites:
            edit_policy(site, "approved = []", f'approved = ["{compute_sha256(SMALL_MODEL.encode())}"]')
            isolated = self.topology == "namespaces" and site.root == self.faulty_home
            self.start(site, party_process.run_site, self._fork_server_socket, isolated)
            if isolated:
                self._create_link(self.running[site][0].pid)
        return self

    def __exit__(self, *_):
        for home in list(self.running):
            self.stop(home)
        self.nats.kill()

    def start(self, home, target, *arguments):
        process = process_context.Process(target=target, args=(home.root, self.trigger_directory, *arguments))
        process.start()
        self.running[home] = process, target, arguments

    def stop(self, home):
        process, *_ = self.running.pop(home)
        process.kill()
        process.join()

    def restart_exited(self):
        """Restart exited parties and a single-node relay, recording their exit codes."""
        for home, (process, target, arguments) in list(self.running.items()):
            if not process.is_alive():
                self.exit_codes.append(process.exitcode)
                (home.root / "filler").unlink(missing_ok=True)
                self.before_restart(home)
                self.start(home, target, *arguments)
        if self.topology != "cluster":
            self.restart_relay()

    def restart_relay(self):
        """Restart exited NATS nodes, recording their exit codes."""
        for node, process in list(self.nats.processes.items()):
            if process.poll() is not None:
                self.exit_codes.append(process.returncode)
                self.nats.restart(node)

    def _create_link(self, pid):
        while not (self.trigger_directory / "unshared").exists():
            time.sleep(0.01)
        run_ip_command(f"link add near type veth peer name far netns {pid}")
        run_ip_command("link set near up")
        run_ip_command(f"route add {SITE_ADDRESS} dev near")
        self._site_ip_command = ["nsenter", "--target", str(pid), "--net", "ip"]
        subprocess.run([*self._site_ip_command, "address", "add", f"{SITE_ADDRESS}/24", "dev", "far"], check=True)
        self.restore_link()
        (self.trigger_directory / "unshared").unlink()

    def restore_link(self):
        """Bring up the isolated site's network interface."""
        subprocess.run([*self._site_ip_command, "link", "set", "far", "up"], check=True)
