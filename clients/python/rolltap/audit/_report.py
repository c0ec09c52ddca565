"""What an audit found."""

import json
from dataclasses import asdict, dataclass
from typing import Literal

from rolltap._wire.strict_json import spell_non_finite


@dataclass(frozen=True)
class Comparison:
    """One series against the model's rows. Errors and limits are relative to a row's length."""

    hook: str
    layer: int | None
    first_position: int | None
    """The first that differs beyond rounding noise."""
    max_error: float
    max_limit: float
    typical_error: float
    typical_limit: float


@dataclass(frozen=True)
class Cause:
    """An explanation that fits the evidence."""

    kind: Literal[
        "other_inputs",
        "model_settings",
        "temperature",
        "logprob_shift",
        "position_ids",
        "weight_update",
        "expert_ties",
        "edits",
        "trainer",
        "weights",
    ]
    text: str
    value: float | None = None
    """The fitted temperature, or the shift."""


@dataclass(frozen=True)
class LeftOut:
    """Positions [start, end), which were not compared because other weights than the audited ones made them."""

    what: Literal["rows", "logprobs"]
    weight_version: str
    """Empty if it is unknown."""
    start: int
    end: int


@dataclass(frozen=True)
class Audit:
    """A model against the sampler of one request, of a session's turns, or of the requests with some labels."""

    request_id: str
    """For a session, the first turn that differs, or else the last."""
    session_id: str | None
    clean: bool
    """Whether all that could be compared is within rounding noise."""
    verdict: str
    causes: list[Cause]
    first_layer: int | None
    """Of the first activation that differs, in the order of computation. None too if that hook has no layer."""
    first_hook: str | None
    first_position: int | None
    first_logprob_position: int | None
    """The position of the first output token whose logprob differs."""
    logprob_gaps: list[float]
    """The trainer's logprob less the sampler's, for each output token that the audited weights sampled."""
    max_logprob_gap: float | None
    """The largest absolute gap. None without logprobs."""
    kl: float | None
    """KL(sampler || trainer), in nats a token."""
    kl_estimator: str | None
    """`top_k` over the stored candidates, or else `k3` from the sampled tokens."""
    expert_flips: int
    """How many of the sampler's `expert_choices` the model did not make."""
    expert_choices: int
    expert_flip_share: float | None
    trainer_dtype: str
    sampler_dtype: str
    comparisons: list[Comparison]
    """In the order of computation."""
    notes: list[str]
    """What could not be compared, and what was assumed."""
    turns: list["Audit"]
    """For a session, each audited turn's report, oldest first."""
    weight_version: str | None
    """The version that the model was compared with. None if the record names none."""
    logprob_positions: list[int]
    """The position of each of `logprob_gaps`."""
    left_out: list[LeftOut]
    turns_left_out: dict[str, str]
    """For a session, why each other recorded turn was not audited, by request id."""

    def to_json(self) -> str:
        """Strict JSON, in which a number that is not finite is the string "NaN", "Infinity" or "-Infinity"."""
        return json.dumps(spell_non_finite(asdict(self)), allow_nan=False)
