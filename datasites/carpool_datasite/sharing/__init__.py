"""Forecasts that a site sends to its partners, and those that it receives."""
