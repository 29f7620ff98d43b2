"""TLS login to a NATS server, and translation of its failures to CarpoolError."""

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable

import nkeys
from nats import errors

from carpool_core.errors import CarpoolError
from carpool_core.transport.nats.patched_client import PatchedNatsClient

CONNECT_TIMEOUT_SECONDS = 10
_NO_TIME_CHECK = 0x200000  # OpenSSL's X509_V_FLAG_NO_CHECK_TIME
_NOT_YET_VALID, _EXPIRED = 9, 10
_CHECK_ADDRESS_REMEDY = "Check that the relay is running, that no firewall is in the way, and the join file's address"
_RENEW_REMEDY = "Ask its operator to run `carpool relay renew`"


class RelayUnreachableError(CarpoolError):
    """No server responded. Any other connection error is more informative and is reported first."""


class CertificateValidityError(CarpoolError):
    """The server certificate is expired or not yet valid; either it or the local clock is wrong."""


async def connect_client(
    server: str, authority: str, seed: bytes, on_close: Callable[[], Awaitable[None]], check_dates: bool
) -> PatchedNatsClient:
    """Log in to `server` over TLS 1.3, trusting only `authority`. Raise CarpoolError on failure.

    Without `check_dates`, the validity period of the server certificate is ignored.
    The client does not reconnect: nats-py stops retrying after some errors, so `ReconnectingConnection` does.
    """
    tls = ssl.create_default_context(cadata=authority)
    tls.minimum_version = ssl.TLSVersion.TLSv1_3
    if not check_dates:
        tls.verify_flags |= _NO_TIME_CHECK
    failures: list[Exception] = []

    async def record_error(error: Exception) -> None:
        failures[:] = [error]

    client = PatchedNatsClient()
    try:
        async with asyncio.timeout(2 * CONNECT_TIMEOUT_SECONDS):
            await client.connect(
                f"tls://{server}",
                tls=tls,
                nkeys_seed_str=nkeys.encode_seed(seed, nkeys.PREFIX_BYTE_USER).decode(),
                allow_reconnect=False,
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
                connect_timeout=CONNECT_TIMEOUT_SECONDS,
                ping_interval=10,
                max_outstanding_pings=3,
                flush_timeout=30,
                error_cb=record_error,
                closed_cb=on_close,
            )
        if not client.is_connected:
            raise ConnectionResetError
    except BaseException as error:
        await client.close()
        if not isinstance(error, OSError | ValueError | errors.Error):
            raise
        cause = failures[0] if failures else error
        if client.is_encrypted and isinstance(cause, ConnectionError):
            cause = errors.AuthorizationError()  # the reset often arrives before the server's error message
        raise _translate_error(server, cause) from None
    return client


def _translate_error(server: str, error: Exception) -> CarpoolError:
    match error:
        case ssl.SSLCertVerificationError() if error.verify_code in (_NOT_YET_VALID, _EXPIRED):
            state = "has expired" if error.verify_code == _EXPIRED else "is not valid yet"
            return CertificateValidityError(f"The certificate of the relay at {server} {state}", _RENEW_REMEDY)
        case ssl.SSLCertVerificationError():
            return CarpoolError(
                f"The server at {server} is not the relay that the join file pins",
                "Check the address, or ask the relay's operator for the current join file",
            )
        case socket.gaierror():
            return RelayUnreachableError(f"The relay's address {server} names no known host", _CHECK_ADDRESS_REMEDY)
        case errors.Error() if "authorization" in str(error).lower():
            return CarpoolError(
                f"The relay at {server} refused this party's login",
                "Send your card to its operator, who admits it with `carpool relay add CARD`",
            )
        case OSError() if not isinstance(error, ssl.SSLError):
            return RelayUnreachableError(f"No relay answers at the address {server}", _CHECK_ADDRESS_REMEDY)
        case _:
            return CarpoolError(f"What answers at the address {server} is not a carpool relay", _CHECK_ADDRESS_REMEDY)
