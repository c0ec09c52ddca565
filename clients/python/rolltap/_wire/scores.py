"""The checks of scores that the client and the telemetry service share."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from rolltap._wire.errors import invalid
from rolltap._wire.ids import MAX_NAME_BYTES, is_storable_name
from rolltap._wire.tensors import Array

# The score that a session's reward becomes, and that the UI treats as the reward.
REWARD = "reward"

MAX_SCORES_PER_CALL = 64
MAX_SCORE_NAME_BYTES = 128


def check_score_name(name: str, field: str) -> None:
    if not 1 <= (size := len(name.encode())) <= MAX_SCORE_NAME_BYTES:
        raise invalid(field, f"a score's name must have 1 to {MAX_SCORE_NAME_BYTES} bytes, not {size}")


def check_scores(request_ids: Sequence[str], scores: Mapping[str, Array]) -> None:
    for index, request_id in enumerate(request_ids):
        if not is_storable_name(request_id):
            raise invalid(f"request_ids[{index}]", f"must have 1 to {MAX_NAME_BYTES} bytes")
    if len(set(request_ids)) < len(request_ids):
        [(repeated, count)] = Counter(request_ids).most_common(1)
        raise invalid("request_ids", f"has {repeated!r} {count} times; give each request one value")
    if not 1 <= len(scores) <= MAX_SCORES_PER_CALL:
        raise invalid("scores", f"give 1 to {MAX_SCORES_PER_CALL} scores, such as reward, not {len(scores)}")
    for name, values in scores.items():
        check_score_name(name, "scores")
        field = f"scores[{name!r}]"
        if values.shape != (len(request_ids),):
            given = f"{len(values)} values" if values.ndim == 1 else f"the shape {list(values.shape)}"
            raise invalid(field, f"has {given} for {len(request_ids)} request ids; give one number for each")
        if len(bad := np.flatnonzero(~np.isfinite(values))):
            raise invalid(field, f"must be finite, but is {values[bad[0]]} for request {request_ids[bad[0]]!r}")
