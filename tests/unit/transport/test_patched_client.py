"""Detects a nats-py release that changes the internals on which `patched_client` relies."""

import inspect
import json
import pkgutil

import pytest
from nats import errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.protocol import parser

from carpool_core.transport.nats import jetstream_api
from carpool_core.transport.nats.patched_client import PatchedNatsClient


def test_overridden_methods_have_the_parameters_of_nats_py():
    methods = {name for name, value in vars(PatchedNatsClient).items() if inspect.isfunction(value)}
    overridden = {name for name in methods if hasattr(Client, name)}
    assert overridden == {"__init__", "_close", "_process_msg", "_flush_pending"}
    for name in overridden:
        patched, original = (inspect.signature(getattr(cls, name)) for cls in (PatchedNatsClient, Client))
        assert list(patched.parameters) == list(original.parameters), name


@pytest.mark.parametrize(
    ("target", "fragment"),
    [
        ("nats.aio.client:Client.__init__", "self._ps: Parser = Parser(self)"),
        ("nats.aio.client:Client.close", "self._close("),
        ("nats.aio.client:Client._close", "if self._pending_data_size > 0:"),
        ("nats.aio.client:Client._flush_pending", "except asyncio.CancelledError:"),
        ("nats.aio.client:Client._ping_interval", "self._pings_outstanding > "),
        ("nats.aio.client:Client._read_loop", "self._transport.read(DEFAULT_BUFFER_SIZE)"),
        ("nats.aio.client:Client", "self._transport_encrypted = True"),
        ("nats.aio.subscription:Subscription.__init__", "self._id = id"),
        ("nats.aio.transport:TcpTransport.write", "self._io_writer.write(payload)"),
        ("nats.protocol.parser:Parser.parse", " MSG_RE.match(self.buf)"),
        ("nats.protocol.parser:Parser.parse", " HMSG_RE.match(self.buf)"),
        ("nats.protocol.parser:Parser.parse", "self.nc._process_msg("),
    ],
)
def test_patched_internals_are_unchanged(target, fragment):
    assert fragment in inspect.getsource(pkgutil.resolve_name(target))


def test_parser_accepts_a_form_feed_in_a_subject():
    assert parser.MSG_RE.match(b"MSG a\x0cb 1 reply 3\r\n")[1] == b"a\x0cb"
    assert parser.HMSG_RE.match(b"HMSG a\x0cb 1 reply 3 5\r\n")[1] == b"a\x0cb"


@pytest.mark.parametrize("body", [b"", b"\xff", b"7", json.dumps({"error": {}}).encode(), b'{"error": 1}'])
async def test_malformed_jetstream_response_raises_a_nats_error(monkeypatch, body):
    client = PatchedNatsClient()

    async def respond(*_, **__):
        return Msg(client, data=body)

    monkeypatch.setattr(client, "request", respond)
    with pytest.raises(errors.Error):
        await jetstream_api.create_streams(client, replicas=1)
    with pytest.raises(errors.Error):
        await jetstream_api.fetch_server_time(client, "a" * 32)
    with pytest.raises(errors.Error):
        await jetstream_api.fetch_object(client, "a" * 32, "key", 3, raw=False)
