"""Read-only bearer tokens. Only their SHA-256 digests are stored, and each change is logged before it takes effect."""

import hashlib
import secrets
from datetime import UTC, datetime
from typing import Literal

from carpool_core.common.atomic_io import has_content
from carpool_core.common.serialization import Digest, FrozenModel, Name, check_name
from carpool_core.errors import CarpoolError
from carpool_core.identity.audit_events import ApiTokenAdding, ApiTokenRemoving
from carpool_core.identity.home import PartyHome


class ApiToken(FrozenModel):
    """A token's name, the digest of its secret, and when it was issued."""

    name: Name
    sha256: Digest
    created: datetime


class _TokenFile(FrozenModel):
    version: Literal[1] = 1
    tokens: tuple[ApiToken, ...] = ()


class TokenStore:
    """The tokens in a home's `api-tokens.json`. Every call sees the changes that other processes have made."""

    def __init__(self, home: PartyHome) -> None:
        self._home, self._path = home, home.root / "api-tokens.json"
        self._cache: tuple[bytes, dict[str, ApiToken]] | None = None  # file content, tokens by digest

    def list_tokens(self) -> list[ApiToken]:
        """Return the tokens, oldest first; raise CarpoolError if the file is damaged."""
        return list(self._load_tokens().values())

    def find_token(self, secret: str) -> ApiToken | None:
        """Return the token whose secret is `secret`, or None."""
        return self._load_tokens().get(_hash_secret(secret))

    def add_token(self, name: str) -> str:
        """Issue a token and return its secret, which cannot be retrieved later. `name` must be unused, in any case."""
        check_name(name, "a token")
        secret = f"carpool_{secrets.token_urlsafe(32)}"  # 256 random bits need no salt or slow hash
        with self._home.lock_decisions():
            tokens = self.list_tokens()
            if any(token.name.casefold() == name.casefold() for token in tokens):
                raise CarpoolError(
                    f"There is already a token called {name!r}", "Choose another name, or remove it first"
                )
            self._home.log.append(ApiTokenAdding(token=name))
            token = ApiToken(name=name, sha256=_hash_secret(secret), created=datetime.now(UTC).replace(microsecond=0))
            _TokenFile(tokens=(*tokens, token)).save(self._path)
        return secret

    def remove_token(self, name: str) -> None:
        """Revoke the token called `name`, in any case; raise CarpoolError if there is none."""
        with self._home.lock_decisions():
            tokens = self.list_tokens()
            if not (removed := next((token for token in tokens if token.name.casefold() == name.casefold()), None)):
                raise CarpoolError(f"There is no token called {name[:70]!r}", "See `carpool site token list`")
            self._home.log.append(ApiTokenRemoving(token=removed.name))
            _TokenFile(tokens=tuple(token for token in tokens if token != removed)).save(self._path)

    def _load_tokens(self) -> dict[str, ApiToken]:
        if not (cached := self._cache) or not has_content(self._path, cached[0]):
            stored = _TokenFile.load_optional(self._path) or _TokenFile()
            self._cache = cached = stored.to_json(), {token.sha256: token for token in stored.tokens}
        return cached[1]


def _hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
