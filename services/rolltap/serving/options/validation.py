"""Checks the values in a generation request. The router does so before any work starts, and a worker does so again."""

import math
from collections.abc import Mapping

import numpy as np

from rolltap._wire import hooks
from rolltap._wire.errors import context_full, invalid, unsupported
from rolltap._wire.output_arrays import chosen_ids, wants_mask, wants_pass_arrays
from rolltap._wire.tensors import Array
from rolltap.v1.generation_pb2 import (
    SAMPLING_MASK_MODE_SUPPORT,
    Capture,
    Outputs,
    Sampling,
)
from rolltap.v1.worker_pb2 import Capabilities, ModelInfo

MAX_TOP_LOGPROBS = 128
MAX_MASK_TOP_K = 4096
MAX_STOP_TOKENS = 1024
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_BIAS = 10_000
MAX_CHOSEN_IDS = 32_768
MAX_CHOSEN_TOTAL = 1 << 23  # for one sequence, so that they fit in a message to a worker
MAX_SALT_BYTES = 1024


def check_prompt(token_ids: Array, model: ModelInfo, field: str) -> None:
    if not len(token_ids):
        raise invalid(field, "the prompt is empty")
    if len(token_ids) >= model.context_length:
        problem = f"{len(token_ids)} tokens leave no room for output"
        raise context_full(field, problem, model.context_length, len(token_ids))
    check_token_ids(token_ids, model, field)


def check_scored(prompt: Array, token_ids: Array, model: ModelInfo, field: str) -> None:
    if not len(token_ids):
        raise invalid(field, "there is nothing to score")
    if (total := len(prompt) + len(token_ids)) > model.context_length:
        raise context_full(field, f"{len(prompt)} + {len(token_ids)} tokens cannot fit", model.context_length, total)
    check_token_ids(token_ids, model, field)


def check_token_ids(token_ids: Array, model: ModelInfo, field: str) -> None:
    outside = (token_ids < 0) | (token_ids >= model.vocab_size)
    if outside.any():
        at = int(outside.argmax())
        raise invalid(
            field, f"token id {token_ids[at]} at index {at} is outside the vocabulary [0, {model.vocab_size})"
        )


def check_sampling(sampling: Sampling, model: ModelInfo) -> None:
    # Each condition says what is allowed, so NaN fails it.
    for name, allowed, rule in (
        ("max_tokens", sampling.max_tokens >= 1, "at least 1"),
        ("min_tokens", sampling.min_tokens >= 0, "at least 0"),
        ("temperature", 0 <= sampling.temperature < math.inf, "finite and at least 0"),
        ("top_k", sampling.top_k >= -1, "at least 1, or 0 or -1 to keep all tokens"),
        ("top_p", 0 < sampling.top_p <= 1, "above 0 and at most 1"),
        ("min_p", 0 <= sampling.min_p <= 1, "from 0 to 1"),
        ("repetition_penalty", 0.001 <= sampling.repetition_penalty <= 1000, "from 0.001 to 1000"),
        ("frequency_penalty", -2 <= sampling.frequency_penalty <= 2, "from -2 to 2"),
        ("presence_penalty", -2 <= sampling.presence_penalty <= 2, "from -2 to 2"),
    ):
        if not allowed and sampling.HasField(name):
            raise invalid(f"sampling.{name}", f"must be {rule}, not {getattr(sampling, name)}")
    if len(sampling.stop_token_ids) > MAX_STOP_TOKENS:
        raise invalid("sampling.stop_token_ids", f"has {len(sampling.stop_token_ids)}; the most is {MAX_STOP_TOKENS}")
    if sampling.stop_token_ids:
        check_token_ids(np.array(sampling.stop_token_ids), model, "sampling.stop_token_ids")
    if len(sampling.stop) > MAX_STOP_STRINGS or not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in sampling.stop):
        raise invalid("sampling.stop", f"give up to {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters")
    if sampling.logit_bias:
        _check_bias(sampling.logit_bias, model)


def _check_bias(bias: Mapping[int, float], model: ModelInfo) -> None:
    for token_id, value in bias.items():
        field = f"sampling.logit_bias[{token_id}]"
        if not 0 <= token_id < model.vocab_size:
            raise invalid(field, f"the token id is outside the vocabulary [0, {model.vocab_size})")
        if not (abs(value) <= MAX_BIAS or value == -math.inf):
            raise invalid(field, f"must be from -{MAX_BIAS} to {MAX_BIAS}, or -inf, not {value}")
    if len(bias) == model.vocab_size and max(bias.values()) == -math.inf:
        raise invalid("sampling.logit_bias", "it bans every token")


def mask_mode(outputs: Outputs) -> str:
    return "support" if outputs.sampling_mask == SAMPLING_MASK_MODE_SUPPORT else "selected"


def temperature_of(sampling: Sampling) -> float:
    return sampling.temperature if sampling.HasField("temperature") else 1.0


def check_top_logprobs(outputs: Outputs) -> None:
    if not 0 <= outputs.top_logprobs <= MAX_TOP_LOGPROBS:
        raise invalid("outputs.top_logprobs", f"must be from 0 to {MAX_TOP_LOGPROBS}, not {outputs.top_logprobs}")


def check_chosen(
    outputs: Outputs, model: ModelInfo, scored: Array | None = None, field: str = "outputs.chosen_token_ids"
) -> None:
    """With the `scored` tokens, the ids may have a row for each."""
    if (ids := chosen_ids(outputs)) is None:
        return
    if ids.dtype != np.int32 or not ids.ndim or ids.shape[:-1] not in ((), () if scored is None else scored.shape):
        shapes = "[m]" if scored is None else f"[m] or [{len(scored)}, m]"
        raise invalid(field, f"must be int32 {shapes}, not {ids.dtype} {list(ids.shape)}")
    check_chosen_size(len(ids) if ids.ndim == 2 else 1, ids.shape[-1], field)
    check_token_ids(np.where(ids == -1, 0, ids).ravel(), model, field)


def check_chosen_size(rows: int, width: int, field: str) -> None:
    if not 1 <= width <= MAX_CHOSEN_IDS:
        raise invalid(field, f"give 1 to {MAX_CHOSEN_IDS} ids for a position, not {width}")
    if rows * width > MAX_CHOSEN_TOTAL:
        raise invalid(field, f"{rows} rows of {width} ids are more than {MAX_CHOSEN_TOTAL}")


def check_salt(cache_salt: str) -> None:
    if len(cache_salt.encode()) > MAX_SALT_BYTES:
        raise invalid("cache_salt", f"may be at most {MAX_SALT_BYTES} bytes")


def check_outputs(outputs: Outputs, sampling: Sampling, *, scoring: bool = False) -> None:
    check_top_logprobs(outputs)
    if wants_mask(outputs):
        if scoring:
            raise invalid("outputs.sampling_mask", "scoring samples nothing, so it has no mask")
        if not (temperature_of(sampling) == 0 or 1 <= sampling.top_k <= MAX_MASK_TOP_K):
            raise invalid("outputs.sampling_mask", f"needs temperature 0, or top_k from 1 to {MAX_MASK_TOP_K}")
    if outputs.routed_experts_start and not wants_pass_arrays(outputs):
        raise invalid("outputs.routed_experts_start", "needs routed_experts or indexer_topk")


def check_replay_start(start: int, prompt: Array) -> None:
    if not 0 <= start <= len(prompt):
        raise invalid(
            "outputs.routed_experts_start", f"must be from 0 to the prompt's {len(prompt)} tokens, not {start}"
        )


def check_capture(capture: Capture, model: ModelInfo) -> None:
    hooks.check(capture)
    for layer in capture.layers:
        if not 0 <= layer < model.layer_count:
            raise invalid("capture.layers", f"the model has layers 0 to {model.layer_count - 1}, and no layer {layer}")


def check_supported(
    capabilities: Capabilities, outputs: Outputs, capture: Capture | None, engine_options: Mapping[str, str]
) -> None:
    """Refuses, by name, the first field that a worker with these capabilities cannot honour."""
    if outputs.top_logprobs > capabilities.max_top_logprobs:
        raise unsupported("outputs.top_logprobs", f"the worker returns at most {capabilities.max_top_logprobs}")
    for name, asked, able in (
        ("sampling_mask", wants_mask(outputs), capabilities.sampling_mask),
        ("routed_experts", outputs.routed_experts, capabilities.experts_per_token),
        ("indexer_topk", outputs.indexer_topk, capabilities.indexer_topk),
    ):
        if asked and not able:
            raise unsupported(f"outputs.{name}", "the worker does not return this for its model")
    if capture is not None:
        if not capabilities.hooks:
            raise unsupported("capture", "the worker has nowhere to store activations; start it with --telemetry")
        hooks.sites(capture, hooks.available(capabilities.hooks))
    if engine_options and not capabilities.engine_options:
        raise unsupported(f"engine_options[{min(engine_options)}]", "rolltap's own worker has no such option")
