"""Cell text to numbers, timestamps and coordinates."""
