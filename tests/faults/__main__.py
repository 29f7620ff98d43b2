"""The fault campaign: `make faults`. Exits non-zero unless every study survived its fault."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from carpool_cli.output import print_status_line, print_table
from tests.faults.fault_cases import Fault, list_all_faults, list_quick_faults

UNSHARE_COMMAND = ["unshare", "--map-root-user", "--net", "--mount"]


def run_worker(faults, directory):
    """Run `faults` in a worker process with its own namespaces, and return one result per fault."""
    command = [*UNSHARE_COMMAND, sys.executable, "-m", "tests.faults.worker", directory]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:
        with worker.stdin:
            json.dump([asdict(fault) for fault in faults], worker.stdin)
        results = []
        for result in map(json.loads, worker.stdout):
            results.append(result)
            outcome = "survived" if result["survived"] else "FAILED"
            print_status_line(f"{outcome}: {result['kind']} ({result['seconds']:.0f} s) {result['note']}")
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="one fault of each kind, and no soak")
    parser.add_argument("--only", default="", help="only faults whose description contains this text")
    parser.add_argument("--soak", type=int, default=1000, help="rounds in the soak test")
    parser.add_argument("--jobs", type=int, default=3)
    options = parser.parse_args()

    soak = Fault(f"a soak of {options.soak:,} rounds", "soak", round=options.soak)
    faults = list_quick_faults(options.seed) if options.quick else [soak, *list_all_faults(options.seed)]
    faults = sorted((fault for fault in faults if options.only in str(fault)), key=lambda fault: fault.topology)
    directory, job_count = Path(tempfile.mkdtemp(prefix="carpool-faults-")), min(options.jobs, len(faults))
    with ThreadPoolExecutor(job_count) as threads:
        batches = [faults[job_index::job_count] for job_index in range(job_count)]
        directories = [directory / str(job_index) for job_index in range(job_count)]
        results = [result for batch in threads.map(run_worker, batches, directories) for result in batch]

    attempted = Counter(fault.kind for fault in faults)
    survived = Counter(result["kind"] for result in results if result["survived"])
    rows = [(kind, count, survived[kind]) for kind, count in attempted.items()]
    print_table(
        ["fault", "tried", "survived"],
        [*rows, ("all", attempted.total(), survived.total())],
        numeric_columns=["tried", "survived"],
    )
    for result in results:
        if result["note"]:
            print(result["note"])
    if survived != attempted:
        sys.exit(1)
    shutil.rmtree(directory)


if __name__ == "__main__":
    main()
