"""The body of vLLM's /inference/v1/generate, and the requests that this route cannot honour."""

import hashlib
from functools import partial
from typing import Any

import numpy as np

from rolltap._wire.errors import unsupported
from rolltap._wire.output_arrays import chosen_ids, wants_mask
from rolltap.router.engines.base import Job
from rolltap.router.engines.http.refusals import check_stock_limits, needs_backend
from rolltap.router.engines.options.names import VLLM
from rolltap.router.engines.options.translation import read_options
from rolltap.router.request import Request
from rolltap.serving.options.fields import field_paths
from rolltap.serving.options.validation import temperature_of
from rolltap.v1.generation_pb2 import Sampling

# The request fields that this adapter reads. The router refuses any other field for a vLLM worker.
FIELDS = field_paths(
    "stream",
    "cache_salt",
    sampling="max_tokens min_tokens temperature top_k top_p min_p seed stop_token_ids ignore_eos logit_bias "
    "repetition_penalty frequency_penalty presence_penalty",
    outputs="top_logprobs chosen_token_ids ranks sampling_mask routed_experts routed_experts_start",
)

RAW, PROCESSED = "raw_logprobs", "processed_logprobs"

_DEFAULTS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_PENALTIES = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}
_COLDEST, _HOTTEST = 0.01, 2.0  # vLLM lifts a lower temperature to _COLDEST, and refuses one above _HOTTEST
_MAX_BIASES = 1024  # more than this raise an exception inside vLLM's model runner
_MAX_SAMPLED_IDS = 128  # the most chosen ids whose logprobs vLLM returns while it samples
_BANNED = -1e30  # JSON has no -inf
# These options ban tokens after raw logprobs are taken. A grammar bans them before, so it suits both modes.
_BANS = ("min_tokens", "bad_words", "allowed_token_ids")

_refusal = partial(needs_backend, "vllm")


def check_request(request: Request, logprobs_mode: str, max_logprobs: int, vocab_size: int) -> None:
    check_stock_limits("vllm", request)
    _, options = read_options(request, VLLM)
    _check_chosen(request, max_logprobs)
    if request.scoring:  # prompt logprobs are the same in both modes
        return
    sampling = request.sampling
    temperature = temperature_of(sampling)
    if temperature and not _COLDEST <= temperature <= _HOTTEST:
        raise _refusal("sampling.temperature", f"vLLM takes 0, or from {_COLDEST:g} to {_HOTTEST:g}")
    if temperature and wants_mask(request.outputs):
        raise _refusal(
            "outputs.sampling_mask",
            "vLLM returns a mask only with logprobs from after the filters, so it needs temperature 0 here",
        )
    if len(sampling.logit_bias) > _MAX_BIASES:
        raise _refusal("sampling.logit_bias", f"vLLM takes at most {_MAX_BIASES} tokens")

    reshaping, filters = _reshaping(sampling, options), _filters(sampling, vocab_size)
    if {"sampling.repetition_penalty", "sampling.logit_bias"} <= set(reshaping):
        raise _refusal("sampling.logit_bias", "vLLM adds it before repetition_penalty, so set only one of them")
    if {"sampling.top_p", "sampling.min_p"} <= set(filters):
        raise _refusal("sampling.min_p", "vLLM applies it before top_p, so set only one of them")
    if reshaping and filters:
        field, other = (reshaping[0], filters[0]) if logprobs_mode == RAW else (filters[0], reshaping[0])
        raise _refusal(
            field,
            f"no --logprobs-mode of vLLM gives logprobs after {reshaping[0]} and before {filters[0]}: "
            f"this worker has {logprobs_mode}, which serves {other} alone",
        )
    wrong, side, right = (reshaping, "before", PROCESSED) if logprobs_mode == RAW else (filters, "after", RAW)
    if wrong:
        problem = f"this vLLM worker takes its logprobs {side} that step; --logprobs-mode {right} would serve it"
        # The backend takes rolltap's fields, which is no help to a caller who needs one of vLLM's own options.
        raise (_refusal if wrong[0].startswith("sampling.") else unsupported)(wrong[0], problem)


def _check_chosen(request: Request, max_logprobs: int) -> None:
    if (chosen := chosen_ids(request.outputs)) is None:
        return
    field = "outputs.chosen_token_ids"
    if chosen.shape[-1] > max_logprobs:
        raise _refusal(field, f"this vLLM worker takes at most {max_logprobs} ids for a position (--max-logprobs)")
    if not request.scoring and (request.outputs.top_logprobs or len(chosen) > _MAX_SAMPLED_IDS):
        raise _refusal(field, f"while it samples, vLLM takes at most {_MAX_SAMPLED_IDS}, and then no top_logprobs")


def generate_body(
    job: Job, sample_index: int, name: str, context_length: int, positional_noise: bool
) -> dict[str, Any]:
    """`positional_noise` says that the server's noise depends on the seed and the token's position alone."""
    sampling, outputs = job.request.sampling, job.request.outputs
    room = context_length - len(job.prompt.token_ids)
    params: dict[str, Any] = {
        **_DEFAULTS,
        **{key: getattr(sampling, key) for key in (*_DEFAULTS, *_PENALTIES, "ignore_eos") if sampling.HasField(key)},
        "max_tokens": min(sampling.max_tokens or room, room),
        # Ask for one more candidate, since vLLM 0.32 gives the sampled token one of the places, whatever its rank.
        "logprobs": outputs.top_logprobs + 1 if outputs.top_logprobs else 0,
        "detokenize": False,
    }
    if (chosen := chosen_ids(outputs)) is not None and not job.request.scoring:
        params["logprob_token_ids"] = np.unique(chosen.clip(min=0)).tolist()
        params["logprobs"] = len(params["logprob_token_ids"])
    if job.seed is not None:
        # Without positional noise, a server may start a seeded generator for each request. A later attempt then needs
        # another seed, or it would repeat the noise of the rollout's first tokens.
        start = 0 if positional_noise else job.request.resumed_tokens
        digest = hashlib.blake2b(f"{job.seed} {sample_index} {start}".encode(), digest_size=8)
        params["seed"] = int.from_bytes(digest.digest()) >> 1
    if stop_token_ids := job.request.stop_token_ids:
        params["stop_token_ids"] = stop_token_ids
    if sampling.logit_bias:
        params["logit_bias"] = {token: max(bias, _BANNED) for token, bias in sampling.logit_bias.items()}
    if outputs.routed_experts_start:
        params["routed_experts_prompt_start"] = outputs.routed_experts_start

    options, sampling_options = read_options(job.request, VLLM)
    return {
        **options,
        **({"model": job.loaded_as} if job.loaded_as else {}),
        "request_id": name,
        "token_ids": job.prompt.token_ids.tolist(),
        "sampling_params": sampling_options | params,
        "stream": True,  # always, so that a lost worker costs only the latest tokens
        "stream_options": {"include_usage": True},
    }


def _reshaping(sampling: Sampling, options: dict[str, Any]) -> list[str]:
    """The active fields that rolltap applies before it takes logprobs: temperature, penalties, bias and bans."""
    names = [] if temperature_of(sampling) in (0, 1) else ["temperature"]
    names += [name for name, idle in _PENALTIES.items() if sampling.HasField(name) and getattr(sampling, name) != idle]
    names += ["logit_bias"] if any(sampling.logit_bias.values()) else []
    names += ["min_tokens"] if sampling.min_tokens else []
    bans = [name for name in _BANS if options.get(name) and name not in names]
    bans += ["thinking_token_budget"] if "thinking_token_budget" in options else []  # a budget of 0 forces tokens too
    return [*(f"sampling.{name}" for name in names), *(f"engine_options[{name}]" for name in bans)]


def _filters(sampling: Sampling, vocab_size: int) -> list[str]:
    """The active filters, which rolltap applies after it takes logprobs. vLLM ignores them all at temperature 0."""
    active = {"top_k": 0 < sampling.top_k < vocab_size, "top_p": 0 < sampling.top_p < 1, "min_p": sampling.min_p > 0}
    return [f"sampling.{name}" for name, on in active.items() if on and temperature_of(sampling)]
