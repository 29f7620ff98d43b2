"""A server's TLS certificate, which is loaded again when its files change."""

import logging
import ssl
from datetime import datetime
from pathlib import Path

from cryptography import x509

from carpool_core.common.atomic_io import read_file
from carpool_core.errors import CarpoolError

log = logging.getLogger(__name__)

_MAX_FILE_BYTES = 1_000_000


class TlsCertificate:
    """A PEM certificate chain and its key, which is in `cert_path` if `key_path` is None.

    The constructor raises CarpoolError if the files are unreadable or do not match.
    """

    def __init__(self, cert_path: Path, key_path: Path | None) -> None:
        self.cert_path, self._key_path = cert_path, key_path
        self._file_state = self._get_file_state()
        self._context, self._expires_at = self._load_files()

    def get_context(self) -> ssl.SSLContext:
        """Return the context for a new connection. While changed files are invalid, the last valid ones are used."""
        if self._file_state != (file_state := self._get_file_state()):
            self._file_state = file_state
            try:
                self._context, self._expires_at = self._load_files()
                log.info("Loaded the changed certificate %s", self.cert_path)
            except CarpoolError as error:
                log.warning("The previous certificate stays in use: %s", error)
        return self._context

    def get_expiry(self) -> datetime:
        """Return when the first certificate of the chain that a new connection would get expires."""
        self.get_context()
        return self._expires_at

    def _get_file_state(self) -> list[tuple[int, int, int]] | None:
        try:
            results = [path.stat() for path in (self.cert_path, self._key_path) if path]
        except OSError:
            return None
        return [(result.st_ino, result.st_size, result.st_ctime_ns) for result in results]

    def _load_files(self) -> tuple[ssl.SSLContext, datetime]:
        for path in filter(None, (self.cert_path, self._key_path)):
            read_file(path, _MAX_FILE_BYTES)  # OpenSSL's error would not name the unreadable file
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(self.cert_path, self._key_path, password="")
            chain = x509.load_pem_x509_certificates(read_file(self.cert_path, _MAX_FILE_BYTES))
        except OSError, ValueError:
            raise CarpoolError(
                f"{self.cert_path} and {self._key_path or 'the key in it'} are not a certificate and its key",
                "Give both in PEM form, the key with no password",
            ) from None
        return context, min(certificate.not_valid_after_utc for certificate in chain)
