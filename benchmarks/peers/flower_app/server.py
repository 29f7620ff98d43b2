"""A study's rounds in Flower's simulator. Runs in Flower's environment."""

import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation

from benchmarks.peers import plaintext_study
from benchmarks.peers.flower_app import client


def main(directory: Path, site_count: int) -> None:
    server = ServerApp()

    @server.main()
    def run_rounds(grid: Grid, _: Context) -> None:
        grid.pull_interval = 0.02  # 0.1 by default
        while len(nodes := list(grid.get_node_ids())) < site_count:
            time.sleep(0.02)

        def query_nodes(kind: str, state: bytes = b"") -> list[ConfigRecord]:
            content = RecordDict({"request": ConfigRecord({"directory": str(directory), "state": state})})
            replies = grid.send_and_receive([Message(content, node, kind) for node in nodes])
            return [reply.content["response"] for reply in replies]

        plaintext_study.run_study(
            directory,
            query_nodes("query")[0]["weights"],
            partial(query_nodes, "train"),
            partial(query_nodes, "evaluate"),
        )

    backend = {
        "client_resources": {"num_cpus": 1, "num_gpus": 0},  # by default a client takes two cores
        "init_args": {"num_cpus": os.process_cpu_count(), "_temp_dir": tempfile.mkdtemp()},
    }
    run_simulation(server, client.app, site_count, backend_config=backend)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
