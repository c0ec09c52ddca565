"""Turns the replies of SGLang's /generate into chunks."""

import math
from functools import lru_cache
from itertools import chain
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np

from rolltap._wire.chunks import ABORT, GOES_ON, LENGTH, STOP, Chunk, split_arrays
from rolltap._wire.output_arrays import PASS_ARRAYS, chosen_ids, output_schema, wants_mask
from rolltap._wire.tensors import Array
from rolltap.router.engines.base import Job
from rolltap.router.engines.http.refusals import needs_backend
from rolltap.router.engines.http.transport import Transport, token_count
from rolltap.router.engines.sglang.body_arrays import BodyArrays, Entries
from rolltap.router.engines.sglang.candidates import Candidates
from rolltap.serving.options.validation import mask_mode
from rolltap.v1.generation_pb2 import FinishReason
from rolltap.v1.worker_pb2 import DescribeResponse

_ENDINGS = {"stop": STOP, "length": LENGTH, "abort": ABORT}
_IMPOSSIBLE = -1e20  # a logprob below this comes from a banned token or a clamped -inf
_LOGPROB, _TOKEN_ID = itemgetter(0), itemgetter(1)  # of an entry

_Rows = TypeVar("_Rows", list[Any], Array)


class SglangReply:
    """Reads the replies to one request. `body` must parse a reply that is not streamed."""

    def __init__(self, transport: Transport, job: Job, worker: DescribeResponse, max_tokens: int) -> None:
        self._transport = transport
        self._outputs = job.request.outputs
        self._prompt_length = len(job.prompt.token_ids)
        self._schema = output_schema(self._outputs, worker)
        self._pass_arrays = [name for name in self._schema if name in PASS_ARRAYS]
        self._candidates = Candidates(job.request, worker.model.vocab_size)
        self._mask_mode = mask_mode(self._outputs) if wants_mask(self._outputs) else ""
        self._chosen = chosen_ids(self._outputs)
        self._max_tokens = max_tokens
        self._stop_token_ids = job.request.stop_token_ids
        if not job.request.sampling.ignore_eos:
            self._stop_token_ids += worker.model.eos_token_ids
        self.body = BodyArrays()
        self._cached_tokens = 0
        self._labels: list[str] = []  # the weight version that each token so far was given
        self._meta: dict[str, Any] = {}
        self._start = self._end = 0  # the range of output tokens that the current reply adds

    def read_whole(self, reply: Any) -> list[Chunk]:
        """Takes the reply for any one sample of a batch."""
        self._labels, self._cached_tokens, self._end = [], 0, 0
        return self.read(reply)

    def read(self, reply: Any) -> list[Chunk]:
        """Takes a whole reply or the next event of a stream."""
        with self._transport.reading("meta_info"):
            if error := reply.get("error"):
                raise self._transport.refusal(int(error.get("code") or 400), error["message"])
            meta = self._meta = reply["meta_info"]
            finish = meta["finish_reason"]
            if finish and int(finish.get("status_code") or 0) >= 400:
                raise self._transport.refusal(int(finish["status_code"]), finish.get("message", ""))
            ending = _ENDINGS[finish["type"]] if finish else GOES_ON
            total = meta.get("completion_tokens", self._end) if ending == ABORT else meta["completion_tokens"]
            self._start, self._end = self._end, max(token_count(total), self._end)
            self._cached_tokens = token_count(meta.get("cached_tokens", self._cached_tokens))
            version = str(meta.get("weight_version") or "")
        # A rollout that is aborted while it waits in SGLang's queue has lost its expert rows. Its tokens are dropped
        # too, since a chunk must have the rows of its tokens.
        lost_rows = ending == ABORT and not all(meta.get(name) for name in self._pass_arrays)
        if self._start == self._end or lost_rows:
            return [Chunk(0, {}, ending, version, self._cached_tokens)] if ending else []
        arrays = self._arrays()
        complete = ending in (STOP, LENGTH)
        if ending == ABORT:
            arrays, ending = self._true_ending(arrays)
        with self._transport.reading("weight_versions"):
            # Only a request's last step has spans. Any other reply has the version that the server had at the time.
            spans = meta["weight_versions"] if complete else meta.get("weight_versions")
            chunks = self._by_version(arrays, spans or [{"version": version, "start": self._start, "end": self._end}])
            if self._pass_arrays and len(chunks) > 1 and meta["num_retractions"]:
                raise needs_backend(
                    "sglang",
                    f"outputs.{self._pass_arrays[0]}",
                    "the weights changed during the rollout, and SGLang computed its earlier rows again; "
                    "pause with wait or abort before an update",
                )
        chunks[-1].finish_reason = ending
        return chunks

    def _true_ending(self, arrays: dict[str, Array]) -> tuple[dict[str, Array], FinishReason]:
        """SGLang runs one more step after an abort, and reports an abort even if that step completed the rollout."""
        room = self._max_tokens - self._start
        stops = np.flatnonzero(np.isin(arrays["token_ids"][:room], self._stop_token_ids))
        if not len(stops) and self._end < self._max_tokens:
            return arrays, ABORT
        count, ending = (int(stops[0]) + 1, STOP) if len(stops) else (room, LENGTH)
        self._end = self._start + count  # a speculative step may have gone further
        return split_arrays(arrays, count)[0], ending

    def _arrays(self) -> dict[str, Array]:
        with self._transport.reading("logprobs"):
            rows = self._meta["output_token_logprobs"]
            logprobs, token_ids = (
                map(self._new, columns) if (columns := self.body.entries(rows)) else _columns(self._new(rows))
            )
            arrays = {"token_ids": token_ids, "logprobs": logprobs}
        if self._mask_mode:
            with self._transport.reading("sampling_mask"):
                arrays |= self._mask(self._mask_mode)
        if self._candidates.width:
            with self._transport.reading("top_logprobs"):
                self._candidates.apply(arrays, *self._top(self._candidates.width))
        if (chosen := self._chosen) is not None:
            with self._transport.reading("chosen_logprobs"):
                arrays["chosen_logprobs"] = read_chosen(self._new(self._meta["output_token_ids_logprobs"]), chosen)
            self._candidates.check_chosen(arrays["chosen_logprobs"], chosen)
        for name in self._pass_arrays:
            with self._transport.reading(name):
                arrays[name] = self._passes(name)
        return arrays

    def _new(self, rows: _Rows) -> _Rows:
        """Picks the current reply's rows from a list that is either incremental or cumulative.

        A cumulative list starts at token 0, and may run past the reply's last token. Even an incremental stream can end
        with a cumulative list.
        """
        if len(rows) >= self._end:
            return rows[self._start : self._end]
        if len(rows) != self._end - self._start:
            raise ValueError(f"{len(rows)} rows for output tokens {self._start} to {self._end}")
        return rows

    def _flat(self, key: str, dtype: str) -> Array:
        sent = _little_endian(self._meta.get(f"{key}_b64_dtype", dtype))
        values = np.frombuffer(self.body.decoded(self._meta[f"{key}_b64"]), sent)
        return values.astype(dtype, casting="same_kind", copy=False)

    def _top(self, k: int) -> tuple[Array, Array]:
        """The ids and logprobs of the k best candidates. A stream has them as nested rows, and a whole reply flat."""
        if "output_top_logprobs_shape" in self._meta:
            ids = self._flat("output_top_logprobs_idx_flat", "int32")
            values = self._flat("output_top_logprobs_val_flat", "float32")
        else:
            values, ids = _columns(list(chain.from_iterable(self._new(self._meta["output_top_logprobs"]))))
        if _lowest(values) < _IMPOSSIBLE:
            impossible = values < _IMPOSSIBLE
            ids, values = np.where(impossible, np.int32(-1), ids), np.where(impossible, np.float32("-inf"), values)
        return ids.reshape(self._end - self._start, k), values.reshape(self._end - self._start, k)

    def _mask(self, mode: str) -> dict[str, Array]:
        """Reads the sampling mask. SGLang lists the survivors best first, as rolltap does."""
        if "output_token_sampling_mask_flat_b64" in self._meta:
            sizes = self._flat("output_token_sampling_mask_row_lengths", "int32")
            ids = self._flat("output_token_sampling_mask_flat", "int32")
            logprobs = self._flat("output_token_sampling_logprobs_flat", "float32")
        else:
            rows = self._new(self._meta["output_token_sampling_mask"])
            sizes = np.array([len(row) for row in rows], np.int32)
            ids = np.array([token for row in rows for token in row], np.int32)
            values = self._new(self._meta["output_token_sampling_logprobs"])
            logprobs = read_floats([value for row in values for value in row] if mode == "support" else values)
        return {"mask_sizes": sizes, "mask_token_ids": ids, f"mask_{mode}_logprobs": logprobs}

    def _passes(self, name: str) -> Array:
        layers, k = self._schema[name].row_shape
        rows = np.frombuffer(self.body.decoded(self._meta[name]), "<i4").reshape(-1, layers, k)
        start, end = self._outputs.routed_experts_start, self._prompt_length + self._end - 1
        if name == "indexer_topk":  # these rows always start at position 0
            rows = rows[start:]
        if len(rows) != end - start:
            raise ValueError(f"{len(rows)} rows, not {end - start}")
        # SGLang leaves zeros in a layer that chooses nothing, where rolltap has -1. With k above 1, real choices differ
        # from each other, so they are never all zero.
        unused = ~rows.any(axis=(0, 2), keepdims=True)
        return np.where(unused, np.int32(-1), rows) if k > 1 and unused.any() else rows

    def _by_version(self, arrays: dict[str, Array], spans: list[dict[str, Any]]) -> list[Chunk]:
        chunks, at = [], self._start
        for span in spans:
            if set(self._labels[span["start"] : span["end"]]) - {span["version"]}:
                raise ValueError(f"tokens that came with another version were sampled by {span['version']!r}")
            if (end := min(span["end"], self._end)) > at:
                part, arrays = split_arrays(arrays, end - at) if end < self._end else (arrays, {})
                chunks.append(Chunk(0, part, GOES_ON, str(span["version"]), self._cached_tokens))
                at = end
        for chunk in chunks:
            self._labels += [chunk.weight_version] * chunk.token_count
        if at != self._end:
            raise ValueError(f"the spans cover {at} of {self._end} tokens")
        return chunks


def read_chosen(rows: list[Any], chosen: Array) -> Array:
    """Reads the logprobs of the `chosen` ids from rows of [logprob, id, text] entries."""
    ids = np.array([[entry[1] for entry in row] for row in rows], np.int32)
    if ids.shape != (len(rows), chosen.shape[-1]) or (ids != chosen.clip(min=0)).any():
        raise ValueError("they are not of the chosen ids")
    values = read_floats([[entry[0] for entry in row] for row in rows])
    return np.where((chosen < 0) | (values < _IMPOSSIBLE), np.float32("-inf"), values)


@lru_cache(maxsize=16)
def _little_endian(name: str) -> np.dtype[Any]:
    return np.dtype(name).newbyteorder("<")


def _columns(entries: list[Any]) -> Entries:
    logprobs = read_floats(np.fromiter(map(_LOGPROB, entries), np.float32, len(entries)))
    return Entries(logprobs, np.fromiter(map(_TOKEN_ID, entries), np.int32, len(entries)))


def read_floats(values: Any) -> Array:
    _lowest(floats := np.asarray(values, np.float32))
    return floats


def _lowest(logprobs: Array) -> float:
    """Raises ValueError for a NaN, which JSON has as null. SGLang sends -inf as the lowest float32."""
    if math.isnan(lowest := float(logprobs.min(initial=0))):
        raise ValueError("a logprob is not a number")
    return lowest
