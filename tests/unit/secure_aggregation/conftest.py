from functools import lru_cache

import pytest

from carpool_core.identity import party_certificate


@pytest.fixture
def cached_signature_checks(monkeypatch):
    """Cache signature verification, because all sites in a test verify the same signatures."""
    monkeypatch.setattr(party_certificate, "verify_signature", lru_cache(4096)(party_certificate.verify_signature))
