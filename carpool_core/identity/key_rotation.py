"""Replacement of a home's keys and card. A write-ahead record makes it atomic with its log entry."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from carpool_core.common.atomic_io import fsync_directory, lock_file
from carpool_core.common.serialization import FrozenModel
from carpool_core.identity.audit_events import KeysRotated
from carpool_core.identity.audit_log import AuditLog
from carpool_core.identity.keys import PrivateKeys
from carpool_core.identity.party_certificate import PartyCertificate
from carpool_core.identity.rollback_detection import require_no_rollback

if TYPE_CHECKING:
    from carpool_core.identity.home import PartyHome

_RECORD_FILE = "rotation.json"


class _PendingRotation(FrozenModel):
    version: Literal[1] = 1
    keys: PrivateKeys
    card: PartyCertificate
    old_signing_key: bytes


def rotate_keys(home: PartyHome, *, is_stolen: bool = False) -> None:
    """Give `home` new keys and a successor card; with `is_stolen`, one that partners must trust by hand.

    Raise HomeLockedError if a process is using the old keys on the relay.
    """
    with home.lock_process(), home.lock_decisions():
        require_no_rollback(home.root)
        home.log.get_head()  # raises if the log is unwritable
        keys = home.keys.generate_successor(is_stolen=is_stolen)
        card = home.card.issue_successor(home.keys, keys, is_stolen=is_stolen)
        _PendingRotation(keys=keys, card=card, old_signing_key=home.card.signing_key).save(home.root / _RECORD_FILE)
        complete_rotation(home.root)
        home.reload_identity()


def complete_rotation(root: Path) -> None:
    """Apply the pending rotation of the home at `root`, if there is one. Safe to repeat after a crash."""
    if not os.access(path := root / _RECORD_FILE, os.F_OK):
        return
    with lock_file(root, os.O_RDONLY | os.O_DIRECTORY):
        if (rotation := _PendingRotation.load_optional(path)) is None:
            return
        event = KeysRotated(card=rotation.card.model_dump(mode="json"))
        AuditLog(root / "audit.jsonl", rotation.keys).append_rotation(event, rotation.old_signing_key)
        rotation.keys.save(root / "keys.json")
        rotation.card.save(root / "card.json")
        path.unlink()
        fsync_directory(root)
