"""Every patch of torch: it is imported without its compiler, which would double its import time.

The patches depend on torch's internals, so pyproject.toml pins its minor version, and
tests/unit/worker/test_torch_patches.py fails if one of them stops working.
"""

import importlib
import os
import sys
from types import ModuleType
from typing import Any

_COMPILER = "torch._dynamo"
_compiler_stub = ModuleType(_COMPILER)


def load_torch() -> None:
    """Import torch, with a stub in place of the compiler that imports the real module on first use."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = "/"  # otherwise the compiler searches for a writable directory
    sys.modules["cuda"] = None  # type: ignore[assignment]  # NVIDIA's bindings, optional for torch
    # Every optimizer imports the compiler only to disable it.
    vars(_compiler_stub).update(disable=_return_undecorated, graph_break=lambda *_: None, __getattr__=_load_attribute)
    sys.modules[_COMPILER] = _compiler_stub
    vars(importlib.import_module("torch"))["_dynamo"] = _compiler_stub


def _load_attribute(name: str) -> Any:
    """Return attribute `name` of the real compiler. Introspection of the stub does not import it."""
    if name.startswith("__") and name != "__path__":  # importing a submodule reads `__path__`
        raise AttributeError(name)
    if sys.modules.get(_COMPILER) is _compiler_stub:
        del sys.modules[_COMPILER], vars(sys.modules["torch"])["_dynamo"]
    return getattr(importlib.import_module(_COMPILER), name)


def _return_undecorated(function: Any = None, *_: object, **__: object) -> Any:
    return function or _return_undecorated
