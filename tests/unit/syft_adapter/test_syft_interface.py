"""Detects a Syft release that changes its calls on `InMemoryConnection`, or the internals that `patches` relies on."""

import ast
import inspect
import pkgutil
from pathlib import Path

import pytest
import syft
from syft.sync.connections import connection_router
from syft.sync.connections.connection_router import ConnectionRouter
from syft.sync.connections.drive.gdrive_transport import GDriveConnection
from syft.sync.sync import datasite_owner_syncer, datasite_watcher_syncer
from syft.sync.version import peer_manager

from carpool_core.syft_adapter.connection import SYFT_METHOD_NAMES, InMemoryConnection
from carpool_core.syft_adapter.patches import _STUBBED_MODULES, SlotRouter

# Methods that Syft can call but never does through an endpoint, grouped by reason.
UNREACHABLE_METHODS = {
    "SlotRouter replaces their callers": """
        watcher_send_raw_bytes_to_inbox owner_write_raw_bytes_to_outbox owner_write_raw_bytes_to_syftbox""",
    "keys come from cards, and versions from hello slots": """
        get_authenticated_email read_peer_encryption_bundle write_version_file read_own_version_file""",
    "the spool replaces event logs and checkpoints": """
        owner_download_all_raw_events_from_syftbox owner_download_raw_bytes_by_id
        owner_get_all_accepted_event_file_ids download_raw_events_since_timestamp
        get_events_count_since_checkpoint upload_raw_checkpoint download_raw_latest_checkpoint
        upload_raw_incremental_checkpoint download_all_raw_incremental_checkpoints
        get_incremental_checkpoint_count get_next_incremental_sequence_number
        delete_all_incremental_checkpoints upload_raw_rolling_state download_raw_rolling_state
        delete_rolling_state owner_list_collections owner_list_all_collections_with_permissions""",
    "Syft downloads file by file": "watcher_download_raw_events_from_outbox watcher_download_collection",
    "listings are shared with named peers": "owner_tag_collection_as_any",
    "there is no remote storage to copy, compact or wipe": """
        copy _get_own_datasite_outbox_id get_file_metadatas_from_folder delete_multiple_files_by_ids
        delete_file_by_id gather_all_file_and_folder_ids find_orphaned_message_files reset_caches""",
}


# Methods of `InMemoryConnection` that Syft does not call under these names.
ADAPTER_METHODS = {"enqueue_job", "enqueue_reviews", "set_incoming_listing", "clear_incoming", *SYFT_METHOD_NAMES}


def get_method_names(cls):
    names = {name for name, value in vars(cls).items() if inspect.isfunction(value) and "__" not in name}
    return names - ADAPTER_METHODS


def iter_connection_calls(module):
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            target = ast.unparse(node.func.value)
            if target in ("connection", "conn") or ".connection_for_" in target or ".connections[" in target:
                yield node.func.attr


def test_every_connection_call_is_implemented_or_listed_as_unreachable():
    modules = (connection_router, datasite_owner_syncer, datasite_watcher_syncer, peer_manager)
    called = {name for module in modules for name in iter_connection_calls(module)}
    assert called == get_method_names(InMemoryConnection) | set(" ".join(UNREACHABLE_METHODS.values()).split())


@pytest.mark.parametrize(
    ("adapter_class", "syft_class"), [(InMemoryConnection, GDriveConnection), (SlotRouter, ConnectionRouter)]
)
def test_method_parameters_match_syft(adapter_class, syft_class):
    def get_parameters(cls):
        return {
            name: list(inspect.signature(getattr(cls, name)).parameters) for name in get_method_names(adapter_class)
        }

    assert get_parameters(adapter_class) == get_parameters(syft_class)


@pytest.mark.parametrize(
    ("target", "fragment"),
    [
        ("syft_rds.client:SyftRDSClient", 'os.environ.get("PRE_SYNC", "true")'),
        ("syft_rds.client:SyftRDSClient.process_approved_jobs", "if self.job_runner is None:"),
        ("syft_rds.config:SyftRDSClientConfig._compose", "def _compose(sync: SyftboxManagerConfig)"),
        ("syft_job.install_source", 'ENV_VAR_NAME = "SYFT_INSTALL_SOURCE"'),
        ("syft_job.job_storage:JobStorage", "self.peer_schemas.get("),
        ("syft_perms:SyftPermContext.__init__", "self._reload()"),
        ("syft.sync.sync.datasite_owner_syncer", "if not self.initial_sync_done:"),
        ("syft.sync.sync.datasite_owner_syncer", "self.perm_context._reload()"),
        ("syft.sync.sync.datasite_owner_syncer", "self.connection_router.owner_write_event_messages_to_outbox("),
        ("syft.sync.sync.datasite_owner_syncer", "self.connection_router.owner_write_events_message_to_syftbox("),
        ("syft.sync.sync.datasite_watcher_syncer", "connection_router.watcher_send_proposed_file_changes_message("),
        ("syft.sync.sync.caches.datasite_owner_cache", "file_hashes: PersistedDict"),
    ],
)
def test_patched_internals_are_unchanged(target, fragment):
    assert fragment in inspect.getsource(pkgutil.resolve_name(target))


def test_syft_imports_every_stubbed_module():
    source = "".join(path.read_text() for path in Path(syft.__file__).parents[1].glob("syft*/**/*.py"))
    assert [name for name in _STUBBED_MODULES if f"from {name} import" not in source] == []
