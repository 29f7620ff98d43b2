"""Authorized, logged access to the site's readings."""
