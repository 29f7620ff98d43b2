"""Error responses with a cause and a remedy, and reading a request's body within a size limit."""

import math

from pydantic import BaseModel
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse


class ErrorResponse(BaseModel):
    """The body of every error response."""

    cause: str
    remedy: str


class RejectionError(Exception):
    """Ends a request with an error `response`; `retry_after` is in seconds."""

    def __init__(self, status: int, cause: str, remedy: str, retry_after: float = 0) -> None:
        headers = {"Retry-After": str(math.ceil(retry_after))} if retry_after else {}
        headers |= {"WWW-Authenticate": "Bearer"} if status == 401 else {}
        self.response = JSONResponse({"cause": cause, "remedy": remedy}, status, headers)


async def handle_rejection(_: Request, error: RejectionError) -> JSONResponse:
    """Return the response of `error`. Register it as the application's handler for RejectionError."""
    return error.response


async def read_body(request: Request, max_bytes: int) -> bytes:
    """Return the body; raise RejectionError if it exceeds `max_bytes` (413), or is compressed or incomplete (422)."""
    too_large = RejectionError(413, f"The body is over {max_bytes:,} bytes", "Split it into smaller batches")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    if request.headers.get("content-encoding", "identity") != "identity":
        raise RejectionError(422, "The body is compressed", "Send plain JSON")
    content = bytearray()
    try:
        async for chunk in request.stream():
            content += chunk
            if len(content) > max_bytes:
                raise too_large
    except ClientDisconnect:
        raise RejectionError(422, "The body is incomplete", "Send it again") from None
    return bytes(content)
