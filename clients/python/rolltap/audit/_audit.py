"""Audits a request: measures it, judges the differences, and looks for their cause."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from rolltap._wire.errors import converting, error, invalid
from rolltap._wire.hooks import CAPTURE_DTYPES
from rolltap._wire.tensors import Array
from rolltap.audit import _causes
from rolltap.audit._logprobs import gaps, k3
from rolltap.audit._measure import Measurement
from rolltap.audit._model import borrowed, compute_dtype
from rolltap.audit._noise import LOGPROBS, Errors, Noise, coarsest
from rolltap.audit._report import Audit, Cause, Comparison
from rolltap.audit._wording import dtype_name, notes, verdict
from rolltap.client import RequestRecord, RequestSummary, TelemetryClient


def audit(
    store: TelemetryClient,
    request_id: str,
    model: Any,
    *,
    temperature: float | None = None,
    sampler_dtype: str | torch.dtype | None = None,
    logprobs: Any = None,
    wait: float = 10,
) -> Audit:
    """Runs a request's tokens through `model`, and compares the result with all that the sampler stored.

    Args:
        model: A Hugging Face causal model, which may be in training. It is left as it was.
        temperature: The one that the trainer divides its logits by. None is the request's own.
        sampler_dtype: What the sampler computed in. None goes by the stored activations, or else by `model`.
        logprobs: The trainer's own logprobs of the output tokens, [T], to judge in place of the model's.
        wait: Seconds to wait for a record or rows that have not arrived.

    Raises:
        NotFoundError: The request is unknown, or has nothing that can be compared.
        InvalidRequestError: An argument is wrong, or the model cannot take these tokens.
    """
    if temperature is not None and not 0 <= temperature < math.inf:
        raise invalid("temperature", f"must be finite and at least 0, not {temperature}")
    if sampler_dtype is not None and dtype_name(sampler_dtype) not in CAPTURE_DTYPES:
        raise invalid("sampler_dtype", f"must be one of {', '.join(CAPTURE_DTYPES)}, not {sampler_dtype!r}")
    record = store.request(request_id, wait=wait)
    given = None if logprobs is None else _given(logprobs, record)
    temperature = (record.sampling.get("temperature") if temperature is None else temperature) or 1.0
    with borrowed(model) as model:
        _check_fit(record, model)
        plain = Measurement(store, record, model, temperature, wait)
        if not plain.series and not plain.logprobs:
            why = "; ".join(plain.describe_skipped()) or "it has no logprobs or activations"
            raise error("NOT_FOUND", f"nothing of request {request_id!r} can be compared: {why}")
        trainer = compute_dtype(model)
        stated = getattr(torch, dtype_name(sampler_dtype)) if sampler_dtype else None
        sampler = stated or coarsest(*plain.dtypes or [trainer])
        noise = Noise(coarsest(trainer, sampler))

        # A flip at a near-tie is rounding noise, but all that follows it is far apart. So judge a pass without them.
        again = partial(Measurement, store, model=model, temperature=temperature, wait=0, replay=noise)
        judged = again(record) if plain.flips and _first(plain.judged(noise), noise) else plain
        series = judged.judged(noise)
        first, scored = _first(series, noise), judged.logprobs
        causes = []
        activations_agree = not first or first.site == LOGPROBS
        if scored and activations_agree and (cause := _causes.in_logprobs(scored, scored.theirs, "sampler", noise)):
            series[-1] = replace(series[-1], systematic=True)
            causes.append(cause)
        elif first:
            causes.append(
                _causes.in_versions(record, plain.logprobs)
                or _causes.in_positions(model, record, first, noise, again)
                or _causes.in_weights(record, series, first)
            )
        elif judged is not plain:
            causes.append(Cause("expert_ties", "the larger gaps come from experts that flipped at near-ties"))
        if given is not None and plain.logprobs and (cause := _causes.in_trainer(plain.logprobs, given, noise)):
            series[-1] = replace(plain.logprobs.errors(given, plain.logprobs.theirs), systematic=True)
            causes.append(cause)

    remarks = notes(store, plain, series, noise, None if stated or plain.dtypes else sampler)
    return _summarize(plain, [_comparison(each, noise) for each in series], causes, given, trainer, sampler, remarks)


def audit_session(
    store: TelemetryClient,
    session_id: str,
    model: Any,
    *,
    temperature: float | None = None,
    sampler_dtype: str | torch.dtype | None = None,
    wait: float = 10,
) -> Audit:
    """Audits each recorded turn of a session, as `audit` does. Gaps, KL and flips span all turns."""
    recorded = recorded_turns(store, session_id)
    turns = [
        audit(store, each.request_id, model, temperature=temperature, sampler_dtype=sampler_dtype, wait=wait)
        for each in recorded
    ]
    chosen = next((turn for turn in turns if not turn.clean), turns[-1])
    scored = [turn for turn in turns if turn.kl is not None]
    all_gaps = [gap for turn in turns for gap in turn.logprob_gaps]
    flips, choices = sum(turn.expert_flips for turn in turns), sum(turn.expert_choices for turn in turns)
    where = "In every turn" if chosen.clean else f"In turn {recorded[turns.index(chosen)].turn}"
    return replace(
        chosen,
        verdict=f"{where}, {chosen.verdict[0].lower()}{chosen.verdict[1:]}",
        logprob_gaps=all_gaps,
        max_logprob_gap=float(np.abs(all_gaps).max()) if scored else None,
        kl=sum((turn.kl or 0) * len(turn.logprob_gaps) for turn in scored) / len(all_gaps) if scored else None,
        kl_estimator="+".join(sorted({turn.kl_estimator or "" for turn in scored})) or None,
        expert_flips=flips,
        expert_choices=choices,
        expert_flip_share=flips / choices if choices else None,
        notes=[*dict.fromkeys(note for turn in turns for note in turn.notes)],
        turns=turns,
    )


def recorded_turns(store: TelemetryClient, session_id: str) -> list[RequestSummary]:
    """Oldest first."""
    if not session_id:
        raise invalid("session_id", "is empty")
    turns = sorted(store.requests(session_id=session_id), key=lambda each: (each.request_time, each.turn))
    if not turns:
        raise error("NOT_FOUND", f"session {session_id!r} has no records: it is unknown, or was not captured")
    return turns


def _given(logprobs: Any, record: RequestRecord) -> Array:
    with converting("logprobs"):
        values = torch.as_tensor(logprobs).detach().float().cpu().numpy()
    if record.logprobs is None:
        raise invalid("logprobs", "the request has none to compare them with")
    if values.shape != record.logprobs.shape:
        raise invalid("logprobs", f"has shape {[*values.shape]}, for {len(record.logprobs)} output tokens")
    return values


def _check_fit(record: RequestRecord, model: Any) -> None:
    """An index outside a table would end a trainer's CUDA context."""
    config = model.config.get_text_config()
    ids = record.all_token_ids.tolist()
    if not ids:
        raise error("NOT_FOUND", f"request {record.request_id!r} has no tokens")
    for token in (min(ids), max(ids), *record.sampling.get("logit_bias", ())):
        if not 0 <= token < config.vocab_size:
            problem = f"has {config.vocab_size} tokens, but the request, from {record.model!r}, has token {token}"
            raise invalid("model", problem)
    limit = None if getattr(config, "rope_parameters", None) else getattr(config, "max_position_embeddings", None)
    if limit and 0 < limit < (needed := len(ids) - bool(len(record.token_ids))):
        raise invalid("model", f"has {limit} positions, but the request needs {needed}")


def _first(series: Sequence[Errors], noise: Noise) -> Errors | None:
    return next((each for each in series if noise.first_beyond(each) is not None), None)


def _comparison(errors: Errors, noise: Noise) -> Comparison:
    single, typical = noise.limits(errors.site, errors.depth, errors.stored_as)
    hook, layer = errors.site
    return Comparison(
        hook, layer, noise.first_beyond(errors), float(errors.values.max()), single, errors.typical, typical
    )


def _summarize(
    plain: Measurement,
    comparisons: list[Comparison],
    causes: list[Cause],
    given: Array | None,
    trainer: torch.dtype,
    sampler: torch.dtype,
    remarks: list[str],
) -> Audit:
    differing = [each for each in comparisons if each.first_position is not None]
    first = next((each for each in differing if each.hook != LOGPROBS.hook), None)
    all_gaps, kl, estimator = np.empty(0), None, None
    if scored := plain.logprobs:
        all_gaps = gaps(scored.ours if given is None else given, scored.theirs)
        top_kl = scored.top_kl if given is None else None
        kl, estimator = (float(k3(all_gaps).mean()), "k3") if top_kl is None else (float(top_kl.mean()), "top_k")
    return Audit(
        request_id=plain.record.request_id,
        session_id=plain.record.session_id,
        clean=not differing,
        verdict=verdict(comparisons, causes, partly=bool(plain.skipped)),
        causes=causes,
        first_layer=first.layer if first else None,
        first_hook=first.hook if first else None,
        first_position=first.first_position if first else None,
        first_logprob_position=comparisons[-1].first_position if scored else None,
        logprob_gaps=all_gaps.tolist(),
        max_logprob_gap=float(np.abs(all_gaps).max()) if scored else None,
        kl=kl,
        kl_estimator=estimator,
        expert_flips=plain.flips,
        expert_choices=plain.choices,
        expert_flip_share=plain.flips / plain.choices if plain.choices else None,
        trainer_dtype=dtype_name(trainer),
        sampler_dtype=dtype_name(sampler),
        comparisons=comparisons,
        notes=remarks,
        turns=[],
    )
