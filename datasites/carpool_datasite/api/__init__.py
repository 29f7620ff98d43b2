"""The read-only HTTP API of `site serve --api`: forecasts, health and metrics."""
