"""Shamir sharing of 16-byte secrets over a prime field. Holder `i` gets the polynomial at `i + 1`."""

import secrets
from collections.abc import Mapping, Sequence
from math import prod
from operator import mul

FIELD_PRIME = 2**128 - 159
SECRET_BYTES = 16


def generate_secret() -> bytes:
    """Return a uniformly random field element as SECRET_BYTES bytes."""
    return secrets.randbelow(FIELD_PRIME).to_bytes(SECRET_BYTES)


def split_secret(secret: bytes, threshold: int, holder_count: int) -> list[bytes]:
    """Return `holder_count` shares, any `threshold` of which reconstruct `secret`."""
    coefficients = [secrets.randbelow(FIELD_PRIME) for _ in range(threshold - 1)] + [int.from_bytes(secret)]
    shares = []
    for point in range(1, holder_count + 1):
        value = 0
        for coefficient in coefficients:
            value = value * point + coefficient
        shares.append((value % FIELD_PRIME).to_bytes(SECRET_BYTES))
    return shares


def combine_shares(shares: Mapping[int, Sequence[bytes]]) -> list[bytes]:
    """Reconstruct several secrets. `shares` maps each holder index to one share per secret."""
    points = [holder + 1 for holder in shares]
    lagrange = [
        prod(other for other in points if other != point)
        * pow(prod(other - point for other in points if other != point), -1, FIELD_PRIME)
        % FIELD_PRIME
        for point in points
    ]
    columns = zip(*shares.values(), strict=True)
    totals = (sum(map(mul, lagrange, map(int.from_bytes, column), strict=True)) for column in columns)
    return [(total % FIELD_PRIME).to_bytes(SECRET_BYTES) for total in totals]
