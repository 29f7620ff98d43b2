"""Records the statistics that a site uploads only once, because two sums of them could be subtracted."""

import os
from functools import cached_property
from pathlib import Path

from carpool_core.common.atomic_io import fsync_directory, fsync_file, lock_file


class SingleUseRecord:
    """A durable set of tags, one to a line."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @cached_property
    def _tags(self) -> set[str]:
        return set(self._path.read_text(errors="replace").split("\n")) if self._path.exists() else set()

    def __contains__(self, tag: str) -> bool:
        return tag in self._tags

    def add_tag(self, tag: str) -> None:
        """Add `tag`, and return once it is on disk."""
        is_first = not self._tags
        self._tags.add(tag)
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        with lock_file(self._path, flags) as descriptor, open(descriptor, "w", closefd=False) as file:
            file.write(f"\n{tag}")  # the leading line break ends any line that a crash left unfinished
            file.flush()
            fsync_file(descriptor, data_only=True)
        if is_first:
            fsync_directory(self._path.parent)
