"""Run the faults read from standard input, inside this process's own network and mount namespaces."""

import asyncio
import json
import os
import socket
import sys
import time
from itertools import count
from pathlib import Path

from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_core.worker.host.trainer import EXECUTOR_MODULE
from tests.faults.fault_cases import MAINTENANCE_ACTIONS, Fault
from tests.faults.fault_runner import run_fault, run_soak_test
from tests.faults.party_process import run_ip_command
from tests.faults.process_cluster import ProcessCluster

MAX_STUDIES_PER_CLUSTER = 8  # each check rereads all the cluster's logs


def run_faults(directory, faults, fork_server_socket):
    """Consume `faults` and print one JSON result each, reusing a cluster while its studies succeed."""
    for cluster_index in count():
        if not faults:
            return
        with ProcessCluster(directory / str(cluster_index), faults[0].topology, fork_server_socket) as cluster:
            for _ in range(MAX_STUDIES_PER_CLUSTER):
                fault, start_time, note, survived = faults.pop(0), time.monotonic(), "", True
                try:
                    if fault.action == "soak":
                        note = run_soak_test(cluster, fork_server_socket, fault.round)
                    else:
                        run_fault(cluster, fork_server_socket, fault)
                except Exception as error:
                    note, survived = f"{fault}: {error!r}; see {cluster.directory}", False
                seconds = time.monotonic() - start_time
                print(
                    json.dumps({"kind": fault.kind, "survived": survived, "note": note, "seconds": seconds}), flush=True
                )
                is_reusable = survived and fault.action not in (*MAINTENANCE_ACTIONS, "slow link")
                if not (is_reusable and faults and faults[0].topology == fault.topology and faults[0].action != "soak"):
                    break


if __name__ == "__main__":
    run_ip_command("link set lo up")
    with asyncio.Runner() as runner:
        fork_server = runner.run(ForkServerClient.start(EXECUTOR_MODULE))
        requested_faults = [Fault(**fields) for fields in json.load(sys.stdin)]
        run_faults(Path(sys.argv[1]), requested_faults, socket.socket(fileno=os.dup(fork_server.fileno())))
        runner.run(fork_server.close())
