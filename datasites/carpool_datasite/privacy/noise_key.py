"""The secret that determines a site's noise. It has its own file, so that a key rotation leaves it unchanged."""

import hmac
import os
import secrets
from typing import Literal

from pydantic import Field

from carpool_core.common.atomic_io import lock_file
from carpool_core.common.serialization import FrozenModel, Key, to_canonical_json
from carpool_datasite.home import SiteHome

NOISE_KEY_FILE = "noise-key.json"


class NoiseKey(FrozenModel):
    """Whoever has `key` can subtract the noise from every private copy."""

    version: Literal[1] = 1
    key: Key = Field(default_factory=lambda: secrets.token_bytes(32), repr=False)

    def derive_release_id(self, *description: object) -> str:
        """Return the public id of the release with the JSON `description`. Another noise key gives another id."""
        return self._derive("release", *description)[:16].hex()

    def derive_stream_key(self, release: str, salt: str = "") -> bytes:
        """Return the secret key of the noise of `release`."""
        return self._derive("stream", release, salt)

    def _derive(self, *fields: object) -> bytes:
        return hmac.digest(self.key, to_canonical_json(fields), "sha256")


def load_noise_key(site: SiteHome) -> NoiseKey | None:
    """Return the site's noise key, or None if it has none yet."""
    return NoiseKey.load_optional(site.root / NOISE_KEY_FILE)


def ensure_noise_key(site: SiteHome) -> NoiseKey:
    """Return the site's noise key, creating a random one if needed. The decision lock may be held or not."""
    with lock_file(site.root / "noise-key.lock", os.O_WRONLY | os.O_CREAT):
        if (noise_key := load_noise_key(site)) is None:
            (noise_key := NoiseKey()).save(site.root / NOISE_KEY_FILE)
        return noise_key


def seed_noise_key(site: SiteHome, key: bytes) -> None:
    """Derive the noise key from `key`, of any length. Only for simulations: a known seed gives no privacy."""
    NoiseKey(key=hmac.digest(key, b"carpool noise key", "sha256")).save(site.root / NOISE_KEY_FILE)
