"""A study's spec, digest, grant and receipt."""
