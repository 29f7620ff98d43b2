"""These tests fail if a torch release invalidates a patch in `torch_patches`."""

import subprocess
import sys

import pytest

PATCHED_IMPORT_SCRIPT = """
import sys
from carpool_core.worker.guest.preload import warm_up

warm_up()
assert not {"sympy", "torch._dynamo.eval_frame"} & set(sys.modules), "torch imported its compiler during warm_up"
"""
TRAINING_SCRIPT = """
import hashlib, torch
torch.set_num_threads(1)
torch.manual_seed(0)
nn = torch.nn
first = nn.Sequential(nn.Conv1d(6, 6, 3, padding=1), nn.BatchNorm1d(6), nn.TransformerEncoderLayer(8, 2, 16))
last = nn.LSTM(8, 8)
nn.utils.skip_init(nn.Embedding, 2, 2)
optimizer = torch.optim.AdamW([*first.parameters(), *last.parameters()])
for _ in range(3):
    optimizer.zero_grad()
    distribution = torch.distributions.Laplace(last(first(torch.randn(4, 6, 8)))[0], 1)
    distribution.log_prob(torch.ones(8)).sum().neg().backward()
    optimizer.step()
print(torch.cuda.is_available(), hashlib.sha256(last.weight_ih_l0.detach().numpy().tobytes()).hexdigest())
"""


def run_script(script):
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_training_is_bitwise_identical_to_unpatched_torch():
    assert run_script(PATCHED_IMPORT_SCRIPT + TRAINING_SCRIPT) == run_script(TRAINING_SCRIPT)


@pytest.mark.parametrize(
    "statement",
    [
        "assert torch._dynamo.is_compiling() is False; assert torch._dynamo.__file__.endswith('__init__.py')",
        "from torch.distributions.normal import Normal; assert torch.distributions.Normal is Normal",
        "from torch.export.passes import move_to_device_pass; assert torch.export.export",
        "from torch._dynamo.config import cache_size_limit; assert torch._dynamo.config.cache_size_limit",
        "assert torch.compile(torch.sin, backend='eager')(torch.zeros(1)) == 0",
        "assert torch.nn.LSTM(2, 5, device='meta')(torch.zeros(4, 2, device='meta'))[0].shape == (4, 5)",
    ],
)
def test_compiler_and_optional_modules_work_after_patching(statement):
    run_script(f"{PATCHED_IMPORT_SCRIPT}import torch; {statement}")


def test_unpatched_torch_still_does_what_the_patches_prevent(tmp_path):
    run_script(f"""
import os, sys
os.environ["TORCHINDUCTOR_CACHE_DIR"] = {str(tmp_path / "cache")!r}
import torch
assert "cuda" in sys.modules or not torch.version.cuda, "torch no longer imports NVIDIA's bindings"
torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()
assert "torch._dynamo" in sys.modules, "optimizers no longer import the compiler"
assert os.path.isdir(os.environ["TORCHINDUCTOR_CACHE_DIR"]), "the compiler no longer creates its cache directory"
""")
