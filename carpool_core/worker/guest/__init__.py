"""The sandboxed side of a worker, which runs a study's `model.py`."""
