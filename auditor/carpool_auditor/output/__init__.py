"""Log entries and findings as text, tables and HTML."""
