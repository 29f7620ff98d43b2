"""Wire format of a worker channel: length prefix, msgpack header, then the raw bytes of each array.

The header is `[kind, settings, {name: [dtype, shape]}]`. A request's kind is a method name, and a response's is
`result` or `error`.
"""

import math
import re
import struct
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

type Settings = dict[str, Any]
type Arrays = dict[str, NDArray[Any]]

LENGTH_PREFIX = struct.Struct("<Q")
OUT_OF_MEMORY_STATUS = 12  # exit status of a worker that has too little memory left to respond

_NUMERIC_DTYPE_PATTERN = re.compile(r"[<>|][biuf][1248]")  # excludes object dtypes
_MAX_DIMENSIONS = 16


def encode_frame(kind: str, settings: Settings, arrays: Arrays) -> list[memoryview]:
    """Return a frame's buffers, without copying contiguous arrays. Raise ValueError if one is not numeric."""
    layouts = {name: (_validate_dtype(array.dtype.str), array.shape) for name, array in arrays.items()}
    header = msgpack.packb((kind, settings, layouts), default=np.generic.item, unicode_errors="backslashreplace")
    return [memoryview(LENGTH_PREFIX.pack(len(header)) + header), *map(to_byte_view, arrays.values())]


def decode_header(header: bytearray, max_bytes: float = math.inf) -> tuple[str, Settings, Arrays]:
    """Return (kind, settings, arrays). The arrays are uninitialized, for the caller to fill in order.

    Raise ValueError or TypeError if `header` is malformed or the arrays exceed `max_bytes`.
    """
    match msgpack.unpackb(header, max_ext_len=0):
        case [str(kind), dict(settings), dict(raw_layouts)]:
            layouts = {name: _parse_layout(name, layout) for name, layout in raw_layouts.items()}
        case _:
            raise ValueError("header must be [kind: str, settings: map, layouts: map]")
    byte_count = sum(math.prod(shape) * dtype.itemsize for shape, dtype in layouts.values())
    if byte_count > max_bytes:
        raise ValueError(f"arrays of {byte_count:,} bytes exceed max_bytes={max_bytes:,}")
    return kind, settings, {name: np.empty(*layout) for name, layout in layouts.items()}


def to_byte_view(array: NDArray[Any]) -> memoryview:
    """Return the bytes of `array` in C order, sharing its memory if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _parse_layout(name: object, layout: object) -> tuple[list[int], np.dtype[Any]]:
    match name, layout:
        case str(), [str(dtype), list(shape)] if len(shape) <= _MAX_DIMENSIONS:
            if all(type(length) is int and length >= 0 for length in shape):
                return shape, np.dtype(_validate_dtype(dtype))
    raise ValueError(f"an array layout must be name: [dtype, shape], with at most {_MAX_DIMENSIONS} dimensions")


def _validate_dtype(dtype: str) -> str:
    if not _NUMERIC_DTYPE_PATTERN.fullmatch(dtype):
        raise ValueError(f"dtype={dtype!r:.20} is not a boolean, integer or floating-point type")
    return dtype
