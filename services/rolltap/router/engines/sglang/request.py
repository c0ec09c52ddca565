"""The body of SGLang's /generate, and the requests that it cannot honour."""

import secrets
from dataclasses import dataclass
from typing import Any

from rolltap._wire.errors import unsupported
from rolltap._wire.output_arrays import wants_mask, wants_pass_arrays
from rolltap.router.engines.base import Job
from rolltap.router.engines.options.names import SGLANG
from rolltap.router.engines.options.translation import read_options
from rolltap.router.request import Request
from rolltap.serving.options.fields import field_paths
from rolltap.serving.options.validation import mask_mode, temperature_of
from rolltap.v1.generation_pb2 import Outputs

# The request fields that this adapter reads. The router refuses any other field for an SGLang worker.
FIELDS = field_paths(
    "stream",
    sampling="max_tokens temperature top_k top_p min_p seed stop_token_ids ignore_eos logit_bias "
    "repetition_penalty frequency_penalty presence_penalty",
    outputs="top_logprobs sampling_mask routed_experts routed_experts_start indexer_topk",
)

_BAN = -1e30  # the lowest bias that SGLang takes; it stands for -inf
_PENALTIES = ("frequency_penalty", "presence_penalty")


@dataclass(frozen=True)
class Launch:
    """The server's launch settings that affect a request."""

    context_length: int
    takes_seeds: bool
    deterministic: bool


def check_request(request: Request, launch: Launch) -> None:
    sampling = request.sampling
    greedy = temperature_of(sampling) == 0
    if request.capture is not None:
        raise unsupported("capture", "SGLang cannot capture activations; use rolltap's own worker, or allow_recompute")
    if sampling.HasField("seed") and not (launch.takes_seeds or greedy):
        raise unsupported("sampling.seed", "this SGLang ignores seeds; start it with --enable-deterministic-inference")
    if sampling.HasField("repetition_penalty") and sampling.repetition_penalty != 1:
        raise unsupported("sampling.repetition_penalty", "SGLang's leaves out the prompt; set it in engine_options")
    for name in _PENALTIES:
        if request.resumed_tokens and getattr(sampling, name):
            raise unsupported(f"sampling.{name}", "SGLang cannot apply it to a rollout that another worker began")
    if sampling.top_k == 1 and temperature_of(sampling) not in (0, 1):
        raise unsupported("sampling.top_k", "at 1, SGLang may leave the temperature out of logprobs; use temperature 0")
    if sampling.ignore_eos and sampling.stop_token_ids:
        raise unsupported("sampling.ignore_eos", "SGLang would ignore the stop tokens too; set only one of the two")
    read_options(request, SGLANG)


def generate_body(job: Job, sample_index: int, name: str, launch: Launch) -> dict[str, Any]:
    request = job.request
    options, params = read_options(request, SGLANG)
    # Stop strings need a stream, or the rollout would run to its full length before the router saw any text. But SGLang
    # sends expert and indexer rows only at the end, and no token may be delivered ahead of its rows, so a request for
    # those rows is never streamed.
    stream = (request.stream or bool(request.sampling.stop)) and not wants_pass_arrays(request.outputs)
    return {
        **options,
        "rid": name,
        "input_ids": job.prompt.token_ids.tolist(),
        "sampling_params": params | _sampling_params(job, sample_index, launch),
        "stream": stream,
        "return_logprob": True,
        **_output_fields(request.outputs, flat=not stream),
    }


def _sampling_params(job: Job, sample_index: int, launch: Launch) -> dict[str, Any]:
    sampling = job.request.sampling
    room = launch.context_length - len(job.prompt.token_ids)
    params: dict[str, Any] = {
        # Null means up to the context length. SGLang refuses a number that would pass it.
        "max_new_tokens": sampling.max_tokens if 0 < sampling.max_tokens < room else None,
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
    if job.seed is not None:
        params["sampling_seed"] = (job.seed + sample_index) % (1 << 31)
    elif launch.deterministic:  # in this mode, SGLang gives every unseeded request the same seed
        params["sampling_seed"] = secrets.randbits(31)
    return params


def _output_fields(outputs: Outputs, flat: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if outputs.top_logprobs:
        fields["top_logprobs_num"] = outputs.top_logprobs
        if flat:
            fields["return_flat_raw_output_top_logprobs"] = fields["return_flat_raw_top_logprobs_b64"] = True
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
