"""Administration of a NATS relay's directory: creation, admission of parties and certificate renewal."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

import psutil
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from carpool_core.common.atomic_io import has_content, lock_file, read_file, write_atomic
from carpool_core.errors import CarpoolError
from carpool_core.identity.party_certificate import PartyCertificate
from carpool_core.transport.nats.admin import certificates
from carpool_core.transport.nats.admin.certificates import CertificateAndKey
from carpool_core.transport.nats.admin.server_config import RelayAccount, RelayServerConfig, ServerNode, render_config
from carpool_core.transport.relay_address import NatsAddress

_RELOAD_INTERVAL_SECONDS = 0.5  # signals sent closer together may be coalesced


class RelayServerDirectory:
    """A relay's configuration, certificates and join file.

    Methods that change them reload the running servers and return how many were signaled.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.join_file = self.path / "join.json"
        self._config_path = self.path / "relay.json"

    @property
    def config(self) -> RelayServerConfig:
        """The stored settings, read on every access. Raises CarpoolError if there are none."""
        self._require_config()
        return RelayServerConfig.load(self._config_path)

    @property
    def config_files(self) -> list[Path]:
        """Path of each node's nats-server configuration."""
        return [self.path / f"{name}.conf" for name in self.config.get_node_names()]

    @property
    def certificate_expires_at(self) -> datetime:
        """When the server's certificate or its authority expires, whichever is first."""
        return min(certificates.read_expiry(read_file(self.path / name)) for name in ("server.crt", "authority.crt"))

    @property
    def is_config_current(self) -> bool:
        """False if the configurations are from another release or path. Any change rewrites them."""
        config = self.config
        return all(
            has_content(self.path / f"{name}.conf", render_config(config, name, self.path))
            for name in config.get_node_names()
        )

    def create(self, nodes: Sequence[ServerNode]) -> None:
        """Write certificates, the join file and configurations. Raise CarpoolError unless `path` is empty."""
        with self._lock_directory(create=True):
            if any(self.path.iterdir()):
                raise CarpoolError(f"{self.path} is not empty", "Name a new directory for the relay")
            authority = certificates.create_authority()
            self._write_credential("authority", authority)
            servers = tuple(f"{node.host}:{node.port}" for node in nodes)
            NatsAddress(servers=servers, authority=authority.certificate.decode()).save(self.join_file)
            self.join_file.chmod(0o644)
            placeholder_key = Ed25519PrivateKey.generate().public_key().public_bytes_raw()
            config = RelayServerConfig(nodes=tuple(nodes), placeholder_key=placeholder_key)
            self._issue_certificate(config)
            self._apply_config(config)

    def admit_parties(self, cards: Sequence[PartyCertificate]) -> int:
        """Add an account per card, or replace the login of a party that is admitted.

        Raise CarpoolError if another party has the same name or login key, or a later card is admitted.
        """
        with self._lock_directory():
            config = self.config
            members = {member.id: member for member in config.members}
            for card in cards:
                for existing in members.values():
                    if existing.id != card.id and (existing.name == card.name or existing.relay_key == card.relay_key):
                        raise CarpoolError(
                            f"The card of {card.name} has the name or login key of another admitted party",
                            f"If it replaces that party, first run `carpool relay remove {existing.name}`",
                        )
                members[card.id] = _build_account(card, members.get(card.id))
            removed = tuple(party for party in config.removed if party not in members)
            return self._apply_config(config.replace(members=tuple(members.values()), removed=removed))

    def remove_party(self, name: str) -> int:
        """Disconnect party `name` and make it unreachable. Raise CarpoolError if there is none."""
        with self._lock_directory():
            config = self.config
            remaining = tuple(member for member in config.members if member.name != name)
            if remaining == config.members:
                names = ", ".join(member.name for member in remaining) or "nobody"
                raise CarpoolError(f"No party called {name} is admitted", f"The relay admits {names}")
            removed = (*config.removed, *(member.id for member in config.members if member.name == name))
            return self._apply_config(config.replace(members=remaining, removed=removed))

    def renew_certificate(self) -> int:
        """Issue a new server certificate from the same authority, so join files stay valid."""
        with self._lock_directory():
            self._issue_certificate(self.config)
            return self._apply_config(self.config)

    def _require_config(self) -> None:
        if not self._config_path.exists():
            raise CarpoolError(
                f"There is no relay in {self.path} that this user may read",
                "Name its directory with --dir, or make one with `carpool relay init`",
            )

    def _issue_certificate(self, config: RelayServerConfig) -> None:
        authority = CertificateAndKey(read_file(self.path / "authority.crt"), read_file(self.path / "authority.key"))
        hosts, expires_at = [node.host for node in config.nodes], datetime.now(UTC) + certificates.SERVER_LIFETIME
        self._write_credential("server", certificates.issue_certificate(authority, hosts, expires_at))

    def _write_credential(self, name: str, credential: CertificateAndKey) -> None:
        write_atomic(self.path / f"{name}.key", credential.key)
        write_atomic(self.path / f"{name}.crt", credential.certificate)

    def _apply_config(self, config: RelayServerConfig) -> int:
        config.replace(version=2).save(self._config_path)
        for name in config.get_node_names():
            write_atomic(self.path / f"{name}.conf", render_config(config, name, self.path))
        self._restore_ownership()
        if not sum(self._reload_server(name) for name in config.get_node_names()):
            return 0
        # nats-server 2.9 activates a new account's imports only on the second reload.
        time.sleep(_RELOAD_INTERVAL_SECONDS)
        return sum(self._reload_server(name) for name in config.get_node_names())

    def _restore_ownership(self) -> None:
        """As root, give the files to the directory's owner, so that the server's user can read them."""
        if os.geteuid() == 0:
            directory_stat = self.path.stat()
            for file in self.path.iterdir():
                if file.suffix in (".conf", ".crt", ".key", ".json"):
                    os.chown(file, directory_stat.st_uid, directory_stat.st_gid, follow_symlinks=False)

    def _find_server(self, name: str) -> psutil.Process | None:
        with contextlib.suppress(FileNotFoundError, ValueError, psutil.NoSuchProcess):
            server = psutil.Process(int((self.path / f"{name}.pid").read_text()))
            # A killed server leaves its pid file, and another process may have reused the pid.
            if "nats-server" in server.name() and any(arg.endswith(f"{name}.conf") for arg in server.cmdline()):
                return server
        return None

    def _reload_server(self, name: str) -> bool:
        """Send SIGHUP to node `name`, and return whether it is running."""
        try:
            if (server := self._find_server(name)) is None:
                return False
            server.send_signal(signal.SIGHUP)
        except psutil.NoSuchProcess:
            return False
        except psutil.AccessDenied:
            raise CarpoolError(
                "The change is saved, but the running server belongs to another user and was not reloaded",
                "Run the command again as that user",
            ) from None
        return True

    @contextlib.contextmanager
    def _lock_directory(self, *, create: bool = False) -> Iterator[None]:
        try:
            if create:
                self.path.mkdir(parents=True, exist_ok=True)
            else:
                self._require_config()
            with lock_file(self.path, os.O_RDONLY | os.O_DIRECTORY):
                yield
        except OSError as error:
            cause = f"Cannot write to {self.path}: {error.strerror}"
            raise CarpoolError(cause, "Check the path and its permissions") from None


def _build_account(card: PartyCertificate, admitted: RelayAccount | None) -> RelayAccount:
    # An earlier card would bring back a stolen login key.
    if admitted and card.generation <= admitted.generation and card.relay_key != admitted.relay_key:
        raise CarpoolError(
            f"This card of {card.name} ({card.fingerprint}) is not later than the admitted one",
            f"Ask for the current card. If this is it, first run `carpool relay remove {admitted.name}`",
        )
    if admitted and card.generation < admitted.generation:
        return admitted
    return RelayAccount(
        id=card.id, name=card.name, relay_key=card.relay_key, generation=card.generation, fingerprint=card.fingerprint
    )
