"""Serialization of Microsoft SEAL objects. SEAL saves and loads only by path, so an unnamed file is used."""

import os
import tempfile
import threading
from compression import zstd
from contextlib import suppress
from typing import Any

_MAX_BYTES = 34_000  # two polynomials of 64-bit words, and headers
_WORD_COUNTS = (2048, 4096)  # one polynomial in a key or a seeded ciphertext, two in a sum
_HEADER_BYTES = 16
_UNCOMPRESSED, _ZSTD = b"\x00", b"\x02"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"  # libzstd also decodes legacy formats, without enforcing their declared size
_HEADER_PREFIX = b"\x5e\xa1\x10\x04"  # SEAL's magic number, the header's size and major version 4
_FIELD_BYTES = {"Ciphertext": 73, "SecretKey": 48}  # by type: the fixed fields before the first nested object
_TMPFS_DIRECTORY = "/dev/shm"  # keeps keys off the disk, and is three times as fast

_thread_state = threading.local()


def serialize(value: Any) -> bytes:
    """Return a SEAL object in SEAL's compressed format."""
    descriptor = _get_scratch_descriptor()
    os.ftruncate(descriptor, 0)
    value.save(_get_descriptor_path(descriptor))
    return os.pread(descriptor, _MAX_BYTES, 0)


def deserialize(target: Any, context: Any, content: bytes) -> None:
    """Load `content` into the SEAL object `target`.

    Raise ValueError if it exceeds _MAX_BYTES decompressed, or has a compressed object inside. SEAL never gets
    compressed input: it decompresses before validating, and can abort the process on a corrupt stream.
    """
    content = _decompress_untrusted(content)
    _check_headers(content, _HEADER_BYTES + _FIELD_BYTES[type(target).__name__])
    descriptor = _get_scratch_descriptor()
    os.ftruncate(descriptor, os.pwrite(descriptor, content, 0))
    target.load(context, _get_descriptor_path(descriptor))


def clear_scratch_file() -> None:
    """Truncate this thread's scratch file. Call it after serializing or deserializing a key."""
    os.ftruncate(_get_scratch_descriptor(), 0)


def decompress(content: bytes) -> bytes:
    """Convert the output of `serialize` to SEAL's uncompressed format."""
    body = zstd.decompress(content[_HEADER_BYTES:])
    return content[:5] + _UNCOMPRESSED + content[6:8] + (_HEADER_BYTES + len(body)).to_bytes(8, "little") + body


def _check_headers(content: bytes, offset: int) -> None:
    """Raise ValueError unless `content` has the known layout, with only uncompressed objects from `offset` on."""
    if not content.startswith(_HEADER_PREFIX):
        raise ValueError("content does not start with a header of SEAL 4")
    word_count = int.from_bytes(content[offset + _HEADER_BYTES :][:8], "little")
    # SEAL allocates the array before reading it, and its memory pool keeps a buffer of each size until exit.
    if word_count not in _WORD_COUNTS:
        raise ValueError(f"the nested array declares {word_count} words, expected one of {_WORD_COUNTS}")
    while offset != len(content):
        header = content[offset : offset + _HEADER_BYTES]
        size = int.from_bytes(header[8:], "little")
        if not header.startswith(_HEADER_PREFIX) or header[5:6] != _UNCOMPRESSED or size < _HEADER_BYTES:
            raise ValueError(f"the nested object at offset {offset} is compressed or has an invalid header")
        offset += size


def _decompress_untrusted(content: bytes) -> bytes:
    """Return `content` uncompressed. Raise ValueError if it is corrupt, or exceeds _MAX_BYTES in either form."""
    if len(content) <= _MAX_BYTES:
        mode, frame = content[5:6], memoryview(content)[_HEADER_BYTES:]
        if mode == _UNCOMPRESSED:
            return content
        if mode == _ZSTD and content.startswith(_ZSTD_MAGIC, _HEADER_BYTES):
            with suppress(zstd.ZstdError):
                size = zstd.get_frame_info(frame).decompressed_size
                if zstd.get_frame_size(frame) == len(frame) and size is not None and size <= _MAX_BYTES:
                    return decompress(content)
    raise ValueError(f"content is not one SEAL object of at most {_MAX_BYTES} bytes decompressed")


def _get_scratch_descriptor() -> int:
    """Return the descriptor of this thread's scratch file, creating a new file after a fork."""
    if getattr(_thread_state, "process", None) != os.getpid():
        directory = _TMPFS_DIRECTORY if os.access(_TMPFS_DIRECTORY, os.W_OK) else None
        _thread_state.file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        _thread_state.process = os.getpid()
    return int(_thread_state.file.fileno())


def _get_descriptor_path(descriptor: int) -> str:
    os.lseek(descriptor, 0, os.SEEK_SET)  # on macOS, opening /dev/fd/N shares this file offset
    return f"/dev/fd/{descriptor}"
