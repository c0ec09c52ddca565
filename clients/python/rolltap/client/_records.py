"""A request's record, as the telemetry service has it."""

import codecs
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from rolltap._wire.messages import message_dict
from rolltap._wire.model_settings import parse_settings
from rolltap._wire.stamps import WeightSpan, read_span
from rolltap._wire.tensors import Array, from_tensor
from rolltap.client._edits import Edit, read_edit
from rolltap.client._rollout import finish_name
from rolltap.v1 import telemetry_pb2 as pb
from rolltap.v1.generation_pb2 import Sampling


@dataclass(frozen=True, eq=False)
class ReadoutSummary:
    """A readout of a recorded request. `TelemetryClient.read(request_id, "readout/NAME")` gives its values."""

    hook: str | None
    """Where its probe read. None for "entropy"."""
    layer: int | None
    mean: float | Array | None
    """Over the output tokens, and None if there are none. A probe whose weight is [m, width] has float64 [m]."""
    maximum: float | Array | None


@dataclass(frozen=True, eq=False)
class RequestRecord:
    """What a request was, and what was stored for it. It has P prompt tokens and T output tokens."""

    request_id: str
    model: str
    request_time: datetime
    """When the request began, in UTC."""
    prompt_token_ids: Array
    """int32 [P]."""
    token_ids: Array
    """int32 [T], the output, as in `Rollout`."""
    logprobs: Array | None
    """float32 [T]. None if the producer had none."""
    sampling: dict[str, Any]
    """The sampling options that the caller set, by their names in `generate`."""
    sample_index: int
    """Its index among its prompt's n samples."""
    finish_reason: str | None
    weight_versions: list[WeightSpan]
    """The weights that sampled the output tokens. `TelemetryClient.weight_versions` gives those that made the rows."""
    workers: list[str]
    """The worker of each attempt, in order."""
    session_id: str | None
    """The session that it is a turn of."""
    turn: int
    """How many turns come before it on its path in that session."""
    parent_request_id: str | None
    """The request id of the turn just before it on that path."""
    series: dict[tuple[str, int | None], range]
    """The positions that can be read, by (hook, layer)."""
    shared: dict[tuple[str, int | None], list[range]]
    """For each series, the ranges of positions that are stored under other requests. They read like the rest."""
    dropped: list[range]
    """The positions that a producer gave up because its queue was full, in order."""
    model_settings: dict[str, str]
    """The sampler's settings that change a forward pass, such as {"rms_norm_eps": "1e-06"}. Empty if unknown."""
    other_inputs: list[str]
    """The names of the model's inputs beside token ids, such as "pixel_values". Their values are not stored."""
    end_time: datetime | None
    """When the request ended, in UTC. None if the producer did not say."""
    scored: bool
    """True if the output tokens were given, as in `score`, and not sampled."""
    adapter: str | None = None
    """The LoRA adapter that it ran with, whose versions `weight_versions` then has."""
    constrained: Sequence[range] = ()
    """The output tokens that a constraint applied to, as indices into `token_ids`."""
    labels: dict[str, str] = field(default_factory=dict)
    group_id: str = ""
    """The label "group", or else the request id of its prompt's first sample."""
    scores: dict[str, float] = field(default_factory=dict)
    """Its scores when it was read, with those that its session gave."""
    text: str = ""
    """The output's text, as its caller got it. Empty if the producer had no tokenizer."""
    token_bytes: Sequence[bytes] = field(default=(), repr=False)
    """The bytes of each of `all_token_ids`, with special tokens spelled out. Empty if the producer had no tokenizer."""
    messages: list[dict[str, Any]] = field(default_factory=list)
    """For a chat, the messages since its parent turn's reply, and last its own reply, as OpenAI-style dicts."""
    edits: list[Edit] = field(default_factory=list)
    """The edits that its passes ran with."""
    readouts: dict[str, ReadoutSummary] = field(default_factory=dict)

    @cached_property
    def token_texts(self) -> list[str]:
        """`token_bytes` as text. A character that spans several tokens belongs to the last of them."""
        decoder, last = codecs.getincrementaldecoder("utf-8")("replace"), len(self.token_bytes) - 1
        return [decoder.decode(data, final=index == last) for index, data in enumerate(self.token_bytes)]

    @property
    def all_token_ids(self) -> Array:
        """int32 [P + T], the token at each position."""
        return np.concatenate([self.prompt_token_ids, self.token_ids])


def read_record(replies: Sequence[pb.GetRequestResponse]) -> RequestRecord:
    """Joins a record's replies. The first has every field, and later ones only continue the long fields."""
    parts = [reply.record for reply in replies]
    first = parts[0]
    first.MergeFromString(b"".join(reply.rest for reply in replies))
    token_ids = np.concatenate([from_tensor(part.token_ids) for part in parts if part.HasField("token_ids")])
    logprobs = [from_tensor(part.logprobs) for part in parts if part.HasField("logprobs")]
    sampling = Sampling()
    for part in parts:  # a long logit_bias comes in pieces
        sampling.MergeFrom(part.sampling)
    return RequestRecord(
        request_id=first.request_id,
        model=first.model,
        request_time=first.request_time.ToDatetime(UTC),
        prompt_token_ids=token_ids[: first.prompt_length],
        token_ids=token_ids[first.prompt_length :],
        logprobs=np.concatenate(logprobs) if logprobs else None,
        sampling={field.name: _plain(value) for field, value in sampling.ListFields()},
        sample_index=first.sample_index,
        finish_reason=finish_name(first.finish_reason),
        weight_versions=[read_span(span) for span in first.weight_versions],
        workers=list(first.workers),
        session_id=first.session_id or None,
        turn=first.turn,
        parent_request_id=first.parent_request_id or None,
        series=read_series(first.series),
        shared={
            (series.hook, layer): ranges
            for series in first.series
            for ranges in [[range(rows.start, rows.end) for rows in series.shared]]
            for layer in series.layers or [None]
        },
        dropped=[range(positions.start, positions.end) for positions in first.dropped],
        model_settings=dict(parse_settings(first.model_settings)),
        other_inputs=list(first.other_inputs),
        end_time=first.end_time.ToDatetime(UTC) if first.HasField("end_time") else None,
        scored=first.scored,
        adapter=first.adapter or None,
        constrained=[range(tokens.start, tokens.end) for tokens in first.constrained],
        labels=dict(sorted(first.labels.items())),
        group_id=first.group_id,
        scores=dict(sorted(first.scores.items())),
        text=first.text,
        token_bytes=_token_bytes(first),
        messages=[message_dict(message) for message in first.messages],
        edits=[read_edit(edit) for edit in first.edits],
        readouts={summary.readout.name: _readout(summary) for summary in first.readouts},
    )


def _token_bytes(record: pb.RequestRecord) -> list[bytes]:
    if not record.HasField("token_text_sizes"):
        return []
    data, ends = record.token_text, np.cumsum(from_tensor(record.token_text_sizes)).tolist()
    return [data[start:end] for start, end in pairwise([0, *ends])]


def _readout(summary: pb.ReadoutSummary) -> ReadoutSummary:
    def over_tokens(values: Sequence[float]) -> float | Array | None:
        if len(values) == 1 and len(probe.weight.tensor.shape) < 2:
            return values[0]
        return np.array(values) if values else None

    probe = summary.readout.probe
    layer = probe.layer if probe.HasField("layer") else None
    return ReadoutSummary(probe.hook or None, layer, over_tokens(summary.means), over_tokens(summary.maxima))


def read_series(listed: Iterable[pb.Series]) -> dict[tuple[str, int | None], range]:
    return {(each.hook, layer): range(each.start, each.end) for each in listed for layer in each.layers or [None]}


def _plain(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else list(value) if isinstance(value, Iterable) else value
