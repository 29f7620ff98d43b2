"""A study before it is submitted."""
