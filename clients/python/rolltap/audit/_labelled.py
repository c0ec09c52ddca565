"""Audits the newest requests that have some labels, such as one step of a run."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from rolltap._wire.errors import error, invalid
from rolltap._wire.labels import Labels
from rolltap.audit._audit import Auditor
from rolltap.audit._combine import combine
from rolltap.audit._model import borrowed
from rolltap.audit._report import Audit
from rolltap.client import TelemetryClient

DEFAULT_LIMIT = 16
_MAX_PASSED_OVER = 100_000


def audit_labelled(
    store: TelemetryClient,
    labels: Labels,
    model: Any,
    *,
    limit: int = DEFAULT_LIMIT,
    temperature: float | None = None,
    sampler_dtype: str | torch.dtype | None = None,
    weight_version: str | None = None,
    wait: float = 10,
) -> Audit:
    """Audits the newest `limit` requests that have all of `labels`, as `audit_session` does a session's turns.

    They are all of the model that sampled the newest one. With `weight_version`, they are the newest that those weights
    sampled or scored.
    """
    with borrowed(model) as model:
        auditor = Auditor(store, model, temperature, sampler_dtype, weight_version, wait)
        found = newest(store, labels, limit, weight_version)
        records = [store.request(request_id) for request_id in reversed(found[:limit])]
        version, left_out = auditor.choose_among(records)
        for record in records:
            if not len(record.token_ids) and not any(record.series.values()):
                left_out.setdefault(record.request_id, "without output or activations")
        reports = [auditor.audit(each, version) for each in records if each.request_id not in left_out]
    report = combine(reports, left_out, f"with the labels {dict(labels)}", "request", lambda each: each.request_id)
    more = (
        [f"These are the newest {limit} requests with the labels. Raise the limit for more."] if found[limit:] else []
    )
    return replace(report, notes=[*more, *report.notes])


def newest(store: TelemetryClient, labels: Labels, limit: int, weight_version: str | None) -> list[str]:
    """Up to `limit` + 1 request ids, so that the caller can tell whether there are more."""
    if not labels:
        raise invalid("labels", "give at least one")
    if not isinstance(limit, int) or limit < 1:
        raise invalid("limit", f"must be an integer of at least 1, not {limit!r}")
    listed = partial(store.requests, labels=labels, weight_version=weight_version, include_scored=True)
    # A teacher scores a step's rollouts after they were sampled, and often under the same labels.
    model = next((each.model for each in listed(limit=_MAX_PASSED_OVER) if not each.scored), None)
    if not (found := [each.request_id for each in listed(model=model, limit=limit + 1)]):
        of_version = "" if weight_version is None else f" of weight version {weight_version!r}"
        raise error("NOT_FOUND", f"no request{of_version} has the labels {dict(labels)}")
    return found
