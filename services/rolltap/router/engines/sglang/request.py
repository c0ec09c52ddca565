"""The body of SGLang's /generate, and the requests that it cannot honour."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import orjson

from rolltap._wire.errors import invalid
from rolltap._wire.output_arrays import chosen_ids, wants_mask, wants_pass_arrays
from rolltap.router.engines.base import Job
from rolltap.router.engines.http.refusals import check_stock_limits, needs_backend
from rolltap.router.engines.options.names import SGLANG
from rolltap.router.engines.options.translation import read_options
from rolltap.router.engines.sglang.candidates import Candidates
from rolltap.router.request import Request
from rolltap.serving.options.fields import field_paths
from rolltap.serving.options.validation import mask_mode, temperature_of
from rolltap.v1.generation_pb2 import Outputs

# The request fields that this adapter reads. The router refuses any other field for an SGLang worker.
FIELDS = field_paths(
    "stream",
    "cache_salt",
    sampling="max_tokens min_tokens temperature top_k top_p min_p seed stop_token_ids ignore_eos logit_bias "
    "repetition_penalty frequency_penalty presence_penalty",
    outputs="top_logprobs chosen_token_ids sampling_mask routed_experts routed_experts_start indexer_topk",
)

_BAN = -1e30  # the lowest bias that SGLang takes; it stands for -inf
_COLDEST = 1e-6  # SGLang takes a lower temperature for 0
_PENALTIES = ("frequency_penalty", "presence_penalty")
# SGLang takes top_k=1 for greedy decoding, and leaves the temperature out of the logprobs of a batch that is all
# greedy. These filters also keep only the best token.
_BEST_ONLY = {"top_k": 2, "top_p": 1e-6}

# A batch is answered when its last sample ends, so only short samples wait for each other.
_BATCHED_TOKENS = 1024
_BATCH_VALUES = 1 << 20  # the most prompt tokens and candidates in a batch, which makes a reply of about 11 MB

_refusal = partial(needs_backend, "sglang")


@dataclass(frozen=True)
class Launch:
    """The server's launch settings that affect a request."""

    context_length: int
    vocab_size: int
    takes_seeds: bool
    deterministic: bool


def check_request(request: Request, launch: Launch) -> None:
    check_stock_limits("sglang", request)
    sampling = request.sampling
    temperature = temperature_of(sampling)
    is_random = temperature > 0 and sampling.top_k != 1
    if request.outputs.ranks:
        raise _refusal("outputs.ranks", "SGLang returns no ranks")
    if 0 < temperature < _COLDEST:
        raise _refusal("sampling.temperature", f"SGLang takes 0, or at least {_COLDEST:g}")
    if is_random and 0 < sampling.top_k < launch.vocab_size and 0 < sampling.top_p < 1:
        raise _refusal(
            "sampling.top_p",
            "SGLang takes top-p from the whole distribution, not from what top_k leaves; "
            "set only one of the two, or set top_p in engine_options for SGLang's rule",
        )
    if is_random and sampling.HasField("seed") and not launch.takes_seeds:
        raise _refusal("sampling.seed", "this SGLang ignores seeds; start it with --enable-deterministic-inference")
    if sampling.HasField("repetition_penalty") and sampling.repetition_penalty != 1:
        raise _refusal(
            "sampling.repetition_penalty", "SGLang's leaves out the prompt; set it in engine_options for SGLang's rule"
        )
    if sampling.ignore_eos and sampling.stop_token_ids:
        raise _refusal("sampling.ignore_eos", "SGLang would ignore the stop tokens too; set only one of the two")
    if "top_p" in read_options(request, SGLANG)[1] and sampling.HasField("top_p"):
        raise invalid("sampling.top_p", "engine_options sets it too")


def max_tokens(job: Job, launch: Launch) -> int:
    room = launch.context_length - len(job.prompt.token_ids)
    return min(job.request.sampling.max_tokens or room, room)


def batch_size(job: Job, launch: Launch) -> int:
    """The most of the job's samples that one request may carry."""
    request, tokens = job.request, max_tokens(job, launch)
    if tokens > _BATCHED_TOKENS or _streams(request) or wants_pass_arrays(request.outputs):
        return 1
    # In a batch, SGLang reads a list at the top of the body as having an item for each prompt.
    if read_options(request, SGLANG)[0].keys() - {"cache_salt"} or chosen_ids(request.outputs) is not None:
        return 1
    width = max(request.outputs.top_logprobs, request.sampling.top_k if wants_mask(request.outputs) else 0, 1)
    return max(_BATCH_VALUES // (len(job.prompt.token_ids) + tokens * width), 1)


def batch_body(job: Job, sample_indices: Sequence[int], names: Sequence[str], launch: Launch) -> dict[str, Any]:
    """Repeats the prompt for each sample. With SGLang's `n`, the samples would get names that no abort could use."""
    body = generate_body(job, sample_indices[0], names[0], launch)
    return body | {
        "rid": names,
        "input_ids": [orjson.Fragment(orjson.dumps(body["input_ids"]))] * len(names),
        "sampling_params": [body["sampling_params"] | _seed(job, index, launch) for index in sample_indices],
    }


def generate_body(job: Job, sample_index: int, name: str, launch: Launch) -> dict[str, Any]:
    request, stream = job.request, _streams(job.request)
    options, params = read_options(request, SGLANG)
    params = _sampling_params(job, launch) | _seed(job, sample_index, launch) | params
    if params["top_k"] == 1 and params["temperature"] not in (0, 1):
        params |= _BEST_ONLY
    return {
        **options,
        **({"lora_path": job.loaded_as} if job.loaded_as else {}),
        "rid": name,
        "input_ids": job.prompt.token_ids.tolist(),
        "sampling_params": params,
        "stream": stream,
        "return_logprob": True,
        **_output_fields(request.outputs, Candidates(request, launch.vocab_size).width, flat=not stream),
    }


def _streams(request: Request) -> bool:
    """Stop strings need a stream, or the rollout would run to its full length before the router saw any text.

    But SGLang sends expert and indexer rows only at the end, and no token may be delivered ahead of its rows, so a
    request for those rows is never streamed.
    """
    return (request.stream or bool(request.sampling.stop)) and not wants_pass_arrays(request.outputs)


def _sampling_params(job: Job, launch: Launch) -> dict[str, Any]:
    sampling = job.request.sampling
    params: dict[str, Any] = {
        "max_new_tokens": max_tokens(job, launch),
        "temperature": temperature_of(sampling),
        "top_k": sampling.top_k or -1,
        "top_p": sampling.top_p or 1.0,
        "min_p": sampling.min_p,
    }
    params |= {name: getattr(sampling, name) for name in ("ignore_eos", *_PENALTIES) if sampling.HasField(name)}
    if stop_token_ids := job.request.stop_token_ids:
        params["stop_token_ids"] = stop_token_ids
    if sampling.logit_bias:
        params["logit_bias"] = {str(token): max(bias, _BAN) for token, bias in sampling.logit_bias.items()}
    return params


def _seed(job: Job, sample_index: int, launch: Launch) -> dict[str, int]:
    if job.seed is not None:
        return {"sampling_seed": (job.seed + sample_index) % (1 << 31)}
    # In deterministic mode, SGLang gives every unseeded request the same seed.
    return {"sampling_seed": secrets.randbits(31)} if launch.deterministic else {}


def _output_fields(outputs: Outputs, candidates: int, flat: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if candidates:
        fields["top_logprobs_num"] = candidates
        if flat:
            fields["return_flat_raw_output_top_logprobs"] = fields["return_flat_raw_top_logprobs_b64"] = True
    if (chosen := chosen_ids(outputs)) is not None:  # the reply's reader puts -inf in the place of padding
        fields["token_ids_logprob" if chosen.ndim == 1 else "token_ids_logprob_rows"] = chosen.clip(min=0).tolist()
    if wants_mask(outputs):
        fields["return_sampling_mask"] = True
        fields["sampling_logprobs_mode"] = mask_mode(outputs)
        if flat:
            fields["return_flat_raw_sampling_mask"] = fields["return_flat_raw_sampling_mask_b64"] = True
    if outputs.routed_experts:
        fields |= {"return_routed_experts": True, "routed_experts_start_len": outputs.routed_experts_start}
    if outputs.indexer_topk:
        fields["return_indexer_topk"] = True
    return fields
