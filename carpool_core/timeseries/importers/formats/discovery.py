"""Expansion of paths, directories, zip archives and in-memory inputs to a list of files."""

import itertools
import stat
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePath
from typing import NamedTuple

import pandas as pd

from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers import limits
from carpool_core.timeseries.importers.formats import archives
from carpool_core.timeseries.importers.formats.unsupported import reject_unsupported_members
from carpool_core.timeseries.importers.inference.keywords import DOCUMENT, has_only_keywords
from carpool_core.timeseries.importers.notes import format_quoted_list

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".dat", ".gz", ".xlsx", ".xlsm", ".xls", ".parquet", ".pq")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".geojson")


class MemoryFile(NamedTuple):
    """A file that is not on disk, such as an upload."""

    name: str
    content: bytes


type ReadInput = Path | MemoryFile | pd.DataFrame


@dataclass(frozen=True)
class InputFile:
    """One file or DataFrame, which `load` reads when it is needed."""

    name: str
    load: Callable[[], bytes | pd.DataFrame]
    # The number of bytes that it may expand to. The members of an archive share the archive's limit.
    max_size: int
    # Whether it was found in a directory or an archive, and not named by the user.
    is_member: bool = False

    @property
    def stem(self) -> str:
        """The file name without its suffix and any ".gz"."""
        path = PurePath(self.name)
        return PurePath(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def expand_inputs(inputs: Sequence[ReadInput], notes: list[str]) -> list[InputFile]:
    """Return each file once, replacing directories and zip archives by their tables. Raise CarpoolError if none."""
    files: list[InputFile] = []
    seen_paths: set[Path] = set()
    for item in inputs:
        if isinstance(item, pd.DataFrame):
            files.append(InputFile("DataFrame", partial(item.copy, deep=False), limits.MAX_FILE_BYTES))
        elif isinstance(item, MemoryFile):
            file = InputFile(item.name, partial(bytes, item.content), limits.get_max_size(len(item.content)))
            files += _expand_archive(file, item.content, notes)
        else:
            is_directory = Path(item).is_dir()
            for path in _list_directory(Path(item), notes) if is_directory else [Path(item)]:
                if path.resolve() not in seen_paths:
                    seen_paths.add(path.resolve())
                    head = _read_path(path, len(archives.ZIP_SIGNATURE))
                    max_size = limits.get_max_size(path.stat().st_size)
                    file = InputFile(str(path), partial(_read_path, path), max_size, is_directory)
                    files += _expand_archive(file, _read_path(path) if head == archives.ZIP_SIGNATURE else b"", notes)
    if not files:
        raise CarpoolError("No file was given", "Name a file or a directory of readings")
    return files


def _expand_archive(file: InputFile, data: bytes, notes: list[str]) -> list[InputFile]:
    """Return the tables in `file` if its content, `data`, is a zip archive other than a workbook; else `file`."""
    if not data.startswith(archives.ZIP_SIGNATURE):
        return [file]
    archive = archives.open_zip(file.name, data, file.max_size)
    if "xl/workbook.xml" in archive.namelist():
        return [file]
    members = [item for item in archive.infolist() if not item.is_dir() and _is_visible(PurePath(item.filename))]
    names = set(_select_tables(file.name, [member.filename for member in members], notes, [_JSON_SUFFIXES]))
    members = sorted((member for member in members if member.filename in names), key=lambda member: member.filename)
    total_size = max(1, sum(member.file_size for member in members))
    files = []
    for member in members:
        name = f"{file.name}/{''.join(filter(str.isprintable, member.filename))}"
        load = partial(archives.read_zip_member, name, archive, member)
        max_size = file.max_size * member.file_size // total_size
        files.append(replace(file, name=name, load=load, max_size=max_size, is_member=True))
    return files


def _list_directory(directory: Path, notes: list[str]) -> list[Path]:
    def raise_read_error(error: OSError) -> None:
        raise _build_read_error(Path(error.filename), error)

    paths = (
        (parent / name).relative_to(directory)
        for parent, _, names in directory.walk(on_error=raise_read_error)
        for name in names
    )
    visible_paths = sorted(itertools.islice(filter(_is_visible, paths), limits.MAX_FILES + 1))
    limits.check_file_count(str(directory), len(visible_paths))
    names = _select_tables(str(directory), list(map(str, visible_paths)), notes, [_JSON_SUFFIXES, (".zip",)])
    return [directory / name for name in names]


def _is_visible(path: PurePath) -> bool:
    return not any(part.startswith((".", "~$", "__MACOSX")) for part in path.parts)


def _select_tables(parent: str, names: list[str], notes: list[str], fallbacks: list[tuple[str, ...]]) -> list[str]:
    """Return the `names` with a table's suffix, or else with the first of `fallbacks` that any has.

    Beside CSV files, a JSON file is metadata and a zip file is their original download.
    """
    candidates = [name for name in names if not has_only_keywords(PurePath(name).stem, DOCUMENT)]
    for suffixes in (_TABLE_SUFFIXES, *fallbacks):
        if tables := [name for name in candidates if name.lower().endswith(suffixes)]:
            if skipped_names := sorted(PurePath(name).name for name in set(names) - set(tables)):
                notes.append(f"Left out files of other types: {format_quoted_list(skipped_names)}")
            return tables
    reject_unsupported_members(parent, names)
    raise CarpoolError(f"{parent} holds no CSV, TSV, Excel, Parquet or JSON file", "Check the path")


def _read_path(path: Path, size: int = -1) -> bytes:
    try:
        stat_result = path.stat()
        if not stat.S_ISREG(stat_result.st_mode):
            raise CarpoolError(f"{path} is not an ordinary file", "Save the data to a file and name that")
        limits.check_decompressed_size(str(path), stat_result.st_size, limits.MAX_FILE_BYTES)
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise _build_read_error(path, error) from None


def _build_read_error(path: Path, error: OSError) -> CarpoolError:
    if isinstance(error, FileNotFoundError):
        return CarpoolError(f"There is no file {path}", "Check the path")
    return CarpoolError(f"{path} cannot be read ({error.strerror})", "Check the path and its permissions")
