"""Which weights made each row of a read: the version stored with the row, or else the one that its record implies."""

from collections.abc import Iterator

from rolltap._wire.channels import MIB
from rolltap._wire.errors import invalid
from rolltap._wire.stamps import Version, read_stamp, span_stamp
from rolltap.telemetry.clickhouse.store import Store
from rolltap.telemetry.read.row_selection import Piece, Plan
from rolltap.telemetry.tables.views import is_of_output_tokens
from rolltap.v1.telemetry_pb2 import RequestRecord, WeightSpan

UNKNOWN = ""
# The most bytes of spans in a read's first reply. A span takes up to _SPAN_BYTES plus its version's length.
MAX_BYTES = MIB
_SPAN_BYTES = 26


async def spans(store: Store, plan: Plan, record: RequestRecord | None) -> list[WeightSpan]:
    """Returns spans that cover the plan's window. `record` belongs to the request being read, if it has one."""
    records: dict[str, RequestRecord | None] = {record.request_id: record} if record else {}
    found: list[WeightSpan] = []
    for piece in plan.pieces:
        owner, row = piece.series.request_id, piece.rows[0]
        stated = Version(row.weight_version, row.update_id, row.update_order).stamp
        if not stated and owner not in records:
            records[owner] = await store.header(owner)
        for stamp, start, end in [(stated, piece.start, piece.end)] if stated else _implied(piece, records[owner]):
            if found and span_stamp(found[-1]) == stamp:
                found[-1].end = end
            else:
                found.append(WeightSpan(start=start, end=end, **read_stamp(stamp).fields("version")))
    if sum(len(span_stamp(span).encode()) + _SPAN_BYTES for span in found) > MAX_BYTES:
        raise invalid("end", f"the window's weight versions take over {MAX_BYTES} bytes; read a smaller one")
    return found


def _implied(piece: Piece, record: RequestRecord | None) -> Iterator[tuple[str, int, int]]:
    """Infers a piece's versions from its owner's record.

    A row has the version of the token that its pass sampled. A prompt's row has that of the first output token.
    """
    sampled = [span for span in record.weight_versions if span.start < span.end] if record else []
    row, start = piece.rows[0], piece.start
    if record and sampled:
        ends, attempt = record.attempt_ends, row.key.attempt
        # An attempt that ended within the prompt may have delivered no token, so the record lacks its version.
        lost_early = attempt < len(ends) and ends[attempt] <= record.prompt_length
        if not lost_early and not (row.recomputed and len(sampled) > 1):
            first = record.prompt_length - (not is_of_output_tokens(piece.series.hook))
            for span in sampled:
                if start < (end := min(first + span.end, piece.end)):
                    yield span_stamp(span), start, end
                    start = end
    if start < piece.end:
        yield UNKNOWN, start, piece.end
