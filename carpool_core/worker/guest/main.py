"""Entry point of a forked worker: applies the sandbox, then serves calls to the executor."""

import faulthandler
import io
import os
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from carpool_core.worker import framing, sandbox
from carpool_core.worker.errors import WorkerError
from carpool_core.worker.framing import Arrays, Settings

_CHANNEL_FD = 3
_BUFFER_BYTES = 2**20  # large enough to send a typical model in one write
_MAX_DETAIL_LENGTH = 8_000
_ALLOCATION_ERROR_PATTERNS = ("MemoryError", "can't allocate memory", "not enough memory", "std::bad_alloc")


def run_worker(create_executor: Callable[[], Any], parent_pid: int, channel_fd: int, output_fd: int) -> NoReturn:
    """Apply the limits in the first frame, create the executor, and serve calls until the process ends."""
    exit_status = 1
    try:
        _isolate_descriptors(channel_fd, output_fd)
        sandbox.set_parent_death_signal(parent_pid)
        stream = io.BufferedRWPair(io.FileIO(_CHANNEL_FD), io.FileIO(_CHANNEL_FD, "w", closefd=False), _BUFFER_BYTES)
        _, limits, _ = _receive_frame(stream)
        sandbox.limit_resources(limits["memory_mb"])
        if limits["confined"]:
            sandbox.confine_process()
        faulthandler.enable()
        executor = create_executor()
        _send_frame(stream, framing.encode_frame("result", {"pid": os.getpid()}, {}))
        while stream.peek(1):  # empty once the host has closed the channel
            _send_frame(stream, _handle_call(executor, *_receive_frame(stream)))
    except MemoryError:
        exit_status = framing.OUT_OF_MEMORY_STATUS
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(exit_status)  # must not return into the fork server's loop


def _isolate_descriptors(channel_fd: int, output_fd: int) -> None:
    os.dup2(output_fd, 1)
    os.dup2(output_fd, 2)
    os.dup2(channel_fd, _CHANNEL_FD)
    os.set_blocking(_CHANNEL_FD, True)
    # Not up to RLIMIT_NOFILE: some Python builds close a range one descriptor at a time.
    os.closerange(_CHANNEL_FD + 1, max(int(entry.name) for entry in Path("/dev/fd").iterdir()) + 1)


def _handle_call(executor: Any, method: str, settings: Settings, arrays: Arrays) -> list[memoryview]:
    try:
        result = getattr(executor, method)(settings, arrays)
    except WorkerError as worker_error:
        return _encode_error(worker_error.code, worker_error.detail)
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # frees the memory that the failed call's locals hold
        detail = traceback.format_exc()
        # torch reports a failed allocation as a plain RuntimeError.
        is_out_of_memory = any(pattern in detail for pattern in _ALLOCATION_ERROR_PATTERNS)
        return _encode_error("memory" if is_out_of_memory else "raised", detail)
    try:
        return framing.encode_frame("result", *result)
    except TypeError, ValueError, AttributeError, OverflowError:
        return _encode_error("shape", traceback.format_exc())


def _encode_error(code: str, detail: str) -> list[memoryview]:
    if len(detail) > _MAX_DETAIL_LENGTH:
        detail = f"{detail[: _MAX_DETAIL_LENGTH // 2]}\n...\n{detail[-_MAX_DETAIL_LENGTH // 2 :]}"
    return framing.encode_frame("error", {"code": code, "detail": detail}, {})


def _receive_frame(stream: io.BufferedIOBase) -> tuple[str, Settings, Arrays]:
    header = bytearray(*framing.LENGTH_PREFIX.unpack(stream.read(framing.LENGTH_PREFIX.size)))
    stream.readinto(header)
    kind, settings, arrays = framing.decode_header(header)
    for array in arrays.values():
        if stream.readinto(framing.to_byte_view(array)) != array.nbytes:
            raise EOFError
    return kind, settings, arrays


def _send_frame(stream: io.BufferedIOBase, buffers: list[memoryview]) -> None:
    stream.writelines(buffers)
    stream.flush()
