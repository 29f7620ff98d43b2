"""Encrypted backups of a home."""
