"""Checks of one log."""
