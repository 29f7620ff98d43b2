"""A party's home directory: its identity, trusted certificates, audit log and locks."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Self

from carpool_core.common.atomic_io import fsync_directory, lock_file, require_empty_directory
from carpool_core.errors import CarpoolError
from carpool_core.identity.audit_events import LogCreated
from carpool_core.identity.audit_log import AuditLog
from carpool_core.identity.blob_store import BLOB_DIRECTORY, BlobStore
from carpool_core.identity.key_rotation import complete_rotation
from carpool_core.identity.keys import PrivateKeys
from carpool_core.identity.party_certificate import PartyCertificate, Role
from carpool_core.identity.revocation_journal import RevocationJournal
from carpool_core.identity.trust_store import TrustStore
from carpool_core.identity.wakeup_pipe import WakeupPipe


class HomeLockedError(CarpoolError):
    """Another process holds the home's process lock."""


class PartyHome:
    """An existing home. The constructor raises CarpoolError if `root` is not one or has another `role`."""

    def __init__(self, root: Path, role: Role | None = None) -> None:
        self.root = root.absolute()
        if not (self.root / "card.json").is_file():
            remedy = f"Name yours with --home or CARPOOL_HOME, or make one with `carpool init {role or 'site'} NAME`"
            raise CarpoolError(f"{root} is not a carpool home", remedy)
        complete_rotation(self.root)
        self.card = PartyCertificate.load(self.root / "card.json")
        if role not in (None, self.card.role):
            cause = f"{root} is the home of the {self.card.role} {self.card.name}, and not of any {role}"
            raise CarpoolError(cause, "Name the right home with --home or CARPOOL_HOME")
        self.wakeup_pipe = WakeupPipe(self.root / "doorbell")
        self.blobs = BlobStore(self.root / BLOB_DIRECTORY)
        self.journal = RevocationJournal(self.root, lambda: self.log)
        self.trusted = TrustStore(self)
        self._decision_lock_path = self.root / "decision.lock"

    @classmethod
    def create(cls, root: Path, card: PartyCertificate, keys: PrivateKeys) -> Self:
        """Create a home atomically at `root`, which must be absent or an empty directory."""
        require_empty_directory(root)
        root = root.resolve()
        root.parent.mkdir(parents=True, exist_ok=True)
        root_exists = root.exists()  # not replaced: it may be a mount point or the working directory
        staging = root if root_exists else Path(tempfile.mkdtemp(dir=root.parent, prefix=".draft-"))
        try:
            staging.chmod(0o700)
            keys.save(staging / "keys.json")
            AuditLog(staging / "audit.jsonl", keys).create_log(LogCreated(card=card.model_dump(mode="json")))
            card.save(staging / "card.json")
            if not root_exists:
                staging.replace(root)
        except BaseException:
            for file in staging.iterdir():
                file.unlink()
            if not root_exists:
                staging.rmdir()
            raise
        fsync_directory(root.parent)
        return cls(root)

    @cached_property
    def keys(self) -> PrivateKeys:
        """The private keys, read on first use."""
        return PrivateKeys.load(self.root / "keys.json")

    @cached_property
    def log(self) -> AuditLog:
        """The audit log; first use reads the private keys."""
        return AuditLog(self.root / "audit.jsonl", self.keys)

    def reload_identity(self) -> None:
        """Reread the card, the keys and the log after a key rotation."""
        self.card = PartyCertificate.load(self.root / "card.json")
        for name in ("keys", "log"):
            vars(self).pop(name, None)

    @contextmanager
    def lock_decisions(self) -> Iterator[None]:
        """Hold the cross-process decision lock, so that log order equals the order of effects.

        Any revocation that a crash interrupted is completed first.
        """
        with lock_file(self._decision_lock_path, os.O_WRONLY | os.O_CREAT):
            self.journal.recover()
            yield

    @contextmanager
    def lock_decisions_and_notify(self) -> Iterator[None]:
        """Hold the decision lock, then wake the process that serves this home."""
        with self.lock_decisions():
            yield
        self.wakeup_pipe.notify()

    @contextmanager
    def lock_process(self) -> Iterator[None]:
        """Hold the lock on this home's mailbox and Syft client; raise `HomeLockedError` if it is taken."""
        with (self.root / "home.lock").open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise HomeLockedError(
                    f"Another carpool process is already running in {self.root}", "Use that one, or stop it first"
                ) from None
            yield
