"""Explains a difference: by what the record says of the sampler, or by an assumption that makes it go away."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rolltap._wire.hooks import site_text
from rolltap._wire.model_settings import differences, forward_settings
from rolltap._wire.tensors import Array
from rolltap.audit._logprobs import Logprobs
from rolltap.audit._measure import Measurement
from rolltap.audit._noise import LOGPROBS, Errors, Noise
from rolltap.audit._positions import Shift, encoders, shifted
from rolltap.audit._report import Cause
from rolltap.client import RequestRecord

# An explanation must cut the mean error by this factor, so that an error just over its limit is not explained by
# chance.
_GAIN = 3
# Fewer logprobs than this fit too many explanations.
_MIN_TOKENS = 3
# Within the noise limits, it takes this many tokens, and a temperature that is off by this share, to name a cause.
_MIN_FAINT_TOKENS, _MIN_FAINT_CHANGE = 16, 0.05
# A trial of position ids runs this far past the first difference.
_TRIAL_TOKENS = 32
_SETTINGS_NAMED = 8
# The config's names for the tokens that stand in for an image, a video or a sound.
_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")


def in_inputs(record: RequestRecord, model: Any) -> Cause | None:
    """Returns a cause if the sampler had inputs, such as an image, that the audit lacks.

    The record names the inputs of its whole batch, so a row without a placeholder token had no image of its own.
    """
    placeholders = [token for name in _PLACEHOLDERS if (token := getattr(model.config, name, None)) is not None]
    if not record.other_inputs or (placeholders and not np.isin(placeholders, record.all_token_ids).any()):
        return None
    return Cause("other_inputs", lacking_inputs(record))


def lacking_inputs(record: RequestRecord) -> str:
    names = ", ".join(record.other_inputs)
    return f"the sampler had inputs beside token ids, such as an image, which the audit lacks ({names})"


def in_settings(record: RequestRecord, model: Any) -> Cause | None:
    found = differences(forward_settings(model.config.to_dict()), record.model_settings)
    if not record.model_settings or not found:
        return None
    named = [f"{name} is {ours} in the model and {theirs} in the sampler" for name, (ours, theirs) in found.items()]
    more = f", and {len(named) - _SETTINGS_NAMED} more" if named[_SETTINGS_NAMED:] else ""
    return Cause("model_settings", f"the configs differ ({', '.join(named[:_SETTINGS_NAMED])}{more})")


def in_logprobs(logprobs: Logprobs, target: Array, whose: str, noise: Noise) -> Cause | None:
    """Looks for the reason why `target`, the logprobs of the party `whose`, differ from the model's.

    Half precision has wide limits, and a wrong temperature may stay inside them. So this looks there too.
    """
    ours, count = logprobs.ours, len(target)
    before = logprobs.errors(ours, target)
    if not _is_worth_explaining(before, noise):
        return None

    def after(shift: int) -> Errors:
        first, other = max(shift, 0), max(-shift, 0)
        return logprobs.errors(ours[first : count - other], target[other : count - first], first)

    if cause := in_shift(before, after, whose, noise):
        return cause
    faint = noise.first_beyond(before) is None
    fitted = logprobs.fit_temperature(target)
    if faint and abs(fitted / logprobs.temperature - 1) < _MIN_FAINT_CHANGE:
        return None
    refit = logprobs.at(fitted)
    head = target[: len(refit)]
    before = logprobs.errors(ours[: len(refit)], head, 0, fitted)
    if _explains(before, logprobs.errors(refit, head, 0, fitted), noise):
        text = f"the {whose}'s logprobs fit temperature {fitted:.3g}, not {logprobs.temperature:.3g}"
        return Cause("temperature", text, fitted)
    return None


def in_shift(before: Errors, after: Callable[[int], Errors], whose: str, noise: Noise) -> Cause | None:
    """`after(1)` gives the errors if each logprob of the party `whose` is taken as the next token's."""
    for shift, name in ((1, "next"), (-1, "previous")):
        if _is_worth_explaining(before, noise) and _explains(before, after(shift), noise):
            text = f"the {whose}'s logprobs are off by one, each being the {name} token's"
            return Cause("logprob_shift", text, shift)
    return None


def in_edits(record: RequestRecord) -> Cause:
    """For logprobs that the trainer computed, and that differ from an edited rollout's."""
    hooks = ", ".join(dict.fromkeys(edit.hook for edit in record.edits))
    return Cause("edits", f"the rollout was sampled with edits of {hooks}, which the trainer's own pass must make too")


def in_trainer(logprobs: Logprobs, given: Array, noise: Noise) -> Cause | None:
    """Returns a cause if the logprobs that the trainer computed are not those of its own model."""
    cause = in_logprobs(logprobs, given, "trainer", noise)
    if not cause and noise.first_beyond(logprobs.errors(given, logprobs.ours)) is not None:
        return Cause("trainer", "the trainer's logprobs are not those of a plain pass of its own model")
    return cause


def in_positions(
    model: Any, record: RequestRecord, first: Errors, noise: Noise, measure: Callable[[RequestRecord], Measurement]
) -> Cause | None:
    """Runs the start of the request again with other position ids. `first` is the first series that differs."""
    position, prompt_length = noise.first_beyond(first), len(record.prompt_token_ids)
    if position is None or not encoders(model) or first.site.hook.startswith(("embed", "token_ids")):
        return None
    short = _cut(record, max(position, prompt_length) + _TRIAL_TOKENS, first)
    consumed = position - (first.site == LOGPROBS)
    starts = dict.fromkeys(start for start in (0, prompt_length, consumed) if start <= consumed)
    for shift in (Shift(0, 0), *(Shift(start, offset) for start in starts for offset in (1, -1))):
        with shifted(model, shift):
            series = measure(short).judged(noise)
        after = next((each for each in series if each.site == first.site), None)
        if after and _explains(first, after, noise) and all(noise.first_beyond(each) is None for each in series):
            if not shift.offset:
                return Cause("position_ids", "the model shifts its position ids, and agrees once they count from 0", 0)
            text = f"the sampler's position ids are shifted by {shift.offset:+d} from position {shift.start} on"
            return Cause("position_ids", text, shift.offset)
    return None


def in_versions(record: RequestRecord, logprobs: Logprobs | None) -> Cause | None:
    if len(record.weight_versions) < 2:
        return None
    spans = []
    for version, start, end in record.weight_versions:
        spans.append(f"{version!r} from output token {start}")
        if logprobs and start < end:
            spans[-1] += f" with mean gap {np.abs(logprobs.all_gaps[start:end]).mean():.2g}"
    return Cause("weight_update", f"the sampler's weights changed in mid-request ({', '.join(spans)})")


def in_weights(weight_version: str | None, series: Sequence[Errors], first: Errors) -> Cause:
    """Blames the weights, which is the remaining explanation when no other fits."""
    version = f" version {weight_version!r}" if weight_version else ""
    earlier = [each for each in series[: series.index(first)] if each.site.hook not in ("token_ids", "router_experts")]
    if earlier:
        text = f"all agrees up to {site_text(earlier[-1].site)}, so look at the weights and code just after that"
    else:
        text = f"nothing before it agrees, as when the weights are not the sampler's{version}"
    return Cause("weights", text)


def _is_worth_explaining(errors: Errors, noise: Noise) -> bool:
    if noise.first_beyond(errors) is not None:
        return len(errors.values) >= _MIN_TOKENS
    return len(errors.values) >= _MIN_FAINT_TOKENS and errors.typical >= noise.limits(LOGPROBS, 1)[1] / 10


def _explains(before: Errors, after: Errors, noise: Noise) -> bool:
    was = before.values[: len(after.values)].mean()
    return noise.first_beyond(after) is None and bool(after.values.mean() * _GAIN < was)


def _cut(record: RequestRecord, end: int, kept: Errors) -> RequestRecord:
    """The record up to position `end`, with one series and the experts."""
    count = end + 1 - len(record.prompt_token_ids)
    return replace(
        record,
        token_ids=record.token_ids[:count],
        logprobs=None if record.logprobs is None else record.logprobs[:count],
        series={
            key: range(window.start, min(window.stop, end))
            for key, window in record.series.items()
            if key == kept.site or key[0] in ("routed_experts", "router_experts")
        },
    )
