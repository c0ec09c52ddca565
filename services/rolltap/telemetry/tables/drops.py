"""Rows of the table `drops`: the ranges of positions that a producer gave up because its queue was full."""

import struct

from rolltap.telemetry.tables import field_checks, rowbinary
from rolltap.v1.telemetry_pb2 import Segment

COLUMNS = ("request_id", "request_time", "attempt", "token_start", "token_end")


def encode(drop: Segment, path: str) -> bytes:
    """The drop's row as RowBinary. An empty range has none."""
    field_checks.check_request(drop, path)
    field_checks.check_range(drop.start, drop.end, f"{path}.")
    if drop.start == drop.end:
        return b""
    numbers = drop.request_time.ToNanoseconds(), drop.attempt, drop.start, drop.end
    return rowbinary.string(drop.request_id) + struct.pack("<qIqq", *numbers)
