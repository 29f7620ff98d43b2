"""A whole study with every party on one machine."""
