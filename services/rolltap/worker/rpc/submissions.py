"""Checks a Submission and turns it into the engine's Request."""

import math
import secrets
import time
from collections.abc import Hashable

import numpy as np
from google.protobuf.timestamp_pb2 import Timestamp

from rolltap._wire import hooks
from rolltap._wire.errors import invalid, unsupported
from rolltap._wire.ids import MAX_NAME_BYTES, check_origin, is_storable_name, is_storable_time
from rolltap._wire.tensors import Array, from_vector
from rolltap.serving.options import validation
from rolltap.serving.options.seeds import prompt_seed
from rolltap.serving.rpc.unknown_fields import check_known
from rolltap.v1.telemetry_pb2 import Origin
from rolltap.v1.worker_pb2 import DescribeResponse, ModelInfo, Submission
from rolltap.worker.backends.torch.sampling.noise import noise_stream
from rolltap.worker.backends.torch.sampling.penalties import Penalties
from rolltap.worker.backends.torch.sampling.sampler import SamplingOptions
from rolltap.worker.backends.torch.sequences import CaptureOptions, Request, Rollout


def read_submission(submission: Submission, worker: DescribeResponse, owner: Hashable) -> Request:
    """Raises RolltapError, naming the field, if the submission is bad."""
    check_known(submission)
    model, sampling = worker.model, submission.sampling
    capture = submission.capture if submission.HasField("capture") else None
    prompt = from_vector(submission.prompt_token_ids, np.int32, "prompt_token_ids")
    validation.check_prompt(prompt, model, "prompt_token_ids")
    validation.check_sampling(sampling, model)
    scored = _scored(submission, prompt, model) if submission.HasField("scored_token_ids") else None
    validation.check_outputs(submission.outputs, sampling, scoring=scored is not None)
    validation.check_replay_start(submission.outputs.routed_experts_start, prompt)
    if sampling.stop:
        raise unsupported("sampling.stop", "a worker has no text; the router enforces stop strings")
    validation.check_supported(worker.capabilities, submission.outputs, capture, submission.engine_options)
    if not submission.rollouts:
        raise invalid("rollouts", "give at least one")
    if len({rollout.key for rollout in submission.rollouts}) < len(submission.rollouts):
        raise invalid("rollouts", "two have the same key")
    if math.isnan(submission.timeout_seconds):
        raise invalid("timeout_seconds", "must be a number, not nan")
    if submission.resumed_tokens > len(prompt):
        raise invalid("resumed_tokens", f"is more than the prompt's {len(prompt)} tokens")

    room = model.context_length - len(prompt)
    stop_token_ids = [*sampling.stop_token_ids, *(() if sampling.ignore_eos else model.eos_token_ids)]
    request = Request(
        owner=owner,
        prompt=prompt,
        resumed=prompt[len(prompt) - submission.resumed_tokens :].tolist(),
        scored=scored,
        sampling=_sampling_options(submission, prompt),
        arrays=validation.row_shapes(submission.outputs, worker),
        max_tokens=min(sampling.max_tokens or room, room) if scored is None else len(scored),
        stop_token_ids=frozenset(stop_token_ids if scored is None else ()),
        stream=submission.stream,
        capture=None if capture is None else _capture_options(submission, prompt, worker),
        deadline=time.monotonic() + submission.timeout_seconds if submission.HasField("timeout_seconds") else math.inf,
        weight_version=submission.weight_version if submission.HasField("weight_version") else None,
    )
    seeded = sampling.HasField("seed")
    seed = prompt_seed(sampling.seed, prompt, submission.resumed_tokens) if seeded else secrets.randbits(63)
    start = submission.outputs.routed_experts_start
    request.rollouts = [
        Rollout(request, each.key, each.request_id, noise_stream(seed, each.sample_index), start)
        for each in submission.rollouts
    ]
    return request


def _scored(submission: Submission, prompt: Array, model: ModelInfo) -> Array:
    scored = from_vector(submission.scored_token_ids, np.int32, "scored_token_ids")
    validation.check_scored(prompt, scored, model, "scored_token_ids")
    if len(submission.rollouts) > 1:
        raise invalid("rollouts", "scoring takes one")
    for field, _ in submission.sampling.ListFields():
        if field.name != "temperature":
            raise invalid(f"sampling.{field.name}", "scoring takes only a temperature")
    return scored


def _sampling_options(submission: Submission, prompt: Array) -> SamplingOptions:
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
        mask=validation.wants_mask(submission.outputs),
        penalties=penalties,
    )


def _capture_options(submission: Submission, prompt: Array, worker: DescribeResponse) -> CaptureOptions:
    """Also refuses what the telemetry service would, since by then no one is left to tell."""
    capture = submission.capture
    validation.check_capture(capture, worker.model)
    if capture.HasField("fraction"):
        raise unsupported("capture.fraction", "the router chooses which rollouts to capture")
    if submission.capture_start > len(prompt):
        raise invalid("capture_start", f"is past the prompt's {len(prompt)} tokens")
    began = submission.request_time
    if not (submission.HasField("request_time") and is_storable_time(began)):
        raise invalid("request_time", "capture needs a time in the years 1970 to 2099")
    request_ids = [rollout.request_id for rollout in submission.rollouts]
    for index, request_id in enumerate(request_ids):
        if not is_storable_name(request_id):
            raise invalid(f"rollouts[{index}].request_id", f"must be 1 to {MAX_NAME_BYTES} bytes with capture")
    if len(set(request_ids)) < len(request_ids):
        raise invalid("rollouts", "two have the same request_id")

    return CaptureOptions(
        sites=hooks.sites(capture, hooks.available(worker.capabilities.hooks)),
        prompt_request_id=request_ids[0],
        request_time=Timestamp(seconds=began.seconds, nanos=began.nanos),  # the original keeps its whole message alive
        attempt=submission.attempt,
        dtype=capture.dtype,
        window=hooks.window(capture, len(prompt) - submission.resumed_tokens),
        start=submission.capture_start,
        recomputed_end=submission.recomputed_end,
        origin=_origin(submission),
    )


def _origin(submission: Submission) -> Origin | None:
    if not submission.HasField("origin"):
        return None
    check_origin(submission.origin, "origin")
    return Origin.FromString(submission.origin.SerializeToString())  # the original keeps its whole message alive
