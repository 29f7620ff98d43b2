"""Differential privacy: parameters, noise and accounting. No I/O."""
