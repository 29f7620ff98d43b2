"""Registration of a site's devices and ingestion of their batches."""
