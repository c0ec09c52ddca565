"""Audits a request: measures it, judges the differences, and looks for their cause."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from rolltap._wire.errors import error, invalid, unsupported
from rolltap._wire.hooks import CAPTURE_DTYPES
from rolltap._wire.stamps import span_stamp
from rolltap._wire.tensors import Array
from rolltap.audit import _causes
from rolltap.audit._given import for_request
from rolltap.audit._logprobs import gaps, k3
from rolltap.audit._measure import Measurement
from rolltap.audit._model import borrowed, compute_dtype
from rolltap.audit._noise import LOGPROBS, Errors, Noise, coarsest
from rolltap.audit._report import Audit, Cause, Comparison
from rolltap.audit._wording import describe_left_out, dtype_name, left_out, notes, verdict
from rolltap.client import RequestRecord, TelemetryClient
from rolltap.tap._row_hooks import RowHooks


def audit(
    store: TelemetryClient,
    request_id: str,
    model: Any,
    *,
    temperature: float | None = None,
    sampler_dtype: str | torch.dtype | None = None,
    logprobs: Any = None,
    weight_version: str | None = None,
    wait: float = 10,
) -> Audit:
    """Runs a request's tokens through `model`, and compares the result with what one version of the weights made.

    Args:
        model: A Hugging Face causal model, which may be in training. It is left as it was.
        temperature: The one that the trainer divides its logits by. None is the request's own.
        sampler_dtype: What the sampler computed in. None goes by the stored activations, or else by `model`.
        logprobs: The trainer's own logprobs of the output tokens, [T], to judge in place of the model's.
        weight_version: The version that `model` should be. None is the one that sampled the request, or if several
            did, the one that `model` fits best. The report lists the rows and logprobs of other versions as left out.
        wait: Seconds to wait for a record or rows that have not arrived.

    Raises:
        NotFoundError: The request is unknown, or has nothing that can be compared.
        InvalidRequestError: An argument is wrong, or the model cannot take these tokens.
    """
    with borrowed(model) as model:
        auditor = Auditor(store, model, temperature, sampler_dtype, weight_version, wait)
        record = store.request(request_id, wait=wait)
        given = None if logprobs is None else for_request(logprobs, record)
        return auditor.audit(record, auditor.choose_version([record]), given)


@dataclass(frozen=True)
class Auditor:
    """Audits requests with one borrowed model. The fields are as in `audit`."""

    store: TelemetryClient
    model: Any
    temperature: float | None
    sampler_dtype: str | torch.dtype | None
    weight_version: str | None
    wait: float

    def __post_init__(self) -> None:
        if self.temperature is not None and not 0 <= self.temperature < math.inf:
            raise invalid("temperature", f"must be finite and at least 0, not {self.temperature}")
        check_sampler(self.sampler_dtype, self.weight_version)

    def choose_among(self, records: Sequence[RequestRecord]) -> tuple[str | None, dict[str, str]]:
        """Returns the version to audit, and for each request that it did not sample, which versions did."""
        version, others = self.choose_version(records), {}
        for record in records:
            names = [*dict.fromkeys(span.version for span in record.weight_versions)]
            if names and version not in [*map(span_stamp, record.weight_versions)]:
                others[record.request_id] = f"sampled by weight version {', '.join(map(repr, names))}"
        return version, others

    def choose_version(self, records: Sequence[RequestRecord]) -> str | None:
        """Chooses the weight version to audit, among those that sampled `records` (oldest first).

        Returns the stamp of the latest version that agrees with the model, or else of the one that differs least.
        If the caller gave a name, it chooses among the updates of that name.
        """
        latest: dict[str, RequestRecord] = {}
        for record in reversed(records):
            for span in reversed(record.weight_versions):
                if self.weight_version in (None, span.version):
                    latest.setdefault(span_stamp(span), record)
        if len(latest) < 2:
            return next(iter(latest), self.weight_version)
        misfits = {}
        for version, record in latest.items():
            plain = self._measure(record, version, wait=self.wait)
            noise = self._noise(plain)
            series = plain.judged(noise)
            if series and not _first(series, noise):
                return version
            misfits[version] = np.mean([math.log1p(noise.excess(each)) for each in series] or [math.inf])
        return min(misfits, key=misfits.__getitem__)

    def audit(self, record: RequestRecord, version: str | None, given: Array | None = None) -> Audit:
        plain = self._measure(record, version, wait=self.wait)
        if not plain.series and not plain.logprobs:
            why = "; ".join([*plain.describe_skipped(), *describe_left_out(left_out(plain))])
            problem = f"nothing of request {record.request_id!r} can be compared"
            raise error("NOT_FOUND", f"{problem}: {why or 'it has no logprobs or activations'}")
        noise, sampler = self._noise(plain), self._sampler_dtype(plain)
        series, causes = self._judge(plain, noise)
        stated = [_causes.in_inputs(record, self.model), settings := _causes.in_settings(record, self.model)]
        remarks = notes(self.store, plain, series, noise, None if self.sampler_dtype or plain.dtypes else sampler)
        if first := _first(series, noise):
            causes = [*filter(None, stated), *causes] or [_causes.in_weights(plain.version, series, first)]
            if causes[0].kind == "weights" and not record.model_settings:
                remarks.append("The record lacks the sampler's settings, so check that the two configs are the same.")
        elif settings:
            remarks.append(f"Although nothing differs here, {settings.text}.")
        if given is not None and (scored := plain.logprobs):
            given = given[scored.compared]
            if cause := _causes.in_trainer(scored, given, noise):
                series[-1] = replace(scored.errors(given, scored.theirs), systematic=True)
                causes.append(_causes.in_edits(record) if record.edits and cause.kind == "trainer" else cause)
        if cause := _causes.in_versions(record, plain.logprobs):
            causes.append(cause)
        comparisons = [comparison(each, noise) for each in series]
        return _summarize(plain, comparisons, causes, given, compute_dtype(self.model), sampler, remarks)

    def _measure(
        self, record: RequestRecord, version: str | None, wait: float = 0, replay: Noise | None = None
    ) -> Measurement:
        _check_fit(record, self.model)
        temperature = record.sampling.get("temperature") if self.temperature is None else self.temperature
        row_hooks = self._row_hooks if record.edits else None
        return Measurement(self.store, record, version, self.model, temperature or 1.0, wait, replay, row_hooks)

    @cached_property
    def _row_hooks(self) -> RowHooks:
        try:
            return RowHooks(self.model)
        except LookupError as failure:
            raise unsupported("edits", f"the request ran with edits, which this model cannot take: {failure}") from None

    def _sampler_dtype(self, plain: Measurement) -> torch.dtype:
        stated = check_sampler(self.sampler_dtype, self.weight_version)
        return stated or coarsest(*plain.dtypes or [compute_dtype(self.model)])

    def _noise(self, plain: Measurement) -> Noise:
        return Noise(coarsest(compute_dtype(self.model), self._sampler_dtype(plain)))

    def _judge(self, plain: Measurement, noise: Noise) -> tuple[list[Errors], list[Cause]]:
        """Each series' errors, and the explanation that a trial confirms, if there is one."""
        # An expert flip at a near-tie is rounding noise, but it makes all later values differ widely. So judge a pass
        # in which those experts take the sampler's side.
        again = partial(self._measure, version=plain.stamp, replay=noise)
        judged = again(plain.record) if plain.flips and _first(plain.judged(noise), noise) else plain
        series = judged.judged(noise)
        first, scored = _first(series, noise), judged.logprobs
        activations_agree = not first or first.site == LOGPROBS
        if scored and activations_agree and (cause := _causes.in_logprobs(scored, scored.theirs, "sampler", noise)):
            series[-1] = replace(series[-1], systematic=True)
        elif first:
            cause = _causes.in_positions(self.model, plain.record, first, noise, again)
        else:
            ties = Cause("expert_ties", "the larger gaps come from experts that flipped at near-ties")
            cause = None if judged is plain else ties
        return series, [cause] if cause else []


def check_sampler(sampler_dtype: str | torch.dtype | None, weight_version: str | None) -> torch.dtype | None:
    """Checks what a caller says about the sampler. Returns the dtype, if the caller gave one."""
    if sampler_dtype is not None and dtype_name(sampler_dtype) not in CAPTURE_DTYPES:
        raise invalid("sampler_dtype", f"must be one of {', '.join(CAPTURE_DTYPES)}, not {sampler_dtype!r}")
    if not isinstance(weight_version, str | None):
        raise invalid("weight_version", f"must be a string, not {type(weight_version).__name__}")
    return getattr(torch, dtype_name(sampler_dtype)) if sampler_dtype else None


def _check_fit(record: RequestRecord, model: Any) -> None:
    """Refuses tokens that the model cannot take.

    On CUDA, an index outside an embedding table would break the trainer's context.
    """
    config = model.config.get_text_config()
    ids = record.all_token_ids.tolist()
    if not ids:
        raise error("NOT_FOUND", f"request {record.request_id!r} has no tokens")
    for token in (min(ids), max(ids), *record.sampling.get("logit_bias", ())):
        if not 0 <= token < config.vocab_size:
            problem = f"has {config.vocab_size} tokens, but the request, from {record.model!r}, has token {token}"
            raise invalid("model", f"{problem}; {_causes.lacking_inputs(record)}" if record.other_inputs else problem)
    limit = None if getattr(config, "rope_parameters", None) else getattr(config, "max_position_embeddings", None)
    if limit and 0 < limit < (needed := len(ids) - bool(len(record.token_ids))):
        raise invalid("model", f"has {limit} positions, but the request needs {needed}")


def _first(series: Sequence[Errors], noise: Noise) -> Errors | None:
    return next((each for each in series if noise.first_beyond(each) is not None), None)


def comparison(errors: Errors, noise: Noise) -> Comparison:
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
    all_gaps, kl, estimator, others = np.empty(0), None, None, left_out(plain)
    if scored := plain.logprobs:
        all_gaps = gaps(scored.ours if given is None else given, scored.theirs)
        top_kl = scored.top_kl if given is None else None
        kl, estimator = (float(k3(all_gaps).mean()), "k3") if top_kl is None else (float(top_kl.mean()), "top_k")
    return Audit(
        request_id=plain.record.request_id,
        session_id=plain.record.session_id,
        clean=not differing,
        verdict=verdict(comparisons, causes, partly=bool(plain.skipped), only=plain.version if others else None),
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
        weight_version=plain.version,
        logprob_positions=scored.positions.tolist() if scored else [],
        left_out=others,
        turns_left_out={},
    )
