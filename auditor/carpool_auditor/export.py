"""Export of a party's log and blobs for an auditor."""

import shutil
import tempfile
from dataclasses import asdict
from operator import not_
from pathlib import Path
from typing import Literal

from pydantic import Field

from carpool_auditor.log.blob_reader import BlobReader
from carpool_auditor.log.discovery import EXPORT_FILE, LOG_FILE
from carpool_auditor.log.parser import HEADER_PATTERN, find_log_end, iter_lines, parse_entry
from carpool_core.common.serialization import FrozenModel, Key, PartyId, Signature
from carpool_core.errors import CarpoolError
from carpool_core.identity.audit_events import LogExported
from carpool_core.identity.blob_store import BLOB_DIRECTORY
from carpool_core.identity.home import PartyHome
from carpool_core.identity.log_format import SignedLogHead


class ExportManifest(FrozenModel):
    """`export.json`: the signed head of the `exported` entry with which the copy ends."""

    version: Literal[1] = 1
    party: PartyId
    index: int
    hash: Key
    signature: Signature
    branch: int = Field(default=0, exclude_if=not_)

    @property
    def head(self) -> SignedLogHead:
        """The signed head that the fields describe."""
        return SignedLogHead(self.party, self.index, self.hash, self.signature, self.branch)


def export_log(home: PartyHome, output_path: Path) -> int:
    """Write the export to a new directory, or to a zip archive if `output_path` ends in .zip.

    Append an `exported` entry to the log and return the number of entries exported. Raise CarpoolError if
    `output_path` exists, unless it is an empty directory.
    """
    is_zip = output_path.suffix == ".zip"
    if output_path.exists() and (is_zip or not output_path.is_dir() or any(output_path.iterdir())):
        raise CarpoolError(f"{output_path} is already there", "Name a new path with --out; nothing was changed")
    output_path = output_path.resolve()
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output_path.parent, prefix=".draft-") as temp_directory:
        temp_path = Path(temp_directory) / (output_path.stem if is_zip else output_path.name)
        (temp_path / BLOB_DIRECTORY).mkdir(parents=True)
        manifest = _copy_log(home, temp_path / LOG_FILE)
        manifest.save(temp_path / EXPORT_FILE)
        for digest in BlobReader(home.root).list_digests():
            shutil.copyfile(home.root / BLOB_DIRECTORY / digest, temp_path / BLOB_DIRECTORY / digest)
        if is_zip:
            temp_path = Path(shutil.make_archive(str(temp_path), "zip", temp_directory, temp_path.name))
        temp_path.replace(output_path)
    return manifest.index + 1


def _copy_log(home: PartyHome, output_path: Path) -> ExportManifest:
    """Append an `exported` entry and copy the log through it; this fixes the export's time and index."""
    home.log.get_head()  # raises if the log is missing or belongs to another party
    with home.log.path.open("rb") as log_file, output_path.open("wb") as output_file:
        initial_end, _ = find_log_end(log_file)
        home.log.append(LogExported())
        offset = 0
        for line in iter_lines(log_file, 0, find_log_end(log_file)[0]):
            output_file.write(line + b"\n")
            if (
                offset >= initial_end
                and (header := HEADER_PATTERN.match(line))
                and header[4] == LogExported.kind.encode()
            ):
                entry = parse_entry(line)
                head = SignedLogHead(home.card.id, entry.index, entry.hash, entry.signature, entry.branch)
                return ExportManifest(**asdict(head))
            offset += len(line) + 1
    raise CarpoolError(f"{home.log.path} was replaced during the export", "Find out why, and export again")
