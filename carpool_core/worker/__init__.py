"""Sandboxed worker processes and their clients. No other package executes a `model.py`."""
