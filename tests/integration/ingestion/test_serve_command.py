"""`carpool site serve` as a process, on uvloop and with a usual limit on open files."""

import re
import resource
import signal
import socket
import ssl
import subprocess
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import pytest

from carpool_core.transport.nats.admin import certificates
from carpool_datasite.ingestion import registry
from tests.integration.ingestion.http_helpers import join_private_relay, send_http_request
from tests.support.commands import CLI_PATH, build_environment, wait_until

FILE_LIMIT = 256


@contextmanager
def run_serve_command(site, stop_signal, *options):
    """Yield a function that returns the command's stderr; afterwards, assert that `stop_signal` ends it cleanly."""
    join_private_relay(site)
    with (stderr_path := site.root.parent / "stderr.txt").open("w") as stderr:
        process = subprocess.Popen(
            [CLI_PATH, "site", "serve", *options],
            env=build_environment(site.root),
            stderr=stderr,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (FILE_LIMIT, FILE_LIMIT)),
        )
    try:
        wait_until(lambda: "is serving" in stderr_path.read_text() or process.poll() is not None)
        yield stderr_path.read_text
        process.send_signal(stop_signal)
        assert process.wait(120) == 0, stderr_path.read_text()
        assert not re.search("Traceback|Too many open files", stderr_path.read_text()), stderr_path.read_text()
    finally:
        process.kill()
        process.wait()


def create_certificate():
    """Return a certificate for 127.0.0.1 from a new authority, and a client context that trusts only that one."""
    authority = certificates.create_authority()
    issued = certificates.issue_certificate(authority, ["127.0.0.1"], datetime.now(UTC) + timedelta(days=1))
    return issued, ssl.create_default_context(cadata=authority.certificate.decode())


def test_interrupt_ends_site_without_model_cleanly(site):
    with run_serve_command(site, signal.SIGINT) as read_stderr:
        assert "is serving" in read_stderr()


def test_tls_intake_survives_idle_connections_and_reloads_certificate(site, tmp_path):
    token = registry.add_vehicle(site, "cab-1", "cabs", registry.DatasetOverrides())
    (old, old_client), (new, new_client) = create_certificate(), create_certificate()
    (cert_path := tmp_path / "cert.pem").write_bytes(old.certificate)
    (key_path := tmp_path / "key.pem").write_bytes(old.key)
    options = "--intake", "0", "--tls-cert", cert_path, "--tls-key", key_path
    with ExitStack() as idle_sockets, run_serve_command(site, signal.SIGTERM, *options) as read_stderr:
        url = re.search(r"https://127\.0\.0\.1:\d+", read_stderr())[0]

        def send_batch(client):
            return send_http_request(f"{url}/v1/points", token, {"points": []}, tls=client).status

        for _ in range(2 * FILE_LIMIT):
            idle_sockets.enter_context(socket.create_connection(("127.0.0.1", urlsplit(url).port)))
        assert send_batch(old_client) == 200

        cert_path.write_bytes(new.certificate)  # a renewal writes one file after the other
        assert send_batch(old_client) == 200
        key_path.write_bytes(new.key)
        assert send_batch(new_client) == 200
        with pytest.raises(ssl.SSLCertVerificationError):
            send_batch(old_client)
