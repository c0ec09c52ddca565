"""Audits a session: the turns that are in its samples, and that one version of the weights sampled."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

import torch

from rolltap._wire.errors import error, invalid
from rolltap.audit._audit import Auditor, check_sampler
from rolltap.audit._combine import combine
from rolltap.audit._given import GivenTurn, for_samples
from rolltap.audit._model import borrowed
from rolltap.audit._report import Audit
from rolltap.audit._without_model import audit_turns
from rolltap.client import RequestRecord, Sample, TelemetryClient


def audit_session(
    store: TelemetryClient,
    session_id: str,
    model: Any = None,
    *,
    temperature: float | None = None,
    sampler_dtype: str | torch.dtype | None = None,
    weight_version: str | None = None,
    samples: Sample | Iterable[Sample] | None = None,
    logprobs: Any = None,
    wait: float = 10,
) -> Audit:
    """Audits a session's turns, as `audit` does, against one version of the weights. Gaps, KL and flips span them all.

    It leaves out the turns that other versions sampled, and the attempts that were retried, were aborted or failed.

    Args:
        model: None compares only `logprobs` with the sampler's, which needs no forward pass and no capture.
        samples: One of the session's samples, or several. Their turns are audited, and the records of their captured
            turns are waited for. None goes by the records that have arrived.
        logprobs: The trainer's own: [N] for one sample, or such an array for each of several. Entry r is for token r,
            as in `Sample.logprobs`. Only the tokens with loss are compared.
    """
    chosen = None if samples is None else _checked(samples)
    given: dict[str, GivenTurn] = {}
    if logprobs is not None:
        if chosen is None:
            raise invalid("samples", "give the samples that `logprobs` belong to")
        if other := next((each for each in chosen if each.session_id != session_id), None):
            raise invalid("samples", f"one is of session {other.session_id!r}, and is not of session {session_id!r}")
        given = for_samples(logprobs, chosen, single=isinstance(samples, Sample))
    whole = f"of session {session_id!r}"
    if model is None:
        if logprobs is None:
            raise invalid("model", "give a model, or the trainer's logprobs for some samples, or both")
        if temperature is not None:
            raise invalid("temperature", "it applies to a model's logits, and there is no model")
        dtype = check_sampler(sampler_dtype, weight_version)
        known = {each.request_id: each for each in _records(store, session_id, chosen or (), wait)}
        reports, left_out = audit_turns(session_id, given, known, dtype, weight_version)
        return combine(reports, left_out, whole, "turn", lambda report: given[report.request_id].number)
    with borrowed(model) as model:
        auditor = Auditor(store, model, temperature, sampler_dtype, weight_version, wait)
        records = recorded_turns(store, session_id, chosen or (), wait, also=given)
        left_out = _discarded(records) if chosen is None else _outside(records, chosen)
        version, others = auditor.choose_among([each for each in records if each.request_id not in left_out])
        left_out |= others
        reports = [
            _audit_turn(auditor, each, version, given.get(each.request_id))
            for each in records
            if each.request_id not in left_out
        ]
    numbers = {each.request_id: each.turn for each in records}
    return combine(reports, left_out, whole, "turn", lambda report: numbers[report.request_id])


def recorded_turns(
    store: TelemetryClient, session_id: str, samples: Sequence[Sample] = (), wait: float = 0, also: Iterable[str] = ()
) -> list[RequestRecord]:
    """Oldest first. It waits for the records of the samples' captured turns, and of the requests in `also`."""
    if not (records := _records(store, session_id, samples, wait, also)):
        raise error("NOT_FOUND", f"session {session_id!r} has no records: it is unknown, or was not captured")
    return records


def _records(
    store: TelemetryClient, session_id: str, samples: Sequence[Sample], wait: float, also: Iterable[str] = ()
) -> list[RequestRecord]:
    if not session_id:
        raise invalid("session_id", "is empty")
    expected = {request_id for sample in samples for request_id in sample.captured_request_ids}
    listed = {each.request_id for each in store.requests(session_id=session_id)}
    records = [store.request(request_id, wait=wait) for request_id in sorted(expected.union(listed, also))]
    if other := next((each for each in records if each.session_id != session_id), None):
        raise invalid("samples", f"their turn {other.request_id} is not of session {session_id!r}")
    return sorted(records, key=lambda each: (each.request_time, each.turn, each.sample_index))


def _audit_turn(auditor: Auditor, record: RequestRecord, version: str | None, given: GivenTurn | None) -> Audit:
    if given is None:
        return auditor.audit(record, version)
    return auditor.audit(given.cut(record), version, given.logprobs[given.start : given.end])


def _checked(samples: Sample | Iterable[Sample]) -> list[Sample]:
    given = list(samples) if isinstance(samples, Iterable) else [samples]
    if not all(isinstance(each, Sample) for each in given):
        raise invalid("samples", "give what session.samples() returns")
    return given


def _outside(records: Sequence[RequestRecord], samples: Sequence[Sample]) -> dict[str, str]:
    inside = {turn.request_id for sample in samples for turn in sample.turns}
    return {each.request_id: "in no sample" for each in records if each.request_id not in inside}


def _discarded(records: Sequence[RequestRecord]) -> dict[str, str]:
    """The attempts that a session puts in no sample, by the router's rules, each with the reason."""
    prompts = {each: (each.parent_request_id, each.prompt_token_ids.tobytes()) for each in records}
    # A call's choices share their prompt and their start. If any of them is aborted, the session stores none.
    aborted = {(prompts[each], each.request_time) for each in records if each.finish_reason == "abort"}
    stored = [each for each in records if (prompts[each], each.request_time) not in aborted]
    last_began: dict[tuple[str | None, bytes], datetime] = {prompts[each]: each.request_time for each in stored}
    ended: dict[object, datetime] = {}
    for each in stored:
        call = prompts[each], each.request_time
        ended[call] = max(ended.get(call, each.request_time), each.end_time or each.request_time)

    parents = {each.parent_request_id for each in stored}
    reasons = {}
    for each in records:
        if (call := (prompts[each], each.request_time)) in aborted:
            reasons[each.request_id] = "aborted or failed"
        elif ended[call] < last_began[prompts[each]]:  # calls that overlap are branches, and both are kept
            reasons[each.request_id] = "retried"
    return {request_id: why for request_id, why in reasons.items() if request_id not in parents}
