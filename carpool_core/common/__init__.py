"""Files, serialization, text and time, with no knowledge of the domain."""
