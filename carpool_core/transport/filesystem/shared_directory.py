"""File access in a directory that other users can write to. Follows no symlink; reads only regular files."""

import contextlib
import os
import secrets
import stat
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from carpool_core.transport.relay import MAX_PACKET_BYTES


class SharedDirectory:
    """Creates files and subdirectories with the root directory's group and mode, regardless of the umask."""

    def __init__(self, directory: Path, party: str) -> None:
        self._directory, self._party = directory, party
        directory.mkdir(parents=True, exist_ok=True)
        stat_result = directory.stat()
        self._group_id, self._mode = stat_result.st_gid, stat_result.st_mode & 0o777
        with self.open("drafts", party) as temp_fd:
            for name in os.listdir(temp_fd):  # noqa: PTH208
                writer_pid = name.partition("-")[0]
                if writer_pid.isdecimal() and len(writer_pid) < 10 and not psutil.pid_exists(int(writer_pid)):
                    remove_file(temp_fd, name)

    @contextlib.contextmanager
    def open(self, *names: str, create: bool = True) -> Iterator[int]:
        """Yield a descriptor of the subdirectory at path components `names`, creating it if `create`."""
        descriptor = os.open(self._directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for name in names:
                parent_fd, descriptor = descriptor, self._open_subdirectory(descriptor, name, create)
                os.close(parent_fd)
            yield descriptor
        finally:
            os.close(descriptor)

    def write_file(self, directory_fd: int, name: str, content: bytes) -> None:
        """Write file `name` in `directory_fd` atomically."""
        temp_name = f"{os.getpid()}-{secrets.token_hex(8)}"
        with self.open("drafts", self._party) as temp_fd:
            descriptor = os.open(temp_name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=temp_fd)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    self._set_permissions(descriptor, self._mode & 0o666)
                    file.write(content)
                    file.flush()
                    os.utime(descriptor, ns=(time.time_ns(),) * 2)  # the kernel's mtime is too coarse for sorting
                os.rename(temp_name, name, src_dir_fd=temp_fd, dst_dir_fd=directory_fd)
            except BaseException:
                remove_file(temp_fd, temp_name)
                raise

    def _open_subdirectory(self, parent_fd: int, name: str, create: bool) -> int:
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        try:
            return os.open(name, flags, dir_fd=parent_fd)
        except FileNotFoundError:
            if not create:
                raise
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, self._mode, dir_fd=parent_fd)
        child_fd = os.open(name, flags, dir_fd=parent_fd)
        self._set_permissions(child_fd, self._mode)
        return child_fd

    def _set_permissions(self, descriptor: int, mode: int) -> None:
        with contextlib.suppress(PermissionError):  # another user created it first
            os.fchmod(descriptor, mode)
            os.fchown(descriptor, -1, self._group_id)


def read_packet_file(directory_fd: int, name: str) -> bytes | None:
    """Return the content of `name`, or None unless it is a readable regular file of at most one packet."""
    try:
        if not _is_packet_file(os.stat(name, dir_fd=directory_fd, follow_symlinks=False)):
            return None
        descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory_fd)
    except FileNotFoundError, PermissionError:
        return None
    try:
        stat_result = os.fstat(descriptor)  # check again: the file may have been replaced
        return os.read(descriptor, stat_result.st_size) if _is_packet_file(stat_result) else None
    finally:
        os.close(descriptor)


def remove_file(directory_fd: int, name: str) -> None:
    """Delete file `name`; do nothing if it is missing or a directory."""
    with contextlib.suppress(FileNotFoundError, IsADirectoryError):
        os.unlink(name, dir_fd=directory_fd)


def _is_packet_file(stat_result: os.stat_result) -> bool:
    return stat.S_ISREG(stat_result.st_mode) and stat_result.st_size <= MAX_PACKET_BYTES
