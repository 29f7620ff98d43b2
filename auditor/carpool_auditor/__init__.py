"""Offline verification, search and export of audit logs."""
