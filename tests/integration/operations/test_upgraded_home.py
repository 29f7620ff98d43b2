"""A home of commit f8bf01a, through a key rotation, a backup and a restore."""

import shutil
import tarfile

from tests.compatibility.scenario import PARTIES, Cli
from tests.compatibility.test_released_homes import RELEASE_DIRECTORY
from tests.support.commands import CLI_PATH

FORECAST_COMMAND = "site forecast --study finished --as-of latest --home city-cabs"


def test_released_home_forecasts_and_verifies_after_rotation_and_restore(tmp_path, monkeypatch):
    with tarfile.open(RELEASE_DIRECTORY / "homes.tar.xz") as archive:
        archive.extractall(tmp_path, filter="tar")
    cli = Cli(CLI_PATH, tmp_path)
    monkeypatch.setenv("CARPOOL_BACKUP_PASSPHRASE", "passphrase")
    rows = cli.run_json(FORECAST_COMMAND)["rows"]
    cli.run("rotate-keys --home city-cabs")
    cli.run("backup cabs.backup --home city-cabs")
    shutil.rmtree(tmp_path / "city-cabs")
    cli.run("restore cabs.backup --home city-cabs")

    assert cli.run_json(FORECAST_COMMAND)["rows"] == rows != []
    for party in PARTIES:
        cli.run(f"audit export --out later/{party}.zip --home {party}")
    result = cli.run_json("audit verify later --home watchdog")
    assert (result["findings"], [gap["party"] for gap in result["gaps"]]) == ([], ["city-cabs"])
