"""Self and pairwise masks (Bonawitz et al. 2017), which hide an input from holders of the BFV key."""

from collections.abc import Mapping

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from carpool_core.common.arrays import IntArray
from carpool_core.secure_aggregation.hazmat.bfv import Slots, reduce_mod_prime
from carpool_core.secure_aggregation.hazmat.prg import PseudorandomGenerator, derive_key


def derive_round_key(seed: bytes, context: bytes) -> X25519PrivateKey:
    """Derive a site's X25519 key for pairwise masks from `seed` and the round's context hash."""
    return X25519PrivateKey.from_private_bytes(derive_key(seed, context, "round key"))


class MaskAccumulator:
    """A sum of masks, reduced modulo the prime only on output: 63 bits hold 2**25 masks."""

    def __init__(self, context: bytes, slot_count: int) -> None:
        self._context, self._total = context, np.zeros(slot_count, np.int64)

    def add_self_mask(self, seed: bytes) -> None:
        """Add the mask generated from a site's private `seed`."""
        self._total += self._generate_mask(seed, "self mask")

    def add_pairwise_masks(self, key_seed: bytes, index: int, peers: Mapping[int, bytes], sign: int = 1) -> None:
        """Add the masks between the site at `index` and `peers` (public keys by cohort index).

        One site of each pair adds the mask and the other subtracts it, so they cancel. `sign=-1` negates
        them. Raise ValueError for a degenerate public key.
        """
        key = derive_round_key(key_seed, self._context)
        for peer_index, public_key in peers.items():
            if peer_index != index:
                shared_secret = key.exchange(X25519PublicKey.from_public_bytes(public_key))
                operation = np.add if sign * (peer_index - index) > 0 else np.subtract
                # The label names the pair, or a member could copy another's public key to cancel its mask.
                label = f"pairwise mask {min(index, peer_index)} {max(index, peer_index)}"
                operation(self._total, self._generate_mask(shared_secret, label), out=self._total)

    def get_total(self) -> Slots:
        """Return the sum of the masks modulo the prime."""
        return reduce_mod_prime(self._total.copy())

    def apply_masks(self, slots: Slots) -> Slots:
        """Return `slots` plus the masks, modulo the prime."""
        return reduce_mod_prime(self._total + slots.view(np.int64))

    def _generate_mask(self, secret: bytes, label: str) -> IntArray:
        return PseudorandomGenerator(secret, self._context, label).generate_slots(len(self._total)).view(np.int64)
