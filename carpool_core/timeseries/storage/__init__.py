"""A site's SQLite store. No other package runs SQL on it."""
