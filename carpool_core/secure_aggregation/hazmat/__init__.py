"""Cryptographic primitives, for use by secure aggregation only."""
