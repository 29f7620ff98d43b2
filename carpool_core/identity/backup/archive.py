"""The backup file: a zip of two age files, which the standard `age` tool also opens.

`home.tar.age` is the snapshot, encrypted to a random key. `key.age` is that key, encrypted with the passphrase.
pyrage streams only to a key, and a home need not fit in memory.
"""

import tarfile
import tempfile
import unicodedata
import zipfile
from pathlib import Path
from typing import IO

import pyrage

from carpool_core.common.atomic_io import fsync_directory, fsync_file
from carpool_core.errors import CarpoolError
from carpool_core.identity.audit_events import BackupCreated
from carpool_core.identity.backup.snapshot import extract_snapshot, write_snapshot
from carpool_core.identity.home import PartyHome

_KEY_MEMBER, _SNAPSHOT_MEMBER = "key.age", "home.tar.age"
_FORMAT_COMMENT = b"carpool backup 1"
_MAX_KEY_BYTES = 4096


def write_backup(home: PartyHome, path: Path, passphrase: str) -> None:
    """Log a backup, and write it to the new file `path`. The home may be in use.

    Raise CarpoolError if `path` exists or is inside the home, or `passphrase` is empty.
    """
    check_backup_path(home, path)
    if not passphrase:
        raise CarpoolError("The passphrase is empty", "Choose a long one, and keep it apart from the backup")
    key = pyrage.x25519.Identity.generate()
    encrypted_key = pyrage.passphrase.encrypt(f"{key}\n".encode(), _normalize_passphrase(passphrase))
    with (
        tempfile.NamedTemporaryFile(dir=path.parent, prefix=".draft-") as output,
        tempfile.TemporaryFile(dir=home.root) as snapshot,
    ):
        with home.lock_decisions():  # a serving site waits for this copy, but not for the encryption
            home.log.append(BackupCreated())
            write_snapshot(home.root, snapshot)
        snapshot.seek(0)
        with zipfile.ZipFile(output, "w") as archive:
            archive.comment = _FORMAT_COMMENT
            archive.writestr(_KEY_MEMBER, encrypted_key)
            with archive.open(_SNAPSHOT_MEMBER, "w", force_zip64=True) as member:
                try:
                    pyrage.encrypt_io(snapshot, member, [key.to_public()])
                except pyrage.EncryptError as error:
                    raise CarpoolError(f"Cannot write {path} ({error})", "Check the free space") from None
        output.flush()
        fsync_file(output.fileno())
        Path(output.name).rename(path)
    fsync_directory(path.parent)


def check_backup_path(home: PartyHome, path: Path) -> None:
    """Raise CarpoolError unless `path` is a new file, in an existing directory outside `home`."""
    if path.exists(follow_symlinks=False):
        raise CarpoolError(f"{path} is already there", "Name a new file; nothing was changed")
    if not path.parent.is_dir():
        raise CarpoolError(f"There is no directory {path.parent}", "Make it, or name another file")
    if path.resolve().is_relative_to(home.root.resolve()):
        raise CarpoolError(f"{path} is inside the home, and would be lost with it", "Name a file on another disk")


def read_backup(path: Path, passphrase: str, directory: Path) -> None:
    """Authenticate the whole backup at `path`, then extract it into the empty `directory`.

    Raise CarpoolError if `passphrase` is wrong, or the file is not an intact backup.
    """
    with tempfile.TemporaryFile(dir=directory) as snapshot, path.open("rb") as file:
        try:
            _decrypt_snapshot(file, passphrase, snapshot)
            snapshot.seek(0)
            extract_snapshot(snapshot, directory)
        except (zipfile.BadZipFile, tarfile.TarError, pyrage.DecryptError, pyrage.IdentityError) as error:
            raise CarpoolError(f"{path} is not a backup, or is damaged ({error})", "Use another backup") from None
        except OSError as error:  # pyrage raises this for altered content too
            remedy = "If the disk has room for twice its size, the file is damaged: use another backup"
            raise CarpoolError(f"{path} cannot be unpacked ({error})", remedy) from None


def _decrypt_snapshot(file: IO[bytes], passphrase: str, output: IO[bytes]) -> None:
    try:
        with zipfile.ZipFile(file) as archive:
            if archive.comment != _FORMAT_COMMENT and archive.comment.startswith(_FORMAT_COMMENT[:-1]):
                raise CarpoolError(f"{file.name} was written by a later carpool", "Upgrade carpool")
            with archive.open(_KEY_MEMBER) as member:
                key = _decrypt_key(member.read(_MAX_KEY_BYTES), passphrase)
            with archive.open(_SNAPSHOT_MEMBER) as member:
                pyrage.decrypt_io(member, output, [pyrage.x25519.Identity.from_str(key.decode().strip())])
    except (KeyError, ValueError, EOFError, RuntimeError) as error:  # zipfile's, for a damaged directory
        raise zipfile.BadZipFile(f"it lacks a valid {_KEY_MEMBER} or {_SNAPSHOT_MEMBER}") from error


def _decrypt_key(encrypted_key: bytes, passphrase: str) -> bytes:
    try:
        return bytes(pyrage.passphrase.decrypt(encrypted_key, _normalize_passphrase(passphrase)))
    except pyrage.DecryptError as error:
        cause = f"The passphrase does not open this backup ({error})"
        raise CarpoolError(cause, "Give the one that `carpool backup` was given; nothing was changed") from None


def _normalize_passphrase(passphrase: str) -> str:
    """Return NFC text, since systems type accented letters differently."""
    return unicodedata.normalize("NFC", passphrase)
