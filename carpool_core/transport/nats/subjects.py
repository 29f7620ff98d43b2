"""Stream and subject names shared by the NATS server configuration and its clients.

Each party has its own NATS account with two streams. Other parties reach it only through four public
subjects: one appends to its mailbox, one delivers a transient packet, and two read its object store.
"""

import base64
import binascii

MAIL_STREAM = "mail"
OBJECT_STREAM = "board"
GET_OBJECT_SUBJECT = f"$JS.API.STREAM.MSG.GET.{OBJECT_STREAM}"
DIRECT_GET_OBJECT_SUBJECT = f"$JS.API.DIRECT.GET.{OBJECT_STREAM}"  # any replica responds, so it may be stale
INBOX_PREFIX = "in"  # a party subscribes here for pulled and transient packets
TRANSIENT_SUBJECT = f"{INBOX_PREFIX}.live"
OUTBOUND_PREFIX = "to"  # a party publishes to a public subject at `to.<subject>`

MAX_PARTY_BYTES = 4 * 2**30  # quota for a party's mailbox and object store together, per server
MAX_HEADER_BYTES = 1_024  # the server adds a header to messages that cross accounts

_USER_NKEY_PREFIX = bytes([20 << 3])  # encodes to a leading "U" in base32


def get_mail_subject(party: str, name: str) -> str:
    """Return the public subject that stores packet `name` in the mailbox of `party`."""
    return f"{party}.{MAIL_STREAM}.{name}"


def get_transient_subject(party: str) -> str:
    """Return the public subject that delivers a packet to `party` without storing it."""
    return f"{party}.live"


def get_object_subject(party: str, *, raw: bool = False) -> str:
    """Return the public subject that reads the object store of `party`; `raw` selects direct get."""
    return f"{party}.raw" if raw else f"{party}.{OBJECT_STREAM}"


def encode_user_nkey(relay_key: bytes) -> str:
    """Encode a raw Ed25519 public key as a NATS user nkey."""
    body = _USER_NKEY_PREFIX + relay_key
    return base64.b32encode(body + binascii.crc_hqx(body, 0).to_bytes(2, "little")).decode()
