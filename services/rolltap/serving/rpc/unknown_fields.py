"""Refuses fields and enum values that this build does not know, which protobuf would drop without a word."""

import copy
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from rolltap._wire.errors import RolltapError, error

_COPIED_BYTES = 4 << 20


def check_known(message: Message, size: int | None = None) -> None:
    """Raises UNKNOWN_FIELD for an unknown field or enum value at any depth.

    Pass the encoded `size` if it is known: a message of up to 4 MiB is then checked much faster, by way of a copy.
    """
    cleared = size is not None and size <= _COPIED_BYTES and not _has_unknown_fields(message)
    _walk(message, "", _enum_fields if cleared else _nested_fields)


def _walk(message: Message, path: str, fields_of: Callable[[Any], list[Any]]) -> None:
    """Checks a message and the fields that `fields_of` lists. `path` is the message's path, with a final dot."""
    if unknown := UnknownFieldSet(message):
        raise _unknown(f"{path}{unknown[0].field_number}", f"{message.DESCRIPTOR.name} has no field with this number")
    for field in fields_of(message.DESCRIPTOR):
        if field.has_presence and not message.HasField(field.name):
            continue
        for name, value in _values(path + field.name, getattr(message, field.name)):
            if isinstance(value, Message):
                _walk(value, f"{name}.", fields_of)
            elif field.enum_type and value not in field.enum_type.values_by_number:
                raise _unknown(name, f"{field.enum_type.name} has no value {value}")


def _has_unknown_fields(message: Message) -> bool:
    """Whether there is an unknown field at any depth. protobuf's own code is fast, but does not say where."""
    known = copy.deepcopy(message)
    known.DiscardUnknownFields()
    return known.ByteSize() != message.ByteSize()


@cache
def _enum_fields(descriptor: Any) -> list[Any]:
    """The fields that are enums, or are messages with an enum at some depth."""
    return [field for field in descriptor.fields if any(each.enum_type for each in _with_inner(field))]


def _with_inner(field: Any) -> list[Any]:
    """A field, and all the fields of its message type at any depth."""
    found = [field]
    for each in found:
        found += [inner for inner in (each.message_type.fields if each.message_type else ()) if inner not in found]
    return found


@cache
def _nested_fields(descriptor: Any) -> list[Any]:
    # Going by the descriptor, and not ListFields(), avoids a copy of every bytes field.
    return [field for field in descriptor.fields if field.message_type or field.enum_type]


def _values(name: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Message | int):
        return [(name, value)]
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    return [(f"{name}[{key}]", item) for key, item in items]


def _unknown(field: str, problem: str) -> RolltapError:
    return error(
        "UNKNOWN_FIELD", f"unknown field {field}: {problem}; is the client newer than the server?", field=field
    )
