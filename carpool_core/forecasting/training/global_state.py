"""The global model state between rounds, which must be bitwise identical at every site."""

import hashlib
import math
from collections.abc import Container
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from carpool_core.common.arrays import DoubleArray, FloatArray
from carpool_core.errors import CarpoolError
from carpool_core.forecasting.training import tensors
from carpool_core.forecasting.training.config import TrainingConfig
from carpool_core.forecasting.training.early_stopping import has_regressed
from carpool_core.forecasting.training.tensors import Arrays, TensorShapes

_VERSION = 2


@dataclass(frozen=True, eq=False)
class GlobalModelState:
    """Immutable shared weights and server optimizer state, as flat float32 vectors."""

    shapes: TensorShapes
    weights: FloatArray
    momentum: FloatArray
    best_weights: FloatArray
    """The weights that had the lowest validation error."""
    history: tuple[float, ...]
    """The validation MAE of each round that reported one."""
    round_count: int
    salt: bytes = field(default=b"", repr=False)
    """A secret of the members. Without it, `digest` cannot confirm a guess of the weights."""

    def __post_init__(self) -> None:
        for vector in (self.weights, self.momentum, self.best_weights):
            vector.flags.writeable = False

    @classmethod
    def from_weights(cls, weights: bytes) -> Self:
        """Return the state before round 1. Raise CarpoolError unless `weights` is valid safetensors."""
        arrays = tensors.read_weights(weights)
        flat = tensors.flatten_weights(arrays)
        return cls(tensors.get_shapes(arrays), flat, np.zeros_like(flat), flat, (), 0)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Parse the output of `to_bytes`. Raise CarpoolError if it is corrupt or of a newer version."""
        remedy = "Restore it from a backup, or start the study again"
        arrays = tensors.read_versioned_arrays(data, "The model's state", remedy, _VERSION)
        try:
            weights = tensors.select_prefix("weights", arrays)
            flat, momentum, best = tensors.flatten_weights(weights), arrays["momentum"], arrays["best"]
            if any(vector.dtype != np.float32 or vector.shape != flat.shape for vector in (flat, momentum, best)):
                raise ValueError(f"weights, momentum and best must be float32 with shape {flat.shape}")
            history = tuple(map(float, arrays["history"].tolist()))
            salt = arrays["salt"].tobytes() if "salt" in arrays else b""
            return cls(tensors.get_shapes(weights), flat, momentum, best, history, int(arrays["steps"].item()), salt)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise CarpoolError("The model's state is damaged", remedy) from error

    def to_bytes(self) -> bytes:
        """Serialize as versioned safetensors."""
        return tensors.write_arrays(self._arrays)

    @cached_property
    def digest(self) -> bytes:
        """The SHA-256 of the name, shape and content of every array."""
        # Not a hash of `to_bytes`: the file layout may differ between the sites' safetensors releases.
        digest = hashlib.sha256(b"carpool model state")
        for name, array in sorted(self._arrays.items()):
            digest.update(f"{len(name.encode())} {name} {array.shape}".encode())
            digest.update(np.ascontiguousarray(array))
        return digest.digest()

    @property
    def parameter_count(self) -> int:
        """The number of shared scalar parameters."""
        return len(self.weights)

    def compute_update(self, trained: Arrays, buffers: Container[str], config: TrainingConfig) -> FloatArray:
        """Return a site's update: its `trained` weights minus `weights`.

        For the entries named in `buffers`, the update also cancels the momentum that `apply_update` adds, so that
        they become the sites' plain average. Momentum could make a running variance negative.
        """
        update, decay = tensors.flatten_weights(trained) - self.weights, config.outer_momentum
        momentum = tensors.unflatten_weights(self.momentum, self.shapes)
        for name, view in tensors.unflatten_weights(update, self.shapes).items():
            if name in buffers:
                view[...] = (view - decay**2 * momentum[name]) / (1 + decay)
        return update

    def apply_update(
        self, average: FloatArray | DoubleArray, mae: float | None, config: TrainingConfig, salt: bytes = b""
    ) -> Self:
        """Return the state after a Nesterov momentum step on the sites' `average` update. Raise ValueError if invalid.

        `mae` is the pooled validation error of `self`, measured before the update. `salt` is the new state's.
        """
        update = average.astype(np.float32)
        if update.shape != self.weights.shape or not np.isfinite(update).all():
            raise ValueError(f"average has shape {update.shape}, and must be finite with shape {self.weights.shape}")
        # Separate multiplies and adds round identically on every CPU; fused multiply-add would not.
        decay = np.float32(config.outer_momentum)
        momentum = decay * self.momentum + update
        weights = self.weights + (decay * momentum + update)

        best_weights, history = self.best_weights, self.history
        if mae is not None and math.isfinite(mae):
            if mae <= min(history, default=math.inf):
                best_weights = self.weights
            history = (*history, float(mae))
        return type(self)(self.shapes, weights, momentum, best_weights, history, self.round_count + 1, salt)

    def serialize_final_weights(self) -> bytes:
        """Return `weights` as safetensors, or `best_weights` if the validation error has regressed."""
        final_weights = self.best_weights if has_regressed(self.history) else self.weights
        return tensors.write_arrays(tensors.unflatten_weights(final_weights, self.shapes))

    def serialize_weights(self) -> bytes:
        """Return `weights` as safetensors."""
        return tensors.write_arrays(tensors.unflatten_weights(self.weights, self.shapes))

    @cached_property
    def _arrays(self) -> Arrays:
        # A state without a salt is written as version 1, so that a stored one keeps its digest.
        salt: Arrays = {"salt": np.frombuffer(self.salt, np.uint8)} if self.salt else {}
        return tensors.add_prefix("weights", tensors.unflatten_weights(self.weights, self.shapes)) | {
            **salt,
            "version": np.array(_VERSION if self.salt else 1, np.int64),
            "momentum": self.momentum,
            "best": self.best_weights,
            "history": np.array(self.history, np.float64),
            "steps": np.array(self.round_count, np.int64),
        }
