"""The wire format between two spools: acknowledgements and slots, in MessagePack."""

from typing import Annotated, Literal, NamedTuple

import msgpack
from pydantic import Field, Strict, TypeAdapter

MAX_PAYLOAD_BYTES = 4 << 20
MAX_PAYLOAD_ITEMS = 2000  # acknowledgements, or slots
_VERSION = 1
_BATCH_BYTES = 1 << 20

_Key = Annotated[str, Strict(), Field(max_length=80)]
_Sequence = Annotated[int, Strict(), Field(gt=0, lt=1 << 63)]
_Value = Annotated[bytes, Strict()]
_PAYLOAD_ADAPTER = TypeAdapter(tuple[Literal[1], list[tuple[_Key, _Sequence]], list[tuple[_Key, _Sequence, _Value]]])


class Slot(NamedTuple):
    """An encrypted value, with its key and sequence number."""

    key: str
    sequence: int
    value: bytes


def parse_payload(payload: bytes) -> tuple[list[tuple[str, int]], list[Slot]]:
    """Return the acknowledgements and slots in `payload`. Raise ValueError if malformed or too large."""
    if len(payload) > MAX_PAYLOAD_BYTES:
        raise ValueError(f"the payload has {len(payload)} bytes, over the limit of {MAX_PAYLOAD_BYTES}")
    fields = msgpack.unpackb(payload, max_array_len=MAX_PAYLOAD_ITEMS, max_map_len=0, use_list=False)
    _, acks, slots = _PAYLOAD_ADAPTER.validate_python(fields)
    return acks, [Slot(*slot) for slot in slots]


def build_payloads(acks: list[tuple[str, int]], slots: list[Slot]) -> list[bytes]:
    """Return one or more payloads that carry `slots`. The first also carries `acks`."""
    batches: list[list[Slot]] = [[]]
    size = 0
    for slot in slots:
        if size > _BATCH_BYTES:
            batches.append([])
            size = 0
        batches[-1].append(slot)
        size += len(slot.value)
    return [msgpack.packb((_VERSION, [] if index else acks, batch)) for index, batch in enumerate(batches)]
