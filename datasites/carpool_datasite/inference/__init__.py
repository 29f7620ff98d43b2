"""A site's own forecasts, computed by its serving process or by the caller."""
