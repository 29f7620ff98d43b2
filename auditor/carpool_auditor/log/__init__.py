"""Finding, parsing and searching audit logs."""
