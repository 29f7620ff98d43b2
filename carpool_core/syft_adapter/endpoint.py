"""Base class of the Syft endpoints: peers, version exchange, encryption and delivery through the spool."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

from syft.sync.utils.syftbox_utils import compress_data

from carpool_core.common.atomic_io import write_atomic
from carpool_core.syft_adapter import validation
from carpool_core.syft_adapter.client_factory import create_client
from carpool_core.syft_adapter.connection import InMemoryConnection, SlotUpdate
from carpool_core.syft_adapter.keys import build_peer_document, derive_public_bundle, get_syft_name
from carpool_core.syft_adapter.output_capture import capture_output
from carpool_core.syft_adapter.payload import Slot, parse_payload
from carpool_core.syft_adapter.spool import HELLO_KEY, Spool, SpoolError
from carpool_core.syft_adapter.spool_database import SPOOL_FILE

ARCHIVE_BATCH_SIZE = 16  # ended jobs; Syft cannot forget a job, so dropping them restarts its client

_log = logging.getLogger(__name__)


class SyftEndpoint(ABC):
    """A Syft client and its spool. Not thread-safe; only one endpoint at a time may use `directory`."""

    _is_site: ClassVar[bool]

    def __init__(self, directory: Path, party: str, keys: bytes) -> None:
        self._party, self._name, self._keys = party, get_syft_name(party), keys
        self._bundle = derive_public_bundle(keys, party)
        self._directory = directory.resolve()
        self._work_directory = self._directory / "work"  # Syft's own files
        self._directory.mkdir(parents=True, exist_ok=True)
        self._directory.chmod(0o700)  # Syft creates world-readable files
        self._spool = Spool(self._directory / SPOOL_FILE)
        self._trusted_bundles: dict[str, bytes] | None = None
        self._peer_documents: dict[str, Any] = {}
        self._client: Any = None
        self._active_peers: set[str] = set()
        self._unread_keys: dict[str, dict[str, None]] = {}  # slot keys by peer, oldest first

    def set_peers(self, peers: Mapping[str, bytes]) -> None:
        """Replace the trusted peers. `peers` maps party ids to the key bundles on their cards.

        A peer with an unusable bundle is skipped. Raise ValueError if an id is malformed or this party's own.
        """
        if peers == self._trusted_bundles:
            return
        self._peer_documents, self._trusted_bundles, self._client = {}, None, None
        for peer, bundle in peers.items():
            if not re.fullmatch("[0-9a-f]{32}", peer) or peer == self._party:
                raise ValueError(f"peer={peer!r} is not the id of another party")
            try:
                self._peer_documents[peer] = build_peer_document(bundle, peer)
            except ValueError as error:
                self._record_rejection(peer, bundle, error)
        self._spool.set_peer_bundles({peer: self._bundle + peers[peer] for peer in self._peer_documents})
        self.sync()
        self._trusted_bundles = dict(peers)

    def receive(self, sender: str, payload: bytes) -> None:
        """Validate `payload` and store its valid slots. The caller must have authenticated `sender`."""
        if sender not in self._peer_documents:
            return
        try:
            acks, slots = parse_payload(payload)
        except ValueError as error:
            self._record_rejection(sender, payload, error)
            return
        while self._client is None:  # a sync that archives jobs discards the client
            self.sync()
        if stored_keys := self._spool.store_incoming(sender, acks, slots, partial(self._admit_slot, sender)):
            self._unread_keys.setdefault(sender, {}).update(dict.fromkeys(stored_keys))

    def sync(self) -> None:
        """Have Syft process the slots received since the last sync."""
        if self._client is None or self._unread_keys:
            with self._use_client():
                pass

    def collect_payloads(self, *, resend: bool = False) -> list[tuple[str, bytes]]:
        """Return (recipient, payload) pairs for unsent slots, or with `resend` all unacknowledged slots."""
        return self._spool.collect_payloads(self._peer_documents, resend=resend)

    @property
    def is_acknowledged(self) -> bool:
        """Whether all trusted peers have acknowledged every slot sent to them."""
        return self._spool.is_acknowledged(self._peer_documents)

    @abstractmethod
    def _restore_state(self) -> None:
        """Rebuild the subclass's state for a new Syft client that has only its peers configured."""

    @abstractmethod
    def _validate_slot(self, peer: str, kind: str, name: str, content: bytes) -> None:
        """Raise an exception unless this endpoint accepts the decrypted slot `content` from `peer`."""

    @abstractmethod
    def _process_slot(self, peer: str, kind: str, name: str, value: bytes) -> None:
        """Have Syft process the encrypted `value` of one validated slot."""

    def _flush_outbox(self) -> None:
        """Encrypt and spool changed slots. This is the only path to a peer, and has no plaintext fallback."""
        latest = {(update.recipient.partition("@")[0], update.key): update for update in self._connection.outbox}
        self._connection.outbox.clear()
        encrypt = self._client.peer_manager.peer_store.encrypt
        self._spool.store_outgoing(
            (peer, key, update.content_hash, encrypt(update.recipient, update.content))
            for (peer, key), update in latest.items()
            if self._spool.get_content_hash(peer, key) != update.content_hash
        )

    @contextmanager
    def _use_client(self) -> Iterator[None]:
        """Process unread slots, run the block with Syft's output captured, then spool outgoing updates."""
        with capture_output():
            try:
                if self._client is None:
                    self._start_client()
                self._process_unread_slots()
                yield
                self._flush_outbox()
            except BaseException:
                self._client = None  # as after a crash, the next call rebuilds it from the spool
                raise

    def _start_client(self) -> None:
        documents = {get_syft_name(peer): document for peer, document in self._peer_documents.items()}
        self._connection = InMemoryConnection(peer_documents=documents)
        self._client = create_client(self._work_directory, self._name, self._keys, self._connection, self._is_site)
        self._active_peers = set()
        self._unread_keys = {peer: dict.fromkeys(self._spool.list_received_keys(peer)) for peer in self._peer_documents}
        version = self._client.peer_manager.get_own_version()
        hello = version.model_dump_json(exclude={"syft_client_install_source", "updated_at"}).encode()
        packed = compress_data(hello)
        self._connection.outbox.extend(SlotUpdate(peer, HELLO_KEY, hello, packed) for peer in documents)
        self._restore_state()

    def _process_unread_slots(self) -> None:
        if hello_senders := [peer for peer, keys in self._unread_keys.items() if HELLO_KEY in keys]:
            self._process_hellos(hello_senders)
        self._unread_keys = {peer: keys for peer, keys in self._unread_keys.items() if keys}
        for peer in self._unread_keys.keys() & self._active_peers:
            for key in self._unread_keys.pop(peer):
                kind, _, name = key.partition("/")
                value = self._spool.get_received_value(peer, key)
                try:
                    self._process_slot(peer, kind, name, value)
                except Exception as error:
                    if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
                        raise  # a local disk error, not an invalid message
                    self._record_rejection(peer, value, error)
                finally:
                    self._connection.clear_incoming()

    def _process_hellos(self, senders: list[str]) -> None:
        for peer in senders:
            hello = self._decrypt_value(peer, self._spool.get_received_value(peer, HELLO_KEY))
            self._connection.peer_versions[get_syft_name(peer)] = validation.parse_hello(hello)
            del self._unread_keys[peer][HELLO_KEY]
        self._client.load_peers()  # accepts the peers that have also requested peering
        for peer in senders:
            if self._client.peer_manager.is_peer_version_compatible(get_syft_name(peer)):
                self._active_peers.add(peer)
            else:
                self._active_peers.discard(peer)
                self._record_rejection(peer, b"", ValueError("the peer's Syft version is incompatible"))

    def _admit_slot(self, peer: str, slot: Slot) -> int | None:
        """Return the size that `slot` counts toward the quota of `peer`, or None if it is rejected."""
        kind, _, name = slot.key.partition("/")
        try:
            content = self._decrypt_value(peer, slot.value)
            if slot.key == HELLO_KEY:
                validation.parse_hello(content)
            else:
                self._validate_slot(peer, kind, name, content)
            size = max(len(content), len(slot.value))
            if not self._spool.has_capacity(peer, slot.key, size):
                raise ValueError(f"a slot of {size} bytes exceeds the peer's quota")
        except SpoolError:
            raise
        except Exception as error:  # the five parsers raise different exception types
            self._record_rejection(peer, slot.value, error)
            return None
        return size

    def _decrypt_value(self, peer: str, value: bytes) -> bytes:
        peer_store = self._client.peer_manager.peer_store
        peer_store.verify_message(get_syft_name(peer), value)
        return validation.unpack_archive(peer_store.decrypt(get_syft_name(peer), value))

    def _record_rejection(self, peer: str, content: bytes, error: Exception) -> None:
        """Save `error` and the first 8 KiB of `content`, replacing the previous rejection of `peer`."""
        reason = ascii(f"{type(error).__name__}: {error}"[:500])
        _log.info("Dropped a message from %s: %s", peer, reason)
        write_atomic(self._directory / "set-aside" / peer, f"{reason}\n".encode() + content[:8192], durable=False)

    @contextmanager
    def _write_temp_files(self, files: Mapping[str, bytes]) -> Iterator[Path]:
        """Yield a temporary directory that contains `files`, because Syft accepts only paths."""
        with TemporaryDirectory(dir=self._work_directory) as directory:
            for name, content in files.items():
                Path(directory, name).write_bytes(content)
            yield Path(directory)
