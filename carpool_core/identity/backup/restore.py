"""Restoring a home, from a backup or in place. Both declare the restore in its log."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from carpool_core.common.atomic_io import fsync_directory, require_empty_directory
from carpool_core.identity.audit_events import LogRestored
from carpool_core.identity.backup.archive import read_backup
from carpool_core.identity.home import PartyHome
from carpool_core.identity.rollback_detection import ROLLBACK_FILE, RollbackRecord


@dataclass(frozen=True)
class RestoreResult:
    """When the restored home was last in use, and what its owner must do next."""

    last_used: datetime
    instructions: list[str]


type RoleRecovery = Callable[[PartyHome], list[str]]  # makes a restored home safe to run; returns instructions


def restore_backup(path: Path, passphrase: str, root: Path, recover_role: RoleRecovery) -> RestoreResult:
    """Restore the backup at `path` to `root`, which must be absent or empty. It is no home until that is complete."""
    require_empty_directory(root)
    is_new = not root.exists()
    root.mkdir(parents=True, exist_ok=True)  # not replaced: it may be a mount point or the working directory
    try:
        with tempfile.TemporaryDirectory(dir=root, prefix=".draft-") as staging_name:
            read_backup(path, passphrase, staging := Path(staging_name))
            result = _declare_restore(PartyHome(staging), recover_role, is_in_place=False)
            root.chmod(0o700)
            for child in sorted(staging.iterdir(), key=lambda child: child.name == "card.json"):
                child.rename(root / child.name)
    finally:
        if is_new and not any(root.iterdir()):
            root.rmdir()
    fsync_directory(root)
    return result


def restore_in_place(home: PartyHome, recover_role: RoleRecovery) -> RestoreResult:
    """Declare that `home` was copied back by hand. Raise HomeLockedError if it is being served."""
    with home.lock_process():
        return _declare_restore(home, recover_role, is_in_place=True)


def _declare_restore(home: PartyHome, recover_role: RoleRecovery, *, is_in_place: bool) -> RestoreResult:
    last_used, record_path = home.log.get_last_time(), home.root / ROLLBACK_FILE
    detected = RollbackRecord.load_optional(record_path)
    record = detected or RollbackRecord(witness="its owner", index=home.log.get_head().index + 1, branch=0)
    record.save(record_path)  # keeps the home off the relay if this is interrupted
    home.log.append_restore(LogRestored(in_place=is_in_place or detected is not None), record.branch)
    instructions = recover_role(home)
    record_path.unlink()
    fsync_directory(home.root)
    return RestoreResult(last_used, instructions)
