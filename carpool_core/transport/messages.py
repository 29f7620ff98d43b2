"""Base class of messages between parties, the MessagePack codec, and refusals."""

import hashlib
from collections.abc import Sized
from enum import StrEnum
from typing import Annotated, Any, ClassVar

import msgpack
from pydantic import Field

from carpool_core.common.serialization import FrozenModel, PartyId

MAX_SMALL_MESSAGE_BYTES = 500_000
MAX_LARGE_MESSAGE_BYTES = 256_000_000
_MAX_CONTAINER_LENGTH = 2**16
_MAX_VALUE_COUNT = 2**21  # one encoded byte can take 70 bytes of memory

type UInt63 = Annotated[int, Field(ge=0, lt=2**63)]


class Message(FrozenModel):
    """Base class of messages. A subclass declares a unique `kind` and its encoded size limit `max_bytes`.

    `round` identifies the exchange (a secure sum or a handshake); a response repeats the request's value.
    """

    kind: ClassVar[int]
    max_bytes: ClassVar[int]
    transient: ClassVar[bool]  # a secure sum step, useful only to a party that is connected now
    logs_head: ClassVar[bool] = True  # False for a periodic message: two peers would log each other's heads forever
    _types_by_kind: ClassVar[dict[int, type[Message]]] = {}

    round: UInt63 = 0

    def __init_subclass__(
        cls, kind: int, max_bytes: int = MAX_SMALL_MESSAGE_BYTES, transient: bool = False, **options: Any
    ) -> None:
        super().__init_subclass__(**options)
        if Message._types_by_kind.setdefault(kind, cls) is not cls:
            raise TypeError(f"message kind={kind} is already registered for {Message._types_by_kind[kind].__name__}")
        cls.kind, cls.max_bytes, cls.transient = kind, max_bytes, transient

    @staticmethod
    def get_message_type(kind: int) -> type[Message]:
        """Return the subclass registered for `kind`. Raise ValueError if there is none."""
        if kind not in Message._types_by_kind:
            raise ValueError(f"unknown message kind={kind}")
        return Message._types_by_kind[kind]


def pack_record(record: FrozenModel) -> bytes:
    """Encode `record` as MessagePack, with fields in declaration order."""
    packed: bytes = msgpack.packb(record.model_dump())
    return packed


def unpack_record[R: FrozenModel](record_type: type[R], content: bytes) -> R:
    """Decode `content`. Raise ValueError unless it is strictly a `record_type` within the size limits."""
    value_count = 0

    def count_values[S: Sized](container: S) -> S:
        nonlocal value_count
        value_count += len(container)
        if value_count > _MAX_VALUE_COUNT:
            raise ValueError(f"the message has more than {_MAX_VALUE_COUNT} values")
        return container

    try:
        # msgpack allocates a list at its declared length, so first check that all declared items exist.
        unpacker = msgpack.Unpacker(max_buffer_size=MAX_LARGE_MESSAGE_BYTES, read_size=len(content))
        unpacker.feed(content)
        unpacker.skip()
        del unpacker
        fields = msgpack.unpackb(
            content,
            use_list=False,
            max_array_len=_MAX_CONTAINER_LENGTH,
            max_map_len=_MAX_CONTAINER_LENGTH,
            list_hook=count_values,
            object_hook=count_values,
        )
    except (msgpack.UnpackException, TypeError) as error:
        raise ValueError(type(error).__name__) from None
    return record_type.model_validate(fields, strict=True, by_alias=True, by_name=False)


class Digestible(FrozenModel):
    """A model whose digest is signed or stored. Its tag and field keys are part of the stored formats."""

    digest_tag: ClassVar[str]


def compute_digest(record: Digestible) -> bytes:
    """Return the SHA-256 of the record's `digest_tag` and MessagePack encoding."""
    return hashlib.sha256(record.digest_tag.encode() + b"\0" + pack_record(record)).digest()


class RefusalReason(StrEnum):
    """Why a site refused a request. The orchestrator receives this code, never the local detail."""

    NO_GRANT = "it has not granted this study, or has revoked it"
    POLICY = "its policy does not allow this"
    PARTNERS = "it does not accept every site on the roster"
    NO_DATA = "it has no readings that the study can use"
    HANDSHAKE = "it needs a new handshake"
    PROTOCOL = "it was sent something that breaks the protocol"
    SITTING_OUT = "it skips this round"
    BAD_SUM = "the sum failed its check"
    WORKER = "the study's code failed in its worker"


class Refusal(Message, kind=1):
    """A site's negative response. `rejected_peers` lists roster sites that it does not accept."""

    request_kind: int
    code: Annotated[str, Field(pattern=f"^({'|'.join(RefusalReason.__members__)})$")]
    rejected_peers: tuple[PartyId, ...] = ()

    @property
    def reason(self) -> RefusalReason:
        """The member of `RefusalReason` that `code` names."""
        return RefusalReason[self.code]


class RequestRefusedError(Exception):
    """Raised at a site to refuse a request. `detail` is shown to the site's owner, and never sent."""

    def __init__(self, reason: RefusalReason, detail: str, rejected_peers: tuple[str, ...] = ()) -> None:
        super().__init__(detail)
        self.reason, self.detail, self.rejected_peers = reason, detail, rejected_peers

    def to_refusal(self, request: Message) -> Refusal:
        """Return the response to `request`, without `detail`."""
        code, peers = self.reason.name, self.rejected_peers
        return Refusal(round=request.round, request_kind=request.kind, code=code, rejected_peers=peers)


def require(condition: object, detail: str, reason: RefusalReason = RefusalReason.PROTOCOL) -> None:
    """Raise RequestRefusedError with `reason` and `detail` if `condition` is false."""
    if not condition:
        raise RequestRefusedError(reason, detail)


class SyftPayload(Message, kind=2, max_bytes=16_000_000):
    """Carries one payload between Syft endpoints."""

    payload: bytes
