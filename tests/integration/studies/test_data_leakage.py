"""Promises 1 and 3: canary values and model weights appear in no file or message that must exclude them."""

import json
import struct
from base64 import b64encode
from dataclasses import replace
from datetime import datetime

import numpy as np
import pytest
from safetensors.numpy import load

from carpool_core.errors import CarpoolError
from carpool_core.secure_aggregation.messages import MaskedInputResponse
from carpool_core.study.messages import AggregateReport, ModelRequest, ModelResponse
from carpool_core.timeseries.storage.batches import Reading
from carpool_core.timeseries.storage.gps_points import GpsPoint
from carpool_core.timeseries.storage.store import ErasureFilter
from carpool_core.transport.messages import Refusal
from carpool_datasite.data import operations
from carpool_datasite.ingestion import registry
from carpool_datasite.ingestion.batch_ingestor import BatchIngestor
from carpool_datasite.protocol.checkpoints import CheckpointStore
from carpool_orchestrator.status import export_model
from carpool_orchestrator.workflows.study_runner import StudyRunner
from tests.support.federation import SMALL_MODEL, FederationFixture, edit_policy, read_log_entries, wait_until
from tests.support.relay_interceptor import RelayInterceptor

CANARY_READING, CANARY_COORDINATES = np.float32(431.8765), (48.137154, 11.576124)
LEAKY_MODEL = f"""{SMALL_MODEL}
def train(model, batches, learning_rate):
    for _, targets in batches:
        print(targets.flatten().tolist())
        raise ValueError(targets.flatten().tolist())
"""


def insert_canaries(table):
    values, positions = table.values.copy(), table.positions + (CANARY_COORDINATES - table.positions[0])
    values[::3] = CANARY_READING
    ids = tuple(f"secret-loop-{number}" for number in range(len(table.sensor_ids)))
    return replace(table, values=values, sensor_ids=ids, positions=positions)


def insert_device_canaries(site):
    """Register a roadside unit and two vehicles, send a batch from each, then remove one and erase another."""
    ingestor, time = BatchIngestor(site), datetime(2024, 3, 5, 8)
    token = registry.add_roadside(site, "secret-unit", "flow", {"secret-loop-99": None}, registry.DatasetOverrides())
    results = [ingestor.ingest_readings(token, [Reading("secret-loop-99", time, 5)])]
    for name in ("secret-cab-1", "secret-cab-2"):
        token = registry.add_vehicle(site, name, "cabs", registry.DatasetOverrides())
        results.append(ingestor.ingest_points(token, [GpsPoint(time, *CANARY_COORDINATES, 30)]))
    assert [result.new for result in results] == [1, 1, 1]
    registry.remove_device(site, "secret-cab-1")
    operations.erase_readings(site, ErasureFilter(device="secret-cab-2"))


def build_canary_patterns():
    patterns = [b"431.876", b"48.1371", b"11.5761"]
    for name in (b"secret-loop", b"secret-unit", b"secret-cab"):
        patterns += [name, name.hex().encode(), *(b64encode(name[start:])[:8] for start in range(3))]
    patterns += [
        struct.pack(byte_order + format_code, number)
        for byte_order in "<>"
        for format_code in "fd"
        for number in (CANARY_READING, *CANARY_COORDINATES)
    ]
    return patterns


def find_canaries(contents):
    # A 4-byte pattern can occur by chance in megabytes of ciphertext, so it must match more than once.
    return {
        pattern
        for pattern in build_canary_patterns()
        if sum(content.count(pattern) for content in contents) > (len(pattern) == 4)
    }


def read_files(*paths):
    return [file.read_bytes() for path in paths for file in (path, *path.rglob("*")) if file.is_file()]


async def test_no_reading_id_or_position_leaves_a_site(tmp_path, fork_server_fd):
    federation = FederationFixture.build(tmp_path, fork_server_fd, transform_table=insert_canaries)
    edit_policy(federation.sites[1], '# except_sensors = ["c"]', 'except_sensors = ["secret-loop-2"]')
    operations.erase_readings(federation.sites[3], ErasureFilter(sensors=("secret-loop-9",)))
    insert_device_canaries(federation.sites[0])
    interceptor = RelayInterceptor(federation)
    async with federation.with_connector(interceptor.connect).serve() as federation:
        selection = {"strategy": "representative", "cohort_size": 3}
        run_state = await federation.run_study(await federation.submit_and_approve(selection=selection))
        leaky_store = await federation.submit_and_approve(code=LEAKY_MODEL)
        with pytest.raises(CarpoolError, match="keeps failing") as raised:
            await federation.run_study(leaky_store)

    exposed = [
        str(raised.value).encode(),
        *interceptor.stored_objects,
        *read_files(federation.orchestrator.root, tmp_path / "relay"),
    ]
    exposed += [part for packet in interceptor.packets for part in (packet.plaintext, packet.packet)]
    for site in federation.sites:
        exposed += read_files(site.root / "syft", site.root / "audit.jsonl", site.root / "kept")
    assert find_canaries(exposed) == set()
    assert not any(
        str(site.root).encode() in packet.plaintext for site in federation.sites for packet in interceptor.packets
    )

    assert interceptor.filter_packets(MaskedInputResponse) and run_state.clustering
    assert interceptor.get_refusal_codes() == {"WORKER"}
    local_matches = find_canaries([content for site in federation.sites for content in read_files(site.root)])
    assert local_matches >= {
        b"secret-loop",
        b"secret-unit",
        b"secret-cab",
        struct.pack("<f", CANARY_READING),
        struct.pack(">d", CANARY_COORDINATES[0]),
    }


async def test_orchestrator_and_relay_store_no_model_key_or_ciphertext(federation, tmp_path):
    interceptor = RelayInterceptor(federation)
    async with federation.with_connector(interceptor.connect).serve() as federation:
        store = await federation.submit_and_approve()
        await federation.run_study(store)
        membership = json.loads(federation.sites[0].get_study_store(store.digest).membership_path.read_bytes())

    assert membership.keys() == {"version", "terms"}, "epoch secrets must not be stored"
    stored_files = read_files(federation.orchestrator.root, tmp_path / "relay")
    received = [packet.plaintext for packet in interceptor.packets if packet.recipient == "orchestrator"]
    weights = CheckpointStore(federation.sites[0].get_study_store(store.digest)).latest.state.weights
    assert not any(
        weights[8:12].tobytes() in content for content in [*stored_files, *received, *interceptor.stored_objects]
    )
    ciphertexts = [
        packet.message.blocks[0] for packet in interceptor.filter_packets(MaskedInputResponse)
    ] + interceptor.stored_objects
    assert not any(ciphertext[1000:1032] in content for ciphertext in ciphertexts for content in stored_files)
    assert not any(packet.packet in stored_files for packet in interceptor.filter_packets(MaskedInputResponse))
    assert not interceptor.filter_packets(ModelResponse)
    with pytest.raises(CarpoolError, match="not released by alder, birch, cedar, dogwood"):
        export_model(store, tmp_path / "model")


async def test_model_withheld_by_one_member_is_withheld_by_all(federation):
    for site in federation.sites[1:]:
        edit_policy(site, "model = false", "model = true")
    interceptor = RelayInterceptor(federation)
    async with federation.with_connector(interceptor.connect).serve() as federation:
        store = await federation.submit_and_approve()
        runner = StudyRunner(federation.connection, store, 60)
        async with runner.dispatcher.subscribe():
            await runner.aggregator.wait_for_sites()
            await runner.training.run_remaining_rounds()
            await runner.evaluation.finalize_and_evaluate()
            for site in federation.sites:  # an honest orchestrator would not send this
                await federation.connection.messenger.send(
                    site.card.id, store.digest, ModelRequest(state=bytes.fromhex(runner.run_state.state))
                )
            await wait_until(lambda: len(interceptor.filter_packets(Refusal)) == 4)

    assert not interceptor.filter_packets(ModelResponse)


async def test_model_is_exported_when_all_members_release_it(federation, tmp_path):
    for site in federation.sites:
        edit_policy(site, "model = false", "model = true")
    async with federation.serve():
        store = await federation.submit_and_approve()
        await federation.run_study(store)

    export_model(store, tmp_path / "model")
    final_state = CheckpointStore(federation.sites[2].get_study_store(store.digest)).latest.state
    assert np.array_equal(
        load((tmp_path / "model").read_bytes())["bias"], load(final_state.serialize_final_weights())["bias"]
    )
    assert sum(len(read_log_entries(site, "model_released")) for site in federation.sites) == 1


async def test_errors_and_clusters_withheld_by_one_member_are_withheld_by_all(tmp_path, fork_server_fd):
    federation = FederationFixture.build(tmp_path, fork_server_fd, day_count=24)
    edit_policy(federation.sites[2], "errors = true", "errors = false")
    edit_policy(federation.sites[2], "clusters = true", "clusters = false")
    interceptor = RelayInterceptor(federation)
    async with federation.with_connector(interceptor.connect).serve() as federation:
        store = await federation.submit_and_approve(
            selection={"strategy": "representative", "cohort_size": 3}, training={"patience": 1}
        )
        run_state = await federation.run_study(store)

    reports = [packet.message for packet in interceptor.filter_packets(AggregateReport)]
    assert {(report.validation_error, report.step_size, report.statistics) for report in reports} == {(None, None, ())}
    assert (len(run_state.rounds), run_state.test, run_state.clustering) == (3, {}, None)
    assert federation.get_finalized_states(store) == [run_state.state] * 4


async def test_errors_from_only_two_sites_are_not_released(tmp_path, fork_server_fd):
    def truncate_two_sites(table):
        values = table.values.copy()
        values[len(values) // 2 :, :5] = np.nan
        return replace(table, values=values)

    async with FederationFixture.build(
        tmp_path, fork_server_fd, transform_table=truncate_two_sites, day_count=24
    ).serve() as federation:
        run_state = await federation.run_study(await federation.submit_and_approve())

    assert (len(run_state.rounds), run_state.validation_errors, run_state.test) == (3, [], {})
