import errno
import fcntl
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from carpool_core.common.atomic_io import disable_fsync, overwrite_sector, write_atomic


def raise_disk_full(*_):
    raise OSError(28, "No space left on device")


def test_failed_write_keeps_old_file_and_removes_temporary_file(tmp_path, monkeypatch):
    write_atomic(path := tmp_path / "file", b"old")
    monkeypatch.setattr("carpool_core.common.atomic_io.fsync_file", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        write_atomic(path, b"new")
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


@pytest.fixture
def macos(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)


def test_durable_writes_flush_the_drive_cache_on_macos(tmp_path, monkeypatch, macos):
    calls = []
    monkeypatch.setattr(
        fcntl, "fcntl", lambda descriptor, command: calls.append((os.fstat(descriptor).st_ino, command))
    )
    overwrite_sector(path := tmp_path / "file", b"created")
    overwrite_sector(path, b"overwritten")
    overwrite_sector(path, b"not durable", durable=False)
    assert calls == [(flushed.stat().st_ino, fcntl.F_FULLFSYNC) for flushed in (path, tmp_path, path)]


def test_macos_falls_back_to_fsync_only_where_full_fsync_is_unsupported(tmp_path, monkeypatch, macos):
    def raise_unsupported(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    descriptors = []
    monkeypatch.setattr(os, "fsync", descriptors.append)
    monkeypatch.setattr(fcntl, "fcntl", raise_unsupported)
    write_atomic(tmp_path / "file", b"content")
    assert len(descriptors) == 2
    monkeypatch.setattr(fcntl, "fcntl", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        write_atomic(tmp_path / "file", b"content")


def test_fsync_is_disabled_only_within_the_block_and_its_thread(tmp_path, monkeypatch):
    descriptors = []
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(os, "fsync", descriptors.append)
    with ThreadPoolExecutor(1) as executor, disable_fsync():
        write_atomic(tmp_path / "simulated", b"content")
        assert (descriptors, (tmp_path / "simulated").read_bytes()) == ([], b"content")
        executor.submit(write_atomic, tmp_path / "other thread", b"content").result()
        assert len(descriptors) == 2
    write_atomic(tmp_path / "later", b"content")
    assert len(descriptors) == 4
