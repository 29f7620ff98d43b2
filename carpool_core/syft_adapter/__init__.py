"""Adapter for PySyft: a site endpoint and an orchestrator endpoint that exchange opaque payloads."""
