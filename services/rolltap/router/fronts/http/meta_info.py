"""Formats a rollout's arrays as SGLang's `meta_info`. The large values are lazy."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from itertools import repeat
from typing import Any

import numpy as np
import orjson

from rolltap._wire.chunks import ABORT, LENGTH, STOP, Chunk, join_arrays, weight_spans
from rolltap._wire.output_arrays import READOUT_PREFIX
from rolltap._wire.stamps import read_stamp
from rolltap._wire.tensors import Array
from rolltap.router.fronts.http.bodies import Json
from rolltap.router.fronts.http.fields import ReplayFields
from rolltap.router.fronts.http.json_arrays import by_token, finite, numbers, without_inf
from rolltap.router.fronts.http.lazy_json import Base64, Joined, in_slices
from rolltap.router.model.vocabulary import Vocabulary


def wanted(fields: ReplayFields) -> bool:
    """Whether the request asks for something that only `meta_info` can carry."""
    replay = fields.return_sampling_mask or fields.return_routed_experts or fields.return_indexer_topk
    flat = fields.return_flat_raw_output_top_logprobs or fields.return_flat_raw_sampling_mask
    return bool(replay or flat or fields.readouts or fields.sampling_logprobs_mode == "support")


def meta_info(
    chunks: Sequence[Chunk],
    fields: ReplayFields,
    vocabulary: Vocabulary,
    *,
    base64_default: bool,
    top_logprobs: int | None,
    logprobs: bool = True,
    texts: bool = False,
) -> Json:
    """Builds `meta_info` from the chunks that one rollout has produced so far.

    If `top_logprobs` is unset or 0, it includes every candidate in the chunks, such as those that a session's settings
    asked for. With `texts`, the third item of each logprob row is the token's text, and otherwise null.
    """

    def in_base64(flag: bool | None) -> bool:
        return base64_default if flag is None else flag

    rows = partial(triples, vocabulary) if texts else _textless_triples
    arrays = dict(chunks[0].arrays) if len(chunks) == 1 else join_arrays(chunks)
    tokens = sum(chunk.token_count for chunk in chunks)
    stamp = next((chunk.weight_version for chunk in reversed(chunks) if chunk.weight_version), "")
    meta: Json = {
        "id": chunks[0].request_id,
        "finish_reason": _finish_reason(chunks[-1], tokens),
        "prompt_tokens": len(arrays.get("prompt_token_ids", ())),
        "completion_tokens": tokens,
        "cached_tokens": max(chunk.cached_tokens for chunk in chunks),
        "weight_version": read_stamp(stamp).name,
        "weight_versions": [span._asdict() for span in weight_spans(chunks)],
    }
    if logprobs and "logprobs" in arrays:
        meta["output_token_logprobs"] = Joined(
            in_slices(tokens, 3, lambda cut: rows(arrays["logprobs"][cut], arrays["token_ids"][cut]))
        )
        meta["output_token_logprobs_length"] = tokens
    if "constrained" in arrays:
        meta["output_token_constrained"] = numbers(arrays["constrained"])
    if fields.readouts:  # a session's other readouts are for its trainer, and the agent does not get them
        asked = {name: arrays.get(READOUT_PREFIX + name) for name in fields.readouts}
        meta["readouts"] = {name: [] if each is None else numbers(each) for name, each in asked.items()}
    if "top_logprobs" in arrays:
        # A session may keep more candidates for its samples than this request asked for.
        values, ids = (arrays[name][:, : top_logprobs or None] for name in ("top_logprobs", "top_token_ids"))
        if fields.return_flat_raw_output_top_logprobs:
            meta |= flat_top("output", values, ids, in_base64(fields.return_flat_raw_top_logprobs_b64))
        else:
            meta["output_top_logprobs"] = Joined(
                in_slices(tokens, 16 + 3 * ids.shape[1], lambda cut: list(map(rows, values[cut], ids[cut])))
            )
    if "mask_sizes" in arrays:
        meta["output_token_sampling_mask_length"] = tokens
        meta |= _mask(arrays, fields.return_flat_raw_sampling_mask, in_base64(fields.return_flat_raw_sampling_mask_b64))
    if "routed_experts" in arrays:
        meta["routed_experts"] = Base64(arrays["routed_experts"][fields.experts_cut :])
    if "indexer_topk" in arrays:
        meta["indexer_topk"] = Base64(arrays["indexer_topk"])
        meta["indexer_topk_num_layers"] = arrays["indexer_topk"].shape[1]  # Miles cannot read the rows without it
    return meta


def _finish_reason(last: Chunk, tokens: int) -> Json | None:
    reasons: dict[int, Json] = {
        STOP: {"type": "stop"},
        LENGTH: {"type": "length", "length": tokens},
        ABORT: {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None},
    }
    return reasons.get(last.finish_reason)


def triples(vocabulary: Vocabulary | None, logprobs: Array, token_ids: Array) -> list[tuple[float, int, str | None]]:
    """SGLang's entries of a logprob, a token id, and the token's text if there is a `vocabulary`."""
    tokens = token_ids.tolist()
    texts = map(partial(_text, vocabulary), tokens) if vocabulary else repeat(None, len(tokens))
    return list(zip(finite(logprobs), tokens, texts, strict=True))


def _textless_triples(logprobs: Array, token_ids: Array) -> list[Any]:
    """The same JSON as `triples`, with no Python object for any entry. orjson writes NaN as null."""
    table = np.full((len(token_ids), 3), np.nan)
    table[:, 0], table[:, 1] = without_inf(logprobs), token_ids
    text = orjson.dumps(table, option=orjson.OPT_SERIALIZE_NUMPY).replace(b".0,null]", b",null]")
    return [orjson.Fragment(text[1:-1])] if len(table) else []


def _text(vocabulary: Vocabulary, token_id: int) -> str:
    return vocabulary.token_bytes[token_id].decode(errors="replace") if token_id >= 0 else ""


def flat_top(side: str, values: Array, ids: Array, in_base64: bool, null_prefix: int = 0) -> Json:
    """`side` is "input" or "output". `null_prefix` counts the positions before the first row."""
    return {
        **_flat(f"{side}_top_logprobs_val_flat", values, in_base64),
        **_flat(f"{side}_top_logprobs_idx_flat", ids, in_base64),
        f"{side}_top_logprobs_shape": list(values.shape),
        f"{side}_top_logprobs_null_prefix": null_prefix,
    }


def _mask(arrays: Mapping[str, Array], flat: bool, in_base64: bool) -> Json:
    sizes, ids = arrays["mask_sizes"], arrays["mask_token_ids"]
    support = "mask_support_logprobs" in arrays
    values = arrays["mask_support_logprobs" if support else "mask_selected_logprobs"]
    if flat:
        return {
            **_flat("output_token_sampling_mask_flat", ids, in_base64),
            **_flat("output_token_sampling_mask_row_lengths", sizes, in_base64),
            **_flat("output_token_sampling_logprobs_flat", values, in_base64),
        }

    return {
        "output_token_sampling_mask": by_token(sizes, ids),
        "output_token_sampling_logprobs": by_token(sizes, values) if support else numbers(values),
    }


@cache
def _dtype_name(dtype: np.dtype[Any]) -> str:
    """NumPy takes microseconds to make a name."""
    return dtype.name


def _flat(key: str, array: Array, in_base64: bool) -> Json:
    if in_base64:
        return {f"{key}_b64": Base64(array), f"{key}_b64_dtype": _dtype_name(array.dtype)}
    return {key: numbers(array.ravel())}
