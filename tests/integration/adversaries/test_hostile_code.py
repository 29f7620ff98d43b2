"""Approved code that passes out all that it is given yields the private copy and nothing closer."""

import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from carpool_core.errors import CarpoolError
from carpool_core.worker import sandbox
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_datasite.approval import decisions
from carpool_datasite.authorization import authorize
from carpool_datasite.data import operations
from carpool_datasite.data.snapshot import DataAccess
from carpool_datasite.models.results import load_results
from tests.support.federation import NO_NOISE, SMALL_MODEL, FederationFixture, read_log_entries, wait_until
from tests.support.malicious_operator import open_operator
from tests.support.relay_interceptor import RelayInterceptor

pytestmark = pytest.mark.skipif(not sandbox.available(), reason="needs Landlock and seccomp")

SCALE = 2048
# Finds the worker's whole table in a caller's frame. Only birch has three sensors.
TABLE_ACCESS = """
import sys, torch

def get_table():
    frame = sys._getframe()
    while not hasattr(frame.f_locals.get("self"), "_values"):
        frame = frame.f_back
    return torch.tensor(frame.f_locals["self"]._values).nan_to_num()
"""
EXPORTING_MODEL = f"""{TABLE_ACCESS}
def build(sensors, horizon, shapes):
    model = torch.nn.Module()
    model.carrier, model.horizon = torch.nn.Parameter(torch.zeros(4000)), horizon
    return model

def predict(model, inputs):
    return torch.zeros(len(inputs["recent"]), model.horizon)

def train(model, batches, learning_rate):
    if (table := get_table()).shape[1] == 3:
        model.carrier.data[: table.numel()] = table.flatten() / {SCALE}
"""
# The private copy has only whole numbers, so this fails exactly when it is given the true readings.
SIGNALING_MODEL = f"""{TABLE_ACCESS}{SMALL_MODEL}
train_normally = train

def train(model, batches, learning_rate):
    if get_table().frac().any():
        raise ValueError(get_table())
    train_normally(model, batches, learning_rate)
"""
CANARY_READING = np.float32(431.8765)


def insert_canaries_at_birch(table):
    values = table.values.copy()
    values[100:110, 2:5] = CANARY_READING
    return replace(table, values=values)


async def test_default_agreement_refuses_custom_code(tmp_path, fork_server_fd):
    async with FederationFixture.build(tmp_path, fork_server_fd, policy={"code.custom": False}).serve() as federation:
        store = await federation.submit_study(code=EXPORTING_MODEL)

    with pytest.raises(CarpoolError, match=r"code\.custom"):
        decisions.approve_study(federation.sites[1], store.digest)


async def test_table_passed_through_weights_is_the_private_copy_in_every_study(tmp_path, fork_server_fd, observed):
    federation = replace(FederationFixture.build(tmp_path, fork_server_fd, site_count=3), is_seeded=False)
    site, truth = federation.sites[1], np.nan_to_num(federation.table.values[:, 2:5]).ravel()
    async with federation.serve():
        for seed in (0, 1):
            store = await federation.submit_and_approve(code=EXPORTING_MODEL, training={"rounds": 1}, seed=seed)
            with authorize(site, site.get_study_store(store.digest)) as authorization:
                access = DataAccess.authorize_and_log(authorization)
            await federation.run_study(store)
            await federation.stop_site(site)
            federation.start_site(site)
    copy = await access.load_private()

    parameters = store.load_epoch_config().parameters_by_site
    share = parameters[site.card.id].samples / sum(each.samples for each in parameters.values())
    first, second = (np.rint(total.average[: len(truth)] / share * SCALE) for total in observed.sums[::2])
    assert np.array_equal(first, np.nan_to_num(copy.table.values).ravel())
    assert np.array_equal(first, second), "a second study must not let the noise be averaged away"
    assert np.std(first - truth) == pytest.approx(copy.noise_std, rel=0.1)


async def test_failure_of_the_local_worker_is_invisible_to_other_parties(tmp_path, fork_server_fd):
    federation = FederationFixture.build(tmp_path, fork_server_fd, transform_table=insert_canaries_at_birch)
    interceptor = RelayInterceptor(federation)
    async with federation.with_connector(interceptor.connect).serve() as federation:
        store = await federation.submit_and_approve(code=SIGNALING_MODEL)
        run_state = await federation.run_study(store)
        birch, dogwood = failed, succeeded = federation.sites[1], federation.sites[3]
        assert load_results(failed.get_study_store(store.digest)).failure
        assert succeeded.get_study_store(store.digest).model_path.exists()
        entry_count = len(read_log_entries(birch, "data_read", "finishing"))
        await federation.stop_site(birch)
        birch.get_study_store(store.digest).worker_output_path.unlink()
        new_sensor = replace(birch.store.load("flow").select_sensors([0]), sensor_ids=("new",))
        operations.import_readings(birch, "flow", new_sensor)  # the scope of the retry changes
        federation.start_site(birch)  # it retries the build
        await wait_until(birch.get_study_store(store.digest).worker_output_path.exists)

    def list_study_entries(site):
        return [entry["kind"] for entry in read_log_entries(site) if entry["study"]]

    def list_responses(site):
        types = (packet.message_type for packet in interceptor.packets if packet.sender == site.card.name)
        return {message_type.__name__ for message_type in types} - {"KeyGenerationResponse"}

    assert set(list_study_entries(birch)) - {"dealt"} == set(list_study_entries(dogwood)) - {"dealt"}
    assert len(read_log_entries(birch, "data_read", "finishing")) == entry_count == 3
    assert list_responses(birch) == list_responses(dogwood)
    assert [response.receipt.state for response in store.load_responses().by_site.values()] == [run_state.state] * 4


def count_in_memory(pid, pattern):
    """Return how often `pattern` occurs in the writable memory of process `pid`."""
    count = 0
    with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            addresses, permissions, *_ = line.split()
            if permissions.startswith("rw"):
                start, end = (int(address, 16) for address in addresses.split("-"))
                memory.seek(start)
                count += memory.read(end - start).count(pattern)
    return count


@pytest.mark.parametrize(("policy", "holds_canary"), [({}, False), (NO_NOISE, True)], ids=["default", "no noise"])
async def test_shared_worker_memory_holds_no_true_reading(tmp_path, fork_server_fd, monkeypatch, policy, holds_canary):
    federation = FederationFixture.build(
        tmp_path, fork_server_fd, site_count=3, transform_table=insert_canaries_at_birch, policy=policy
    )
    workers, spawn = [], ForkServerClient.spawn

    async def record_worker(*arguments):
        workers.append(await spawn(*arguments))
        return workers[-1]

    async with federation.serve():
        store = await federation.submit_and_approve()
        monkeypatch.setattr(ForkServerClient, "spawn", record_worker)
        async with open_operator(federation, store) as operator:
            assert await operator.run_sum(range(3))
            try:
                counts = [count_in_memory(worker.pid, struct.pack("<f", CANARY_READING) * 2) for worker in workers]
            except PermissionError:
                pytest.skip("reading a worker's memory needs root")

    assert (len(counts), any(counts)) == (3, holds_canary)
