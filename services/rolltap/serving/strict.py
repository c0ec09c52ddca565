"""Refuses fields and enum values that this build does not know, which protobuf would drop without a word."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from rolltap._wire.errors import RolltapError, error


def check_known(message: Message, path: str = "") -> None:
    """Checks `message` and all inside it. `path` is its own path, with a dot at the end."""
    if unknown := UnknownFieldSet(message):
        raise _unknown(f"{path}{unknown[0].field_number}", f"{message.DESCRIPTOR.name} has no field with this number")
    for field in _nested_fields(message.DESCRIPTOR):
        if field.has_presence and not message.HasField(field.name):
            continue
        for name, value in _values(path + field.name, getattr(message, field.name)):
            if isinstance(value, Message):
                check_known(value, f"{name}.")
            elif field.enum_type and value not in field.enum_type.values_by_number:
                raise _unknown(name, f"{field.enum_type.name} has no value {value}")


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
