"""Host and Origin checks, login token, session cookie and security headers, applied before routing."""

import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from carpool_core.reporting.templates import hash_stylesheet, render_template

HOST = "127.0.0.1"
_COOKIE_NAME = "carpool_console"
_SECURITY_HEADERS = {
    "Content-Security-Policy": f"default-src 'none'; style-src 'self' 'sha256-{hash_stylesheet()}'; "
    "script-src 'self'; connect-src 'self'; img-src data:; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",  # otherwise erased readings would remain in the browser cache
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # with no-referrer, a form's Origin would be "null"
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def matches_secret(candidate: str, secret: str) -> bool:
    """Return whether `candidate` equals `secret`, comparing in constant time."""
    return secrets.compare_digest(candidate.encode(errors="replace"), secret.encode())


class AuthMiddleware:
    """Authenticates requests with secrets that are generated per process and never written to disk."""

    def __init__(self, port: int) -> None:
        self.host = HOST if port == 80 else f"{HOST}:{port}"
        # Browsers send a host's cookies to all of its ports. Scoping the cookie to a random path hides it
        # from other local servers and keeps it from overwriting the cookie of another console.
        self.root_path = f"/{secrets.token_hex(16)}"
        self.csrf_token = secrets.token_hex(32)
        self._login_token, self._session_token = secrets.token_hex(16), secrets.token_hex(32)
        self._login_token_used = False

    @property
    def login_url(self) -> str:
        """The single-use URL that starts a session."""
        return f"http://{self.host}{self.root_path}/?key={self._login_token}"

    def authenticate_request(self, request: Request) -> Response | None:
        """Return a 403 response or the login redirect, or None if `request` may proceed to the app."""
        # 1. Reject any other Host header, which prevents DNS rebinding.
        if request.headers.get("host") != self.host:
            return _build_forbidden_response("This is not the console's address")
        # 2. Reject requests from any other origin, local or remote.
        if request.headers.get("origin") not in (None, f"http://{self.host}"):
            return _build_forbidden_response("This request came from another page")
        prefix = f"{self.root_path}/"
        if not matches_secret(request.scope["path"][: len(prefix)], prefix):
            return _build_forbidden_response("This page needs the console's link")
        # 3. Exchange the login token for a session cookie, once.
        has_session = matches_secret(request.cookies.get(_COOKIE_NAME, ""), self._session_token)
        if request.method == "GET" and matches_secret(request.query_params.get("key", ""), self._login_token):
            if self._login_token_used and not has_session:
                return _build_forbidden_response("This link has been used")
            self._login_token_used = True
            redirect = RedirectResponse(prefix, 303)
            # A SameSite=Strict cookie would be withheld after the redirect if the link was cross-site.
            redirect.set_cookie(_COOKIE_NAME, self._session_token, path=prefix, httponly=True, samesite="lax")
            return redirect
        return None if has_session else _build_forbidden_response("This page needs the console's link")

    def wrap_app(self, app: ASGIApp) -> ASGIApp:
        """Return `app` wrapped to authenticate every request and add security headers to every response."""

        async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
            async def send_with_headers(message: Message) -> None:
                if message["type"] == "http.response.start":
                    MutableHeaders(scope=message).update(_SECURITY_HEADERS)
                await send(message)

            handler = self.authenticate_request(Request(scope)) or app
            await handler({**scope, "root_path": self.root_path}, receive, send_with_headers)

        return handle_request


def _build_forbidden_response(cause: str) -> Response:
    """Return a 403 page that reveals neither the site's name nor the root path."""
    return HTMLResponse(render_template("carpool_console", "forbidden.html", cause=cause), 403)
