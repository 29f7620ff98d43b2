"""The model, and a filter that reports the size of a site's first upload."""

import torch
from nvflare.apis.dxo import from_shareable
from nvflare.apis.filter import Filter


class FlatModel(torch.nn.Module):
    """A model whose only parameter is one vector of `size` elements."""

    def __init__(self, size):
        super().__init__()
        self.size = size
        self.weights = torch.nn.Parameter(torch.randn(size) / 10)


class UploadSizeFilter(Filter):
    """Prints the serialized size of the first upload."""

    has_reported = False  # report only once, so that the timed rounds are unaffected

    def process(self, shareable, fl_ctx):
        if not self.has_reported:
            tensor = from_shareable(shareable).data["weights"]
            size = len(tensor.serialize()) if hasattr(tensor, "serialize") else tensor.nbytes
            print(f"upload of {size} bytes", flush=True)
            self.has_reported = True
        return shareable
