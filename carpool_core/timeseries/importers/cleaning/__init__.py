"""Parsed values to one table on a regular time grid."""
