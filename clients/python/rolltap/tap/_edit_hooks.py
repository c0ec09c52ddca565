"""Applies edits to chosen rows of a transformers forward pass."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rolltap._wire import edits as edit_checks
from rolltap._wire.errors import unsupported
from rolltap._wire.hooks import Site, site_text
from rolltap.tap._device_arrays import DeviceArrays
from rolltap.tap._edits import Change, RowEdit, changed, row_edits
from rolltap.tap._intercept import Place, intercept
from rolltap.tap._points import token_rows
from rolltap.tap._row_hooks import RowHooks
from rolltap.v1.generation_pb2 import Edit


class _Step(NamedTuple):
    """Requests that have the same step share its arithmetic."""

    order: int  # among its request's edits
    site: Site
    change: Change


class PassEdits:
    """The edits of one pass. Its rows are numbered over the whole batch, as `input_ids.flatten()` is."""

    def __init__(self, hooks: RowHooks, arrays: DeviceArrays) -> None:
        self._hooks = hooks
        self._arrays = arrays
        self._rows: dict[_Step, list[int]] = defaultdict(list)

    def __bool__(self) -> bool:
        return bool(self._rows)

    def add(self, edits: Sequence[RowEdit], rows: Sequence[int], first: int) -> None:
        """Adds one request, whose positions from `first` on are in `rows`."""
        for order, edit in enumerate(edits):
            if own := rows[max(edit.window.start - first, 0) : max(edit.window.stop - first, 0)]:
                self._rows[_Step(order, edit.site, edit.change)] += own

    def run(self, forward: Callable[..., Any], /, **inputs: Any) -> Any:
        """Returns `forward(**inputs)`. Hooks that `forward` adds, such as a capture's, see the edited rows."""
        with self.attached(inputs["input_ids"].shape):
            return forward(**inputs)

    @contextmanager
    def attached(self, shape: Sequence[int]) -> Iterator[None]:
        """Raises if the pass in the block has left an edit out. `shape` is that pass's [batch, width]."""
        steps: dict[Place, list[_Step]] = defaultdict(list)
        for step in sorted(self._rows, key=lambda step: step.order):
            steps[Place.of(self._hooks.edit_point(step.site))].append(step)
        waiting = set(steps)

        def edit(place: Place, value: Tensor) -> Tensor:
            if place not in waiting or (rows := token_rows(value, *shape)) is None:
                raise _not_applied(steps[place][0].site)
            waiting.remove(place)
            return self._edited(rows, steps[place]).view(_whole_shape(value, *shape))

        with ExitStack() as stack:
            for place in steps:
                stack.enter_context(intercept(place, partial(edit, place)))
            yield
        if waiting:
            raise _not_applied(steps[waiting.pop()][0].site)

    def _edited(self, original: Tensor, steps: Sequence[_Step]) -> Tensor:
        """It edits a copy, because the model may also hold the original, as a norm's caller does."""
        rows = original.clone(memory_format=torch.contiguous_format).view(len(original), -1)
        for step in steps:
            point = self._hooks.edit_point(step.site)
            index = torch.tensor(self._rows[step]).to(rows.device, non_blocking=True)
            own = rows[index, point.part]
            if point.factor == 1:
                rows[index, point.part] = changed(own, step.change, self._arrays)
            else:
                new = changed(own.float() * point.factor, step.change, self._arrays) / point.factor
                rows[index, point.part] = new.to(rows.dtype)
        return rows


@contextmanager
def edited(hooks: RowHooks, edits: Sequence[Edit], prompt_length: int, shape: Sequence[int]) -> Iterator[None]:
    """Edits the block's one forward pass, over `input_ids` of this shape that start at position 0 without padding."""
    edit_checks.check(edits)
    resolved = row_edits(edits, hooks.edit_hooks, prompt_length)
    hooks.check_widths(resolved, ())
    batch, width = shape
    own = PassEdits(hooks, DeviceArrays())
    for row in range(batch):
        own.add(resolved, range(row * width, (row + 1) * width), 0)
    with own.attached(shape):
        yield


def _whole_shape(value: Tensor, batch: int, width: int) -> Sequence[int]:
    """The tensor's shape, with a batch axis of 1 widened to the batch."""
    return value.shape if len(value) == batch * width else (batch, *value.shape[1:])


def _not_applied(site: Site) -> Exception:
    return unsupported("edits", f"{site_text(site)} did not give one row for each token, once, in this pass")
