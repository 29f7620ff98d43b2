"""A linearly homomorphic MAC: the tag of a sum is the sum of the tags, and only members hold the key.

Each tag slot is a secret random linear function of the data slots, plus a secret pad per site. The function
weights the slots within each segment by one set of 16-bit numbers, then the segments by numbers modulo the
prime. A modified sum passes one tag slot with probability at most 2**-16 + 2**-37, and a member retires the
key after the first failed check.
"""

from collections.abc import Sequence
from operator import mul

import numpy as np

from carpool_core.secure_aggregation.hazmat.bfv import MAX_COHORT_SIZE, PRIME, Slots
from carpool_core.secure_aggregation.hazmat.prg import PseudorandomGenerator

MAC_SLOTS = 6
_SEGMENT_SIZE = 1024  # a sum of this many 38-bit by 16-bit products fits in 64 bits


def compute_mac(key: bytes, context: bytes, slots: Slots, indices: Sequence[int]) -> Slots:
    """Return the MAC_SLOTS tag slots for `slots`, the sum of the sites at the cohort `indices`."""
    segments = np.zeros((-(-len(slots) // _SEGMENT_SIZE), _SEGMENT_SIZE), np.uint64)
    segments.ravel()[: len(slots)] = slots
    prg = PseudorandomGenerator(key, context, "check value")
    inner_weights = prg.generate_words(MAC_SLOTS * _SEGMENT_SIZE, np.uint16).astype(np.uint64).reshape(MAC_SLOTS, -1)
    random_slots = prg.generate_slots(MAC_SLOTS * (MAX_COHORT_SIZE + len(segments))).reshape(MAC_SLOTS, -1)
    pads, outer_weights = random_slots[:, list(indices)].tolist(), random_slots[:, MAX_COHORT_SIZE:].tolist()
    products = np.einsum("ij,kj->ik", inner_weights, segments)  # for integers, twice as fast as `@`
    tag = [
        (sum(map(mul, totals, weights, strict=True)) + sum(row_pads)) % PRIME
        for totals, weights, row_pads in zip(products.tolist(), outer_weights, pads, strict=True)
    ]
    return np.array(tag, np.uint64)
