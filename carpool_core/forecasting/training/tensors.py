"""Converts named weights to and from safetensors and the flat vector that is aggregated."""

import math
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from carpool_core.common.arrays import FloatArray
from carpool_core.errors import CarpoolError

type Arrays = dict[str, NDArray[Any]]
type TensorShapes = tuple[tuple[str, tuple[int, ...]], ...]

MAX_PARAMETERS = 10_000_000
MAX_WEIGHTS_BYTES = 4 * MAX_PARAMETERS + (1 << 20)


def _read_arrays(data: bytes, description: str, remedy: str) -> Arrays:
    """Parse safetensors. On failure, raise CarpoolError with `description` and `remedy`."""
    try:
        return safetensors.numpy.load(data)
    # safetensors raises the last three for a dtype or shape that numpy does not support.
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise CarpoolError(f"{description} cannot be read as safetensors", remedy) from error


def read_versioned_arrays(data: bytes, description: str, remedy: str, max_version: int) -> Arrays:
    """Parse safetensors. Raise CarpoolError if its `version` is missing or exceeds `max_version`."""
    arrays = _read_arrays(data, description, remedy)
    if (stored_version := arrays.get("version")) is None or stored_version.size != 1:
        raise CarpoolError(f"{description} is damaged", remedy)
    if stored_version.item() > max_version:
        raise CarpoolError(f"{description} was written by a newer carpool", "Upgrade carpool")
    return arrays


def write_arrays(arrays: Arrays) -> bytes:
    """Serialize `arrays` as safetensors."""
    # safetensors writes the raw buffer and ignores strides, so arrays must be C-contiguous.
    return safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in arrays.items()})


def read_weights(data: bytes) -> Arrays:
    """Parse untrusted weights. Raise CarpoolError unless they are 1 to MAX_PARAMETERS finite float32s."""
    remedy = f"Give a safetensors file of 1 to {MAX_PARAMETERS:,} finite float32 weights"
    if len(data) > MAX_WEIGHTS_BYTES:
        raise CarpoolError("The starting weights are too large", remedy)
    weights = _read_arrays(data, "The starting weights", remedy)
    if not 0 < sum(array.size for array in weights.values()) <= MAX_PARAMETERS:
        raise CarpoolError("The starting weights are empty or have too many parameters", remedy)
    if any(array.dtype != np.float32 or not np.isfinite(array).all() for array in weights.values()):
        raise CarpoolError("The starting weights hold something other than finite float32 numbers", remedy)
    return weights


def get_shapes(weights: Arrays) -> TensorShapes:
    """Return (name, shape) pairs, sorted by name."""
    return tuple((name, weights[name].shape) for name in sorted(weights))


def flatten_weights(weights: Arrays) -> FloatArray:
    """Concatenate all arrays into one vector, in name order."""
    return np.concat([weights[name].ravel() for name in sorted(weights)])


def unflatten_weights(flat: FloatArray, shapes: TensorShapes) -> Arrays:
    """Split the output of `flatten_weights` into named views of `flat`."""
    spans = pairwise(accumulate((math.prod(shape) for _, shape in shapes), initial=0))
    return {name: flat[start:end].reshape(shape) for (name, shape), (start, end) in zip(shapes, spans, strict=True)}


def add_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Return `arrays` with each key changed to `prefix/key`."""
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def select_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Return the arrays whose key starts with `prefix/`, with that prefix removed."""
    key_prefix = f"{prefix}/"
    return {name.removeprefix(key_prefix): array for name, array in arrays.items() if name.startswith(key_prefix)}
