"""JetStream requests: creation of a party's two streams, and reads from any party's object store."""

import json
from datetime import datetime

from nats.aio.msg import Msg
from nats.js.api import DiscardPolicy, RetentionPolicy, StorageType, StreamConfig
from nats.js.errors import APIError, NotFoundError
from pydantic import AwareDatetime, Base64Bytes, BaseModel

from carpool_core.transport.nats import subjects
from carpool_core.transport.nats.patched_client import MAX_REQUEST_SECONDS, PatchedNatsClient
from carpool_core.transport.nats.subjects import MAIL_STREAM, MAX_HEADER_BYTES, OBJECT_STREAM
from carpool_core.transport.relay import MAX_MAILBOX_PACKETS, MAX_PACKET_BYTES

REQUEST_TIMEOUT_SECONDS = 3.0
STORAGE_FULL_CODES = (10002, 10023, 10047, 10077)  # values of JetStream's `err_code`
_NOT_FOUND_CODES = (10037, 10059)  # message not found, stream not found


class _ErrorBody(BaseModel):
    err_code: int = 0


class _StoredMessage(BaseModel):
    data: Base64Bytes = b""
    time: AwareDatetime


class _GetResponse(BaseModel):
    error: _ErrorBody | None = None
    message: _StoredMessage | None = None


async def create_streams(client: PatchedNatsClient, replicas: int) -> None:
    """Create this party's mailbox and object streams. Existing streams are not changed."""
    base = StreamConfig(storage=StorageType.FILE, num_replicas=replicas, max_msgs_per_subject=1, duplicate_window=1)
    base.max_msg_size = MAX_PACKET_BYTES + MAX_HEADER_BYTES
    # A packet's subject is its hash, so a duplicate is stored once. Acknowledging deletes it.
    mailbox = base.evolve(retention=RetentionPolicy.WORK_QUEUE, discard=DiscardPolicy.NEW, discard_new_per_subject=True)
    mailbox.max_msgs = MAX_MAILBOX_PACKETS
    for name, config in (MAIL_STREAM, mailbox), (OBJECT_STREAM, base.evolve(allow_direct=True)):
        try:
            await client.await_response(client.js.stream_info(name), REQUEST_TIMEOUT_SECONDS)
        except NotFoundError:
            request = client.js.add_stream(config, name=name, subjects=[f"{name}.*"])
            await client.await_response(request, REQUEST_TIMEOUT_SECONDS)


async def fetch_object(client: PatchedNatsClient, owner: str, key: str, timeout: float, *, raw: bool) -> bytes | None:
    """Return the latest value of `key` stored by `owner`, or None. Raise one of `NATS_ERRORS` on a failure.

    `raw` uses a direct get, which avoids base64 and returns None for every error response.
    """
    if raw:
        response = await client.await_response(_request_message(client, owner, key, raw=True), timeout)
        return None if response.headers else response.data  # the client keeps only an error's status header
    message = await client.await_response(_fetch_message(client, owner, key), timeout)
    return message.data if message else None


async def fetch_server_time(client: PatchedNatsClient, party: str) -> datetime:
    """Return the server's time. NATS reports it only as a message timestamp, so one is stored and read."""
    await client.await_response(client.js.publish(f"{OBJECT_STREAM}._clock"), REQUEST_TIMEOUT_SECONDS)
    # Read it through the public subject, which also verifies that this party's exports work.
    if message := await client.await_response(_fetch_message(client, party, "_clock"), REQUEST_TIMEOUT_SECONDS):
        return message.time
    raise NotFoundError


async def _fetch_message(client: PatchedNatsClient, owner: str, key: str) -> _StoredMessage | None:
    response = _GetResponse.model_validate_json((await _request_message(client, owner, key, raw=False)).data)
    if response.error and response.error.err_code not in _NOT_FOUND_CODES:
        raise APIError(err_code=response.error.err_code)
    return None if response.error else response.message


async def _request_message(client: PatchedNatsClient, owner: str, key: str, *, raw: bool) -> Msg:
    # nats-py's `get_last_msg` cannot address the public subjects, and would parse headers from another party.
    subject = f"{subjects.OUTBOUND_PREFIX}.{subjects.get_object_subject(owner, raw=raw)}"
    query = json.dumps({"last_by_subj": f"{OBJECT_STREAM}.{key}"}).encode()
    return await client.request(subject, query, MAX_REQUEST_SECONDS)
