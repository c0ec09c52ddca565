"""tap(): wraps a model's generate() and forward() for the length of a `with` block."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from google.protobuf.timestamp_pb2 import Timestamp
from torch import nn
from transformers import PreTrainedModel

from rolltap._wire import hooks
from rolltap._wire.channels import MIB
from rolltap._wire.credentials import Credentials
from rolltap._wire.errors import RolltapError, invalid, unsupported
from rolltap._wire.gather import Gatherer, Stream
from rolltap._wire.ids import MAX_NAME_BYTES, is_storable_name, new_id
from rolltap._wire.labels import GROUP, Labels, label_texts
from rolltap._wire.model_settings import settings_text
from rolltap._wire.sender import Sender
from rolltap._wire.tls import Tls
from rolltap.client._capture import Capture, capture_message
from rolltap.client._edits import Edit
from rolltap.client._readouts import Readout
from rolltap.tap._batch import Batch, Outlet, Prompts, Request
from rolltap.tap._calls import Calls, is_tapped
from rolltap.tap._ranks import Ranks, ShardsOnly
from rolltap.tap._readouts_and_edits import ReadoutsAndEdits
from rolltap.tap._sites import Sites
from rolltap.tap._texts import Texts
from rolltap.v1.generation_pb2 import Capture as CaptureMessage
from rolltap.v1.telemetry_pb2 import RequestRecord


@dataclass
class Taken:
    """What a `tap` block has taken so far."""

    request_ids: list[str] = field(default_factory=list)
    """One for each row of each call, in order."""
    captured: list[str] = field(default_factory=list)
    """Those of `request_ids` that are in the capture's `fraction`. The others have only a record."""
    dropped_ranges: int = 0
    """How many ranges `when_full="drop"` gave up. It is set when the block ends."""


@contextmanager
def tap(
    model: nn.Module,
    address: str,
    capture: Capture | None = None,
    *,
    labels: Labels | None = None,
    readouts: Iterable[Readout | str] = (),
    edits: Iterable[Edit] = (),
    tokenizer: Any = None,
    request_ids: Sequence[str] | None = None,
    model_name: str | None = None,
    when_full: Literal["block", "drop"] = "block",
    buffer_mb: float = 256,
    timeout: float | None = 120,
    token: str | None = None,
    tls: Tls | bool | None = None,
) -> Iterator[Taken]:
    """Stores the activations of each `model.generate(...)` and `model(...)` in the block, as one request for each row.

    Leaving the block restores the model, and waits until all is stored.

    Args:
        model: A decoder-only transformers model, or a module that wraps one, as PEFT's do.
        address: The telemetry service.
        capture: None stores only records and readouts.
        labels, readouts, edits: As in `Client.generate`, for every request of the block.
        tokenizer: The model's tokenizer, which gives the records their text.
        request_ids: One for each row of each call, in order. None makes them up.
        model_name: Stored with each request. None means the name that the model was loaded by.
        when_full: Whether the model waits, or rows are given up, while `buffer_mb` are not yet stored.
        timeout: Seconds for each wait, whether for room or at the end. None means no limit.
        token, tls: As in `Client`.

    Raises:
        InvalidRequestError: The model lacks a hook, or a call's rows cannot be attributed to requests.
        UnauthenticatedError: The telemetry service refuses the token. If it is up, this comes before the block.
        DeadlineError: The telemetry service did not store the rows in time.
    """
    if not buffer_mb > 0:
        raise invalid("buffer_mb", f"must be above 0, not {buffer_mb}")
    if timeout is not None and not timeout > 0:
        raise invalid("timeout", f"must be above 0 or None, not {timeout}")
    model = _unwrap(model)
    texts = None if tokenizer is None else Texts(tokenizer)
    try:
        requests = _Requests(model, capture, readouts, edits, {} if labels is None else labels, request_ids, model_name)
    except LookupError as lookup:
        raise unsupported("model", str(lookup)) from lookup
    max_bytes = max(1, int(buffer_mb * MIB))
    sender = Sender(address, max_bytes, when_full, credentials=Credentials.of(token, tls))
    try:
        sender.check_token()
        leads = requests.ranks.rank == 0
        gatherer = Gatherer(sender if leads else ShardsOnly(sender), max_bytes)
        outlet = Outlet(sender, gatherer, timeout, sends_records=leads, texts=texts)
        asked = requests.asked
        calls = Calls(lambda prompts: Batch(prompts, requests.begin(prompts), requests.sites, asked, outlet), asked)
        with calls.around(model):
            yield requests.taken
    except BaseException:
        sender.close(timeout)  # logs its own failure, since raising would hide the block's exception
        requests.taken.dropped_ranges = sender.dropped_ranges
        raise
    failure = None
    try:
        sender.flush(timeout)
    except RolltapError as error:
        failure = error
    finally:
        sender.close(0)
    requests.end(sender.dropped_ranges, failure)


def _unwrap(model: nn.Module) -> PreTrainedModel:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    models = [module for module in modules if isinstance(module, PreTrainedModel)]
    inner = {module for each in models for module in each.modules() if module is not each}
    outermost = [each for each in models if each not in inner]
    if not outermost:
        raise invalid("model", f"must be a transformers model or wrap one, not {type(model).__name__}")
    if len(outermost) > 1:
        raise invalid("model", f"{type(model).__name__} wraps {len(outermost)} transformers models; pass one of them")
    found = outermost[0]
    if found.config.is_encoder_decoder:
        raise unsupported("model", "an encoder-decoder model has two token axes, and a request has one")
    if is_tapped(found):
        raise invalid("model", "is inside another tap block; name all hooks in one Capture")
    return found


class _Requests:
    """Names the rows of each call, and says what to take of each."""

    def __init__(
        self,
        model: PreTrainedModel,
        capture: Capture | None,
        readouts: Iterable[Readout | str],
        edits: Iterable[Edit],
        labels: Labels,
        given: Sequence[str] | None,
        name: str | None,
    ) -> None:
        """Raises LookupError if the model's layers cannot be identified."""
        self._capture = CaptureMessage() if capture is None else capture_message(capture)
        if capture is not None:
            hooks.check(self._capture)
        self._labels = label_texts(labels)
        self._given = None if given is None else _checked_ids(given)
        self._model_name = (model.name_or_path or type(model).__name__) if name is None else name
        self._settings = settings_text(model.config.to_dict())
        self.ranks = Ranks(model)
        self.asked = asked = ReadoutsAndEdits(model, readouts, edits)
        stems = [hook.removesuffix(hooks.NORM) for hook in self._capture.hooks]
        paths = not all(hooks.resolve(stem, hooks.NAMES) for stem in stems)
        self.sites = asked.hooks.sites if asked.hooks else Sites(model, paths)
        self.ranks.check_whole((probe.site for probe in asked.probes), self.sites, "outputs.readouts")
        self.ranks.check_whole(asked.edited_sites, self.sites, "edits")
        self._captured = hooks.sites(self._capture, self.sites.available)
        self._shares = self.ranks.shares(self._captured, self.sites)
        self.taken = Taken()

    def begin(self, prompts: Prompts) -> list[Request]:
        ids, nanoseconds = self.ranks.gather((self._next_ids(len(prompts.columns)), time.time_ns()))[0]
        now = Timestamp()
        now.FromNanoseconds(nanoseconds)
        edits = {length: self.asked.edits_after(length) for length in {*map(len, prompts.columns)}}
        self.taken.request_ids += ids
        requests = [self._request(*row, prompts, now) for row in zip(ids, prompts.columns, strict=True)]
        for request in requests:
            request.edits = edits[len(request.columns)]
        return requests

    def end(self, dropped_ranges: int, failure: RolltapError | None) -> None:
        """Raises on every rank if any rank failed, since a request is stored only once every rank's part is."""
        counts, failures = zip(*self.ranks.gather((dropped_ranges, failure)), strict=True)
        self.taken.dropped_ranges = sum(counts)
        if failure := failure or next(filter(None, failures), None):
            raise failure
        if self._given is not None and len(self._given) > (rows := len(self.taken.request_ids)):
            raise invalid("request_ids", f"has {len(self._given)} ids, but the block ran {rows} rows")

    def _next_ids(self, count: int) -> list[str]:
        if self._given is None:
            return [new_id() for _ in range(count)]
        left = self._given[len(self.taken.request_ids) :]
        if len(left) < count:
            raise invalid("request_ids", f"has {len(left)} ids left for a call of {count} rows")
        return left[:count]

    def _request(self, request_id: str, columns: list[int], prompts: Prompts, now: Timestamp) -> Request:
        model = self._model_name
        record = RequestRecord(request_id=request_id, model=model, request_time=now, prompt_length=len(columns))
        record.model_settings = self._settings
        record.other_inputs.extend(prompts.other_inputs)
        record.labels.update(self._labels)
        record.group_id = self._labels.get(GROUP, "")
        if not (self._captured and hooks.is_chosen(self._capture, request_id)):
            return Request(record, columns, range(0), (), [])
        self.taken.captured.append(request_id)
        window = hooks.window(self._capture, len(columns))
        start = max(window.start, bisect_left(columns, prompts.cached))  # a cached prefix never passes the hooks
        streams = [
            Stream(model, request_id, now, sites, self._capture.dtype, key_start=start, shard=shard)
            for shard, sites in self._shares.items()
        ]
        return Request(record, columns, range(start, window.stop), self._captured, streams)


def _checked_ids(given: Sequence[str]) -> list[str]:
    if isinstance(given, str):
        raise invalid("request_ids", "must be a list of strings, not one string")
    ids = list(given)
    for index, each in enumerate(ids):
        if not isinstance(each, str) or not is_storable_name(each):
            raise invalid(f"request_ids[{index}]", f"must be a string of 1 to {MAX_NAME_BYTES} bytes")
    if repeated := [each for each, count in Counter(ids).items() if count > 1]:
        raise invalid("request_ids", f"has {repeated[0]!r} more than once")
    return ids
