"""Splitting of a message into chunks, and reassembly of chunks that arrive in any order."""

import hashlib
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from carpool_core.transport.envelope import Chunk
from carpool_core.transport.relay import CHUNK_BYTES

_MAX_PARTIAL_MESSAGES_PER_SENDER = 4


def split_chunks(content: bytes) -> list[bytes]:
    """Split `content` into parts of `CHUNK_BYTES`; the last may be shorter."""
    return [content[start : start + CHUNK_BYTES] for start in range(0, len(content), CHUNK_BYTES)]


def compute_message_id(content: bytes) -> bytes:
    """Return the first 16 bytes of the SHA-256 hash of `content`."""
    return hashlib.sha256(content).digest()[:16]


@dataclass
class _PartialMessage:
    file: IO[bytes]
    received_indices: set[int] = field(default_factory=set)


class ChunkAssembler:
    """Reassembles messages in anonymous temporary files, so memory does not grow with the sender count."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._partial_messages: dict[str, dict[tuple[str, int, bytes, int], _PartialMessage]] = {}

    def add_chunk(self, chunk: Chunk, max_bytes: int) -> bytes | None:
        """Return the message content if `chunk` completes it, else None.

        A sender's oldest partial message is discarded if their count would exceed `_MAX_PARTIAL_MESSAGES_PER_SENDER`.
        Raise ValueError if the chunk's index or size is invalid, the message exceeds `max_bytes`, or its hash
        is not `chunk.message_id`. Raise OSError if the temporary file cannot be written.
        """
        is_last = chunk.index == chunk.count - 1
        if chunk.index >= chunk.count or not (len(chunk.content) == CHUNK_BYTES or is_last):
            raise ValueError(f"chunk index={chunk.index}, count={chunk.count}, size={len(chunk.content)} is invalid")
        if (chunk.count - 1) * CHUNK_BYTES + (len(chunk.content) if is_last else 1) > max_bytes:
            raise ValueError(f"a message of {chunk.count} chunks exceeds max_bytes={max_bytes}")
        if chunk.count == 1:
            return chunk.content
        messages = self._partial_messages.setdefault(chunk.head.party, {})
        key = (chunk.study, chunk.kind, chunk.message_id, chunk.count)
        if key not in messages:
            if len(messages) == _MAX_PARTIAL_MESSAGES_PER_SENDER:
                messages.pop(next(iter(messages))).file.close()
            messages[key] = _PartialMessage(tempfile.TemporaryFile(dir=self._directory))  # noqa: SIM115
        message = messages[key]
        try:
            message.file.seek(chunk.index * CHUNK_BYTES)
            message.file.write(chunk.content)
            message.file.flush()
        except OSError:  # free the disk space of the partial message
            with suppress(OSError):
                messages.pop(key).file.close()
            raise
        message.received_indices.add(chunk.index)
        if len(message.received_indices) < chunk.count:
            return None
        with messages.pop(key).file as file:
            file.seek(0)
            content = file.read()
        if compute_message_id(content) != chunk.message_id:
            raise ValueError(f"the hash of the {chunk.count} chunks does not match message_id")
        return content

    def close(self) -> None:
        """Discard all partial messages."""
        for messages in self._partial_messages.values():
            for message in messages.values():
                message.file.close()
        self._partial_messages.clear()
