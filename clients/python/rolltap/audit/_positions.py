"""Makes a model use other position ids, to see whether that explains a difference."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from rolltap.tap._points import argument_names

_TABLES = {"wpe", "position_embeddings"}


class Shift(NamedTuple):
    """Position ids count from 0, but are `offset` higher from `start` on."""

    start: int
    offset: int


def encoders(model: nn.Module) -> dict[nn.Module, int]:
    """The modules that turn position ids into vectors, each with the index of that argument."""
    found: dict[nn.Module, int] = {}
    for path, module in model.named_modules():
        if isinstance(module, nn.Embedding) and path.rpartition(".")[2] in _TABLES:
            found[module] = 0
        elif type(module).__name__.endswith("RotaryEmbedding") and "position_ids" in argument_names(module):
            found[module] = argument_names(module).index("position_ids")
    return found


@contextmanager
def shifted(model: nn.Module, shift: Shift) -> Iterator[None]:
    """Shifts the position ids in the modules that use them.

    That overrides whatever the model did to the ids on the way.
    """
    with ExitStack() as hooks:
        for module, index in encoders(model).items():
            hooks.enter_context(module.register_forward_pre_hook(partial(_replace, shift, index), with_kwargs=True))
        yield


def _replace(shift: Shift, index: int, module: nn.Module, args: Any, options: Any) -> Any:
    name = argument_names(module)[index]
    given = args[index] if index < len(args) else options[name]
    ids = torch.arange(given.shape[-1], device=given.device)
    ids[shift.start :] += shift.offset
    if isinstance(module, nn.Embedding):  # on CUDA, an index outside the table ends the trainer's process
        ids.clamp_(0, module.num_embeddings - 1)
    if index < len(args):
        return (*args[:index], ids.expand_as(given), *args[index + 1 :]), options
    return args, {**options, name: ids.expand_as(given)}
