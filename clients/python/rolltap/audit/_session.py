"""Audits a session: the turns that are in its samples, and that one version of the weights sampled."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

import numpy as np
import torch

from rolltap._wire.errors import error, invalid
from rolltap._wire.stamps import span_stamp
from rolltap.audit._audit import Auditor
from rolltap.audit._model import borrowed
from rolltap.audit._report import Audit
from rolltap.client import RequestRecord, Sample, TelemetryClient


def audit_session(
    store: TelemetryClient,
    session_id: str,
    model: Any,
    *,
    temperature: float | None = None,
    sampler_dtype: str | torch.dtype | None = None,
    weight_version: str | None = None,
    samples: Iterable[Sample] | None = None,
    wait: float = 10,
) -> Audit:
    """Audits a session's turns, as `audit` does, against one version of the weights. Gaps, KL and flips span them all.

    It leaves out the turns that other versions sampled, and the attempts that were retried, were aborted or failed.

    Args:
        samples: The session's. Their turns are audited, and the records of their captured turns are waited for.
            None goes by the records that have arrived.
    """
    with borrowed(model) as model:
        auditor = Auditor(store, model, temperature, sampler_dtype, weight_version, wait)
        given = None if samples is None else _checked(samples)
        records = recorded_turns(store, session_id, given or (), wait)
        left_out = _discarded(records) if given is None else _outside(records, given)
        version = auditor.choose_version([each for each in records if each.request_id not in left_out])
        for record in records:
            versions = [*dict.fromkeys(span.version for span in record.weight_versions)]
            if versions and version not in [*map(span_stamp, record.weight_versions)]:
                left_out.setdefault(record.request_id, f"sampled by weight version {', '.join(map(repr, versions))}")
        audited = [each for each in records if each.request_id not in left_out]
        if not audited:
            raise error("NOT_FOUND", f"no turn of session {session_id!r} can be audited: {_count(left_out)}")
        return _combine(audited, [auditor.audit(each, version) for each in audited], left_out)


def recorded_turns(
    store: TelemetryClient, session_id: str, samples: Sequence[Sample] = (), wait: float = 0
) -> list[RequestRecord]:
    """Oldest first."""
    if not session_id:
        raise invalid("session_id", "is empty")
    expected = {request_id for sample in samples for request_id in sample.captured_request_ids}
    listed = {each.request_id for each in store.requests(session_id=session_id)}
    records = [store.request(request_id, wait=wait) for request_id in sorted(expected | listed)]
    if not records:
        raise error("NOT_FOUND", f"session {session_id!r} has no records: it is unknown, or was not captured")
    if other := next((each for each in records if each.session_id != session_id), None):
        raise invalid("samples", f"their turn {other.request_id} is not of session {session_id!r}")
    return sorted(records, key=lambda each: (each.request_time, each.turn, each.sample_index))


def _checked(samples: Iterable[Sample]) -> list[Sample]:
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


def _count(left_out: dict[str, str]) -> str:
    return ", ".join(f"{count} {why}" for why, count in Counter(left_out.values()).items())


def _combine(records: Sequence[RequestRecord], turns: list[Audit], left_out: dict[str, str]) -> Audit:
    index = next((index for index, turn in enumerate(turns) if not turn.clean), -1)
    chosen = turns[index]
    scored = [turn for turn in turns if turn.kl is not None]
    all_gaps = [gap for turn in turns for gap in turn.logprob_gaps]
    flips, choices = sum(turn.expert_flips for turn in turns), sum(turn.expert_choices for turn in turns)
    where = "In every turn" if chosen.clean else f"In turn {records[index].turn}"
    if chosen.clean and left_out:
        where = f"In {len(turns)} of {len(turns) + len(left_out)} recorded turns"
        if chosen.weight_version and not chosen.left_out:  # or else the turn's verdict names the version
            where += f", sampled by version {chosen.weight_version!r}"
    notes = [f"Turns left out: {_count(left_out)}."] if left_out else []
    return replace(
        chosen,
        verdict=f"{where}, {chosen.verdict[0].lower()}{chosen.verdict[1:]}",
        logprob_gaps=all_gaps,
        logprob_positions=[position for turn in turns for position in turn.logprob_positions],
        max_logprob_gap=float(np.abs(all_gaps).max()) if scored else None,
        kl=sum((turn.kl or 0) * len(turn.logprob_gaps) for turn in scored) / len(all_gaps) if scored else None,
        kl_estimator="+".join(sorted({turn.kl_estimator or "" for turn in scored})) or None,
        expert_flips=flips,
        expert_choices=choices,
        expert_flip_share=flips / choices if choices else None,
        notes=[*notes, *dict.fromkeys(note for turn in turns for note in turn.notes)],
        turns=turns,
        turns_left_out=left_out,
    )
