"""Every patch of Syft's internals. tests/unit/syft_adapter/test_syft_interface.py detects drift.

Import this module before any other that imports Syft, as `loader` does.
"""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

# Without Google Drive and IPython, importing Syft takes half the time and memory.
_STUBBED_MODULES = (
    "google.oauth2.credentials",
    "google_auth_httplib2",
    "google_auth_oauthlib.flow",
    "googleapiclient.discovery",
    "googleapiclient.errors",
    "googleapiclient.http",
    "IPython.display",
)


class _StubbedSymbol(Exception):
    """Replaces any name of a stubbed module. It is an exception because Syft uses some names in `except`."""

    def __init__(self, *_: object, **__: object) -> None:
        raise RuntimeError("carpool loads Syft without Google Drive and notebooks")


def _get_stubbed_symbol(name: str) -> type[_StubbedSymbol]:
    if name.startswith("__"):
        raise AttributeError(name)
    return _StubbedSymbol


@contextmanager
def _stub_modules() -> Iterator[None]:
    """Stub `_STUBBED_MODULES` only within the block, so that later imports get the real modules."""
    stub_names = [name for name in _STUBBED_MODULES if name not in sys.modules]
    for name in stub_names:
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name])["__getattr__"] = _get_stubbed_symbol
    try:
        yield
    finally:
        for name in stub_names:
            del sys.modules[name]


with _stub_modules():
    from syft.sync.connections.connection_router import ConnectionRouter
    from syft.sync.sync.caches.persisted_dict import PersistedDict
    from syft.version import SYFT_VERSION
    from syft_job.migrations import job_registry
    from syft_perms import SyftPermContext  # type: ignore[import-untyped]
    from syft_rds.config import SyftRDSClientConfig

os.environ["PRE_SYNC"] = "false"
# If unset, Syft scans the metadata of every installed package, and may report a local path.
os.environ["SYFT_INSTALL_SOURCE"] = f"syft=={SYFT_VERSION}"
# Replace Syft's log handler, which writes to the terminal.
logging.getLogger("syft").handlers = [logging.NullHandler()]

_JOB_SCHEMA = job_registry.compute_protocol_schema()
compose_client_config = SyftRDSClientConfig._compose  # the public constructors accept no custom connection


class SlotRouter(ConnectionRouter):  # type: ignore[misc]
    """Passes Syft's outgoing messages to the `InMemoryConnection` as objects, before Syft serializes them."""

    def watcher_send_proposed_file_changes_message(self, recipient: str, proposed_file_changes_message: Any) -> None:
        """Queue a submitted job."""
        self.connections[0].enqueue_job(recipient, proposed_file_changes_message)

    def owner_write_event_messages_to_outbox(self, recipient_email: str, events_message: Any) -> None:
        """Queue the job states and receipts in `events_message`."""
        self.connections[0].enqueue_reviews(recipient_email, events_message.events)

    def owner_write_events_message_to_syftbox(self, events_message: Any) -> None:
        """Do nothing: Syft's event log would retain every payload, and the spool has the restart state."""


class _CachedPermissionContext(SyftPermContext):  # type: ignore[misc]
    """Loads permission files once, since they never change. Syft reloads all of them on every check."""

    def __init__(self, datasite: os.PathLike[str]) -> None:
        super().__init__(datasite)
        super()._reload()

    def _reload(self) -> None: ...


def patch_client(client: Any, connection: Any, *, is_site: bool) -> None:
    """Disable the job runner of a new `client`, and route its messages to `connection`. Call it before peering."""
    client.job_runner = None  # it would run a job's run.sh with no sandbox
    # Without a peer schema, Syft computes one for every file that it writes.
    client.job_client.manager.peer_schemas = dict.fromkeys(connection.peer_documents, _JOB_SCHEMA)
    syncer = client.sync_engine.datasite_owner_syncer if is_site else client.sync_engine.datasite_watcher_syncer
    syncer.connection_router = SlotRouter(connections=[connection], peer_store=client.peer_manager.peer_store)


def patch_owner_syncer(client: Any, name: str) -> None:
    """Keep the sync state of site `name` in memory. Call it after peering has been requested."""
    syncer = client.sync_engine.datasite_owner_syncer
    syncer.initial_sync_done = True  # skip restoring checkpoints; none is written either
    syncer.event_cache.file_hashes = PersistedDict()  # in memory: the default rereads a file per lookup
    syncer.perm_context = _CachedPermissionContext(client.syftbox_folder / name)
