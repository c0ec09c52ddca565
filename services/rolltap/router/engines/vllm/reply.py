"""Turns the events of vLLM's /inference/v1/generate into chunks."""

import io
from typing import Any

import numpy as np
import pybase64

from rolltap._wire.chunks import ABORT, LENGTH, STOP, Chunk, join_arrays, split_arrays
from rolltap._wire.output_arrays import chosen_ids, wants_mask
from rolltap._wire.tensors import Array
from rolltap.router.engines.http.transport import Transport, token_count
from rolltap.serving.options.validation import mask_mode
from rolltap.v1.generation_pb2 import Outputs

_FINISHES = {"stop": STOP, "length": LENGTH, "abort": ABORT, "repetition": ABORT}
_FLOOR = -9999.0  # what vLLM sends for -inf and NaN


class VllmReply:
    """Reads the events of one rollout, and holds its tokens until their weight version is known."""

    def __init__(self, transport: Transport, outputs: Outputs, version: str) -> None:
        """`version` is a weight version that the server had before the rollout began."""
        self.version = version
        self.held: list[Chunk] = []
        self._transport = transport
        self._outputs = outputs
        self._released = 0  # how many tokens have been released
        self._last: dict[str, Any] | None = None  # the choice with the finish reason
        self._cached_tokens = 0

    def add(self, event: Any) -> None:
        with self._transport.reading("choices"):
            if failure := event.get("error"):
                raise self._transport.refusal(failure["code"], failure["message"])
            if details := (event.get("usage") or {}).get("prompt_tokens_details"):
                self._cached_tokens = token_count(details["cached_tokens"] or 0)
            for choice in event["choices"]:
                if choice["token_ids"]:
                    self.held.append(Chunk(0, self._arrays(choice)))
                if choice["finish_reason"]:
                    self._last = choice

    def release(self, count: int) -> Chunk:
        """Joins and removes the first `count` held pieces.

        The caller has confirmed that `self.version` sampled them.
        """
        chunk = Chunk(0, join_arrays(self.held[:count]), weight_version=self.version)
        del self.held[:count]
        self._released += chunk.token_count
        return chunk

    def rest(self) -> list[Chunk]:
        """Returns the tokens that are still held, as a chunk for each weight version. Call it after the stream ends."""
        if (last := self._last) is None:
            raise self._transport.lost("its reply ended before the rollout did")
        if len({frozenset(piece.arrays) for piece in self.held}) > 1:
            raise self._transport.bad_reply("logprobs", "is missing for some tokens")
        with self._transport.reading("choices"):
            arrays = join_arrays(self.held)
        if arrays and self._outputs.routed_experts and last.get("routed_experts"):
            with self._transport.reading("routed_experts"):
                arrays["routed_experts"] = _experts(last["routed_experts"])
        with self._transport.reading("weight_versions"):
            chunks = self._cut(arrays, last.get("weight_versions") or [])
        if str(last["finish_reason"]) not in _FINISHES:
            raise self._transport.bad_reply("finish_reason", f"is {last['finish_reason']!r}")
        chunks[-1].finish_reason, chunks[-1].cached_tokens = _FINISHES[last["finish_reason"]], self._cached_tokens
        return chunks

    def _cut(self, arrays: dict[str, Array], spans: list[dict[str, Any]]) -> list[Chunk]:
        total = self._released + len(arrays.get("token_ids", ()))
        if [*(span["start"] for span in spans), total] != [0, *(span["end"] for span in spans)]:
            raise self._transport.bad_reply("weight_versions", f"does not cover the {total} tokens")
        chunks = []
        for span in spans:
            if span["start"] < self._released and span["version"] != self.version:
                raise self._transport.bad_reply("weight_versions", f"contradicts {self.version!r} from /weight_info")
            if (tokens := span["end"] - max(span["start"], self._released)) > 0:
                first, arrays = split_arrays(arrays, tokens)
                chunks.append(Chunk(0, first, weight_version=str(span["version"])))
        return chunks or [Chunk(0, weight_version=self.version)]

    def _arrays(self, choice: dict[str, Any]) -> dict[str, Array]:
        token_ids = np.array(choice["token_ids"], np.int32)
        arrays: dict[str, Array] = {"token_ids": token_ids}
        if rows := (choice.get("logprobs") or {}).get("content"):
            with self._transport.reading("logprobs"):
                if [row["token_id"] for row in rows] != choice["token_ids"]:
                    raise ValueError("it is not of the sampled tokens")
                arrays["logprobs"] = np.array([row["logprob"] for row in rows], np.float32)
                if not (arrays["logprobs"] > _FLOOR).all():
                    raise ValueError("a sampled token has none")
            if (k := self._outputs.top_logprobs) and any(row.get("top_logprobs") for row in rows):
                with self._transport.reading("top_logprobs"):
                    arrays["top_token_ids"], arrays["top_logprobs"] = _top(rows, k)
            if (chosen := chosen_ids(self._outputs)) is not None:
                with self._transport.reading("chosen_logprobs"):
                    arrays["chosen_logprobs"] = _chosen(rows, chosen)
            if self._outputs.ranks:
                with self._transport.reading("ranks"):
                    arrays["ranks"] = np.array([row["rank"] for row in rows], np.int32)
        if wants_mask(self._outputs):  # a mask is allowed only at temperature 0, where only the sampled token survives
            arrays["mask_sizes"], arrays["mask_token_ids"] = np.ones_like(token_ids), token_ids
            arrays[f"mask_{mask_mode(self._outputs)}_logprobs"] = np.zeros(len(token_ids), np.float32)
        return arrays


def _top(rows: list[dict[str, Any]], k: int) -> tuple[Array, Array]:
    """Returns the k best candidates' ids and logprobs.

    Each of vLLM's rows has the sampled token, and then the k best others. It has one more if the sample ranks lower.
    """
    entries = [row["top_logprobs"][: k + 1] for row in rows]
    ids = np.array([[entry["token_id"] for entry in row] for row in entries], np.int32)
    logprobs = np.array([[entry["logprob"] for entry in row] for row in entries], np.float32)
    if ids.shape[1] <= k:
        raise ValueError(f"it has {ids.shape[1]} candidates, not {k + 1}")
    impossible = logprobs <= _FLOOR
    ids[impossible], logprobs[impossible] = -1, -np.inf
    best = np.argsort(-logprobs, kind="stable")[:, :k]
    return np.take_along_axis(ids, best, 1), np.take_along_axis(logprobs, best, 1)


def _chosen(rows: list[dict[str, Any]], chosen: Array) -> Array:
    found = ({-1: _FLOOR} | {entry["token_id"]: entry["logprob"] for entry in row["top_logprobs"]} for row in rows)
    token_ids = chosen.tolist()
    return unclamped([[row[token_id] for token_id in token_ids] for row in found])


def unclamped(logprobs: list[Any]) -> Array:
    values = np.array(logprobs, np.float32)
    return np.where(values <= _FLOOR, np.float32("-inf"), values)


def read_npy(text: str) -> Array:
    file = io.BytesIO(pybase64.b64decode(text, validate=True))
    try:
        return np.asarray(np.load(file, allow_pickle=False))
    except Exception as fault:  # a damaged header raises whatever Python's tokenizer, parser or allocator does
        raise ValueError(str(fault)) from None


def _experts(text: str) -> Array:
    rows = read_npy(text).astype(np.int32)
    # vLLM leaves zeros in a layer that has no experts, where rolltap has -1. Two or more distinct experts are never all
    # zero.
    rows[:, ~rows.any(axis=(0, 2))] = -1
    return rows
