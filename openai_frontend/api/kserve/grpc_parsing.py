"""Parsing a protocol buffer within the limit on a request's values.

Two bytes on the wire can make a message of fifty in memory, so a large buffer's values are counted first.
"""

from __future__ import annotations

from typing import Any

from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from openai_frontend.errors import InvalidRequest

VARINT, DELIMITED = 0, 2  # wire types
FIXED_SIZES = {1: 8, 5: 4}  # by wire type


def parse(kind: str, raw: bytes, max_values: int) -> Any:
    message = getattr(service_pb2, kind)
    try:
        if len(raw) > max_values and _room_after(message.DESCRIPTOR, memoryview(raw), max_values) < 0:
            raise InvalidRequest(
                f"The message holds more than this server's limit of {max_values} values.",
                code="limit_exceeded",
            )
        return message.FromString(raw)
    except DecodeError:
        raise InvalidRequest(f"The message is not a valid {kind}.") from None


def _room_after(descriptor: Any, data: memoryview, room: int) -> int:
    """`room` less the message's values, or a negative number. Each byte of packed numbers counts as one."""
    position = 0
    while position < len(data) and room >= 0:
        room -= 1
        tag, position = _varint(data, position)
        number, wire_type = divmod(tag, 8)
        if wire_type == VARINT:
            _, position = _varint(data, position)
        elif wire_type in FIXED_SIZES:
            position += FIXED_SIZES[wire_type]
        elif wire_type == DELIMITED:
            size, start = _varint(data, position)
            position = start + size
            field = descriptor.fields_by_number.get(number) if number < 2**29 else None
            if field and field.message_type:
                room = _room_after(field.message_type, data[start:position], room)
            elif field and field.type not in (field.TYPE_STRING, field.TYPE_BYTES):
                room -= size
        else:
            raise DecodeError
    return room


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """A number, and the position after it."""
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise DecodeError
