"""Additively homomorphic encryption modulo a prime: BFV from Microsoft SEAL, through TenSEAL."""

from array import array
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from carpool_core.secure_aggregation.hazmat import seal_serialization

SLOTS_PER_BLOCK = 2048
PRIME = 274_877_820_929  # the largest 38-bit prime that allows batching
MAX_COHORT_SIZE = 256  # a sum of this many ciphertexts leaves 6 bits of noise budget

type Slots = NDArray[np.uint64]


def reduce_mod_prime(values: NDArray[np.int64]) -> Slots:
    """Reduce `values` modulo PRIME in place. numpy divides by a constant many times faster than `%`."""
    multiples = values // PRIME
    multiples *= PRIME
    values -= multiples
    return values.view(np.uint64)


class MalformedCiphertextError(ValueError):
    """The bytes are not a valid SEAL object of the expected kind and size."""


class _BfvContext:
    """SEAL's parameters, encoder and evaluator. TenSEAL is imported on first use."""

    def __init__(self) -> None:
        from tenseal import sealapi

        self.api = sealapi
        parameters = sealapi.EncryptionParameters(sealapi.SCHEME_TYPE.BFV)
        parameters.set_poly_modulus_degree(SLOTS_PER_BLOCK)
        parameters.set_coeff_modulus(sealapi.CoeffModulus.Create(SLOTS_PER_BLOCK, [53]))
        parameters.set_plain_modulus(sealapi.Modulus(PRIME))
        self.context = sealapi.SEALContext(parameters, True, sealapi.SEC_LEVEL_TYPE.TC128)
        self.encoder = sealapi.BatchEncoder(self.context)
        self.evaluator = sealapi.Evaluator(self.context)

    def encode_plaintexts(self, slots: Slots) -> Iterator[Any]:
        """Yield one plaintext per block of `slots`; each overwrites the previous one."""
        plaintext = self.api.Plaintext()
        for block in slots.reshape(-1, SLOTS_PER_BLOCK):
            self.encoder.encode(block.tolist(), plaintext)
            yield plaintext

    def load_ciphertexts(self, blocks: Sequence[bytes]) -> Iterator[Any]:
        """Yield each block as a ciphertext; raise `MalformedCiphertextError` for an invalid block."""
        for block in blocks:
            ciphertext = self.load(self.api.Ciphertext(), block)
            if ciphertext.size() != 2 or ciphertext.is_ntt_form() or ciphertext.is_transparent():
                raise MalformedCiphertextError("a ciphertext must have size 2, and be neither NTT nor transparent")
            yield ciphertext

    def load(self, target: Any, content: bytes) -> Any:
        """Load `content` into the SEAL object `target` and return it, or raise `MalformedCiphertextError`."""
        try:
            seal_serialization.deserialize(target, self.context, content)
        except (ValueError, RuntimeError, IndexError) as error:
            raise MalformedCiphertextError(str(error)) from None
        return target


_get_context = cache(_BfvContext)


def generate_secret_key() -> bytes:
    """Return a new BFV secret key, serialized."""
    bfv = _get_context()
    key = seal_serialization.serialize(bfv.api.KeyGenerator(bfv.context).secret_key())
    seal_serialization.clear_scratch_file()
    return key


class BfvCipher:
    """Symmetric BFV encryption and decryption. Only an epoch's members hold the key."""

    def __init__(self, secret_key: bytes) -> None:
        bfv = self._bfv = _get_context()
        key = bfv.load(bfv.api.SecretKey(), secret_key)
        seal_serialization.clear_scratch_file()
        self._encryptor = bfv.api.Encryptor(bfv.context, key)
        self._decryptor = bfv.api.Decryptor(bfv.context, key)

    def encrypt(self, slots: Slots) -> tuple[bytes, ...]:
        """Return one serialized ciphertext per SLOTS_PER_BLOCK slots."""
        # Symmetric encryption replaces one polynomial with its seed, which halves the upload.
        ciphertexts = map(self._encryptor.encrypt_symmetric, self._bfv.encode_plaintexts(slots))
        return tuple(map(seal_serialization.serialize, ciphertexts))

    def decrypt(self, blocks: Sequence[bytes]) -> Slots:
        """Return the slots of all `blocks`; raise `MalformedCiphertextError` for an invalid block."""
        slots, plaintext = array("L"), self._bfv.api.Plaintext()  # array loads lists faster than numpy
        for ciphertext in self._bfv.load_ciphertexts(blocks):
            self._decryptor.decrypt(ciphertext, plaintext)
            slots.fromlist(self._bfv.encoder.decode_uint64(plaintext))
        return np.frombuffer(slots, np.uint64)


class CiphertextAccumulator:
    """A running sum of ciphertexts. It needs no key, so the orchestrator can compute it."""

    def __init__(self, slot_count: int) -> None:
        self._bfv, self._block_count = _get_context(), slot_count // SLOTS_PER_BLOCK
        self._total: list[Any] = []

    def add(self, blocks: Sequence[bytes]) -> None:
        """Add all `blocks`, or raise `MalformedCiphertextError` and leave the sum unchanged."""
        if len(blocks) != self._block_count:
            raise MalformedCiphertextError(f"received {len(blocks)} blocks, expected {self._block_count}")
        ciphertexts = list(self._bfv.load_ciphertexts(blocks))
        if self._total:
            try:
                for ciphertext, total in zip(ciphertexts, self._total, strict=True):
                    self._bfv.evaluator.add_inplace(ciphertext, total)
            except (ValueError, RuntimeError) as error:
                raise MalformedCiphertextError(str(error)) from None
        self._total = ciphertexts

    def subtract_masks(self, masks: Slots) -> tuple[bytes, ...]:
        """Subtract the plaintext `masks` in place and return the serialized sum."""
        for total, plaintext in zip(self._total, self._bfv.encode_plaintexts(masks), strict=True):
            self._bfv.evaluator.sub_plain_inplace(total, plaintext)
        # Decompress once here instead of at each member: a sum barely compresses.
        return tuple(seal_serialization.decompress(seal_serialization.serialize(total)) for total in self._total)
