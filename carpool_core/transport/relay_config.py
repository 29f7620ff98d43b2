"""A party's stored relay address."""

from pathlib import Path
from typing import Literal

from carpool_core.common.serialization import FrozenModel
from carpool_core.errors import CarpoolError
from carpool_core.identity.audit_events import RelayJoined
from carpool_core.identity.home import PartyHome
from carpool_core.transport.relay_address import FilesystemAddress, RelayAddress


class _RelayConfig(FrozenModel):
    """Contents of `relay.json` in a party's home."""

    version: Literal[1] = 1
    address: RelayAddress
    from_home: Path | None = None  # relay directory relative to the home, so both can move together


def join_relay(home: PartyHome, address: RelayAddress, *, relative_path: Path | None = None) -> None:
    """Log and store `address` as the party's relay.

    `relative_path`, a relay directory relative to the home, takes precedence over `address` when loaded.
    Raise HomeLockedError if another process holds the home's lock.
    """
    # Take the process lock: a running process would keep using the previous relay.
    with home.lock_process(), home.lock_decisions():
        home.log.append(RelayJoined(relay=address.kind))
        _RelayConfig(address=address, from_home=relative_path).save(home.root / "relay.json")


def load_relay_address(home: PartyHome) -> RelayAddress:
    """Return the stored relay address. Raise CarpoolError if the party has not joined a relay."""
    if not (home.root / "relay.json").exists():
        raise CarpoolError(f"{home.card.name} has not joined a relay", "Run `carpool join DIR-OR-FILE`")
    config = _RelayConfig.load(home.root / "relay.json")
    return FilesystemAddress(path=(home.root / config.from_home).resolve()) if config.from_home else config.address
