"""The field checks that batches, records and reads share. Each refusal names its field."""

from google.protobuf.message import Message

from rolltap._wire.errors import invalid
from rolltap._wire.ids import MAX_NAME_BYTES, is_storable_name, is_storable_time
from rolltap._wire.stamps import Version, read_stamp
from rolltap.v1.telemetry_pb2 import Link, RequestRecord, Segment

MAX_MODEL_BYTES = 4096  # a model's name may be a path


def check_name(name: str, field: str) -> None:
    if not is_storable_name(name):
        raise invalid(field, f"must have 1 to {MAX_NAME_BYTES} bytes, not {len(name.encode())}")


def check_model(model: str, field: str) -> None:
    if (size := len(model.encode())) > MAX_MODEL_BYTES:
        raise invalid(field, f"has {size} bytes; the most is {MAX_MODEL_BYTES}")


def check_layer(layer: int, field: str) -> None:
    if layer < 0:
        raise invalid(field, f"layers count from 0, so there is no layer {layer}")


def check_range(start: int, end: int, prefix: str) -> None:
    """`prefix` is the path of the message with the fields `start` and `end`, with a dot at its end."""
    if start < 0:
        raise invalid(f"{prefix}start", f"must be at least 0, not {start}")
    if end < start:
        raise invalid(f"{prefix}end", f"the range [{start}, {end}) is reversed")


def check_request(message: Segment | RequestRecord | Link, path: str) -> None:
    check_name(message.request_id, f"{path}.request_id")
    check_time(message, f"{path}.request_time")


def check_time(message: Message, field: str) -> None:
    """Checks a required timestamp of `message`. `field` is its full path, whose last part is its name."""
    name = field.rpartition(".")[2]
    if not message.HasField(name):
        raise invalid(field, "is required")
    if not is_storable_time(getattr(message, name)):
        raise invalid(field, "must be a valid time in the years 1970 to 2099")


def check_update(update_id: str, update_order: int, path: str) -> None:
    version = Version("", update_id, update_order)
    if read_stamp(version.stamp) != version:
        raise invalid(f"{path}.update_id", "must be 16 hex digits with an update_order from 1, or else both are unset")
