"""The page's readouts, and its maps: norms, expert choices and attention. Arrays are little-endian, in base64."""

import base64
from typing import Any

import numpy as np

from rolltap._wire.output_arrays import READOUT_PREFIX
from rolltap._wire.stamps import WeightSpan
from rolltap._wire.tensors import Array
from rolltap.client import RequestRecord
from rolltap.client._ranges import overlap
from rolltap.page.source import Rows, Source
from rolltap.page.tokens import Turns

MAX_READOUT_VALUES = 4_000_000
MAX_NORM_HOOKS = 8
MAX_ATTENTION_POSITIONS = 256
MAX_ATTENTION_WEIGHTS = 12_000_000

_ATTENTION = ("attn_pattern", "attn_scores")
_EXPERTS = ("routed_experts", "router_experts")
_CANDIDATES = ("top_token_ids", "top_logprobs")
_SHOWN_ELSEWHERE = {"token_ids", *_CANDIDATES, *_ATTENTION, *_EXPERTS}
_NOT_SHOWN = {"indexer_topk", "final_logits"}


def readouts(source: Source, path: Turns) -> list[dict[str, Any]]:
    """For each readout, float32 [positions, outputs], over the tokens that the turns on the path sampled."""
    hooks = sorted({hook for turn, _ in path for hook, _ in turn.series if hook.startswith(READOUT_PREFIX)})
    found: list[dict[str, Any]] = []
    values = 0
    for hook in hooks:
        pieces = [
            piece
            for turn, sampled in path
            if (hook, None) in turn.series
            for piece in source.rows(turn, hook, window=overlap(sampled, source.window)).pieces
        ]
        if not pieces:
            continue
        shape = pieces[0][1].shape[1:]  # an earlier turn may have given the name to a probe of another size
        rows = Rows([(part, array) for part, array in pieces if array.shape[1:] == shape])
        if (values := values + sum(array.size for _, array in rows.pieces)) > MAX_READOUT_VALUES:
            source.note(f"{len(found)} of {len(hooks)} readouts are shown: the limit is {MAX_READOUT_VALUES:,} values.")
            break
        name, outputs = hook.removeprefix(READOUT_PREFIX), shape[0] if shape else None
        found.append(_layer(None, rows, "<f4") | {"name": name, "outputs": outputs})
    return found


def norms(source: Source, record: RequestRecord) -> list[dict[str, Any]]:
    """For each hook and layer, float32 [positions]. A ":norm" series holds norms already."""
    stored = {hook for hook, _ in record.series if not hook.startswith(READOUT_PREFIX)} - _SHOWN_ELSEWHERE
    stored -= {hook.removesuffix(":norm") for hook in stored if hook.endswith(":norm")}
    hooks = sorted(stored - _NOT_SHOWN, key=lambda hook: (not hook.startswith("resid_post"), hook))
    if left_out := [*hooks[MAX_NORM_HOOKS:], *sorted(stored & _NOT_SHOWN)]:
        source.note(f"Stored, but not drawn: {', '.join(left_out)}.")
    return [
        {
            "hook": hook,
            "layers": [
                _layer(layer, source.rows(record, hook, layer, _norm), "<f4") for layer in _layers(record, hook)
            ],
        }
        for hook in hooks[:MAX_NORM_HOOKS]
    ]


def experts(source: Source, path: Turns) -> list[dict[str, Any]]:
    """For each layer that has experts, int32 [positions, k]."""
    record, rows = path[0][0], _routed_experts(source, path)
    routed = {int(layer) for _, array in rows.pieces for layer in np.flatnonzero((array >= 0).any((0, 2)))}
    found = {layer: Rows([(part, array[:, layer]) for part, array in rows.pieces], rows.marks) for layer in routed}
    for hooked in _layers(record, "router_experts"):
        if hooked is not None and hooked not in found:
            found[hooked] = source.rows(record, "router_experts", hooked)
    return [_layer(layer, found[layer], "<i4") for layer in sorted(found)]


def attention(source: Source, record: RequestRecord) -> dict[str, Any] | None:
    """For each layer, a square's lower triangle for each head. See `_triangles`."""
    hook = next((hook for hook in _ATTENTION if _layers(record, hook)), None)
    if hook is None:
        return None
    layers = _layers(record, hook)
    stored = overlap(record.series[hook, layers[0]], source.window)
    window = stored[-MAX_ATTENTION_POSITIONS:]
    if window != stored:
        source.note(
            f"Attention is shown among positions {window.start} to {window.stop - 1} only: the limit is "
            f"{MAX_ATTENTION_POSITIONS}. Choose others with {source.window_options}."
        )
    if hook == "attn_scores":
        source.note("Attention is the softmax of attn_scores over the keys that are shown.")

    found: list[dict[str, Any]] = []
    weights = 0
    for layer in _spread(layers):
        rows = source.rows(record, hook, layer, lambda array: _triangles(array, hook == "attn_scores"), window)
        weights += sum(array.size for _, array in rows.pieces)
        if weights > MAX_ATTENTION_WEIGHTS and found:
            source.note(
                f"Attention is shown for {len(found)} of {len(layers)} layers: the limit is "
                f"{MAX_ATTENTION_WEIGHTS:,} weights. Fewer positions leave room for more layers: "
                f"choose them with {source.window_options}."
            )
            break
        if len(rows.pieces) > 1 or any(part != window for part, _ in rows.pieces):
            source.note("Attention across a gap in the rows is not shown.")
        found.append(_layer(layer, rows, "u1") | {"heads": max((len(array) for _, array in rows.pieces), default=0)})
    found.sort(key=lambda each: each["layer"] or 0)
    return {"start": window.start, "end": window.stop, "layers": found} if window else None


def row_versions(source: Source) -> list[WeightSpan]:
    """The weights that made the maps' rows, by position. Call it after the maps. Two hooks may differ at a position."""
    drawn = [hook for hook in source.row_versions if hook not in _CANDIDATES and not hook.startswith(READOUT_PREFIX)]
    spans = {span for hook in drawn for span in source.row_versions[hook]}
    if len(names := dict.fromkeys(span.version for span in sorted(spans, key=lambda span: span.start))) > 1:
        named = ", ".join(repr(name) if name else "an unknown one" for name in names)
        source.note(f"The maps mix rows from several weight versions: {named}. Point at a position to see its own.")
    return sorted(span for span in spans if span.version)


def _routed_experts(source: Source, path: Turns) -> Rows:
    """[positions, layers, k], with -1 on dense layers. A turn stores only the rows that its parent lacks."""
    joined, window = Rows(), source.window
    for turn, sampled in path:
        if ("routed_experts", None) in turn.series and (sampled or turn is path[0][0]):
            rows = source.rows(turn, "routed_experts", window=overlap(window, range(sampled.stop)))
            joined.pieces += rows.pieces
            joined.marks += rows.marks
            window = overlap(window, range(turn.series["routed_experts", None].start))
    return joined


def _layers(record: RequestRecord, hook: str) -> list[int | None]:
    return sorted((layer for name, layer in record.series if name == hook), key=lambda layer: layer or 0)


def _spread(layers: list[int | None]) -> list[int | None]:
    """Orders the layers so that any prefix of the list spans the model's depth: 0, 4, 2, 6, 1, ..."""
    return [layers[index] for index in sorted(range(len(layers)), key=lambda index: f"{index:032b}"[::-1])]


def _layer(layer: int | None, rows: Rows, dtype: str) -> dict[str, Any]:
    pieces = [
        {"start": part.start, "end": part.stop, "data": base64.b64encode(array.astype(dtype).tobytes()).decode()}
        for part, array in rows.pieces
    ]
    return {"layer": layer, "pieces": pieces, "marks": rows.marks}


def _norm(array: Array) -> Array:
    # Computed in float64 and clipped to float32's range, so that only a row with an inf has a norm of inf.
    with np.errstate(invalid="ignore"):
        norm: Array = np.linalg.norm(array.reshape(len(array), -1).astype(np.float64), axis=1)
    return np.where(np.isfinite(norm), np.minimum(norm, np.finfo(np.float32).max), norm)


def _triangles(array: Array, scores: bool) -> Array:
    """[heads, queries, keys] to uint8 [heads, each query's keys up to its own]: 254 sqrt(weight), or 255 for NaN."""
    with np.errstate(invalid="ignore"):
        weights = array.astype(np.float32)
        if scores:
            weights = np.exp(weights - weights.max(2, keepdims=True))
            weights /= weights.sum(2, keepdims=True)
        queries, keys = np.tril_indices(array.shape[1])
        weights = weights[:, queries, keys]
        return np.where(np.isfinite(weights), np.rint(254 * np.sqrt(weights.clip(0, 1))), 255).astype(np.uint8)
