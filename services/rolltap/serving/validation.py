"""Checks of generation requests. The router makes them before any work starts, and a worker makes them again."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from rolltap._wire.errors import invalid, unsupported
from rolltap._wire.tensors import Array
from rolltap.v1.generation_pb2 import Capture, Outputs, Sampling
from rolltap.v1.worker_pb2 import Capabilities, ModelInfo

MAX_TOP_LOGPROBS = 128
MAX_STOP_TOKENS = 1024


def check_prompt(token_ids: Array, model: ModelInfo, field: str) -> None:
    if not len(token_ids):
        raise invalid(field, "the prompt is empty")
    if len(token_ids) >= model.context_length:
        raise invalid(
            field, f"{len(token_ids)} tokens leave no room for output in a context of {model.context_length} tokens"
        )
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
        ("temperature", 0 <= sampling.temperature < math.inf, "finite and at least 0"),
        ("top_k", sampling.top_k >= -1, "at least 1, or 0 or -1 to keep all tokens"),
        ("top_p", 0 < sampling.top_p <= 1, "above 0 and at most 1"),
        ("min_p", 0 <= sampling.min_p <= 1, "from 0 to 1"),
    ):
        if not allowed and sampling.HasField(name):
            raise invalid(f"sampling.{name}", f"must be {rule}, not {getattr(sampling, name)}")
    if len(sampling.stop_token_ids) > MAX_STOP_TOKENS:
        raise invalid("sampling.stop_token_ids", f"has {len(sampling.stop_token_ids)}; the most is {MAX_STOP_TOKENS}")
    if sampling.stop_token_ids:
        check_token_ids(np.array(sampling.stop_token_ids), model, "sampling.stop_token_ids")


def check_outputs(outputs: Outputs) -> None:
    if not 0 <= outputs.top_logprobs <= MAX_TOP_LOGPROBS:
        raise invalid("outputs.top_logprobs", f"must be from 0 to {MAX_TOP_LOGPROBS}, not {outputs.top_logprobs}")


def check_capture(capture: Capture, model: ModelInfo) -> None:
    if not capture.hooks:
        raise invalid("capture.hooks", "name at least one hook, such as resid_post")
    for layer in capture.layers:
        if not 0 <= layer < model.layer_count:
            raise invalid("capture.layers", f"the model has layers 0 to {model.layer_count - 1}, and no layer {layer}")


def captured_layers(capture: Capture, model: ModelInfo) -> list[int]:
    return sorted(set(capture.layers)) or list(range(model.layer_count))


def check_supported(
    capabilities: Capabilities, outputs: Outputs, capture: Capture | None, engine_options: Mapping[str, str]
) -> None:
    """Refuses, by name, the first field that a worker with these capabilities cannot honour."""
    if outputs.top_logprobs > capabilities.max_top_logprobs:
        raise unsupported("outputs.top_logprobs", f"the worker returns at most {capabilities.max_top_logprobs}")
    if capture is not None:
        _check_hooks(capture.hooks, capabilities)
    if engine_options:
        raise unsupported(f"engine_options[{min(engine_options)}]", "rolltap's own worker has no such option")


def _check_hooks(hooks: Iterable[str], capabilities: Capabilities) -> None:
    if not capabilities.hooks:
        raise unsupported("capture", "the worker has nowhere to store activations; start it with --telemetry")
    for hook in hooks:
        if hook not in capabilities.hooks:
            raise invalid("capture.hooks", f"unknown hook {hook!r}; the worker has {', '.join(capabilities.hooks)}")
