"""Corrects two faults in how SGLang loads weights."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sglang.srt.distributed.communication_op import control_request_all_gather_object
from torch import Tensor

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"

_Weights = Iterable[tuple[str, Tensor]]


def load_tied_head(load: Callable[..., None], model: Any, weights: _Weights, *arguments: Any, **options: Any) -> None:
    """Some of SGLang's models, such as Qwen3-MoE, ignore `tie_word_embeddings` and would leave their head unset."""
    tied = getattr(getattr(model, "config", None), "tie_word_embeddings", False)
    if tied and {_HEAD, _EMBEDDING} <= dict(model.named_parameters()).keys():
        weights = _with_head(weights)
    load(model, weights, *arguments, **options)


def _with_head(weights: _Weights) -> Iterator[tuple[str, Tensor]]:
    """A checkpoint's own head still wins, as in transformers."""
    has_head = False
    for name, tensor in weights:
        yield name, tensor
        has_head |= name == _HEAD
        if name == _EMBEDDING and not has_head:
            yield _HEAD, tensor


def update_every_rank(update: Callable[..., Any], *arguments: Any) -> Any:
    """Only the first rank's reply is sent, so it must tell of a failure on any rank."""
    replies = control_request_all_gather_object(update(*arguments))
    return next((reply for reply in replies if not reply.success), replies[0])
