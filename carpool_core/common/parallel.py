"""Chunked work on a thread pool, for libraries that release the GIL: numpy, Arrow and libsodium."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

_CHUNK_SIZE = 2**17  # values; small enough for the CPU cache


def map_parallel[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Map `function` over `items` in order, with one thread per core unless there are fewer than 4."""
    if len(items) < 4:
        return list(map(function, items))
    with ThreadPoolExecutor(os.process_cpu_count()) as executor:
        return list(executor.map(function, items))


def map_chunks[R](function: Callable[[slice], R], row_count: int, width: int = 1) -> list[R]:
    """Map `function` in parallel over slices that cover `row_count` rows of `width` values."""
    step = max(1, _CHUNK_SIZE // max(1, width))
    return map_parallel(function, [slice(start, start + step) for start in range(0, row_count, step)])
