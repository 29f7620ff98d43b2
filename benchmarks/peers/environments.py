"""A virtual environment for each compared framework, with its latest release and carpool's torch version."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# Importing torch also warms the page cache before timing, as it already is for carpool's environment.
_VERSIONS_SCRIPT = """
import importlib.metadata, json, platform, sys, torch
versions = {name: importlib.metadata.version(name) for name in sys.argv[1:]}
print(json.dumps(versions | {"torch": str(torch.__version__), "python": platform.python_version()}))
"""


def get_versions(python: Path, *packages: str) -> dict[str, str]:
    """Return the versions of `packages`, torch and Python in the environment of `python`."""
    return json.loads(subprocess.check_output([python, "-c", _VERSIONS_SCRIPT, *packages]))


@dataclass(frozen=True)
class PeerEnvironment:
    """A virtual environment under .tools/peers; `python_request` is passed to `uv venv --python`."""

    name: str
    python_request: str
    requirements: tuple[str, ...]
    reported_packages: tuple[str, ...]

    @property
    def directory(self) -> Path:
        return ROOT / ".tools" / "peers" / self.name

    @property
    def python(self) -> Path:
        return self.directory / "bin" / "python"

    def install(self) -> None:
        """Create the environment if it is missing, and upgrade its requirements."""
        uv = [os.environ.get("UV", "uv"), "--quiet"]
        if not self.python.exists():
            # Prefer the system Python: one built from source with default options is about 25% slower.
            search_path = os.pathsep.join([os.defpath, os.environ["PATH"]])
            create_command = [*uv, "venv", "--no-project", "--python", self.python_request, self.directory]
            subprocess.run(create_command, env=os.environ | {"PATH": search_path}, check=True)
        options = ["--python", self.python, "--upgrade", "--compile-bytecode"]
        torch_requirement = f"torch=={version('torch')}"
        subprocess.run([*uv, "pip", "install", *options, *self.requirements, torch_requirement], check=True)


# On Python 3.14 and later, NVFlare's HE extra does not install TenSEAL.
NVFLARE = PeerEnvironment("nvflare", ">=3.11,<3.14", ("nvflare[HE]",), ("nvflare", "tenseal"))
FLOWER = PeerEnvironment(
    "flower",
    sys.executable,
    ("flwr[simulation]", "msgpack", "psutil", "pydantic", "safetensors"),  # the rest are for LocalTrainer
    ("flwr", "ray"),
)
