"""Attributes the columns of a padded batch to requests and positions, pass after pass."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rolltap._wire import hooks
from rolltap._wire.errors import invalid, unsupported
from rolltap._wire.gather import Gatherer, Stream, Take
from rolltap._wire.hooks import Site
from rolltap._wire.sender import Sender
from rolltap._wire.tensors import Array, to_tensor
from rolltap.tap._edit_hooks import PassEdits
from rolltap.tap._edits import RowEdit
from rolltap.tap._host_copy import TorchHostCopy
from rolltap.tap._probe_reading import ProbeReading
from rolltap.tap._readouts_and_edits import ENTROPY_ARRAY, ReadoutsAndEdits
from rolltap.tap._recording import Recording
from rolltap.tap._sites import Sites
from rolltap.tap._texts import Texts
from rolltap.v1.generation_pb2 import FinishReason
from rolltap.v1.telemetry_pb2 import RequestRecord

# Stands for a token that is only in a passed-in cache.
UNKNOWN_TOKEN = -1
# The arguments of a pass over plain text.
_TEXT_INPUTS = {
    *("input_ids", "attention_mask", "position_ids", "cache_position", "cu_seq_lens_q", "cu_seq_lens_k"),
    *("labels", "shift_labels", "num_items_in_batch", "logits_to_keep"),
}


@dataclass(frozen=True)
class Prompts:
    """A call's input. Columns count over the cache and the input, padding included."""

    token_ids: Tensor  # [rows, columns], on the host
    columns: list[list[int]]  # for each row, the column of each position
    cached: int  # how many columns the cache held before the call
    other_inputs: list[str]  # the names of the inputs beside token ids, such as an image's `pixel_values`

    @classmethod
    def of(cls, input_ids: Tensor, width: int, inputs: Mapping[str, Any]) -> "Prompts":
        """`input_ids` are the last of `width` columns, and `inputs` are the model's other arguments."""
        mask = inputs.get("attention_mask")
        if mask is None:
            mask = torch.ones(len(input_ids), width)
        elif not isinstance(mask, Tensor) or mask.ndim != 2:
            raise unsupported("attention_mask", "must be [batch, tokens], so that the tap can tell tokens from padding")
        elif len(mask) != len(input_ids) or mask.shape[1] < width:
            raise invalid(
                "attention_mask", f"is {list(mask.shape)}, but the cache and input_ids are {[len(input_ids), width]}"
            )
        mask = mask[:, :width].cpu() != 0
        _refuse_packing(inputs, mask)
        token_ids = torch.nn.functional.pad(input_ids.cpu(), (width - input_ids.shape[1], 0), value=UNKNOWN_TOKEN)
        return cls(token_ids, [row.nonzero()[:, 0].tolist() for row in mask], cached_columns(inputs), _others(inputs))


def _others(inputs: Mapping[str, Any]) -> list[str]:
    """Returns the names of the inputs that carry data beside the text. Flags and caches are left out."""
    return sorted(
        name
        for name, value in inputs.items()
        if name not in _TEXT_INPUTS
        and (isinstance(value, Tensor) or (isinstance(value, list | tuple | dict) and value))
    )


def cached_columns(inputs: Mapping[str, Any]) -> int:
    caches = [inputs.get(name) for name in ("cache", "past_key_values")]  # transformers renamed it
    return next((int(cache.get_seq_length()) for cache in caches if cache is not None), 0)


def _refuse_packing(inputs: Mapping[str, Any], mask: Tensor) -> None:
    problem = "several sequences are packed in one row; give each its own row"
    if (bounds := inputs.get("cu_seq_lens_q")) is not None and len(bounds) > len(mask) + 1:
        raise unsupported("cu_seq_lens_q", problem)
    positions = inputs.get("position_ids")
    if positions is not None and positions.ndim == 2:
        width = min(positions.shape[1], mask.shape[1])
        for row, real in zip(positions[:, -width:].cpu().expand(len(mask), -1), mask[:, -width:], strict=True):
            if (row[real].diff() <= 0).any():
                raise unsupported("position_ids", problem)


class Request:
    """One row of a batch."""

    def __init__(
        self, record: RequestRecord, columns: list[int], window: range, sites: Sequence[Site], streams: list[Stream]
    ) -> None:
        self.record = record
        self.columns = columns  # of each position so far
        self.window = window  # the positions to capture
        self.sites = sites  # the sites that all ranks capture together
        self.streams = list(streams)  # the streams that this rank sends
        self._open = streams
        self.logprobs: list[float] | None = None
        self.edits: Sequence[RowEdit] = ()
        self.readouts: list[dict[str, Array]] = []  # for each output token, by array

    def takes(self, row: int, new: range, past: int) -> Iterator[Take]:
        """Yields what to capture from a pass.

        Its input begins at column `past`, and no earlier pass saw the columns `new`.
        """
        start = max(self.window.start, bisect_left(self.columns, new.start))
        end = min(self.window.stop, bisect_left(self.columns, new.stop))
        for run in self._runs(start, end):
            if run.start > start:  # a stream takes one run in a pass, so a run after padding needs new streams
                self._open = [replace(stream) for stream in self._open]
                self.streams += self._open
            first = self.columns[run.start] - past
            for stream in self._open:
                attends = any(site.hook in hooks.ATTENTION for site in stream.sites)
                keys = self.columns[stream.key_start : run.stop] if attends else ()
                yield Take(stream, row, range(first, first + len(run)), run.start, keys, past)

    def _runs(self, start: int, end: int) -> Iterator[range]:
        """Cuts positions wherever padding lies between two."""
        for position in range(start + 1, end + 1):
            if position == end or self.columns[position] != self.columns[position - 1] + 1:
                yield range(start, position)
                start = position


@dataclass(frozen=True)
class Outlet:
    """Where a tap's rows and records go."""

    sender: Sender
    gatherer: Gatherer
    timeout: float | None
    sends_records: bool
    texts: Texts | None


class Batch:
    """The requests of one call."""

    def __init__(
        self, prompts: Prompts, requests: Sequence[Request], sites: Sites, asked: ReadoutsAndEdits, outlet: Outlet
    ) -> None:
        self.running = dict(enumerate(requests))  # by row
        self.token_ids = prompts.token_ids
        self.seen = prompts.cached  # how many columns have passed through the model
        taken = [*(site for each in requests for site in each.sites), *(probe.site for probe in asked.probes)]
        self.takes_logits = any(site.hook.startswith("final_logits") for site in taken)
        sites.follow_changes()
        self._sites = sites
        self._asked = asked
        self._outlet = outlet
        self._probed: dict[int, dict[str, Array]] = {}  # by row: the values for the token that is being sampled

    def run(self, forward: Callable[..., Any], inputs: Mapping[str, Any], past: int, samples: bool = False) -> Any:
        """Runs a pass whose input begins at column `past`. If it `samples`, its last column chooses the next tokens."""
        if not (row_hooks := self._asked.hooks):
            return self._record(forward, past, **inputs)
        self._asked.check_gradients()
        width = inputs["input_ids"].shape[1]
        edits, reading = PassEdits(row_hooks, self._asked.arrays), ProbeReading[int](self._sites, self._asked.arrays)
        for row, request in self.running.items():
            first, end = (bisect_left(request.columns, column) for column in (past, past + width))
            edits.add(request.edits, [row * width + column - past for column in request.columns[first:end]], first)
            reading.add(row, self._asked.probes if samples else (), row, range(width - 1, width))
        output = edits.run(partial(self._record, partial(reading.run, forward) if reading else forward, past), **inputs)
        self._probed = reading.values
        return output

    def _record(self, forward: Callable[..., Any], past: int, /, **inputs: Any) -> Any:
        new = range(self.seen, past + inputs["input_ids"].shape[1])
        takes = [take for row, request in self.running.items() for take in request.takes(row, new, past)]
        if takes:
            self._outlet.sender.wait_for_room(self._outlet.timeout)
            recording = Recording(self._sites, takes)
            output = recording.run(forward, **inputs)
            if overflows := recording.overflows():
                raise next(iter(overflows.values()))
            self._outlet.gatherer.add(TorchHostCopy(recording))
        else:
            output = forward(**inputs)
        self._outlet.gatherer.send_due()
        self.seen = max(self.seen, new.stop)
        return output

    def append(self, token_ids: Tensor, logprobs: Sequence[float] | None, entropies: Array | None) -> None:
        """Adds a column of sampled tokens."""
        for row, request in self.running.items():
            request.columns.append(self.token_ids.shape[1])
            if logprobs is not None and request.logprobs is not None:
                request.logprobs.append(logprobs[row])
            values = {name: own[0] for name, own in self._probed.get(row, {}).items()}
            request.readouts.append(values if entropies is None else {**values, ENTROPY_ARRAY: entropies[row]})
        self.token_ids = torch.cat([self.token_ids, token_ids.cpu()[:, None]], 1)

    def finish(self, row: int, reason: FinishReason) -> None:
        request = self.running.pop(row)
        for stream in request.streams:
            self._outlet.gatherer.send(stream)
        if not self._outlet.sends_records:
            return
        record = request.record
        record.finish_reason = reason
        token_ids = self.token_ids[row, request.columns]
        record.token_ids.CopyFrom(to_tensor(token_ids.numpy().astype(np.int32)))
        if self._outlet.texts:
            self._outlet.texts.fill(record, token_ids.tolist())
        if request.logprobs is not None:
            record.logprobs.CopyFrom(to_tensor(np.array(request.logprobs, np.float32)))
        record.series.extend(hooks.series(request.sites, request.window, bisect_left(request.columns, self.seen)))
        for rows in self._asked.finish(record, request.readouts):
            self._outlet.sender.send_rows(rows)
        self._outlet.sender.send_record(record)

    def finish_all(self, reason: FinishReason) -> None:
        for row in list(self.running):
            self.finish(row, reason)
