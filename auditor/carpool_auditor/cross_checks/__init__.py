"""Checks across several parties' logs."""
