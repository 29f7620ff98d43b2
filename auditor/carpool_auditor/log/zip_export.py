"""Bounded extraction of zipped exports into temporary directories, which last until the process exits."""

import atexit
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from functools import cache
from pathlib import Path

from carpool_core.errors import CarpoolError

MAX_COMPRESSION_RATIO = 100  # hashes and signatures keep a log's ratio far lower
_MIN_SIZE_LIMIT_BYTES = 64_000_000
_MEMBER_PATTERN = re.compile(r"(.*/)?(audit\.jsonl|export\.json|kept/[0-9a-f]{64})")
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError, OSError)


def is_zip_file(path: Path) -> bool:
    """Return whether `path` is a file whose name ends in .zip."""
    return path.suffix.lower() == ".zip" and path.is_file()


def extract_exports(path: Path) -> Path:
    """Return a directory with the logs, manifests and blobs of the archive at `path`, and no other member.

    Raise CarpoolError if it is damaged, or would expand more than MAX_COMPRESSION_RATIO times.
    """
    stat_result = path.stat()
    return _extract_once(path.absolute(), stat_result.st_size, stat_result.st_ctime_ns)


@cache
def _extract_once(path: Path, size: int, _ctime_ns: int) -> Path:
    directory = Path(tempfile.mkdtemp(prefix="carpool-export-"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    remedy = "Ask its owner to export the log again"
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if _MEMBER_PATTERN.fullmatch(member.filename)]
            if sum(member.file_size for member in members) > max(MAX_COMPRESSION_RATIO * size, _MIN_SIZE_LIMIT_BYTES):
                raise CarpoolError(f"{path} would expand more than {MAX_COMPRESSION_RATIO} times", remedy)
            if len({member.filename for member in members}) < len(members):
                raise CarpoolError(f"{path} holds two files of one name", remedy)
            archive.extractall(directory, members)  # drops `..` and a leading `/`, and makes no links
    except _ZIP_ERRORS as error:
        raise CarpoolError(f"{path} cannot be unpacked ({error})", remedy) from None
    return directory
