"""Traffic time series: the in-memory table, file import, SQLite storage and synthetic data."""
