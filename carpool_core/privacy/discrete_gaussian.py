"""Discrete Gaussian noise that is a pseudorandom function of a key, a sensor and a time slot.

A sample inverts the cumulative distribution at a uniform 256-bit number from AES-256 in counter mode. Its first
16 bits decide almost every sample, so the other 240 are generated only where they are needed.
"""

import decimal
import hashlib
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from carpool_core.common.arrays import FloatArray, IntArray

UNIFORM_BITS = 256
_UNIFORM_DTYPE = "S32"  # big-endian, so that byte order is numeric order
_PREFIXES_PER_BLOCK = 8
_STREAM_COUNT = 4  # counter modulo 4: 0 for the prefixes, 1 and 2 for the remaining bits
_TAIL_SCALES = 19  # beyond this many scales, a probability is below 2**-256

type CounterBlocks = NDArray[np.uint64]  # [..., 2]: the two halves of an AES block


class _InverseCdf(NamedTuple):
    minimum: int
    # Cumulative weights of all values but the last.
    boundaries: NDArray[np.bytes_]
    # The sample for each 16-bit prefix; NaN if a boundary shares that prefix.
    by_prefix: FloatArray


@lru_cache(maxsize=8)
def compute_weights(scale: float) -> tuple[int, ...]:
    """Return the probabilities of -n, ..., n in units of 2**-256, each rounded down, with the remainder at 0."""
    with decimal.localcontext(prec=100):
        ratio = (-1 / (2 * decimal.Decimal(scale) ** 2)).exp()
        ratio_squared, density, tail = ratio * ratio, decimal.Decimal(1), []
        for _ in range(int(_TAIL_SCALES * scale) + 1):
            density, ratio = density * ratio, ratio * ratio_squared
            tail.append(density)
        normalizer = 2**UNIFORM_BITS / (1 + 2 * sum(tail, decimal.Decimal()))
        weights = [weight for density in tail if (weight := int(density * normalizer))]
    return (*reversed(weights), 2**UNIFORM_BITS - 2 * sum(weights), *weights)


@lru_cache(maxsize=8)
def _build_inverse_cdf(scale: float) -> _InverseCdf:
    weights = compute_weights(scale)
    boundaries = np.frombuffer(b"".join(total.to_bytes(32) for total in accumulate(weights[:-1])), _UNIFORM_DTYPE)
    boundary_prefixes, minimum = boundaries.view(">u2")[::16], -(len(weights) // 2)
    by_prefix = (np.searchsorted(boundary_prefixes, np.arange(2**16)) + minimum).astype(np.float32)
    by_prefix[boundary_prefixes] = np.nan
    return _InverseCdf(minimum, boundaries, by_prefix)


def derive_nonces(sensor_ids: Sequence[str]) -> CounterBlocks:
    """Return each sensor's initial counter block, which depends on its id alone."""
    digests = b"".join(hashlib.sha256(sensor_id.encode()).digest()[:16] for sensor_id in sensor_ids)
    return np.frombuffer(digests, "<u8").reshape(-1, 2)


def sample_noise(key: bytes, scale: float, slots: IntArray, nonces: CounterBlocks) -> FloatArray:
    """Return [slot, sensor] integer samples, each determined by `key`, `scale`, its slot and its nonce."""
    table = _build_inverse_cdf(scale)
    block_indices, row_blocks = np.unique(slots // _PREFIXES_PER_BLOCK, return_inverse=True)
    blocks = _generate_keystream(key, nonces, block_indices[:, None] * _STREAM_COUNT)
    prefixes = blocks.view("<u2")[row_blocks, :, slots % _PREFIXES_PER_BLOCK]
    noise: FloatArray = table.by_prefix.take(prefixes)

    rows, columns = np.divmod(np.flatnonzero(np.isnan(noise)), len(nonces))
    blocks = _generate_keystream(key, nonces[columns, None], slots[rows, None] * _STREAM_COUNT + np.array([1, 2]))
    uniforms = blocks.view(">u2").reshape(-1, 16).copy()
    uniforms[:, 0] = prefixes[rows, columns]
    noise[rows, columns] = table.minimum + table.boundaries.searchsorted(uniforms.view(_UNIFORM_DTYPE)[:, 0], "right")
    return noise


def _generate_keystream(key: bytes, nonces: CounterBlocks, counters: IntArray) -> CounterBlocks:
    """Return AES(nonce XOR counter), broadcast. One ECB call does this for every sensor's counter-mode stream."""
    low_halves = nonces[..., 1] ^ counters.astype(np.uint64)
    blocks = np.empty((*low_halves.shape, 2), "<u8")
    blocks[..., 0], blocks[..., 1] = nonces[..., 0], low_halves
    keystream = Cipher(algorithms.AES256(key), modes.ECB()).encryptor().update(blocks.tobytes())
    return np.frombuffer(keystream, "<u8").reshape(blocks.shape)
