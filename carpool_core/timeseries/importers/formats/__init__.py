"""File formats: bytes to cells of text."""
