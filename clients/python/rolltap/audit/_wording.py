"""An audit's sentences."""

from collections.abc import Sequence

import torch

from rolltap._wire.hooks import Site, site_text
from rolltap.audit._logprobs import under_bans
from rolltap.audit._measure import Measurement
from rolltap.audit._noise import LOGPROBS, Errors, Noise
from rolltap.audit._report import Cause, Comparison, LeftOut
from rolltap.client import TelemetryClient

_RANGES_NAMED = 8


def dtype_name(dtype: str | torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def verdict(
    comparisons: Sequence[Comparison], causes: Sequence[Cause], partly: bool, only: str | None, subject: str = "model"
) -> str:
    """Returns the audit's one sentence. `only` is the audited version, if what other versions made was left out."""
    first = next((each for each in comparisons if each.first_position is not None), None)
    if first is None:
        finding = f"The {subject} agrees with the sampler within rounding noise"
        finding += ", in what could be compared" if partly else ""
    elif first.hook == LOGPROBS.hook:
        finding = f"Logprobs first differ at position {first.first_position}"
    else:
        place = site_text(Site(first.hook, first.layer))
        finding = f"Activations first differ in {place} at position {first.first_position}"
    finding += "" if only is None else f", counting only what version {only!r} made"
    return f"{finding}: {'; '.join(cause.text for cause in causes)}." if causes else f"{finding}."


def left_out(plain: Measurement) -> list[LeftOut]:
    found: list[LeftOut] = []
    for version, start, end in sorted(plain.other_rows):  # the series' spans overlap
        if found and found[-1].weight_version == version and start <= found[-1].end:
            start, end = found[-1].start, max(end, found.pop().end)
        found.append(LeftOut("rows", version, start, end))
    first = len(plain.record.prompt_token_ids)
    found += [
        LeftOut("logprobs", span.version, first + span.start, first + span.end)
        for span in plain.record.weight_versions
        if not plain.is_audited(span)
    ]
    return sorted(found, key=lambda each: each.start)


def describe_left_out(parts: Sequence[LeftOut]) -> list[str]:
    ranges: dict[tuple[str, str], list[str]] = {}
    for each in parts:
        ranges.setdefault((each.what, each.weight_version), []).append(f"[{each.start}, {each.end})")
    return [
        f"the {what} at positions {', '.join(own[:_RANGES_NAMED])}{' and more' if own[_RANGES_NAMED:] else ''} "
        f"are from {f'weight version {version!r}' if version else 'an unknown weight version'}"
        for (what, version), own in ranges.items()
    ]


def notes(
    store: TelemetryClient, plain: Measurement, series: Sequence[Errors], noise: Noise, assumed: torch.dtype | None
) -> list[str]:
    """Returns the report's notes. `assumed` is the sampler's dtype, if that is only a guess."""
    record = plain.record
    found = [f"Not compared: {each}." for each in plain.describe_skipped()]
    found += [f"Left out: {each}." for each in describe_left_out(left_out(plain))]
    if record.edits:
        found.append("The request ran with edits, and the audit made the same edits in the model's pass.")
    if count := int(under_bans(record).sum()):
        found.append(f"Left out: the logprobs of {count} tokens that were sampled under a constraint or min_tokens.")
    if not plain.logprobs:
        whose = " of the audited weight version" if record.weight_versions else ""
        found.append(f"The request has no logprobs{whose} to compare.")
    elif plain.logprobs.top_kl is None and _is_filtered(plain):
        found.append("Sampling was greedy or filtered, which biases the k3 estimate of KL. Store top_logprobs.")
    captured = [each.site for each in plain.series if each.site in record.series]
    if not captured:
        found.append('No activations were compared. Capture "resid_post" to find the layer where a difference starts.')
    elif ranges := store.recomputed(record.request_id, *captured[0]):
        count = sum(map(len, ranges))
        found.append(f"The activations of {count} positions were recomputed by a torch worker, not taken in sampling.")
    if any(each.unsure_from is not None for each in series):
        found.append(
            "Experts nearly tie where the sampler's were not stored, so only typical errors count from there on, "
            "and flips may raise those. Store routed_experts."
        )
    if assumed:
        found.append(f"The sampler's dtype is unknown, and is taken to be {dtype_name(assumed)}.")
        half = Noise(torch.bfloat16)
        if any(noise.first_beyond(e) is not None for e in series) and all(half.first_beyond(e) is None for e in series):
            found.append("A sampler in bfloat16 would explain all differences. If it was, give its dtype.")
    return found


def _is_filtered(plain: Measurement) -> bool:
    option = plain.record.sampling.get
    return bool(option("temperature") == 0 or option("top_k", 0) > 0 or option("top_p", 1) < 1 or option("min_p"))
