"""Turns a Submission that has been checked into the rollout loop's request."""

import hashlib
import math
import secrets
import time
from collections.abc import Hashable

import numpy as np

from rolltap._wire import edits
from rolltap._wire.output_arrays import chosen_ids, output_schema, wants_mask
from rolltap._wire.readouts import ENTROPY
from rolltap._wire.shared_tensors import NO_ARRAYS, SharedArrays
from rolltap._wire.tensors import Array, from_vector
from rolltap.serving.options.fields import field_paths
from rolltap.serving.options.seeds import prompt_seed
from rolltap.tap._edits import row_edits
from rolltap.tap._probes import row_probes
from rolltap.v1.worker_pb2 import DescribeResponse, Submission
from rolltap.worker.backends.shared.sampling.grammars import GrammarOptions
from rolltap.worker.backends.shared.sampling.noise import noise_stream
from rolltap.worker.backends.shared.sampling.penalties import Penalties
from rolltap.worker.backends.shared.sampling.sampler import SamplingOptions
from rolltap.worker.backends.shared.sequences import DecodeRequest, DecodeRollout
from rolltap.worker.capture.options import capture_options

# The request fields that every backend reads. The worker and the router refuse any other field.
FIELDS = field_paths(
    "stream",
    "cache_salt",
    "edits",
    sampling="max_tokens min_tokens temperature top_k top_p min_p seed stop_token_ids ignore_eos logit_bias "
    "repetition_penalty frequency_penalty presence_penalty",
    outputs="top_logprobs chosen_token_ids ranks sampling_mask routed_experts routed_experts_start indexer_topk "
    "readouts",
    capture="hooks layers tokens start end dtype",
)


def decode_request(
    submission: Submission, worker: DescribeResponse, owner: Hashable, kept: SharedArrays = NO_ARRAYS
) -> DecodeRequest:
    model, sampling = worker.model, submission.sampling
    prompt = from_vector(submission.prompt_token_ids, np.int32, "prompt_token_ids")
    scored = None
    if submission.HasField("scored_token_ids"):
        scored = from_vector(submission.scored_token_ids, np.int32, "scored_token_ids")
    room = model.context_length - len(prompt)
    stop_token_ids = [*sampling.stop_token_ids, *(() if sampling.ignore_eos else model.eos_token_ids)]
    request = DecodeRequest(
        owner=owner,
        prompt=prompt,
        resumed=prompt[len(prompt) - submission.resumed_tokens :].tolist(),
        scored=scored,
        sampling=_sampling_options(submission, prompt, stop_token_ids),
        arrays=output_schema(submission.outputs, worker),
        max_tokens=min(sampling.max_tokens or room, room) if scored is None else len(scored),
        stop_token_ids=frozenset(stop_token_ids if scored is None else ()),
        stream=submission.stream,
        capture=capture_options(submission, len(prompt), worker.capabilities),
        deadline=time.monotonic() + submission.timeout_seconds if submission.HasField("timeout_seconds") else math.inf,
        weight_version=submission.weight_version if submission.HasField("weight_version") else None,
        salt=hashlib.sha256(submission.cache_salt.encode()).digest() if submission.cache_salt else b"",
        adapter_name=submission.adapter,
    )
    if submission.outputs.readouts:
        request.probes = row_probes(submission.outputs.readouts, worker.capabilities.probe_hooks, kept)
    if submission.edits and (digest := edits.digest(submission.edits, length := len(prompt) - len(request.resumed))):
        request.edits = row_edits(submission.edits, worker.capabilities.edit_hooks, length, kept)
        request.salt = hashlib.sha256(b"\xff" + digest + request.salt).digest()  # no cache salt's UTF-8 has that byte
    seeded = sampling.HasField("seed")
    seed = prompt_seed(sampling.seed, prompt, submission.resumed_tokens) if seeded else secrets.randbits(63)
    start = submission.outputs.routed_experts_start
    request.rollouts = [
        DecodeRollout(request, each.key, each.request_id, noise_stream(seed, each.sample_index), start)
        for each in submission.rollouts
    ]
    return request


def _sampling_options(submission: Submission, prompt: Array, stop_token_ids: list[int]) -> SamplingOptions:
    sampling = submission.sampling
    greedy = sampling.HasField("temperature") and sampling.temperature == 0
    penalties = None
    if sampling.repetition_penalty or sampling.frequency_penalty or sampling.presence_penalty or sampling.logit_bias:
        bias = dict(sampling.logit_bias)
        penalties = Penalties(
            repetition=sampling.repetition_penalty or 1.0,
            frequency=sampling.frequency_penalty,
            presence=sampling.presence_penalty,
            prompt_ids=np.unique(prompt),
            bias_ids=np.array([*bias], np.int64),
            biases=np.array([*bias.values()]),
        )
    return SamplingOptions(
        temperature=sampling.temperature or 1.0,
        top_k=1 if greedy else max(sampling.top_k, 0),
        top_p=sampling.top_p or 1.0,
        min_p=sampling.min_p,
        top_logprobs=submission.outputs.top_logprobs,
        mask=wants_mask(submission.outputs),
        penalties=penalties,
        held_ids=np.unique(np.array(stop_token_ids, np.int64)) if sampling.min_tokens else None,
        held_until=len(prompt) - submission.resumed_tokens + sampling.min_tokens,
        chosen_ids=chosen_ids(submission.outputs),
        first_position=len(prompt),
        ranks=submission.outputs.ranks,
        entropy=any(readout.name == ENTROPY for readout in submission.outputs.readouts),
        grammar=GrammarOptions(submission.grammar, stop_token_ids) if submission.grammar.phases else None,
    )
