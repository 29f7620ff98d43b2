"""The relay for parties on one machine, in the files `mail/<recipient>/<hash>` and `board/<owner>/<key>`."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Iterator
from functools import partial
from pathlib import Path

from carpool_core.errors import CarpoolError
from carpool_core.transport import relay
from carpool_core.transport.filesystem.shared_directory import SharedDirectory, read_packet_file, remove_file
from carpool_core.transport.filesystem.watcher import watch_mailbox
from carpool_core.transport.relay import MAX_MAILBOX_PACKETS, Delivery, Relay

VERSION = b"1\n"
MAX_QUARANTINED_FILES = 64

_log = logging.getLogger(__name__)


class FilesystemRelay(Relay):
    """A `Relay` in a shared directory. It stores every packet, including transient ones."""

    def __init__(self, directory: Path, party: str) -> None:
        self._directory, self._party = directory.absolute(), relay.check_party_id(party)
        self._wakeup_event = asyncio.Event()
        self._watch_stack = contextlib.ExitStack()
        self._closed = False
        self.on_reconnect = lambda: None  # never called: there is no connection to lose
        with self._translate_os_errors():
            self._root = SharedDirectory(self._directory, party)
            with self._root.open() as root_fd:
                version = read_packet_file(root_fd, "relay-version")
                if version is None:
                    self._root.write_file(root_fd, "relay-version", VERSION)
                elif version not in (VERSION, b""):  # the file can be empty after a power failure
                    raise CarpoolError(f"The relay in {directory} is from a newer carpool", "Upgrade carpool")
            with self._root.open("mail", party), self._root.open("board", party):
                pass

    async def send(self, recipient: str, packet: bytes, transient: bool = False) -> None:
        name = relay.compute_packet_name(packet)
        try:
            with self._root.open("mail", relay.check_party_id(recipient)) as mailbox_fd:
                queued_names = os.listdir(mailbox_fd)  # noqa: PTH208
                if name not in queued_names and len(queued_names) < MAX_MAILBOX_PACKETS:
                    self._root.write_file(mailbox_fd, name, packet)
        except OSError as error:
            _log.warning("A message was lost in the relay directory %s: %s", self._directory, error.strerror)

    async def receive_packets(self) -> AsyncIterator[Delivery]:
        if self._closed:
            return
        delivered: set[str] = set()
        self._watch_stack.close()
        with self._translate_os_errors():
            watcher = self._watch_stack.enter_context(watch_mailbox(self._directory, self._party, self._wakeup_event))
        while not self._closed:
            self._wakeup_event.clear()
            with self._translate_os_errors(), self._root.open("mail", self._party) as mailbox_fd:
                watcher.add_watch(self._directory / "mail" / self._party)
                names = _list_oldest_first(mailbox_fd, delivered)
            for name in names:
                if self._closed:
                    return
                delivered.add(name)
                if (packet := self._read_or_quarantine(name, delivered)) is not None:
                    yield Delivery(packet, partial(self._acknowledge, name, delivered))
                await asyncio.sleep(0)  # a full mailbox must not starve other parties on this event loop
            await self._wakeup_event.wait()

    async def put_object(self, key: str, packet: bytes) -> None:
        with self._translate_os_errors(), self._root.open("board", self._party) as objects_fd:
            self._root.write_file(objects_fd, relay.check_object_key(key), relay.check_packet_size(packet))

    async def get_object(self, owner: str, key: str) -> bytes | None:
        owner, key = relay.check_party_id(owner), relay.check_object_key(key)
        with contextlib.suppress(OSError), self._root.open("board", owner, create=False) as objects_fd:
            return read_packet_file(objects_fd, key)
        return None

    async def delete_object(self, key: str) -> None:
        with self._translate_os_errors(), self._root.open("board", self._party) as objects_fd:
            remove_file(objects_fd, relay.check_object_key(key))

    async def close(self) -> None:
        self._closed = True
        self._watch_stack.close()
        self._wakeup_event.set()

    def _read_or_quarantine(self, name: str, delivered: set[str]) -> bytes | None:
        """Return the packet in file `name`, or move an invalid file to `aside/` and return None.

        A file that can be neither read nor moved stays in `delivered`, so it is skipped from then on.
        """
        with contextlib.suppress(OSError), self._root.open("mail", self._party) as mailbox_fd:
            if (packet := read_packet_file(mailbox_fd, name)) is not None:
                return packet
            with self._root.open("aside", self._party) as quarantine_fd:
                for old_name in _list_oldest_first(quarantine_fd, set())[: 1 - MAX_QUARANTINED_FILES]:
                    remove_file(quarantine_fd, old_name)
                os.rename(name, name, src_dir_fd=mailbox_fd, dst_dir_fd=quarantine_fd)
                delivered.discard(name)
        return None

    async def _acknowledge(self, name: str, delivered: set[str]) -> None:
        with self._translate_os_errors(), self._root.open("mail", self._party) as mailbox_fd:
            remove_file(mailbox_fd, name)
        delivered.discard(name)

    @contextlib.contextmanager
    def _translate_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CarpoolError(
                f"The relay directory {self._directory} cannot be used: {error.strerror}",
                "Check that it exists, that its disk has free space and that every party's user may write to it",
            ) from None


def _list_oldest_first(directory_fd: int, excluded: set[str]) -> list[str]:
    """Return the file names not in `excluded`, oldest first. Remove deleted files from `excluded`."""
    names = set(os.listdir(directory_fd))
    excluded &= names
    modified_times = {}
    for name in names - excluded:
        with contextlib.suppress(FileNotFoundError):
            modified_times[name] = os.stat(name, dir_fd=directory_fd, follow_symlinks=False).st_mtime_ns
    return sorted(modified_times, key=modified_times.__getitem__)
