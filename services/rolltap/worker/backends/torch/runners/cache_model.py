"""Runs a model on its own transformers cache, and finds out at start how that can be done correctly."""

import copy
import inspect
import math
import operator
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from rolltap.worker.backends.torch.model import KERNELS, Through
from rolltap.worker.backends.torch.runners.cache_memory import Footprint
from rolltap.worker.backends.torch.runners.trial import (
    UnsupportedModelError,
    distance,
    tolerance,
    trial_run,
    trial_tokens,
)

# The name of the argument, and of the output, depends on the model and on the version of transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_TRIAL_TOKENS = 16


class CacheModel:
    """Runs a model on its cache. Raises UnsupportedModelError if that differs from a plain forward pass."""

    @torch.inference_mode()
    def __init__(self, model: Any) -> None:
        self._model = model
        self._parameters = inspect.signature(model.forward).parameters
        names = [name for name in _CACHE_NAMES if name in self._parameters]
        if not names:
            raise UnsupportedModelError("no cache for earlier tokens")
        self._cache_name = names[0]
        with trial_run():
            if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
                model.set_attn_implementation("eager")  # sdpa leaves the cap out
            tokens = trial_tokens(model, _TRIAL_TOKENS)
            expected = model(input_ids=tokens, use_cache=False).logits
            noise = self._trial(tokens, expected, stride=1)
            if noise > tolerance(model.dtype):
                raise UnsupportedModelError("outputs that change when it continues from its cache")
            # Whether a cache can take several more tokens in one pass. Some recurrent layers reset their state when
            # given more than one.
            self.takes_chunks = self._takes_chunks(tokens, expected, noise)
            self.footprint = self._measure()

    @torch.inference_mode()
    def forward(
        self, cache: Any, token_ids: list[int], start: int, logits: int, through: Through = operator.call
    ) -> tuple[Tensor, Any]:
        """Continues from `cache`, which it may change. Returns the last `logits` rows of logits, and the new cache."""
        count, device = len(token_ids), self._model.device
        optional = {
            "position_ids": torch.arange(start, start + count, device=device)[None],
            "logits_to_keep": torch.arange(count - logits, count, device=device),
        }
        options = {name: value for name, value in optional.items() if name in self._parameters}
        options[self._cache_name] = cache
        with sdpa_kernel(KERNELS):
            output = through(self._model, input_ids=torch.tensor([token_ids], device=device), use_cache=True, **options)
        cache = next((output[name] for name in _CACHE_NAMES if name in output), None)
        if cache is None:
            raise UnsupportedModelError("no cache for earlier tokens")
        rows: Tensor = output.logits[0]
        return rows if len(rows) == logits else rows[count - logits :].clone(), cache

    def _trial(self, tokens: Tensor, expected: Tensor, stride: int) -> float:
        """Runs two sequences in turns, `stride` tokens a pass, and returns their logits' distance from `expected`.

        Each pass runs on a copy of the sequence's cache, as it would after a hit in the prefix cache.
        """
        caches = [None] * len(tokens)
        rows: list[list[Tensor]] = [[] for _ in tokens]
        for start, end in pairwise([0, *range(2, _TRIAL_TOKENS + 1, stride)]):
            for index, ids in enumerate(tokens[:, start:end].tolist()):
                logits, caches[index] = self.forward(copy.deepcopy(caches[index]), ids, start, len(ids))
                rows[index].append(logits)
        return distance(torch.stack([torch.cat(each) for each in rows]), expected)

    def _takes_chunks(self, tokens: Tensor, expected: Tensor, noise: float) -> bool:
        try:
            return self._trial(tokens, expected, stride=2) <= max(3 * noise, tolerance(self._model.dtype) / 100)
        except Exception:
            return False

    def _measure(self) -> Footprint:
        """Measures the caches of two prefills of different lengths, to find the fixed and per-token bytes.

        Sliding windows save nothing here, because after a prefill a sliding layer still holds every token.
        """
        caches = [self.forward(None, [0] * length, 0, logits=0)[1] for length in (_TRIAL_TOKENS, 2 * _TRIAL_TOKENS)]
        storages = [[tensor.untyped_storage() for tensor in _tensors(cache, set())] for cache in caches]
        short, long = (sum({each.data_ptr(): each.nbytes() for each in held}.values()) for held in storages)
        per_token = math.ceil((long - short) / _TRIAL_TOKENS)
        return Footprint(max(short - per_token * _TRIAL_TOKENS, 0), per_token)


def _tensors(value: object, seen: set[int]) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif id(value) not in seen and not isinstance(value, type):
        seen.add(id(value))
        members = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for member in value if isinstance(value, list | tuple) else members.values():
            yield from _tensors(member, seen)
