"""Turns the replies of SGLang's /generate into chunks."""

from typing import Any

import numpy as np
import pybase64

from rolltap._wire.chunks import ABORT, GOES_ON, LENGTH, STOP, Chunk, split_arrays
from rolltap._wire.output_arrays import PASS_ARRAYS, output_schema, wants_mask
from rolltap._wire.tensors import Array
from rolltap.router.engines.base import Job
from rolltap.router.engines.http.transport import Transport, token_count
from rolltap.serving.options.validation import mask_mode
from rolltap.v1.worker_pb2 import DescribeResponse

_ENDINGS = {"stop": STOP, "length": LENGTH, "abort": ABORT}
_IMPOSSIBLE = -1e20  # a logprob below this comes from a banned token or a clamped -inf


class SglangReply:
    """Reads the replies for one rollout. An array that the worker omitted is omitted too, for ReplyCheck to report."""

    def __init__(self, transport: Transport, job: Job, worker: DescribeResponse) -> None:
        self._transport = transport
        self._outputs = job.request.outputs
        self._prompt_length = len(job.prompt.token_ids)
        self._schema = output_schema(self._outputs, worker)
        self._pass_arrays = [name for name in self._schema if name in PASS_ARRAYS]
        self._cached_tokens = 0
        self._meta: dict[str, Any] = {}
        self._start = self._end = 0  # the range of output tokens that the current reply adds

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
        arrays = self._arrays(reply)
        with self._transport.reading("weight_versions"):
            chunks = self._by_version(arrays, version)
        chunks[-1].finish_reason = ending
        return chunks

    def _arrays(self, reply: dict[str, Any]) -> dict[str, Array]:
        with self._transport.reading("logprobs"):
            arrays = self._tokens(reply)
        if self._outputs.top_logprobs:
            with self._transport.reading("top_logprobs"):
                arrays |= self._top(self._outputs.top_logprobs)
        if wants_mask(self._outputs):
            with self._transport.reading("sampling_mask"):
                arrays |= self._mask(mask_mode(self._outputs))
        for name in self._pass_arrays:
            if self._meta.get(name) is not None:
                with self._transport.reading(name):
                    arrays[name] = self._passes(name)
        return arrays

    def _new(self, rows: list[Any]) -> list[Any]:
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
        sent = np.dtype(self._meta.get(f"{key}_b64_dtype", dtype)).newbyteorder("<")
        values = np.frombuffer(pybase64.b64decode(self._meta[f"{key}_b64"], validate=True), sent)
        return values.astype(dtype, casting="same_kind", copy=False)

    def _tokens(self, reply: dict[str, Any]) -> dict[str, Array]:
        if "output_token_logprobs" not in self._meta:
            return {"token_ids": np.array(self._new(reply["output_ids"]), np.int32)}
        rows = self._new(self._meta["output_token_logprobs"])
        return {"token_ids": np.array([row[1] for row in rows], np.int32), "logprobs": _floats([r[0] for r in rows])}

    def _top(self, k: int) -> dict[str, Array]:
        ids = np.full((self._end - self._start, k), -1, np.int32)
        values = np.full(ids.shape, -np.inf, np.float32)
        if "output_top_logprobs_val_flat_b64" in self._meta:
            rows, width = self._meta["output_top_logprobs_shape"]
            if rows != len(ids) or not 0 < width <= k:
                raise ValueError(f"the shape is {[rows, width]}, not {list(ids.shape)}")
            ids[:, :width] = self._flat("output_top_logprobs_idx_flat", "int32").reshape(rows, width)
            values[:, :width] = self._flat("output_top_logprobs_val_flat", "float32").reshape(rows, width)
        elif self._meta.get("output_top_logprobs"):
            for at, row in enumerate(self._new(self._meta["output_top_logprobs"])):
                logprobs, tokens, *_ = zip(*row, strict=True)
                ids[at, : len(row)], values[at, : len(row)] = tokens, _floats(logprobs)
        else:
            return {}
        if (impossible := values < _IMPOSSIBLE).any():
            ids[impossible], values[impossible] = -1, -np.inf
        return {"top_token_ids": ids, "top_logprobs": values}

    def _mask(self, mode: str) -> dict[str, Array]:
        """Reads the sampling mask. SGLang lists the survivors best first, as rolltap does."""
        if "output_token_sampling_mask_flat_b64" in self._meta:
            sizes = self._flat("output_token_sampling_mask_row_lengths", "int32")
            ids = self._flat("output_token_sampling_mask_flat", "int32")
            logprobs = self._flat("output_token_sampling_logprobs_flat", "float32")
        elif self._meta.get("output_token_sampling_mask"):
            rows = self._new(self._meta["output_token_sampling_mask"])
            sizes = np.array([len(row) for row in rows], np.int32)
            ids = np.array([token for row in rows for token in row], np.int32)
            values = self._new(self._meta["output_token_sampling_logprobs"])
            logprobs = _floats([value for row in values for value in row] if mode == "support" else values)
        else:
            return {}
        return {"mask_sizes": sizes, "mask_token_ids": ids, f"mask_{mode}_logprobs": logprobs}

    def _passes(self, name: str) -> Array:
        layers, k = self._schema[name].row_shape
        rows = np.frombuffer(pybase64.b64decode(self._meta[name], validate=True), "<i4").reshape(-1, layers, k)
        start, end = self._outputs.routed_experts_start, self._prompt_length + self._end - 1
        # The indexer's rows always start at position 0, and so do the experts' rows on an older build.
        if len(rows) == end:
            rows = rows[start:]
        elif len(rows) != end - start:
            raise ValueError(f"{len(rows)} rows, not {end - start}")
        # SGLang leaves zeros in a layer that chooses nothing, where rolltap has -1. With k above 1, real choices differ
        # from each other, so they are never all zero.
        unused = ~rows.any(axis=(0, 2), keepdims=True)
        return np.where(unused, np.int32(-1), rows) if k > 1 and unused.any() else rows

    def _by_version(self, arrays: dict[str, Array], version: str) -> list[Chunk]:
        chunks, at = [], self._start
        for span in self._meta.get("weight_versions") or [{"version": version, "end": self._end}]:
            if (end := min(span["end"], self._end)) > at:
                part, arrays = split_arrays(arrays, end - at) if end < self._end else (arrays, {})
                chunks.append(Chunk(0, part, GOES_ON, str(span["version"]), self._cached_tokens))
                at = end
        if at != self._end:
            raise ValueError(f"the spans cover {at} of {self._end} tokens")
        return chunks


def _floats(values: Any) -> Array:
    return np.array([-np.inf if value is None else value for value in values], np.float32)
