"""In-memory replacement for Syft's Google Drive connection. The endpoint fills and drains its queues."""

import hashlib
from typing import Any, ClassVar, NamedTuple

import msgpack
import yaml
from pydantic import Field
from syft.sync.connections.base_connection import ConnectionConfig, SyftboxPlatformConnection
from syft.sync.events.file_change_event import FileChangeEventsMessage
from syft.sync.utils.syftbox_utils import compress_data
from syft_datasets.dataset_manager import DATASET_COLLECTION_PREFIX

from carpool_core.syft_adapter.validation import METADATA_FILE, REVIEW_FILES, get_job_directory


class SlotUpdate(NamedTuple):
    """A slot's next value in plaintext. It is sent only if `content_hash` differs from the last one sent."""

    recipient: str
    key: str
    content_hash: bytes
    content: bytes


def _compute_content_hash(files: dict[str, bytes], metadata_name: str) -> bytes:
    """Hash `files`, without the fields of `metadata_name` that Syft regenerates at every start."""
    stable_content: dict[str, Any] = dict(sorted(files.items()))
    if metadata_name in files:
        fields = yaml.load(files[metadata_name], yaml.CSafeLoader)
        stable_keys = [key for key in fields if key not in ("uid", "mock_files_urls") and not key.endswith("_at")]
        stable_content[metadata_name] = [fields[key] for key in stable_keys]
    return hashlib.sha256(msgpack.packb(stable_content)).digest()


def build_listing_update(recipient: str, tag: str, files: dict[str, bytes]) -> SlotUpdate:
    """Return the update that sends `recipient` dataset `tag`. Empty `files` withdraw the listing."""
    content_hash = _compute_content_hash(files, METADATA_FILE)
    return SlotUpdate(recipient, f"dataset/{tag}", content_hash, compress_data(msgpack.packb(files)))


class InMemoryConnection(SyftboxPlatformConnection):  # type: ignore[misc]
    """Queues between an endpoint and Syft. `from_config` and the methods after it implement Syft's interface."""

    peer_documents: dict[str, Any]  # public keys of the trusted peers, from their cards
    peer_states: dict[str, str] = Field(default_factory=dict)
    peer_versions: dict[str, Any] = Field(default_factory=dict)  # of peers whose hello has arrived
    inbox: list[bytes] = Field(default_factory=list)  # validated messages of the peer being synced
    outbox: list[SlotUpdate] = Field(default_factory=list)
    published_files: dict[str, dict[str, bytes]] = Field(default_factory=dict)  # public files by tag
    incoming_files: dict[str, bytes] = Field(default_factory=dict)  # files of the listing being synced
    incoming_collections: list[dict[str, str]] = Field(default_factory=list)  # its owner, tag and hash

    def enqueue_job(self, recipient: str, message: Any) -> None:
        """Queue Syft's `message`, which holds the files of one job, in that job's slot."""
        name = message.proposed_file_changes[0].path_in_datasite.parts[5]
        self.outbox.append(SlotUpdate(recipient, f"job/{name}", b"", message.as_compressed_data()))

    def enqueue_reviews(self, recipient: str, events: list[Any]) -> None:
        """Queue the `events` that write one of `REVIEW_FILES` for a job of `recipient`, and discard the others."""
        for event in events:
            name = "".join(event.path_in_datasite.parts[5:6])
            for kind, file in REVIEW_FILES.items():
                allowed_path = f"{get_job_directory('review', recipient, name)}/{file}"
                if event.path_in_datasite.as_posix() == allowed_path and isinstance(event.content, str):
                    content = FileChangeEventsMessage(events=[event]).as_compressed_data()
                    content_hash = _compute_content_hash({file: event.content.encode()}, REVIEW_FILES["state"])
                    self.outbox.append(SlotUpdate(recipient, f"{kind}/{name}", content_hash, content))

    def set_incoming_listing(self, owner: str, tag: str, files: dict[str, bytes]) -> None:
        """Offer `files` to Syft as dataset `tag` of `owner`, until `clear_incoming` is called."""
        self.incoming_files = files
        self.incoming_collections = [{"owner_email": owner, "tag": tag, "content_hash": tag}]

    def clear_incoming(self) -> None:
        """Discard the incoming messages and listing."""
        self.inbox, self.incoming_files, self.incoming_collections = [], {}, []

    @classmethod
    def from_config(cls, config: Any) -> Any:
        return config.connection

    # Peering. Cards carry the keys and the hello slot carries the version, so nothing is shared here.

    def add_peer(self, peer_email: str) -> None:
        if peer_email not in self.peer_documents:
            raise PermissionError(f"peer {peer_email} is not trusted")

    def write_encryption_bundle(self, peer_email: str, bundle_json: str) -> None: ...

    def share_encryption_bundles(self, peer_email: str) -> None: ...

    def share_version_file_with_peer(self, peer_email: str) -> None: ...

    def read_peer_version_file(self, peer_email: str) -> Any:
        return self.peer_versions.get(peer_email)

    def get_peer_requests(self) -> list[str]:
        return list(self.peer_versions)

    def _get_peers_json(self, force_download: bool = False) -> dict[str, dict[str, Any]]:
        states, documents = self.peer_states, self.peer_documents
        return {peer: {"state": states[peer], "public_encryption_bundle": documents[peer]} for peer in states}

    def _update_peer_state(self, peer_email: str, state: str, public_encryption_bundle: Any = None) -> None:
        self.peer_states[peer_email] = state

    # Incoming messages.

    def owner_download_next_raw_proposed_message_from_inbox(self, sender_email: str) -> tuple[bytes, str] | None:
        return (self.inbox.pop(), "") if self.inbox else None

    def owner_remove_proposed_filechange_message_from_inbox(self, proposed_filechange_message: Any) -> None: ...

    def watcher_get_outbox_file_metadatas(self, peer_email: str, since_timestamp: float | None) -> list[dict[str, int]]:
        return [{"file_id": index} for index in range(len(self.inbox))]

    def download_file(self, file_id: int) -> bytes:
        return self.inbox[file_id]

    # Outgoing listings.

    def owner_create_collection(self, prefix: str, tag: str, content_hash: str, owner_email: str) -> str:
        if prefix != DATASET_COLLECTION_PREFIX:
            raise PermissionError(f"only mock datasets may be uploaded, not prefix={prefix!r}")
        return tag

    def owner_upload_collection_files(self, prefix: str, tag: str, content_hash: str, files: dict[str, bytes]) -> None:
        self.published_files[tag] = files

    def owner_share_collection(self, prefix: str, tag: str, content_hash: str, users: list[str]) -> None:
        self.outbox.extend(build_listing_update(user, tag, self.published_files[tag]) for user in users)

    def owner_delete_collection(self, prefix: str, tag: str) -> None:
        self.published_files.pop(tag, None)

    # Incoming listings.

    def watcher_list_collections(self, prefix: str) -> list[dict[str, Any]]:
        return self.incoming_collections

    def watcher_get_collection_file_metadatas(
        self, prefix: str, tag: str, content_hash: str, owner_email: str
    ) -> list[dict[str, Any]]:
        return [{"file_id": name, "file_name": name} for name in self.incoming_files]

    def watcher_download_collection_file(self, file_id: str) -> bytes:
        return self.incoming_files[file_id]


# The methods that Syft calls by another name.
SYFT_METHOD_NAMES = {
    "share_encryption_bundles": "share_encryption_bundles_folder",
    "owner_create_collection": "owner_create_collection_folder",
}
for _name, _syft_name in SYFT_METHOD_NAMES.items():
    setattr(InMemoryConnection, _syft_name, getattr(InMemoryConnection, _name))


class InMemoryConnectionConfig(ConnectionConfig):  # type: ignore[misc]
    """Makes Syft use the existing `connection` instead of creating one."""

    connection_type: ClassVar[type[InMemoryConnection]] = InMemoryConnection
    connection: InMemoryConnection
