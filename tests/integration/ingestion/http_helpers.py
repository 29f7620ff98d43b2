"""Helpers that run the site service and send HTTP requests as a device."""

import asyncio
import http.client
import json
import os
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace
from urllib.parse import urlsplit

from carpool_core.common.task_group import run_in_background
from carpool_core.transport.relay_address import FilesystemAddress
from carpool_core.transport.relay_config import join_relay
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_datasite.service import run_site_service


def join_private_relay(site):
    """Join a new relay, so that a copied home does not consume the original's messages."""
    (site.root / "relay.json").unlink(missing_ok=True)
    (relay_directory := site.root.parent / "relay").mkdir(exist_ok=True)
    join_relay(site, FilesystemAddress(path=relay_directory))


@asynccontextmanager
async def serve_site(site, fork_server_fd):
    """Run the site service on a private relay for the duration of the context; yield its fork server."""
    join_private_relay(site)
    fork_server, ready = ForkServerClient.attach(os.dup(fork_server_fd)), asyncio.Event()
    try:
        async with run_in_background(run_site_service(site, fork_server, on_ready=ready.set)):
            await ready.wait()
            yield fork_server
    finally:
        await fork_server.close()


def send_http_request(url, token, body, *, method="POST", headers=(), tls=None):
    """Send `body` (as JSON if it is a dict); return the response's status, headers, text and json."""
    url_parts = urlsplit(url)
    connection = (
        http.client.HTTPSConnection(url_parts.netloc, timeout=30, context=tls)
        if tls
        else http.client.HTTPConnection(url_parts.netloc, timeout=30)
    )
    headers = ({"Authorization": f"Bearer {token}"} if token else {}) | dict(headers)
    with closing(connection):
        connection.request(method, url_parts.path, json.dumps(body) if isinstance(body, dict) else body, headers)
        response = connection.getresponse()
        text = response.read().decode()
    is_json = response.headers.get_content_type() == "application/json"
    return SimpleNamespace(
        status=response.status, headers=response.headers, text=text, json=is_json and json.loads(text)
    )
