"""Real Syft endpoints, connected by in-process delivery that the test controls."""

import itertools
import time

import msgpack
import syft_crypto_python as crypto

from carpool_core.syft_adapter.keys import derive_private_keys, derive_public_bundle, generate_syft_keys, get_syft_name
from carpool_core.syft_adapter.loader import OrchestratorEndpoint, SiteEndpoint

STUDY = "ab" * 32
OTHER_STUDY = "cd" * 32
JOB_FILES = {"model.py": b"import torch\n", "study.toml": b"rounds = 3\n", "start.sha256": b"00\n"}
MOCK_FILES = {"readings.csv": b"time,sensor,speed\n0,synthetic,50\n", "sensors.csv": b"sensor\nsynthetic\n"}

_party_numbers = itertools.count(1)


class Party:
    """A Syft endpoint with its own id, keys and directory."""

    def __init__(self, endpoint_type, root):
        self.endpoint_type, self.id, self.keys = (endpoint_type, f"{next(_party_numbers):032x}", generate_syft_keys())
        self.name, self.directory, self.peers = get_syft_name(self.id), root / self.id, []
        self.endpoint = endpoint_type(self.directory, self.id, self.keys)

    def set_peers(self, *peers):
        self.peers = peers
        self.endpoint.set_peers({peer.id: derive_public_bundle(peer.keys, peer.id) for peer in peers})

    def restart(self):
        """Recreate the endpoint from its directory, with the same peers."""
        self.endpoint = self.endpoint_type(self.directory, self.id, self.keys)
        self.set_peers(*self.peers)

    def encrypt(self, recipient, content):
        """Encrypt arbitrary `content` for `recipient`, as a party that runs modified code could."""
        encryption_recipient = crypto.EncryptionRecipient(
            recipient.name, derive_private_keys(recipient.keys).to_public_bundle()
        )
        return crypto.encrypt_message(self.name, derive_private_keys(self.keys), [encryption_recipient], content)

    def decrypt(self, sender, value):
        """Return the plaintext of the slot `value` from `sender`."""
        sender_bundle = derive_private_keys(sender.keys).to_public_bundle()
        return crypto.decrypt_message(
            self.name, derive_private_keys(self.keys), sender_bundle, crypto.parse_envelope(value)
        )

    def inject_slot(self, recipient, key, content):
        """Deliver `content` in slot `key` to `recipient`, bypassing this party's endpoint."""
        recipient.endpoint.receive(self.id, build_payload(key, self.encrypt(recipient, content)))
        recipient.endpoint.sync()

    def read_rejection(self, sender):
        """Return the reason for the latest rejected message from `sender`, or None."""
        path = self.directory / "set-aside" / sender.id
        return path.read_bytes().partition(b"\n")[0].decode() if path.exists() else None


def build_payload(key, value):
    """Return a payload with one slot, whose sequence number is the current time."""
    return msgpack.packb((1, [], [(key, time.time_ns(), value)]))


def parse_slots(payload):
    """Return the encrypted slot values in `payload`, by key."""
    return {key: value for key, _, value in msgpack.unpackb(payload)[2]}


class SyftNetworkFixture:
    """Moves payloads between parties. `delivered` records each as (sender, recipient, payload)."""

    def __init__(self, root):
        self.root, self.parties, self.delivered = root, {}, []

    def add_party(self, endpoint_type):
        party = Party(endpoint_type, self.root)
        self.parties[party.id] = party
        return party

    def create_pair(self):
        """Return a new site and orchestrator that have completed peering."""
        site, orchestrator = self.add_party(SiteEndpoint), self.add_party(OrchestratorEndpoint)
        site.set_peers(orchestrator)
        orchestrator.set_peers(site)
        self.exchange_until_idle()
        return site, orchestrator

    def collect_payloads(self, resend=False):
        """Return the outgoing (sender, recipient, payload) tuples of all parties, without delivering them."""
        return [
            (party, self.parties[recipient], payload)
            for party in self.parties.values()
            for recipient, payload in party.endpoint.collect_payloads(resend=resend)
        ]

    def deliver_payloads(self, transfers):
        for sender, recipient, payload in transfers:
            self.delivered.append((sender, recipient, payload))
            recipient.endpoint.receive(sender.id, payload)
            recipient.endpoint.sync()

    def exchange_until_idle(self, resend=False):
        """Collect and deliver payloads until none remain. Fail after six iterations."""
        for _ in range(6):
            if not (transfers := self.collect_payloads(resend)):
                return
            self.deliver_payloads(transfers)
        raise AssertionError("the endpoints still send payloads after 6 iterations")

    def submit_job(self, orchestrator, site, name=STUDY, files=JOB_FILES):
        """Submit a job, deliver it, and return it as `site` received it."""
        orchestrator.endpoint.submit_job(site.id, name, files)
        self.exchange_until_idle()
        (job,) = [job for job in site.endpoint.get_jobs() if (job.submitter, job.name) == (orchestrator.id, name)]
        return job
