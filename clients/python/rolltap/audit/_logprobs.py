"""The model's logprobs for a recorded output, and how they differ from the sampler's."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rolltap._wire.tensors import Array
from rolltap.audit._noise import LOGPROBS, Errors, difference
from rolltap.client import RequestRecord

# The mass outside the top k is a difference of float32 numbers, and means nothing below this.
_LEAST_TAIL = 1e-6
# A temperature is fitted on this many tokens, within this factor of 1.
_FIT_ROWS, _FIT_RANGE = 64, 32.0


class Logprobs:
    """Takes blocks of logits, and keeps a few numbers for each output token.

    `compared` has the indices of the output tokens to judge. All results but `all_gaps` are for those tokens alone.
    """

    def __init__(self, record: RequestRecord, temperature: float, compared: Array) -> None:
        assert record.logprobs is not None
        self.temperature = temperature
        self.compared = compared
        self.positions = len(record.prompt_token_ids) + compared
        self.theirs = record.logprobs[compared]
        self._record = record
        self._all_theirs = record.logprobs
        self._all_ours = np.empty_like(record.logprobs)
        self._top_kl: Array | None = None
        # The size of each row's largest logit, since rounding errors grow with it.
        self._sizes = np.empty_like(record.logprobs)
        self._first_logits = torch.empty(0)

    @property
    def ours(self) -> Array:
        return self._all_ours[self.compared]

    @property
    def top_kl(self) -> Array | None:
        return None if self._top_kl is None else self._top_kl[self.compared]

    @property
    def all_gaps(self) -> Array:
        return gaps(self._all_ours, self._all_theirs)

    def add(self, first: int, logits: Tensor, top: tuple[Tensor, Tensor] | None) -> None:
        """`logits` are for the output tokens from `first` on, and `top` is the sampler's candidates for them."""
        rows = slice(first, first + len(logits))
        logits = logits.to(torch.float32, copy=True)
        self._sizes[rows] = logits.nan_to_num(0, 0, 0).abs_().amax(1).cpu().numpy()
        _penalize(logits, self._record.sampling, self._record.prompt_token_ids, self._record.token_ids, first)
        fitted = self.compared[:_FIT_ROWS]
        if len(fitted := fitted[(rows.start <= fitted) & (fitted < rows.stop)]):
            self._first_logits = torch.cat([self._first_logits.to(logits), logits[(fitted - first).tolist()]])
        logprobs = _log_softmax(logits, self.temperature)
        self._all_ours[rows] = _pick(logprobs, self._record.token_ids[rows])
        if top is not None:
            ids, theirs = top
            if self._top_kl is None:
                self._top_kl = np.zeros(len(self._all_ours))
            ours = logprobs.gather(1, ids.to(logits.device).long().clamp(0, logits.shape[1] - 1)).cpu()
            self._top_kl[rows] = _top_kl(theirs.double(), ours.double().masked_fill(ids < 0, -math.inf)).numpy()

    def errors(self, ours: Array, theirs: Array, first: int = 0, temperature: float | None = None) -> Errors:
        """Returns the errors between two lists of logprobs, for the compared tokens from `first` on."""
        rows = slice(first, first + len(ours))
        sizes = np.maximum(self._sizes[self.compared[rows]] / (temperature or self.temperature), 1)
        values = np.nan_to_num(np.abs(gaps(ours, theirs)) / sizes, nan=math.inf, posinf=math.inf)
        return Errors(LOGPROBS, self.positions[rows], values)

    def at(self, temperature: float) -> Array:
        """The first tokens' logprobs at another temperature."""
        logits = self._first_logits
        return _pick(_log_softmax(logits, temperature), self._record.token_ids[self.compared[: len(logits)]])

    def fit_temperature(self, target: Array) -> float:
        """Fits a temperature by least squares.

        It searches ever finer grids, since the loss may have several local minima.
        """
        best, reach, points = 0.0, math.log(_FIT_RANGE), 29
        while reach > 1e-7:
            grid = np.linspace(best - reach, best + reach, points)
            tried = (self.at(math.exp(each)) for each in grid)
            losses = [np.square(gaps(ours, target[: len(ours)]), dtype=np.float64).sum() for ours in tried]
            best, reach, points = grid[np.argmin(losses)], grid[1] - grid[0], 7
        return math.exp(best)


def under_bans(record: RequestRecord) -> Array:
    """Which output tokens a constraint or `min_tokens` applied to. The record does not say what was banned there."""
    banned = np.zeros(len(record.token_ids), bool)
    for tokens in (*record.constrained, range(record.sampling.get("min_tokens", 0))):
        banned[tokens.start : tokens.stop] = True
    return banned


def gaps(ours: Array, theirs: Array) -> Array:
    return difference(torch.tensor(ours), torch.tensor(theirs)).numpy()


def k3(log_ratios: Array) -> Array:
    """Each token's unbiased estimate of KL(sampler || trainer), from the trainer's logprob less the sampler's."""
    ratios = torch.tensor(log_ratios).double()
    return (ratios.expm1() - ratios).masked_fill(ratios.isinf(), math.inf).numpy()


def _top_kl(theirs: Tensor, ours: Tensor) -> Tensor:
    """KL(sampler || trainer) over the sampler's candidates, with all other tokens as one more outcome."""
    p, q = (
        torch.cat([each, (1 - each.exp().sum(1, keepdim=True)).clamp(min=_LEAST_TAIL).log()], 1)
        for each in (theirs, ours)
    )
    # The last two terms sum to 0. With them no summand is negative, so rounding does not swamp a small KL.
    return ((p.exp() * (p - q)).masked_fill(p.isneginf(), 0) - p.exp() + q.exp()).sum(1).clamp(min=0)


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    return (logits - logits.amax(1, keepdim=True)).div_(temperature).log_softmax(1)


def _pick(logprobs: Tensor, token_ids: Array) -> Array:
    return logprobs.gather(1, torch.tensor(token_ids, device=logprobs.device).long()[:, None])[:, 0].cpu().numpy()


def _penalize(logits: Tensor, sampling: Mapping[str, Any], prompt: Array, output: Array, first: int) -> None:
    """Applies the request's penalties and bias in place, as Sampling defines them.

    It shares no code with the worker, whose work it checks.
    """
    repetition = sampling.get("repetition_penalty", 1)
    frequency, presence = sampling.get("frequency_penalty", 0), sampling.get("presence_penalty", 0)
    if repetition != 1 or frequency or presence:
        in_prompt, counts = (
            torch.tensor(np.bincount(ids, minlength=logits.shape[1]), device=logits.device)
            for ids in (prompt, output[:first])
        )
        for row, token in zip(logits, output[first:], strict=False):
            scaled = torch.where(row > 0, row / repetition, row * repetition)
            row.copy_(scaled.where(in_prompt + counts > 0, row) - (frequency * counts + presence * (counts > 0)))
            counts[token] += 1
    if bias := sampling.get("logit_bias"):
        logits[:, [*bias]] += logits.new_tensor([*bias.values()])
