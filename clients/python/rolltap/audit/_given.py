"""The logprobs that a trainer computed itself: checks their shapes, and finds each turn's part of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from rolltap._wire.errors import converting, invalid
from rolltap._wire.tensors import Array
from rolltap.audit._noise import coarsest
from rolltap.client import RequestRecord, Sample


@dataclass(frozen=True, eq=False)
class GivenTurn:
    """A turn that has loss in `sample`, at positions [start, end)."""

    number: int
    start: int
    end: int
    sample: Sample
    logprobs: Array
    """The trainer's, for the whole sample."""
    dtype: torch.dtype
    """The one that the trainer seems to compute in."""

    def cut(self, record: RequestRecord) -> RequestRecord:
        """The turn's record, without the tokens that `max_seq_len` cut from the sample."""
        count = self.end - self.start
        if count == len(record.token_ids):
            return record
        return replace(
            record,
            token_ids=record.token_ids[:count],
            logprobs=None if record.logprobs is None else record.logprobs[:count],
            series={site: range(rows.start, min(rows.stop, self.end - 1)) for site, rows in record.series.items()},
            weight_versions=[span for span in record.weight_versions if span.start < count],
        )


def for_request(logprobs: Any, record: RequestRecord) -> Array:
    values = _floats(_tensor("logprobs", logprobs))
    if record.logprobs is None:
        raise invalid("logprobs", "the request has none to compare them with")
    if values.shape != record.logprobs.shape:
        raise invalid("logprobs", f"has shape {[*values.shape]}, for {len(record.logprobs)} output tokens")
    return values


def for_samples(logprobs: Any, samples: Sequence[Sample], single: bool) -> dict[str, GivenTurn]:
    """The turns with loss, by request id. With `single`, the caller gave one sample and its logprobs, not lists."""
    with converting("logprobs"):
        rows = [logprobs] if single else list(logprobs)
    if len(rows) != len(samples):
        raise invalid("logprobs", f"has {len(rows)} entries, but needs an array for each of {len(samples)} samples")
    turns = {}
    for index, (sample, row) in enumerate(zip(samples, rows, strict=True)):
        field = "logprobs" if single else f"logprobs[{index}]"
        tensor = _tensor(field, row)
        _check_length(field, tensor, sample)
        # Trainers on a GPU compute in half precision, and then take float32 logprobs.
        values, dtype = _floats(tensor), coarsest(tensor.dtype, torch.bfloat16 if tensor.is_cuda else torch.float32)
        for number, turn in enumerate(sample.turns):
            if sample.loss_mask[turn.start : turn.end].any():
                end = min(turn.end, len(sample.token_ids))
                turns[turn.request_id] = GivenTurn(number, turn.start, end, sample, values, dtype)
    return turns


def _check_length(field: str, tensor: torch.Tensor, sample: Sample) -> None:
    count = len(sample.token_ids)
    if tensor.shape == (count,):
        return
    if tensor.shape == (count - 1,):
        advice = "if these are the logprobs of token_ids[1:], put a 0 in front"
    elif tensor.shape == (int(sample.loss_mask.sum()),):
        advice = "give a value for the tokens without loss too, such as 0"
    elif tensor.dim() == 1 and len(tensor) > count:
        advice = "remove any padding, and any value for a token after the last"
    else:
        advice = "give one value for each token"
    problem = f"has shape {[*tensor.shape]}, for a sample of {count} tokens"
    raise invalid(field, f"{problem}. Entry r is the logprob of token_ids[r], as in sample.logprobs: {advice}")


def _tensor(field: str, logprobs: Any) -> torch.Tensor:
    with converting(field):
        tensor = logprobs.detach() if isinstance(logprobs, torch.Tensor) else torch.tensor(logprobs)
    return tensor if tensor.is_floating_point() else tensor.float()


def _floats(tensor: torch.Tensor) -> Array:
    return tensor.float().cpu().numpy()
