"""Secure aggregation: sum vectors without revealing any one input. Neither side uses I/O or a clock."""
