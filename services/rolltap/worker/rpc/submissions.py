"""Checks a Submission before any backend sees it."""

import math

import numpy as np

from rolltap._wire import edits, readouts
from rolltap._wire.errors import invalid, unsupported
from rolltap._wire.ids import MAX_NAME_BYTES, check_origin, is_storable_name, is_storable_time
from rolltap._wire.shared_tensors import NO_ARRAYS, SharedArrays
from rolltap._wire.tensors import Array, from_vector
from rolltap.serving.options import validation
from rolltap.serving.options.fields import check_honoured
from rolltap.serving.rpc.unknown_fields import check_known
from rolltap.v1.worker_pb2 import DescribeResponse, ModelInfo, Submission


def check_submission(submission: Submission, worker: DescribeResponse, kept: SharedArrays = NO_ARRAYS) -> None:
    """Raises RolltapError, naming the field, if the submission is bad."""
    check_known(submission)
    model, sampling = worker.model, submission.sampling
    capture = submission.capture if submission.HasField("capture") else None
    prompt = from_vector(submission.prompt_token_ids, np.int32, "prompt_token_ids")
    validation.check_prompt(prompt, model, "prompt_token_ids")
    validation.check_sampling(sampling, model)
    if scoring := submission.HasField("scored_token_ids"):
        _check_scoring(submission, prompt, model)
    else:
        validation.check_chosen(submission.outputs, model)
    validation.check_salt(submission.cache_salt)
    validation.check_outputs(submission.outputs, sampling, scoring=scoring)
    validation.check_replay_start(submission.outputs.routed_experts_start, prompt)
    if sampling.stop:
        raise unsupported("sampling.stop", "a worker has no text; the router enforces stop strings")
    validation.check_supported(worker.capabilities, submission.outputs, capture, submission.engine_options)
    check_honoured(submission, worker.capabilities)
    if submission.outputs.readouts or submission.edits:
        values = {digest: array.values for digest, array in kept.items()}
        readouts.check(submission.outputs.readouts, values)
        readouts.sites(submission.outputs.readouts, worker.capabilities.probe_hooks)
        edits.check(submission.edits, values)
        edits.check_size(submission.edits, worker.dtype, values)
        edits.sites(submission.edits, worker.capabilities.edit_hooks)
    if phases := submission.grammar.phases:
        if scoring or not worker.capabilities.grammar:
            raise unsupported("grammar", "it needs a request that samples, and a model with a tokenizer")
        if any(way_out.phase >= len(phases) for phase in phases for way_out in phase.exits):
            raise invalid("grammar", "an exit leads to no phase")
    if not submission.rollouts:
        raise invalid("rollouts", "give at least one")
    if len({rollout.key for rollout in submission.rollouts}) < len(submission.rollouts):
        raise invalid("rollouts", "two have the same key")
    if math.isnan(submission.timeout_seconds):
        raise invalid("timeout_seconds", "must be a number, not nan")
    if submission.resumed_tokens > len(prompt):
        raise invalid("resumed_tokens", f"is more than the prompt's {len(prompt)} tokens")
    if capture is not None:
        _check_capture(submission, prompt, model)


def _check_scoring(submission: Submission, prompt: Array, model: ModelInfo) -> None:
    scored = from_vector(submission.scored_token_ids, np.int32, "scored_token_ids")
    validation.check_scored(prompt, scored, model, "scored_token_ids")
    validation.check_chosen(submission.outputs, model, scored)
    if len(submission.rollouts) > 1:
        raise invalid("rollouts", "scoring takes one")
    for field, _ in submission.sampling.ListFields():
        if field.name != "temperature":
            raise invalid(f"sampling.{field.name}", "scoring takes only a temperature")


def _check_capture(submission: Submission, prompt: Array, model: ModelInfo) -> None:
    """Also refuses what the telemetry service would refuse, because rows are written after their caller has gone."""
    capture = submission.capture
    validation.check_capture(capture, model)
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
    if submission.HasField("origin"):
        check_origin(submission.origin, "origin")
