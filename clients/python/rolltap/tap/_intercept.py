"""Hooks that replace the tensor at a `Point` during a forward pass."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from rolltap.tap._points import Point, argument_key, output_key

Replace: TypeAlias = Callable[[Tensor], Tensor]


class Place(NamedTuple):
    """Where a tensor passes. Several hooks may name one place, as mlp_raw, mlp_out and the MLP's path usually do."""

    module: nn.Module
    argument: int | None
    width: int | None
    callers: bool

    @classmethod
    def of(cls, point: Point) -> "Place":
        return cls(point.module, point.argument, point.width, point.callers)


def intercept(place: Place, replace: Replace) -> RemovableHandle:
    """The pass goes on with what `replace` returns, and hooks that are added later see that."""
    if place.argument is None:
        return place.module.register_forward_hook(partial(_on_output, place, replace))
    on_input = partial(_on_input, place, replace)
    return place.module.register_forward_pre_hook(on_input, prepend=place.callers, with_kwargs=True)


def _on_input(place: Place, replace: Replace, module: nn.Module, args: Any, options: Any) -> Any:
    key = argument_key(place.argument or 0, module, args, options)
    value = args[key] if isinstance(key, int) else options.get(key)
    if not isinstance(value, Tensor) or (new := replace(value)) is value:
        return None
    if place.callers:  # the layer holds this tensor as its residual stream, so only a change in place reaches that
        value.copy_(new)
        return None
    return (_with(args, key, new), options) if isinstance(key, int) else (args, {**options, key: new})


def _on_output(place: Place, replace: Replace, _module: nn.Module, _args: Any, output: Any) -> Any:
    if isinstance(output, Tensor):
        return replace(output)
    if (key := output_key(output, place.width)) is None:
        return None
    if isinstance(output, dict):
        output[key] = replace(output[key])
        return output
    return _with(output, key, replace(output[key]))


def _with(values: Sequence[Any], index: int, value: Tensor) -> Any:
    """A sequence of the same type, with one member replaced."""
    make: Any = getattr(values, "_make", type(values))
    return make([*values[:index], value, *values[index + 1 :]])
