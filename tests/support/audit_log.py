"""Audit log entries that the product would never write."""


def append_raw_entry(log, kind, study=None, /, **data):
    """Append a correctly signed entry with any `kind` and `data`."""
    log.append_entries(study, {kind: data})
