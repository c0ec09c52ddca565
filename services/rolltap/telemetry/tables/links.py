"""Rows of the table `links`. A link says that a request's rows before `start` are those of its previous request."""

import struct

from rolltap._wire.errors import invalid
from rolltap.telemetry.tables import field_checks, rowbinary
from rolltap.v1.telemetry_pb2 import Link

COLUMNS = ("session_id", "request_id", "start", "previous_request_id", "request_time", "running")


def encode(link: Link, path: str) -> bytes:
    """The link's row as RowBinary."""
    field_checks.check_request(link, path)
    field_checks.check_name(link.previous_request_id, f"{path}.previous_request_id")
    if link.session_id:
        field_checks.check_name(link.session_id, f"{path}.session_id")
    if link.start < 1:
        raise invalid(f"{path}.start", f"must be at least 1, not {link.start}")
    return b"".join(
        (
            rowbinary.string(link.session_id),
            rowbinary.string(link.request_id),
            struct.pack("<q", link.start),
            rowbinary.string(link.previous_request_id),
            struct.pack("<q?", link.request_time.ToNanoseconds(), link.HasField("running")),
        )
    )
