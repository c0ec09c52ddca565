"""Compares a trainer's logprobs with those in a session's samples, where there is no model to run."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from rolltap._wire.errors import error
from rolltap._wire.stamps import WeightSpan, read_stamp, span_stamp
from rolltap._wire.tensors import Array
from rolltap.audit import _causes
from rolltap.audit._audit import comparison
from rolltap.audit._given import GivenTurn
from rolltap.audit._logprobs import gaps, k3, under_bans
from rolltap.audit._noise import LOGPROBS, Errors, Noise, coarsest
from rolltap.audit._report import Audit, Cause, LeftOut
from rolltap.audit._wording import describe_left_out, dtype_name, verdict
from rolltap.client import RequestRecord

# Rounding errors grow with the largest logit, which is unknown without a model. This stands in for it.
_LOGIT_SIZE = 32.0


@dataclass(frozen=True)
class _Turn:
    request_id: str
    given: GivenTurn
    record: RequestRecord | None
    sampler_dtype: torch.dtype

    @property
    def noise(self) -> Noise:
        return Noise(coarsest(self.given.dtype, self.sampler_dtype))

    @property
    def spans(self) -> list[WeightSpan]:
        start, end = self.given.start, self.given.end
        return [span for span in self.given.sample.weight_versions if span.start < end and start < span.end]

    @property
    def banned(self) -> Array:
        """Whether a constraint or `min_tokens` applied to each of the turn's tokens."""
        start, end, constrained = self.given.start, self.given.end, self.given.sample.constrained
        banned = np.zeros(end - start, bool) if constrained is None else constrained[start:end] > 0
        return banned if self.record is None else banned | under_bans(self.record)[: end - start]

    def positions(self, stamp: str) -> Array:
        """The positions to compare: those that these weights sampled freely."""
        positions = np.arange(self.given.start, self.given.end)[~self.banned]
        for span in self.spans:
            if span_stamp(span) != stamp:
                positions = positions[(positions < span.start) | (span.end <= positions)]
        return positions

    def errors(self, positions: Array, shift: int = 0) -> Errors:
        """With `shift`, each token is compared with the trainer's entry that many places before it."""
        positions = positions[positions - shift < len(self.given.logprobs)]
        temperature = self.record.sampling.get("temperature") if self.record else None
        apart = np.abs(gaps(self.given.logprobs[positions - shift], self.given.sample.logprobs[positions]))
        values = np.nan_to_num(apart / max(_LOGIT_SIZE / (temperature or 1), 1), nan=math.inf, posinf=math.inf)
        return Errors(LOGPROBS, positions, values)


def audit_turns(
    session_id: str,
    given: Mapping[str, GivenTurn],
    records: Mapping[str, RequestRecord],
    sampler_dtype: torch.dtype | None,
    weight_version: str | None,
) -> tuple[list[Audit], dict[str, str]]:
    """Returns each turn's report, and why each other turn was left out."""
    turns = [_Turn(name, turn, records.get(name), sampler_dtype or turn.dtype) for name, turn in given.items()]
    stamp = _choose_version(turns, weight_version)
    reports, left_out = [], {}
    for turn in turns:
        if len(turn.positions(stamp)):
            reports.append(_report(session_id, turn, stamp, assumed=sampler_dtype is None))
        elif turn.banned.all():
            left_out[turn.request_id] = "sampled under a constraint or min_tokens"
        else:
            names = dict.fromkeys(repr(span.version) for span in turn.spans)
            left_out[turn.request_id] = f"sampled by weight version {', '.join(names)}"
    return reports, left_out


def _choose_version(turns: list[_Turn], name: str | None) -> str:
    """The stamp of the latest version that agrees with the trainer, or else of the one that differs least."""
    spans = sorted((span for turn in turns for span in turn.spans), key=lambda span: -span.update_order)
    misfits = {}
    for stamp in dict.fromkeys([span_stamp(span) for span in spans if name in (None, span.version)]):
        judged = [(turn.noise, turn.errors(at)) for turn in turns if len(at := turn.positions(stamp))]
        if judged and all(noise.first_beyond(errors) is None for noise, errors in judged):
            return stamp
        misfits[stamp] = np.mean([math.log1p(noise.excess(errors)) for noise, errors in judged] or [math.inf])
    if name is not None and not misfits:
        raise error("NOT_FOUND", f"weight version {name!r} sampled no token of these samples")
    return min(misfits, key=misfits.__getitem__, default="")


def _report(session_id: str, turn: _Turn, stamp: str, assumed: bool) -> Audit:
    positions, version = turn.positions(stamp), read_stamp(stamp).name
    errors = turn.errors(positions)
    shift = _causes.in_shift(errors, lambda by: turn.errors(positions, by), "trainer", turn.noise)
    compared = comparison(replace(errors, systematic=bool(shift)), turn.noise)
    clean = compared.first_position is None
    causes = [] if clean else [shift or _unexplained(turn.record)]
    left_out = [
        LeftOut("logprobs", span.version, max(span.start, turn.given.start), min(span.end, turn.given.end))
        for span in turn.spans
        if span_stamp(span) != stamp
    ]
    all_gaps = gaps(turn.given.logprobs[positions], turn.given.sample.logprobs[positions])
    return Audit(
        request_id=turn.request_id,
        session_id=session_id,
        clean=clean,
        verdict=verdict([compared], causes, partly=False, only=version if left_out else None, subject="trainer"),
        causes=causes,
        first_layer=None,
        first_hook=None,
        first_position=None,
        first_logprob_position=compared.first_position,
        logprob_gaps=all_gaps.tolist(),
        max_logprob_gap=float(np.abs(all_gaps).max()),
        kl=float(k3(all_gaps).mean()),
        kl_estimator="k3",
        expert_flips=0,
        expert_choices=0,
        expert_flip_share=None,
        trainer_dtype=dtype_name(turn.given.dtype),
        sampler_dtype=dtype_name(turn.sampler_dtype),
        comparisons=[compared],
        notes=[*(f"Left out: {each}." for each in describe_left_out(left_out)), *_notes(turn, errors, assumed)],
        turns=[],
        weight_version=version or None,
        logprob_positions=positions.tolist(),
        left_out=left_out,
        turns_left_out={},
    )


def _unexplained(record: RequestRecord | None) -> Cause:
    if record and record.edits:
        return _causes.in_edits(record)
    changing = {"temperature": (0, 1), "repetition_penalty": (1,), "frequency_penalty": (0,), "presence_penalty": (0,)}
    sampling = record.sampling if record else {}
    applied = [
        f"{name} {sampling[name]:g}" for name, plain in changing.items() if sampling.get(name, plain[0]) not in plain
    ]
    applied += ["a logit_bias"] if sampling.get("logit_bias") else []
    hint = f"check that the trainer applies {' and '.join(applied)}, or " if applied else ""
    return Cause("trainer", f"{hint}pass the model too, to find the reason")


def _notes(turn: _Turn, errors: Errors, assumed: bool) -> Iterator[str]:
    if turn.banned.any():
        yield "Left out: the logprobs of tokens that were sampled under a constraint or min_tokens."
    if turn.record is None:
        yield "A turn has no record, so its temperature, min_tokens and edits are unknown."
    if assumed:
        yield f"The sampler's dtype is unknown, and is taken to be {dtype_name(turn.sampler_dtype)}."
    if turn.noise.first_beyond(errors) is not None and Noise(torch.bfloat16).first_beyond(errors) is None:
        yield "Gaps of this size are rounding noise in bfloat16. If either side computed in it, give sampler_dtype."
