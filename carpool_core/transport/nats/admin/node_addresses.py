"""The addresses of a relay's nodes, from the options of `carpool relay init`."""

import contextlib
import ipaddress
from collections.abc import Sequence

from pydantic import ValidationError

from carpool_core.errors import CarpoolError
from carpool_core.transport.nats.admin.server_config import ServerNode


def build_nodes(
    hosts: Sequence[str], ports: Sequence[int], cluster_ports: Sequence[int], listen: str | None = None
) -> list[ServerNode]:
    """Return one node per host. Raise CarpoolError unless there are 1 or 3 hosts with valid addresses.

    A single port applies to every host, and is incremented for nodes that share a host.
    """
    if len(hosts) not in (1, 3):
        raise CarpoolError(f"A relay has one server or three, not {len(hosts)}", "Give --host once or thrice")
    if not {len(ports), len(cluster_ports)} <= {1, len(hosts)}:
        raise CarpoolError("The ports do not match the hosts", "Give one port, or one for each host")

    def get_port(index: int, port_list: Sequence[int]) -> int:
        return port_list[index] if len(port_list) > 1 else port_list[0] + hosts[:index].count(hosts[index])

    try:
        nodes = [
            ServerNode(
                host=_format_host(host),
                listen=_format_host(listen or _get_listen_address(host)),
                port=get_port(index, ports),
                cluster_port=get_port(index, cluster_ports),
            )
            for index, host in enumerate(hosts)
        ]
    except ValidationError as error:
        raise CarpoolError(
            f"{error.errors()[0]['input']!r} cannot be part of a relay's address",
            "Give a bare host name or IP address, such as relay.example.org, and ports from 1 to 65535",
        ) from None
    if any(node.host in ("0.0.0.0", "[::]") for node in nodes):
        raise CarpoolError("Parties cannot connect to a wildcard address", "Give --host the name that they reach")
    endpoints = {(node.host, port) for node in nodes for port in (node.port, node.cluster_port)}
    if len(nodes) > 1 and len(endpoints) < 2 * len(nodes):
        raise CarpoolError("A port is used twice on one host", "Give other ports")
    return nodes


def _format_host(host: str) -> str:
    with contextlib.suppress(ValueError):
        return f"[{ipaddress.IPv6Address(host)}]"
    return host


def _get_listen_address(host: str) -> str:
    """Return the address to bind: loopback if `host` is loopback, else the wildcard address."""
    with contextlib.suppress(ValueError):
        if ipaddress.ip_address(host.strip("[]")).is_loopback:
            return host
    if host == "localhost":
        return "127.0.0.1"
    return "::" if ":" in host else "0.0.0.0"
