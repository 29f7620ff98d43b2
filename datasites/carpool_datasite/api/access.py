"""Authentication and rate limits of API requests."""

from starlette.requests import Request

from carpool_datasite.api.limits import ApiLimits
from carpool_datasite.api.tokens import ApiToken, TokenStore
from carpool_datasite.http_server.rate_limit import RateLimiter
from carpool_datasite.http_server.requests import RejectionError


class AccessControl:
    """Checks requests against the tokens that are on disk now, and against `limits`."""

    def __init__(self, tokens: TokenStore, limits: ApiLimits) -> None:
        self._tokens = tokens
        self._request_limiter = RateLimiter(limits.request_rate)
        self._uncached_limiter = RateLimiter(limits.uncached_rate)
        self._address_limiter = RateLimiter(limits.unknown_token_rate)

    def authenticate_request(self, request: Request) -> ApiToken:
        """Return the request's token; raise RejectionError with status 401 or 429."""
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and (token := self._tokens.find_token(secret.strip())):
            _charge_request(self._request_limiter, token.sha256, "This token sends too many requests")
            return token
        address = request.client.host if request.client else ""
        _charge_request(
            self._address_limiter, address, "Too many requests without a valid token came from this address"
        )
        raise _build_token_rejection()

    def charge_computation(self, token: ApiToken) -> None:
        """Count a request that the cache cannot answer; raise RejectionError with status 429 over the limit."""
        _charge_request(self._uncached_limiter, token.sha256, "This token sends too many requests that are not cached")

    def require_current(self, token: ApiToken) -> None:
        """Raise RejectionError with status 401 if `token` was removed while its request was in progress."""
        if token not in self._tokens.list_tokens():
            raise _build_token_rejection()


def _charge_request(limiter: RateLimiter, sender: str, cause: str) -> None:
    if delay := limiter.get_retry_delay(sender):
        raise RejectionError(429, cause, "Wait for the seconds in the Retry-After header", delay)
    limiter.record_request(sender)


def _build_token_rejection() -> RejectionError:
    remedy = "Send `Authorization: Bearer TOKEN`, with a token from `carpool site token add NAME`"
    return RejectionError(401, "The token is missing, unknown or removed", remedy)
