"""Gets attention scores out of a model that does not return them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_SOFTMAXES = (functional.softmax, torch.softmax, Tensor.softmax)
_SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")


class Scores(NamedTuple):
    values: Tensor  # float32 [heads, queries, keys], with -inf where a key is hidden
    dtype: torch.dtype  # the model's own
    first_key: int  # the column of key 0, counted over the cache and the pass


class Lens(Protocol):
    """Observes an attention module. Enter it while the module runs, and then ask it for the scores."""

    def __enter__(self) -> Any: ...

    def __exit__(self, kind: Any, value: Any, traceback: Any, /) -> None: ...

    def scores(self, row: int, columns: range, past: int, sinks: int) -> Scores | None:
        """Returns the scores for these columns of a batch row, or None if no attention ran.

        The last `sinks` keys are attention sinks, and not positions.
        """


class KernelLens(TorchFunctionMode):
    """Watches for the softmax of eager attention, or the call of the fused kernel. It changes neither."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self._width = width  # the number of columns in the pass
        self._logits: Tensor | None = None
        self._sdpa: dict[str, Any] = {}

    def __enter__(self) -> Self:
        self._logits, self._sdpa = None, {}
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            self._sdpa = dict(zip(_SDPA_ARGUMENTS, args, strict=False), **kwargs)
        elif func in _SOFTMAXES and args and args[0].ndim == 4 and args[0].shape[2] == self._width:
            self._logits = args[0]
        return func(*args, **kwargs)

    def scores(self, row: int, columns: range, past: int, sinks: int) -> Scores | None:
        own = slice(columns.start, columns.stop)
        if self._sdpa:
            values, dtype = self._from_sdpa(row, own), self._sdpa["query"].dtype
        elif self._logits is not None:
            values, dtype = _hidden_to_inf(self._logits[row, :, own]), self._logits.dtype
        else:
            return None
        # A sliding cache has dropped its first keys, and a static one has room after its last.
        return Scores(values, dtype, max(past + self._width - (values.shape[2] - sinks), 0))

    def _from_sdpa(self, row: int, own: slice) -> Tensor:
        query, key, mask = self._sdpa["query"], self._sdpa["key"], self._sdpa.get("attn_mask")
        # For a single token, transformers may put the query heads that share a key head on the axis of positions.
        queries = query[row].reshape(-1, self._width, query.shape[3])
        values = scaled_products(queries[:, own], key[row], self._sdpa.get("scale"))
        if self._sdpa.get("is_causal"):
            return hide_future(values, own.start)
        if mask is None:
            return values
        mask = mask.expand(*query.shape[:3], -1)[row].reshape(len(queries), self._width, -1)[:, own]
        return values.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else values + _hidden_to_inf(mask)


def scaled_products(queries: Tensor, keys: Tensor, scale: float | None) -> Tensor:
    """From [heads, n, size] and [key heads, L, size] to float32 [heads, n, L]."""
    with torch.autocast(queries.device.type, enabled=False):
        products: Tensor = queries.float().unflatten(0, (len(keys), -1)) @ keys.float().mT[:, None]
    return products.flatten(0, 1) * (1 / math.sqrt(queries.shape[2]) if scale is None else scale)


def hide_future(scores: Tensor, first_query: int) -> Tensor:
    future = torch.ones(scores.shape[1:], dtype=torch.bool, device=scores.device).triu(first_query + 1)
    return scores.masked_fill(future, -math.inf)


def sees_later_keys(scores: Tensor, first_query: int, sinks: int) -> Tensor:
    """Whether any query gives weight to a key after its own, as a flag on the device. `first_query` is a key index."""
    later = slice(first_query + 1, scores.shape[2] - sinks)
    return scores.softmax(2)[:, :, later].triu().gt(0).any()


def _hidden_to_inf(values: Tensor) -> Tensor:
    """Returns the scores with -inf for hidden keys, which transformers hides by adding the least finite number."""
    return values.float().masked_fill(values <= torch.finfo(values.dtype).min / 2, -math.inf)
