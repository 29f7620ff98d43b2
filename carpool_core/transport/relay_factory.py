"""Reading a relay address from a path, and connecting to it."""

from pathlib import Path

from pydantic import ValidationError

from carpool_core.common.serialization import is_newer_version
from carpool_core.errors import CarpoolError
from carpool_core.transport.filesystem.relay import FilesystemRelay
from carpool_core.transport.relay import Relay
from carpool_core.transport.relay_address import FilesystemAddress, NatsAddress, RelayAddress

MAX_JOIN_FILE_BYTES = 16_384


async def connect_relay(address: RelayAddress, party: str, login_seed: bytes, *, wait: bool = False) -> Relay:
    """Connect `party` to the relay at `address`. `login_seed` is its raw Ed25519 relay key.

    A failed connection or login raises CarpoolError; with `wait`, NATS failures are logged and retried.
    """
    if isinstance(address, FilesystemAddress):
        return FilesystemRelay(address.path, party)
    # Imported here so that a filesystem relay never loads nats.
    from carpool_core.transport.nats.connection import ReconnectingConnection
    from carpool_core.transport.nats.relay import NatsRelay

    connection = ReconnectingConnection(address, party, login_seed)
    await connection.open(wait=wait)
    return NatsRelay(connection)


def read_address(path: Path) -> RelayAddress:
    """Return the address of the relay directory or join file at `path`. Raise CarpoolError if invalid."""
    remedy = "Name the join file from the relay's operator, or a directory that exists and all parties share"
    try:
        if (path / "join.json").exists():
            raise CarpoolError(f"{path} is a NATS server's own directory", "Name the file join.json that is in it")
        if path.is_dir():
            return FilesystemAddress(path=path.resolve())
        if not path.is_file():
            raise CarpoolError(f"There is no directory or join file at {path}", remedy)
        with path.open("rb") as file:
            return NatsAddress.model_validate_json(file.read(MAX_JOIN_FILE_BYTES).decode("utf-8-sig"))
    except OSError as error:
        raise CarpoolError(f"{path} cannot be read: {error.strerror}", remedy) from None
    except ValueError as error:
        if isinstance(error, ValidationError) and is_newer_version(error):
            raise CarpoolError(f"{path} is from a newer carpool", "Upgrade carpool") from None
        raise CarpoolError(f"{path} is not a join file, or is damaged", remedy) from None
