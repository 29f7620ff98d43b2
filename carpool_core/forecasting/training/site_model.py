"""Model data that stays at a site: local parameters between rounds, and the final model."""

import json
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from carpool_core.common.arrays import FloatArray, IntArray
from carpool_core.errors import CarpoolError
from carpool_core.forecasting.features.neighbors import NEIGHBOR_COUNT, NO_SENSOR
from carpool_core.forecasting.training import tensors
from carpool_core.forecasting.training.tensors import Arrays

_VERSION = 2


@dataclass(frozen=True, eq=False)
class SiteModel:
    """Parameters and neighbors indexed by `sensor_keys`. Only a final model has an `interval_table`."""

    sensor_keys: tuple[str, ...]
    neighbors: IntArray
    parameters: Arrays
    """Keys are `sensor/...` (one row per sensor), `site/...` and, in a final model, `shared/...`."""
    interval_table: FloatArray | None = None
    partner: SiteModel | None = None
    """The second model of an ensemble, for the same sensors."""
    partner_weight: float = 0
    """The share of `partner` in the forecast."""

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Parse the output of `to_bytes`. Raise CarpoolError if it is corrupt or of a newer version."""
        remedy = "Restore it from a backup, or train it again"
        arrays = tensors.read_versioned_arrays(data, "The site's model", remedy, _VERSION)
        try:
            keys = tuple(json.loads(arrays["sensor_keys"].tobytes()))
            model = replace(cls._from_arrays(keys, arrays), interval_table=arrays.get("interval_table"))
            if partner := tensors.select_prefix("partner", arrays):
                weight = float(partner["weight"].item())
                model = replace(model, partner=cls._from_arrays(keys, partner), partner_weight=weight)
            return model
        except (KeyError, TypeError, ValueError) as error:
            raise CarpoolError("The site's model is damaged", remedy) from error

    @classmethod
    def _from_arrays(cls, keys: tuple[str, ...], arrays: Arrays) -> Self:
        neighbors, parameters = arrays["neighbours"], tensors.select_prefix("parameters", arrays)
        if (
            neighbors.shape != (len(keys), NEIGHBOR_COUNT)
            or not np.isin(neighbors, np.arange(NO_SENSOR, len(keys))).all()
            or any(len(rows) != len(keys) for rows in tensors.select_prefix("sensor", parameters).values())
        ):
            raise ValueError(f"neighbors or per-sensor parameters are invalid for {len(keys)} sensors")
        return cls(keys, neighbors, parameters)

    def to_bytes(self) -> bytes:
        """Serialize as versioned safetensors."""
        arrays: Arrays = {
            **self._to_arrays(),
            "version": np.array(_VERSION, np.int64),
            "sensor_keys": np.frombuffer(json.dumps(self.sensor_keys).encode(), np.uint8),
        }
        if self.interval_table is not None:
            arrays["interval_table"] = self.interval_table
        if self.partner:
            weight = np.array(self.partner_weight, np.float64)
            arrays |= tensors.add_prefix("partner", self.partner._to_arrays() | {"weight": weight})
        return tensors.write_arrays(arrays)

    def _to_arrays(self) -> Arrays:
        return tensors.add_prefix("parameters", self.parameters) | {"neighbours": self.neighbors}

    def reindex_sensors(self, initial: SiteModel) -> Self:
        """Return a copy for the sensors of `initial`: erased ones are dropped, new ones take its rows.

        Raise CarpoolError if the local parameters of the two models differ in shape.
        """
        old_rows = {key: row for row, key in enumerate(self.sensor_keys)}
        source_rows = np.array([old_rows.get(key, NO_SENSOR) for key in initial.sensor_keys], np.int64)
        retained = source_rows != NO_SENSOR
        # The extra last entry maps NO_SENSOR (-1) to itself.
        new_rows = np.full(len(self.sensor_keys) + 1, NO_SENSOR)
        new_rows[source_rows[retained]] = np.flatnonzero(retained)
        neighbors = initial.neighbors.copy()
        neighbors[retained] = new_rows[self.neighbors[source_rows[retained]]]

        if self._get_local_shapes() != initial._get_local_shapes():
            raise CarpoolError("The site's model was made by another model.py", "Use it with its own study")
        new_arrays = {name: array.copy() for name, array in tensors.select_prefix("sensor", initial.parameters).items()}
        for name, array in new_arrays.items():
            array[retained] = self.parameters[f"sensor/{name}"][source_rows[retained]]
        parameters = self.parameters | tensors.add_prefix("sensor", new_arrays)
        model = replace(self, sensor_keys=initial.sensor_keys, neighbors=neighbors, parameters=parameters)
        return replace(model, partner=self.partner.reindex_sensors(initial)) if self.partner else model

    def _get_local_shapes(self) -> tuple[dict[str, tuple[int, ...]], tensors.TensorShapes]:
        """Return the shapes of one row of each per-sensor parameter, and of the per-site parameters."""
        row_shapes = {name: array.shape[1:] for name, array in tensors.select_prefix("sensor", self.parameters).items()}
        return row_shapes, tensors.get_shapes(tensors.select_prefix("site", self.parameters))
