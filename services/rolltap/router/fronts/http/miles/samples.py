"""Encodes a session's samples as the safetensors file that Miles decodes."""

import asyncio
import json
from bisect import bisect_right
from collections.abc import Mapping
from functools import partial
from typing import Literal

import numpy as np
import pydantic
from aiohttp import web

from rolltap._wire.chunks import LENGTH
from rolltap._wire.output_arrays import wants_mask
from rolltap._wire.tensors import Array, runs_of_ones
from rolltap.router.fronts.http.bodies import Json, Strict
from rolltap.router.fronts.http.miles.sample_reader import WIDE, Sample, SampleReader
from rolltap.router.fronts.http.miles.tensor_file import Streamed, send_tensors
from rolltap.router.model.text_decoder import TextDecoder, TextTable
from rolltap.router.model.vocabulary import Vocabulary
from rolltap.router.sessions.sessions import Sessions
from rolltap.router.sessions.tree import Tree
from rolltap.v1.session_pb2 import SampleInfo

_ROWS = ("routed_experts", "indexer_topk")
_ALWAYS = ("token_ids", "loss_mask", "logprobs", "constrained", *_ROWS)
_SELECTED = {
    "sampling_mask": ("mask_sizes", "mask_token_ids", "mask_selected_logprobs", "mask_support_logprobs"),
    "top_logprobs": ("top_token_ids", "top_logprobs"),
}
# Miles's name for each array that a session may lack. Its decoder must be told which of them are absent.
_OPTIONAL = {
    "routed_experts": "rollout_routed_experts",
    "indexer_topk": "rollout_indexer_topk",
    "mask_sizes": "rollout_sampling_mask",
    "top_token_ids": "rollout_topk_token_ids",
    "top_logprobs": "rollout_topk_log_probs",
}

_Extra = Literal["sampling_mask", "top_logprobs", "weight_spans"]


class SamplesBody(Strict):
    max_seq_len: int | None = pydantic.Field(None, ge=1)
    metadata: Json = pydantic.Field(default_factory=dict)
    include: list[_Extra] | None = None  # overrides the default that `_extras` chooses
    collection_id: str = ""  # marks a retry for Miles's own server. Here a fetch can always be repeated.


def _extras(tree: Tree, body: SamplesBody, spans: bool) -> set[_Extra]:
    """Chooses the optional parts of the file.

    Miles's decoder raises on a tensor that it does not expect, so by default the file has only what the trainer turned
    on.
    """
    if body.include is not None:
        return set(body.include)
    extras: set[_Extra] = set()
    if tree.exchanges and wants_mask(tree.exchanges[0].stored.outputs):
        extras.add("sampling_mask")
    # Only the session's setting counts, since an agent may ask for candidates for its own use.
    if tree.stored.settings.outputs.top_logprobs:
        extras.add("top_logprobs")
    if extras or spans:  # releases of Miles that read either of those also read weight versions as spans
        extras.add("weight_spans")
    return extras


def _arrays(extras: set[_Extra]) -> set[str]:
    return {*_ALWAYS, *(name for extra in extras for name in _SELECTED.get(extra, ()))}


async def send_samples(
    http: web.Request, sessions: Sessions, tree: Tree, vocabulary: Vocabulary, body: SamplesBody, *, spans: bool
) -> web.StreamResponse:
    extras = _extras(tree, body, spans)
    reader = SampleReader(sessions, tree, body.max_seq_len, _arrays(extras))
    found = await reader.read()
    return await send_tensors(http, await asyncio.to_thread(_file, reader, found, tree, vocabulary, body, extras))


def _file(
    reader: SampleReader,
    found: list[Sample],
    tree: Tree,
    vocabulary: Vocabulary,
    body: SamplesBody,
    extras: set[_Extra],
) -> dict[str, Array | Streamed]:
    tensors: dict[str, Array | Streamed] = {}
    described: list[Json] = []
    for sample in found:
        info = sample.info
        if not info.turns:  # max_seq_len left no sampled token
            continue
        own = _tensors(sample, like_miles=body.include is None)
        wide: dict[str, Array | Streamed] = {
            _OPTIONAL[name]: _wide_tensor(reader, sample, name) for name in WIDE if name in sample.arrays
        }
        tensors |= {f"{name}.{len(described)}": tensor for name, tensor in (wide | own).items()}
        response = own["tokens"][info.turns[0].start :]
        described.append(
            {
                "response": TextDecoder(TextTable(vocabulary.token_bytes)).decode(response.tolist(), last=True),
                "response_length": len(response),
                "nulls": [field for name, field in _OPTIONAL.items() if name in _arrays(extras) - sample.arrays.keys()],
                **_describe(info, tree, body, spans="weight_spans" in extras),
            }
        )
        # Miles's decoder refuses a tensor that it does not know.
        if constrained := runs_of_ones(np.concatenate(sample.arrays["constrained"])):
            described[-1]["metadata"]["constrained_spans"] = constrained
    session_metadata = _values(tree.stored.settings.metadata)
    meta = {
        "samples": described,
        "session_metadata": session_metadata | ({"agent": body.metadata} if body.metadata else {}),
        "empty_reason": None if described else "all_truncated" if found else "no_records",
    }
    tensors["_samples_meta"] = np.frombuffer(json.dumps(meta).encode(), np.uint8)
    return tensors


def _wide_tensor(reader: SampleReader, sample: Sample, name: str) -> Streamed:
    start, end = sample.info.turns[0].start, sample.info.turns[-1].end
    rows = range(end - 1) if name in _ROWS else range(start, end)
    like = sample.arrays[name][0]
    return Streamed(like.dtype, (len(rows), *like.shape[1:]), partial(reader.rows, sample, name, rows))


def _tensors(sample: Sample, *, like_miles: bool) -> dict[str, Array]:
    """Returns one sample's tensors under Miles's names, but not the wide ones that go out as they are stored.

    A sample must end with a sampled token, so a prompt that max_seq_len cut short is left out entirely.
    """
    start, end = sample.info.turns[0].start, sample.info.turns[-1].end
    arrays = {name: parts[0] if name in WIDE else np.concatenate(parts) for name, parts in sample.arrays.items()}
    tensors: dict[str, Array] = {
        "tokens": arrays["token_ids"][:end].astype(np.int64),
        "loss_mask": arrays["loss_mask"][start:end].astype(np.uint8),
        "rollout_log_probs": arrays["logprobs"][start:end].astype(np.float64),
    }
    if "mask_sizes" in arrays:
        tensors |= _mask(arrays, start, end)
    if like_miles and {"mask_support_logprobs", "top_token_ids"} <= arrays.keys():
        tensors |= _best_survivors(arrays, arrays["mask_sizes"][start:end])
    return tensors


def _mask(arrays: dict[str, Array], start: int, end: int) -> dict[str, Array]:
    """Returns the sampling mask, and logprobs that are renormalised over the mask, as Miles expects.

    A token that was not sampled gets a mask that holds only itself.
    """
    tokens, sizes = arrays["token_ids"][start:end], arrays["mask_sizes"][start:end]
    survivors = arrays["mask_token_ids"]  # only sampled tokens have masks, so none is outside [start, end)
    if "mask_selected_logprobs" in arrays:
        logprobs = arrays["mask_selected_logprobs"][start:end].astype(np.float64)
    else:
        rows = np.repeat(np.arange(len(tokens)), sizes)
        chosen = survivors == tokens[rows]
        logprobs = np.zeros(len(tokens), np.float64)
        logprobs[rows[chosen]] = arrays["mask_support_logprobs"][chosen]
    forced = sizes == 0
    return {
        "rollout_log_probs": logprobs,
        "rollout_sampling_mask.ids": np.insert(survivors, sizes.cumsum()[forced], tokens[forced]),
        "rollout_sampling_mask.offsets": np.pad(sizes + forced, (1, 0)).cumsum(dtype=np.int64),
    }


def _best_survivors(arrays: dict[str, Array], sizes: Array) -> dict[str, Array]:
    """Returns the likeliest tokens of each mask as the top-k candidates.

    In the mode "support", Miles expects the candidates to come from the same renormalised distribution as the logprobs.
    """
    columns = np.arange(arrays["top_token_ids"].shape[1])
    present = columns < sizes[:, None]
    places = ((sizes.cumsum() - sizes)[:, None] + columns)[present]
    ids, logprobs = np.full(present.shape, -1, np.int32), np.full(present.shape, -np.inf, np.float32)
    ids[present], logprobs[present] = arrays["mask_token_ids"][places], arrays["mask_support_logprobs"][places]
    return {_OPTIONAL["top_token_ids"]: ids, _OPTIONAL["top_logprobs"]: logprobs}


def _describe(info: SampleInfo, tree: Tree, body: SamplesBody, *, spans: bool) -> Json:
    turns = [tree.turns[turn.request_id] for turn in info.turns]
    truncated = info.turns[-1].end < turns[-1].end or turns[-1].stored.finish_reason == LENGTH
    versions = _spans(info) if spans else [span.version for span in info.weight_versions]
    reward = body.metadata.get("reward")
    return {
        "status": "aborted" if info.aborted else "truncated" if truncated else "completed",
        "weight_versions": versions,
        # Counts for speculative decoding. Later releases of Miles need the key, and read a missing count as 0.
        "spec_info": {},
        "prefix_cache_info": {
            "cached_tokens": sum(turn.stored.cached_tokens for turn in turns),
            "total_prompt_tokens": sum(turn.exchange.end for turn in turns),
        },
        "metadata": _own_rewards(info) | _values(info.metadata) | body.metadata,
        "reward": info.reward if reward is None and info.HasField("reward") else reward,
    }


def _own_rewards(info: SampleInfo) -> Json:
    """Miles's sample has one reward. So if a turn has its own, or its own metadata, they go in the metadata."""
    if not any(turn.HasField("reward") or turn.metadata for turn in info.turns):
        return {}
    turns = [
        {
            "request_id": turn.request_id,
            "start": turn.start,
            "end": turn.end,
            "reward": turn.reward if turn.HasField("reward") else None,
            "metadata": _values(turn.metadata),
        }
        for turn in info.turns
    ]
    return {
        "turn_annotations": turns,
        "session_reward": info.session_reward if info.HasField("session_reward") else None,
    }


def _spans(info: SampleInfo) -> list[list[Json]]:
    """Returns the weight-version spans, in one list for each turn."""
    starts = [turn.start for turn in info.turns]
    spans: list[list[Json]] = [[] for _ in starts]
    for span in info.weight_versions:
        own = {"version": span.version, "abs_start": span.start, "abs_end": span.end}
        spans[bisect_right(starts, span.start) - 1].append(own)
    return spans


def _values(texts: Mapping[str, str]) -> Json:
    return {name: json.loads(text) for name, text in texts.items()}
