"""Discovery of the logs under a path: in homes, in exports (zipped or not), or as single files."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from carpool_auditor.checks.findings import CheckFailedError
from carpool_auditor.log.parser import parse_entry
from carpool_auditor.log.zip_export import extract_exports, is_zip_file
from carpool_core.common.atomic_io import read_file
from carpool_core.errors import CarpoolError
from carpool_core.identity.blob_store import BLOB_DIRECTORY
from carpool_core.identity.log_format import MAX_LINE_BYTES
from carpool_core.identity.party_certificate import PartyCertificate

LOG_FILE, EXPORT_FILE = "audit.jsonl", "export.json"
MAX_MANIFEST_BYTES = 10_000
_PATH_REMEDY = "Name a home, an export, or a directory that holds several"
_UNTRUSTED_DIRECTORIES = {"syft", "studies", "mocks", BLOB_DIRECTORY}  # other parties supply their content


@dataclass(frozen=True)
class LogSource:
    """The location of one log, which may no longer exist."""

    log_path: Path
    archive_path: Path | None = None  # of a log that was extracted: the archive's path, then the member's

    @classmethod
    def from_label(cls, label: str) -> LogSource:
        """Return the source whose `label` this is."""
        path = Path(label)
        if archive := next(filter(is_zip_file, path.parents), None):
            return cls(extract_exports(archive) / path.relative_to(archive), path)
        return cls(path)

    @property
    def label(self) -> str:
        """The path to show for the log."""
        return str(self.archive_path or self.log_path)

    @property
    def directory(self) -> Path:
        """The directory that holds the log."""
        return self.log_path.parent

    @property
    def is_home(self) -> bool:
        """Whether the directory holds private keys."""
        return (self.directory / "keys.json").exists()

    @property
    def is_export(self) -> bool:
        """Whether the directory holds an export manifest and is not a home."""
        return (self.directory / EXPORT_FILE).exists() and not self.is_home

    def read_owner(self) -> PartyCertificate | None:
        """Return the card in the first entry, or None if unreadable. The entry's signature is unchecked."""
        if not self.log_path.is_file():
            return None
        try:
            with self.log_path.open("rb") as file:
                return parse_entry(file.readline(MAX_LINE_BYTES).removesuffix(b"\n")).parse_first_card()
        except CheckFailedError:
            return None


def find_sources(path: Path) -> list[LogSource]:
    """Return the logs under `path`, sorted by path; raise CarpoolError if there are none.

    A home or an export is included even if its log file is missing.
    """
    if path.is_file() and not is_zip_file(path):
        return [LogSource(path)]
    if not path.exists():
        raise CarpoolError(f"There is no {path}", _PATH_REMEDY)
    sources, archives = _walk_directory(path) if path.is_dir() else ([], [path])
    unpacked_manifests = set(map(_read_manifest, sources)) - {None}
    for archive in archives:
        for source in _walk_directory(root := extract_exports(archive))[0]:
            if _read_manifest(source) not in unpacked_manifests:  # else the auditor unpacked it beside the archive
                sources.append(LogSource(source.log_path, archive / source.log_path.relative_to(root)))
    if not sources:
        raise CarpoolError(f"There is no audit log under {path}", _PATH_REMEDY)
    return sorted(sources, key=lambda source: Path(source.label))


def _walk_directory(path: Path) -> tuple[list[LogSource], list[Path]]:
    """Return the logs under `path`, and the zip archives that are in no party's directory."""
    sources: dict[Path, LogSource] = {}
    archives: list[Path] = []
    for directory, subdirectories, files in path.walk(on_error=_raise_walk_error) if path.is_dir() else ():
        # walk() lists symlinks as files. Follow one only if it points directly to a party's directory.
        for candidate in (directory, *(directory / name for name in files if (directory / name).is_symlink())):
            if _is_party_directory(candidate):
                sources.setdefault(candidate.resolve(), LogSource(candidate / LOG_FILE))
        skipped = _UNTRUSTED_DIRECTORIES if directory.resolve() in sources else ()
        subdirectories[:] = [name for name in subdirectories if name not in skipped and not name.startswith(".draft-")]
        if not skipped:
            archives += filter(is_zip_file, (directory / name for name in files if not name.startswith("._")))
    return list(sources.values()), archives


def _read_manifest(source: LogSource) -> bytes | None:
    with suppress(CarpoolError):
        if (path := source.directory / EXPORT_FILE).is_file():
            return read_file(path, MAX_MANIFEST_BYTES)
    return None


def _is_party_directory(directory: Path) -> bool:
    def has_files(*names: str) -> bool:
        return all((directory / name).exists(follow_symlinks=False) for name in names)

    return has_files(LOG_FILE) or has_files("card.json", "keys.json") or has_files(EXPORT_FILE, BLOB_DIRECTORY)


def _raise_walk_error(error: OSError) -> None:
    raise CarpoolError(f"Cannot look in {error.filename}: {error.strerror}", "Check its permissions")
