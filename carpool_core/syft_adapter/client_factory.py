"""Builds a Syft client on an `InMemoryConnection`."""

import json
import shutil
from pathlib import Path
from typing import Any

from syft.sync.syftbox_manager import SyftboxManagerConfig, default_collections_folder
from syft_rds.client import SyftRDSClient
from syft_rds.config import DATASET_COLLECTION_SPECS

from carpool_core.common.atomic_io import write_atomic
from carpool_core.syft_adapter import patches
from carpool_core.syft_adapter.connection import InMemoryConnection, InMemoryConnectionConfig
from carpool_core.syft_adapter.keys import derive_private_keys


def create_client(directory: Path, name: str, keys: bytes, connection: InMemoryConnection, is_site: bool) -> Any:
    """Return a client in the emptied `directory` that has requested peering with every trusted party.

    A crash can leave any of Syft's files partly written, so files from an earlier start are never read.
    """
    if directory.exists():
        shutil.rmtree(directory)
    key_file = directory / "keys.json"
    key_set = {"email": name, "keys_jwk": derive_private_keys(keys).to_jwks()}
    write_atomic(key_file, json.dumps(key_set).encode(), durable=False)
    client: Any = SyftRDSClient.from_config(_build_config(directory / "box", name, key_file, connection, is_site))
    key_file.unlink()
    patches.patch_client(client, connection, is_site=is_site)
    for peer in connection.peer_documents:
        client.add_peer(peer, verbose=False, sync=False)
    client.load_peers()
    if is_site:
        patches.patch_owner_syncer(client, name)
    return client


def _build_config(root: Path, name: str, key_file: Path, connection: InMemoryConnection, is_site: bool) -> Any:
    base_config = {
        "email": name,
        "syftbox_folder": root,
        "has_do_role": is_site,
        "has_ds_role": not is_site,
        "use_in_memory_cache": False,
        "connection_configs": [InMemoryConnectionConfig(connection=connection)],
        "collection_specs": DATASET_COLLECTION_SPECS,
        "collections_folder": default_collections_folder(root, name, DATASET_COLLECTION_SPECS),
    }
    peer_config = {"use_encryption": True, "crypto_keys_path": key_file, "n_threads": 1}
    component_configs = {
        "datasite_owner_syncer_config": base_config | {"cache_config": base_config},
        "datasite_watcher_syncer_config": base_config | {"datasite_watcher_cache_config": base_config},
        "peer_manager_config": base_config | peer_config,
    }
    return patches.compose_client_config(SyftboxManagerConfig.model_validate(base_config | component_configs))
