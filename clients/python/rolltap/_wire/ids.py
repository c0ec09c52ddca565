"""Names for requests and sessions, and which names and times the telemetry service can store."""

import os
import time

from google.protobuf.timestamp_pb2 import Timestamp

from rolltap._wire.errors import invalid
from rolltap.v1.telemetry_pb2 import Origin

MAX_NAME_BYTES = 256
YEAR_2100 = 4_102_444_800


def new_id() -> str:
    """Makes an id. Ids have one length, so none is a prefix of another, and sort by time, so stored rows cluster."""
    return f"{time.time_ns() // 1_000_000:012x}{os.urandom(10).hex()}"


def id_time(made: str) -> Timestamp:
    """When `new_id` made an id, to the millisecond."""
    moment = Timestamp()
    moment.FromMilliseconds(int(made[:12], 16))
    return moment


def is_storable_name(name: str) -> bool:
    return 1 <= len(name.encode()) <= MAX_NAME_BYTES


def is_storable_time(moment: Timestamp) -> bool:
    return 0 <= moment.seconds < YEAR_2100 and 0 <= moment.nanos < 10**9


def check_origin(origin: Origin, path: str) -> None:
    for name in ("session_id", "call_id"):
        if len(getattr(origin, name).encode()) > MAX_NAME_BYTES:
            raise invalid(f"{path}.{name}", f"may have at most {MAX_NAME_BYTES} bytes")
    if not (origin.HasField("call_time") and is_storable_time(origin.call_time)):
        raise invalid(f"{path}.call_time", "give a time in the years 1970 to 2099")
