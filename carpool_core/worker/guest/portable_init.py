"""Makes seeded initial weights bit-identical on every CPU, so that a site can verify their digest."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, redispatch_function


class PortableUniformMode(TorchFunctionMode):
    """Computes `Tensor.uniform_` with one rounding. torch's kernel rounds twice on a CPU without fused multiply-add."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.uniform_ and len(args) == 3 and args[0].dtype == torch.float32:
            tensor, (low, high) = args[0], torch.tensor(args[1:], dtype=torch.float32)
            return tensor.copy_(tensor.uniform_(**kwargs or {}).double() * (high - low).double() + low.double())
        if getattr(func, "__module__", None) != "torch.nn.init":
            return func(*args, **kwargs or {})
        with self:  # `nn.init`'s functions call `uniform_`
            return redispatch_function(func, types, args, kwargs)  # type: ignore[no-untyped-call]
