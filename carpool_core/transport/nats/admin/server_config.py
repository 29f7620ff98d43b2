"""A relay's stored settings, and the nats-server configuration generated from them."""

import json
import textwrap
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from carpool_core.common.serialization import FrozenModel, Key, Name, PartyId
from carpool_core.transport.nats import subjects
from carpool_core.transport.relay import MAX_PACKET_BYTES
from carpool_core.transport.relay_address import HOST_PATTERN

type Host = Annotated[str, Field(pattern=f"^{HOST_PATTERN}$")]
type Port = Annotated[int, Field(ge=1, le=65_535)]

# Some servers let any account call these for another account, and so purge its streams (CVE-2025-30215).
_ADMIN_SUBJECTS = ("$JS.API.ACCOUNT.>", "$JS.API.SERVER.>", "$JS.API.META.>")


class ServerNode(FrozenModel):
    """Addresses and ports of one nats-server process."""

    host: Host  # the host name or IP address that parties connect to
    listen: Host
    port: Port
    cluster_port: Port


class RelayAccount(FrozenModel):
    """An admitted party and its public login key."""

    id: PartyId
    name: Name
    relay_key: Key
    generation: int = 0  # of its card, as is the fingerprint
    fingerprint: str | None = None

    def get_fingerprint(self) -> str:
        """Return the fingerprint of the admitted card. Until a key is stolen, it is the id in groups of four."""
        return self.fingerprint or "-".join(textwrap.wrap(self.id, 4))


class RelayServerConfig(FrozenModel):
    """Contents of `relay.json` in the server directory."""

    version: Literal[1, 2] = 2  # version 1 has no `removed`, `generation` or `fingerprint`
    nodes: tuple[ServerNode, ...]
    members: tuple[RelayAccount, ...] = ()
    # These keep an account with no user: a running server cannot enable JetStream again for a deleted account.
    removed: tuple[PartyId, ...] = ()
    # With no users configured, NATS would admit anyone. The private half of this key is discarded.
    placeholder_key: Annotated[Key, Field(alias="nobody")]

    def get_node_names(self) -> list[str]:
        """Return the server name of each node, which is also the stem of its file names."""
        return ["server"] if len(self.nodes) == 1 else [f"server-{index + 1}" for index in range(len(self.nodes))]


def render_config(server_config: RelayServerConfig, node_name: str, directory: Path) -> bytes:
    """Return the configuration of `node_name` as JSON, which NATS accepts and which escapes all values."""
    node = server_config.nodes[server_config.get_node_names().index(node_name)]
    tls = {"cert_file": str(directory / "server.crt"), "key_file": str(directory / "server.key"), "timeout": 10}
    config: dict[str, Any] = {
        "server_name": node_name,
        "listen": f"{node.listen}:{node.port}",
        "pid_file": str(directory / f"{node_name}.pid"),
        "tls": tls,
        "authorization": {"timeout": 20},
        "max_payload": 2 * MAX_PACKET_BYTES,
        "write_deadline": "120s",
        "ping_interval": "30s",
        # max_file_store cannot change on reload, and only has to cover the sum of the party quotas.
        "jetstream": {"store_dir": str(directory / f"{node_name}-store"), "max_file_store": 2**50},
        "accounts": _build_accounts(server_config),
    }
    if len(server_config.nodes) > 1:
        config["cluster"] = {
            "name": "carpool",
            "listen": f"{node.listen}:{node.cluster_port}",
            "routes": [f"nats://{peer.host}:{peer.cluster_port}" for peer in server_config.nodes if peer != node],
            "no_advertise": True,
            "tls": tls | {"ca_file": str(directory / "authority.crt")},
        }
    heading = "# Written by `carpool relay`, which replaces it whenever a party is added.\n"
    return (heading + json.dumps(config, indent=1, ensure_ascii=False) + "\n").encode()


def _build_accounts(server_config: RelayServerConfig) -> dict[str, Any]:
    """Return the NATS accounts: one per party, a gateway (`porch`) and a router (`hall`).

    Each party imports the gateway, which forwards to the router, which imports every party's subjects. The
    configuration is thus linear in the party count. Without the gateway, NATS would see an import cycle.
    """
    router_imports: list[dict[str, Any]] = []
    router = {
        "users": [_build_user(server_config.placeholder_key)],
        "exports": [{"service": "hall.>", "accounts": ["porch"]}],
        "imports": router_imports,
    }
    gateway = {"exports": [{"service": "porch.>"}], "imports": [_build_import("porch.>", "hall", "hall.>")]}
    accounts: dict[str, Any] = {"hall": router, "porch": gateway}
    quota_bytes = subjects.MAX_PARTY_BYTES * len(server_config.nodes)
    limits = {"max_file": quota_bytes, "max_mem": 0, "max_streams": 2, "max_consumers": 2}
    accounts |= {f"party-{party}": {"users": [], "jetstream": limits} for party in server_config.removed}
    for member in server_config.members:
        account = f"party-{member.id}"
        public_subjects = {
            f"{subjects.MAIL_STREAM}.*": subjects.get_mail_subject(member.id, "*"),
            subjects.TRANSIENT_SUBJECT: subjects.get_transient_subject(member.id),
            subjects.GET_OBJECT_SUBJECT: subjects.get_object_subject(member.id),
            subjects.DIRECT_GET_OBJECT_SUBJECT: subjects.get_object_subject(member.id, raw=True),
        }
        router_imports += [_build_import(f"hall.{public}", account, own) for own, public in public_subjects.items()]
        accounts[account] = {
            "users": [_build_user(member.relay_key)],
            "jetstream": limits,
            "exports": [{"service": subject, "accounts": ["hall"]} for subject in public_subjects],
            "imports": [_build_import(f"{subjects.OUTBOUND_PREFIX}.>", "porch", "porch.>")],
        }
    return accounts


def _build_user(relay_key: bytes) -> dict[str, Any]:
    return {"nkey": subjects.encode_user_nkey(relay_key), "permissions": {"publish": {"deny": _ADMIN_SUBJECTS}}}


def _build_import(local_subject: str, account: str, remote_subject: str) -> dict[str, Any]:
    return {"service": {"account": account, "subject": remote_subject}, "to": local_subject}
