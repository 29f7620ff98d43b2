"""Record homes and command output with a released carpool, from synthetic data.

python -m tests.compatibility.record EXECUTABLE tests/compatibility/COMMIT
"""

import json
import re
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import pandas as pd

from tests.compatibility.scenario import ADD_DEVICE_COMMAND, PARTIES, READ_ONLY_COMMANDS, SITES, TUNE_COMMAND, Cli
from tests.support.commands import wait_until

LINEAR_MODEL = """import torch

def build(sensors, horizon, shapes):
    return torch.nn.Linear(shapes["recent"][0], horizon)

def predict(model, inputs):
    return inputs["centre"] + inputs["scale"] * model(inputs["recent"])

def train(model, batches, learning_rate):
    optimizer = torch.optim.Adam(model.parameters(), learning_rate)
    for inputs, targets in batches:
        optimizer.zero_grad()
        (predict(model, inputs) - targets.nan_to_num()).abs()[~targets.isnan()].mean().backward()
        optimizer.step()
"""
RANGES = "\n[ranges]\ntrials = 2\ntrial_rounds = 2\nlearning_rate = [0.001, 0.01]\n"


def write_data(cli):
    """Write ten days of three sensors for each site, and an hour of GPS points."""
    cli.run("data sample sample")
    for site in SITES:
        source, target = (cli.directory / name / site for name in ("sample", "city"))
        target.mkdir(parents=True)
        pd.read_csv(source / "flow.csv").iloc[:960, :4].to_csv(target / "flow.csv", index=False)
        pd.read_csv(source / "sensors.csv")[:3].to_csv(target / "sensors.csv", index=False)
    shutil.rmtree(cli.directory / "sample")
    rows = [f"cab-{n % 5},2026-03-02 08:{n:02}:00,52.2,0.12,{30 + n % 7}\n" for n in range(60)]
    (cli.directory / "points.csv").write_text("vehicle,time,latitude,longitude,speed (km/h)\n" + "".join(rows))


def create_homes(cli):
    roles = {"hub": "orchestrator", "watchdog": "auditor"} | dict.fromkeys(SITES, "site")
    for name, role in roles.items():
        cli.run(f"init {role} {name} --home {name}")
    cards = " ".join(f"{party}/card.json" for party in PARTIES)
    for name in roles:
        cli.run(f"trust {cards} --home {name}")
    cli.run("relay init --dir server --host localhost")
    cli.run(f"relay add {cards} --dir server")
    cli.join_relay()
    for site in SITES:
        data = f"city/{site}/flow.csv --sensors city/{site}/sensors.csv"
        cli.run(f"site add-data {data} --measure flow --home {site}")
        cli.run(f"site policy --use research --home {site}")
    cli.run("site device add unit-7 --dataset flow --sensor A12@51.5,-0.1 --home city-cabs")
    cli.run("site add-points points.csv --fleet cabs --timezone Europe/London --home city-cabs")
    cli.run("site erase --device cab-4 --yes --home city-cabs")


def submit_study(cli, name, rounds, code=None, spec_suffix=""):
    cli.run(f"study new {name} --dataset flow --rounds {rounds} --wait 0 --home hub")
    spec_path = cli.directory / name / "study.toml"
    spec = re.sub(r"expires = \S+", "expires = 2099-12-31", spec_path.read_text())
    spec_path.write_text(spec + spec_suffix)
    if code:
        (cli.directory / name / "model.py").write_text(code)
    cli.submit_study(name)


def run_studies(cli):
    """Leave a study in each state, and return the output of `study tune`."""
    wait_until(lambda: all(site["datasets"] for site in cli.run_json("study sites --home hub")))
    submit_study(cli, "finished", 2)
    for name in ("waiting", "denied", "revoked"):
        submit_study(cli, name, 2, LINEAR_MODEL)
    submit_study(cli, "tuned", 2, LINEAR_MODEL, RANGES)
    submit_study(cli, "interrupted", 20, LINEAR_MODEL)
    for name in ("finished", "revoked", "tuned", "interrupted"):
        cli.approve_study(name)
    cli.run("site deny denied --reason unneeded --home city-cabs")
    cli.run("site revoke revoked --home city-cabs")
    cli.run("study run finished --home hub")
    cli.run("study model finished --out finished.safetensors --home hub")
    tuning = cli.run_json(TUNE_COMMAND)
    with cli.start("study run interrupted --home hub") as process:
        log = cli.directory / "city-cabs/audit.jsonl"
        applied_count = log.read_text().count('"kind":"applied"')
        wait_until(lambda: log.read_text().count('"kind":"applied"') >= applied_count + 3)
        process.kill()
    return tuning


def write_archive(directory, path):
    def normalize_member(member):
        is_stored = member.isfile() or member.isdir()  # a named pipe is created again on use
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False) if is_stored else None

    with tarfile.open(path, "w:xz", preset=9) as archive:
        for child in sorted(directory.iterdir()):
            archive.add(child, child.name, filter=normalize_member)


def main(executable, output_directory):
    output_directory.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        cli = Cli(executable, Path(directory))
        write_data(cli)
        create_homes(cli)
        with cli.serve_sites():
            outputs = {TUNE_COMMAND: run_studies(cli)}
        for party in PARTIES:
            cli.run(f"audit export --out exports/{party} --home {party}")
        write_archive(cli.directory, output_directory / "homes.tar.xz")
        outputs |= {command: cli.run_json(command) for command in (*READ_ONLY_COMMANDS, ADD_DEVICE_COMMAND)}
        for name, content in {"outputs": outputs, "options": cli.list_options()}.items():
            lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items()]
            (output_directory / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
