"""Decompression of gzip files and zip members, within the size limits."""

import gzip
import io
import zipfile
import zlib

from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers import limits
from carpool_core.timeseries.importers.notes import quote_text

GZIP_SIGNATURE, ZIP_SIGNATURE = b"\x1f\x8b", b"PK\x03\x04"
# RuntimeError is raised for an encrypted member.
_ZIP_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError


def decompress_gzip(name: str, compressed: bytes, max_size: int) -> bytes:
    """Return the content of a gzip file. Raise CarpoolError if it is corrupt or exceeds `max_size` bytes."""
    try:
        # Measure by decompressing and discarding: the size in the gzip trailer is untrusted.
        with gzip.open(io.BytesIO(compressed)) as file:
            limits.check_decompressed_size(name, file.seek(max_size + 1), max_size)
            file.seek(0)
            data = file.read()
    except OSError, EOFError, zlib.error:
        raise CarpoolError(f"{name} is a damaged or unfinished gzip file", "Download or copy it again") from None
    if data.startswith((b"PAR1", ZIP_SIGNATURE, GZIP_SIGNATURE)):
        raise CarpoolError(f"{name} is a packed file inside another", "Unpack it once with gunzip")
    return data


def open_zip(name: str, data: bytes, max_size: int) -> zipfile.ZipFile:
    """Open `data` in memory. Raise CarpoolError if it is corrupt or its members exceed `max_size` bytes in all."""
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
    except _ZIP_ERRORS as error:
        raise _build_zip_error(name, error) from None
    limits.check_file_count(name, len(archive.infolist()))
    limits.check_decompressed_size(name, sum(member.file_size for member in archive.infolist()), max_size)
    return archive


def read_zip_member(name: str, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """Return the content of `member`, decompressing no more than its declared size."""
    # zipfile bounds the output of no other decompressor.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise CarpoolError(f"{name} is compressed by a method other than Deflate", "Extract the archive first")
    try:
        with archive.open(member) as file:
            return file.read(member.file_size + 1)
    except _ZIP_ERRORS as error:
        raise _build_zip_error(name, error) from None


def _build_zip_error(name: str, error: Exception) -> CarpoolError:
    detail = "it has a password" if "password" in str(error) else quote_text(str(error))
    return CarpoolError(
        f"{name} cannot be read as a workbook or a zip archive ({detail})",
        "Download it again, or save it with no password",
    )
