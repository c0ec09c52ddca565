"""Rows of the table `rollout_rows`, which has what the view `rollouts` shows of each record."""

import re
import struct
from collections.abc import Iterable

import numpy as np

from rolltap._wire.labels import GROUP
from rolltap._wire.tensors import from_tensor
from rolltap.telemetry.tables import requests, rowbinary
from rolltap.v1.telemetry_pb2 import RequestRecord

TABLE = "rollout_rows"
COLUMNS = (
    *("request_id", "model", "adapter", "session_id", "parent_request_id", "run", "group_id", "prompt", "text"),
    *("finish_reason", "request_time", "turn", "sample_index", "scored", "prompt_length", "length", "edited"),
    *("revision", "labels", "step", "weight_versions", "mean_logprob", "readout_means", "readout_maxima"),
)
# A row's `revision` is its attempts times this, plus the number of entries in `score_log` that it has seen. Both only
# grow, so the right row wins in whatever order the rows are written.
REVISIONS_PER_ATTEMPT = 1 << 32

_INTEGER = re.compile(r"-?[0-9]{1,19}")


def encode(record: RequestRecord, _path: str) -> bytes:
    """The record's row as RowBinary, without scores. `requests.encode` must have accepted the record."""
    labels, prompt_length = record.labels, record.prompt_length
    texts = (
        *(record.request_id, record.model, record.adapter, record.session_id, record.parent_request_id),
        *(labels.get("run", ""), group_id(record), _prompt(record), record.text, requests.finish_reason(record)),
    )
    numbers = (
        *(record.request_time.ToNanoseconds(), record.turn, record.sample_index, record.scored, prompt_length),
        *(record.token_ids.shape[0] - prompt_length, bool(record.edits)),
        (len(record.attempt_ends) + 1) * REVISIONS_PER_ATTEMPT,
    )
    versions = dict.fromkeys(span.version for span in record.weight_versions if span.start < span.end)
    return b"".join(
        (
            *map(rowbinary.string, texts),
            struct.pack("<qII?qq?Q", *numbers),
            rowbinary.text_map(labels),
            rowbinary.nullable("q", _step(labels.get("step", ""))),
            rowbinary.array([rowbinary.string(version) for version in versions]),
            rowbinary.nullable("d", _mean_logprob(record)),
            rowbinary.float_map(_by_output((each.readout.name, list(each.means)) for each in record.readouts)),
            rowbinary.float_map(_by_output((each.readout.name, list(each.maxima)) for each in record.readouts)),
        )
    )


def group_id(record: RequestRecord) -> str:
    return record.group_id or record.labels.get(GROUP, "") or record.request_id


def _prompt(record: RequestRecord) -> str:
    if not record.token_text:
        return ""
    size = from_tensor(record.token_text_sizes)[: record.prompt_length].sum()
    return record.token_text[:size].decode(errors="replace")


def _step(label: str) -> int | None:
    return int(label) if _INTEGER.fullmatch(label) and -(2**63) <= int(label) < 2**63 else None


def _mean_logprob(record: RequestRecord) -> float | None:
    logprobs = np.frombuffer(record.logprobs.data, np.float32)
    with np.errstate(invalid="ignore"):
        return float(logprobs.sum(dtype=np.float64)) / len(logprobs) if len(logprobs) else None


def _by_output(readouts: Iterable[tuple[str, list[float]]]) -> dict[str, float]:
    return {
        name if len(values) == 1 else f"{name}[{index}]": value
        for name, values in readouts
        for index, value in enumerate(values)
    }
