"""Bind address of an HTTP server. TLS is required except on loopback."""

import ipaddress
import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from carpool_core.errors import CarpoolError
from carpool_datasite.http_server.tls import TlsCertificate

_BACKLOG = 2048


@dataclass(frozen=True)
class BindAddress:
    """Host, port and certificate. Raises CarpoolError for a non-loopback `host` without `tls`."""

    host: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int  # 0 for any free port
    tls: TlsCertificate | None
    option: str  # the command-line option that gave the address, for error messages

    def __post_init__(self) -> None:
        if self.tls is None and not self.host.is_loopback:
            raise CarpoolError(
                f"Other machines could reach {self.host}, so {self.option} needs TLS there",
                "Add --tls-cert and --tls-key, or give only a port to stay on this machine",
            )

    @classmethod
    def parse(
        cls, address: str, cert_path: Path | None = None, key_path: Path | None = None, *, option: str = "--intake"
    ) -> Self:
        """Parse PORT or ADDRESS:PORT. Without `key_path`, the key is read from `cert_path`."""
        host_text, _, port = address.rpartition(":")
        try:
            host = ipaddress.ip_address("127.0.0.1" if host_text in ("", "localhost") else host_text.strip("[]"))
            if not 0 <= int(port) < 2**16:
                raise ValueError(port)
        except ValueError:
            raise CarpoolError(
                f"The server for {option} cannot listen at {address[:60]!r}",
                "Give a port, or one of this machine's IP addresses and a port, such as 8470 or 0.0.0.0:8470",
            ) from None
        if key_path and not cert_path:
            raise CarpoolError("--tls-key is of no use alone", "Add --tls-cert")
        return cls(host, int(port), TlsCertificate(cert_path, key_path) if cert_path else None, option)

    def listen(self) -> socket.socket:
        """Return a listening socket; raise CarpoolError if the address cannot be bound."""
        family = socket.AF_INET6 if self.host.version == 6 else socket.AF_INET
        try:
            listener = socket.create_server((str(self.host), self.port), family=family, backlog=_BACKLOG)
        except OSError as error:
            raise CarpoolError(
                f"The site cannot listen at {self.format_url(self.port)} ({os.strerror(error.errno or 0)})",
                f"Give {self.option} another port or address",
            ) from None
        # Inherited by connections. Without it, each response body lags its headers by about 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener

    def format_url(self, port: int) -> str:
        """Return the server's base URL, where `port` is the port that was actually bound."""
        host = f"[{self.host}]" if self.host.version == 6 else self.host
        return f"{'https' if self.tls else 'http'}://{host}:{port}"
