"""The wheel installs no top-level name that a user's own module could shadow."""

import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

ROOT = Path(__file__).parents[2]
ROLES = ("auditor", "cli", "console", "core", "datasite", "orchestrator", "policy")


def test_wheel_has_only_typed_carpool_packages(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    with ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        paths = wheel.namelist()

    packages = {path.partition("/")[0] for path in paths if ".dist-info/" not in path}
    assert packages == {"carpool", *(f"carpool_{role}" for role in ROLES)}
    assert {f"{package}/py.typed" for package in packages} <= set(paths)
