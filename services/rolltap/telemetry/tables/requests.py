"""Checks request records, and converts them to and from rows of the table `requests`."""

import struct
from bisect import bisect_left
from collections.abc import Iterator
from itertools import groupby

import numpy as np
from google.protobuf.json_format import MessageToJson

from rolltap._wire.channels import MAX_REPLY_BYTES
from rolltap._wire.errors import converting, invalid
from rolltap._wire.ids import is_storable_time
from rolltap._wire.labels import check_labels
from rolltap._wire.model_settings import parse_settings
from rolltap._wire.tensors import from_tensor, from_vector, to_tensor
from rolltap.telemetry.tables import field_checks, rowbinary
from rolltap.telemetry.tables.schema import NO_LAYER
from rolltap.v1.generation_pb2 import FinishReason, Sampling
from rolltap.v1.telemetry_pb2 import GetRequestResponse, RequestRecord, Series

# A reply has a third each for the header, token ids and logprobs.
MAX_HEADER_BYTES = MAX_REPLY_BYTES // 3
_TOKENS_PER_REPLY = MAX_REPLY_BYTES // 3 // 4
# A `logit_bias` may cover the vocabulary. With more entries than this it has its own column, and its own replies.
_BIASES_IN_HEADER = 4096
_BIASES_PER_REPLY = MAX_REPLY_BYTES // 32
# These fields may be of any length. The column `details` has them, as a RequestRecord with no other field.
_DETAILS = ("text", "token_text", "token_text_sizes", "messages", "edits", "readouts")

COLUMNS = (
    *("request_id", "model", "request_time", "sample_index", "prompt_length", "token_ids", "logprobs", "sampling"),
    *("finish_reason", "weight_versions", "workers", "series", "header", "session_id", "turn", "attempt_ends"),
    *("parent_request_id", "scored", "logit_bias", "update_ids", "update_orders", "adapter", "labels", "details"),
    "has_rollout_row",
)


def encode(record: RequestRecord, path: str) -> bytes:
    """The record's row as RowBinary."""
    field_checks.check_request(record, path)
    field_checks.check_model(record.model, f"{path}.model")
    for name in ("session_id", "parent_request_id", "adapter"):
        if value := getattr(record, name):
            field_checks.check_name(value, f"{path}.{name}")
    if record.HasField("end_time") and not is_storable_time(record.end_time):
        raise invalid(f"{path}.end_time", "must be a valid time in the years 1970 to 2099")
    with converting(f"{path}.model_settings"):
        parse_settings(record.model_settings)
    if record.dropped:
        raise invalid(f"{path}.dropped", "is output only; send dropped ranges in WriteRequest.drops")
    if record.scores:
        raise invalid(f"{path}.scores", "is output only; send scores with WriteScores")
    check_labels(record.labels, f"{path}.labels")
    field_checks.check_model(record.group_id, f"{path}.group_id")
    token_ids = from_vector(record.token_ids, np.int32, f"{path}.token_ids")
    if not 0 <= record.prompt_length <= len(token_ids):
        raise invalid(f"{path}.prompt_length", f"must be from 0 to {len(token_ids)}, not {record.prompt_length}")
    output_length = len(token_ids) - record.prompt_length
    logprobs = np.empty(0, np.float32)
    if record.HasField("logprobs"):
        logprobs = from_vector(record.logprobs, np.float32, f"{path}.logprobs")
        if len(logprobs) != output_length:
            raise invalid(f"{path}.logprobs", f"has {len(logprobs)} values for {output_length} output tokens")
    header, bias, details = split(record)
    if (size := header.ByteSize()) > MAX_HEADER_BYTES:
        raise invalid(
            path, f"has {size} bytes beside its tokens, logit_bias, texts and edits; the most is {MAX_HEADER_BYTES}"
        )
    _check_weight_versions(record, output_length, path)
    _check_series(record, len(token_ids), path)
    _check_attempt_ends(record, len(token_ids), path)
    _check_token_text(record, len(token_ids), path)
    _check_readouts(record, path)

    return b"".join(
        (
            rowbinary.string(record.request_id),
            rowbinary.string(record.model),
            struct.pack("<qIq", record.request_time.ToNanoseconds(), record.sample_index, record.prompt_length),
            rowbinary.vector(token_ids),
            rowbinary.vector(logprobs),
            rowbinary.string(MessageToJson(record.sampling, preserving_proto_field_name=True, indent=None)),
            rowbinary.string(finish_reason(record)),
            rowbinary.array([_span(span.version, span.start, span.end) for span in record.weight_versions]),
            rowbinary.array([rowbinary.string(worker) for worker in record.workers]),
            rowbinary.array([_series(series) for series in record.series]),
            rowbinary.string(header.SerializeToString()),
            rowbinary.string(record.session_id),
            struct.pack("<I", record.turn),
            rowbinary.numbers("q", record.attempt_ends),
            rowbinary.string(record.parent_request_id),
            struct.pack("?", record.scored),
            rowbinary.string(bias.SerializeToString()),
            rowbinary.array([rowbinary.string(span.update_id) for span in record.weight_versions]),
            rowbinary.numbers("q", [span.update_order for span in record.weight_versions]),
            rowbinary.string(record.adapter),
            rowbinary.text_map(record.labels),
            rowbinary.string(details.SerializeToString()),
            struct.pack("?", True),
        )
    )


def finish_reason(record: RequestRecord) -> str:
    return FinishReason.Name(record.finish_reason).removeprefix("FINISH_REASON_").lower()


def in_replies(
    record: RequestRecord, token_data: bytes, logprob_data: bytes, bias: bytes, details: bytes
) -> Iterator[GetRequestResponse]:
    """Rebuilds a stored record from its header and its other columns, cut as GetRequestResponse describes."""
    token_ids, logprobs = np.frombuffer(token_data, np.int32), np.frombuffer(logprob_data, np.float32)
    has_logprobs = record.HasField("logprobs")
    for start in range(0, max(1, len(token_ids)), _TOKENS_PER_REPLY):
        record.token_ids.CopyFrom(to_tensor(token_ids[start : start + _TOKENS_PER_REPLY]))
        if has_logprobs:
            record.logprobs.CopyFrom(to_tensor(logprobs[start : start + _TOKENS_PER_REPLY]))
        if start == 0 and record.ByteSize() + len(details) <= MAX_REPLY_BYTES:
            record.MergeFromString(details)
            details = b""
        yield GetRequestResponse(record=record)
        record = RequestRecord()
    entries = list(Sampling.FromString(bias).logit_bias.items())
    for start in range(0, len(entries), _BIASES_PER_REPLY):
        sampling = Sampling(logit_bias=dict(entries[start : start + _BIASES_PER_REPLY]))
        yield GetRequestResponse(record=RequestRecord(sampling=sampling))
    for start in range(0, len(details), MAX_REPLY_BYTES):
        yield GetRequestResponse(rest=details[start : start + MAX_REPLY_BYTES])


def layers(series: Series) -> list[int]:
    return list(series.layers) or [NO_LAYER]


def series_of(record: RequestRecord, hook: str, layer: int) -> Series | None:
    return next((series for series in record.series if series.hook == hook and layer in layers(series)), None)


def extends(record: RequestRecord, stored_header: RequestRecord, stored_token_ids: list[int], details: bytes) -> bool:
    """Whether `record` equals the stored record, apart from series that it adds."""
    header, _, own_details = split(record)
    header.ClearField("series")
    header.series.extend(stored_header.series)
    same = header == stored_header and from_tensor(record.token_ids).tolist() == stored_token_ids
    same = same and own_details == RequestRecord.FromString(details)
    return same and _by_layer(stored_header).items() <= _by_layer(record).items()


def attempt_ends(record: RequestRecord | None) -> list[int]:
    return [] if record is None else list(record.attempt_ends)


def sources(request_id: str, series: Series, start: int, end: int) -> Iterator[tuple[str, int, int]]:
    """Cuts [start, end) by the request that its rows are stored under. Where shared ranges overlap, the first wins."""
    inner = {edge for rows in series.shared for edge in (rows.start, rows.end) if start < edge < end}
    edges = [start, *sorted(inner), end]
    owners = [request_id] * (len(edges) - 1)  # of each stretch between two edges
    for rows in reversed(series.shared):
        low, high = (bisect_left(edges, edge, hi=len(owners)) for edge in (rows.start, rows.end))
        owners[low:high] = [rows.request_id] * (high - low)
    low = 0
    for owner, run in groupby(owners):
        high = low + len(list(run))
        yield owner, edges[low], edges[high]
        low = high


def split(record: RequestRecord) -> tuple[RequestRecord, Sampling, RequestRecord]:
    """Returns the header, any long `logit_bias` and the details. The header is the rest, without its tensors' data."""
    header, bias = RequestRecord(), Sampling()
    header.CopyFrom(record)
    details = RequestRecord(**{field.name: value for field, value in record.ListFields() if field.name in _DETAILS})
    for name in _DETAILS:
        header.ClearField(name)
    header.token_ids.ClearField("data")
    if header.HasField("logprobs"):
        header.logprobs.ClearField("data")
    if len(record.sampling.logit_bias) > _BIASES_IN_HEADER:
        bias.logit_bias.MergeFrom(record.sampling.logit_bias)
        header.sampling.ClearField("logit_bias")
    return header, bias, details


def _by_layer(record: RequestRecord) -> dict[tuple[str, int], object]:
    return {
        (series.hook, layer): (series.start, series.end, list(series.shared))
        for series in record.series
        for layer in layers(series)
    }


def _check_weight_versions(record: RequestRecord, output_length: int, path: str) -> None:
    covered = 0
    for index, span in enumerate(record.weight_versions):
        if span.start != covered:
            raise invalid(f"{path}.weight_versions[{index}].start", f"must be {covered}, to leave no gap or overlap")
        field_checks.check_range(span.start, span.end, f"{path}.weight_versions[{index}].")
        field_checks.check_update(span.update_id, span.update_order, f"{path}.weight_versions[{index}]")
        covered = span.end
    if record.weight_versions and covered != output_length:
        raise invalid(f"{path}.weight_versions", f"cover {covered} of {output_length} output tokens")


def _check_series(record: RequestRecord, token_count: int, path: str) -> None:
    seen: set[tuple[str, int]] = set()
    for index, series in enumerate(record.series):
        field = f"{path}.series[{index}]"
        field_checks.check_name(series.hook, f"{field}.hook")
        field_checks.check_layer(min(series.layers, default=0), f"{field}.layers")
        field_checks.check_range(series.start, series.end, f"{field}.")
        if series.end > token_count:
            raise invalid(f"{field}.end", f"is {series.end}, but the request has {token_count} tokens")
        for layer in layers(series):
            if (series.hook, layer) in seen:
                raise invalid(field, f"lists a series of {series.hook!r} for the second time")
            seen.add((series.hook, layer))
        for number, shared in enumerate(series.shared):
            field_checks.check_name(shared.request_id, f"{field}.shared[{number}].request_id")
            field_checks.check_range(shared.start, shared.end, f"{field}.shared[{number}].")


def _check_attempt_ends(record: RequestRecord, token_count: int, path: str) -> None:
    field, ends = f"{path}.attempt_ends", record.attempt_ends
    if 0 < len(record.workers) <= len(ends):
        raise invalid(field, f"has {len(ends)} for {len(record.workers)} workers, but the last attempt has no end")
    for index, end in enumerate(ends):
        if not 0 <= end <= token_count:
            raise invalid(f"{field}[{index}]", f"must be from 0 to {token_count}, not {end}")


def _check_token_text(record: RequestRecord, token_count: int, path: str) -> None:
    if record.token_text or record.HasField("token_text_sizes"):
        sizes = from_vector(record.token_text_sizes, np.int32, field := f"{path}.token_text_sizes")
        if len(sizes) != token_count:
            raise invalid(field, f"has {len(sizes)} sizes for {token_count} tokens")
        if sizes.min(initial=0) < 0 or sizes.sum() != len(record.token_text):
            raise invalid(field, "must not be negative, and must add up to the bytes of token_text")


def _check_readouts(record: RequestRecord, path: str) -> None:
    seen: set[str] = set()
    for index, summary in enumerate(record.readouts):
        field, name = f"{path}.readouts[{index}]", summary.readout.name
        field_checks.check_name(name, f"{field}.readout.name")
        if name in seen:
            raise invalid(f"{field}.readout.name", f"lists {name!r} for the second time")
        seen.add(name)
        if len(summary.means) != len(summary.maxima):
            raise invalid(f"{field}.maxima", f"has {len(summary.maxima)} values for {len(summary.means)} means")


def _span(name: str, start: int, end: int) -> bytes:
    return rowbinary.string(name) + struct.pack("<qq", start, end)


def _series(series: Series) -> bytes:
    return (
        rowbinary.string(series.hook)
        + rowbinary.numbers("i", series.layers)
        + struct.pack("<qq", series.start, series.end)
        + rowbinary.array([_span(shared.request_id, shared.start, shared.end) for shared in series.shared])
    )
