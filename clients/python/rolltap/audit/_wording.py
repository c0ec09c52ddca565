"""An audit's sentences."""

from collections.abc import Sequence

import torch

from rolltap.audit._measure import Measurement
from rolltap.audit._noise import LOGPROBS, Errors, Noise
from rolltap.audit._report import Cause, Comparison, site_name
from rolltap.client import TelemetryClient


def dtype_name(dtype: str | torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def verdict(comparisons: Sequence[Comparison], causes: Sequence[Cause], partly: bool) -> str:
    first = next((each for each in comparisons if each.first_position is not None), None)
    if first is None:
        finding = "The model agrees with the sampler within rounding noise"
        finding += ", in what could be compared" if partly else ""
    elif first.hook == LOGPROBS.hook:
        finding = f"Logprobs first differ at position {first.first_position}"
    else:
        finding = f"Activations first differ in {site_name(first.hook, first.layer)} at position {first.first_position}"
    return f"{finding}: {'; '.join(cause.text for cause in causes)}." if causes else f"{finding}."


def notes(
    store: TelemetryClient, plain: Measurement, series: Sequence[Errors], noise: Noise, assumed: torch.dtype | None
) -> list[str]:
    """`assumed` is the sampler's dtype, if it is only a guess."""
    record = plain.record
    found = [f"Not compared: {each}." for each in plain.describe_skipped()]
    if not plain.logprobs:
        found.append("The request has no logprobs to compare.")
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
