"""Reads an update's WeightCheck, for both the router and the worker."""

import math
from dataclasses import dataclass

import numpy as np

from rolltap._wire.errors import invalid
from rolltap._wire.tensors import Array, from_vector
from rolltap.serving.options.validation import check_token_ids
from rolltap.v1.fleet_pb2 import WeightCheck
from rolltap.v1.worker_pb2 import ModelInfo

DEFAULT_TOLERANCE = 0.1
MAX_TOKENS = 4096  # the check stays in the fleet's state, for workers that catch up

_FIELD = "part.source.check"


@dataclass(frozen=True)
class ExpectedLogprobs:
    token_ids: Array  # int32 [N]
    logprobs: Array  # float32 [N - 1]
    tolerance: float


def read_check(check: WeightCheck, model: ModelInfo) -> ExpectedLogprobs:
    """Raises RolltapError, naming the field, if the check is malformed or does not fit the model."""
    token_ids = from_vector(check.token_ids, np.int32, f"{_FIELD}.token_ids")
    logprobs = from_vector(check.logprobs, np.float32, f"{_FIELD}.logprobs")
    if not 2 <= len(token_ids) <= (most := min(MAX_TOKENS, model.context_length)):
        raise invalid(f"{_FIELD}.token_ids", f"must have 2 to {most} tokens, not {len(token_ids)}")
    check_token_ids(token_ids, model, f"{_FIELD}.token_ids")
    if len(logprobs) != len(token_ids) - 1:
        problem = f"must have {len(token_ids) - 1} values, one for each token after the first, not {len(logprobs)}"
        raise invalid(f"{_FIELD}.logprobs", problem)
    if not np.isfinite(logprobs).all():
        raise invalid(f"{_FIELD}.logprobs", f"the value at index {np.isfinite(logprobs).argmin()} is NaN or infinite")
    tolerance = check.tolerance if check.HasField("tolerance") else DEFAULT_TOLERANCE
    if not 0 < tolerance < math.inf:
        raise invalid(f"{_FIELD}.tolerance", f"must be a finite number above 0, not {tolerance}")
    return ExpectedLogprobs(token_ids, logprobs, tolerance)
