"""The capture op's kernel for GPUs. This module needs Triton, which both engines install."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024
# Each program copies every _PROGRAMS-th row. A small grid keeps the launch cheap in a pass that captures nothing.
_PROGRAMS = 64


@triton.jit(do_not_specialize=["height", "site"])  # type: ignore[untyped-decorator]
def _copy_rows(  # type: ignore[no-untyped-def]
    value, value_stride, residual, residual_stride, height, width, site, bounds, sources, buffer, marks,
    ADD: tl.constexpr, BLOCK: tl.constexpr, PROGRAMS: tl.constexpr,
):  # fmt: skip
    row, end = tl.load(bounds + site) + tl.program_id(0), tl.load(bounds + site + 1)
    if (tl.program_id(0) == 0) & (row < end):
        tl.store(marks + 2 * site, tl.load(marks + 2 * site) + 1)
        tl.store(marks + 2 * site + 1, height)
    while row < end:
        source = tl.minimum(tl.load(sources + row), height - 1)
        column = 0
        while column < width:
            columns = column + tl.arange(0, BLOCK)
            inside = columns < width
            values = tl.load(value + source * value_stride + columns, mask=inside).to(tl.float32)
            if ADD:
                values += tl.load(residual + source * residual_stride + columns, mask=inside).to(tl.float32)
            tl.store(buffer + row * width + columns, values.to(buffer.dtype.element_ty), mask=inside)
            column += BLOCK
        row += PROGRAMS


def copy_rows(
    value: Tensor, residual: Tensor | None, site: int, bounds: Tensor, sources: Tensor, buffer: Tensor, marks: Tensor
) -> None:
    """Does what `rows.copy_rows` does, without reading any tensor on the host, so that a CUDA graph can replay it."""
    value, other = (each if each.stride(1) == 1 else each.contiguous() for each in (value, _or(residual, value)))
    _copy_rows[(_PROGRAMS,)](
        *(value, value.stride(0), other, other.stride(0), *value.shape, site, bounds, sources, buffer, marks),
        ADD=residual is not None,
        BLOCK=_BLOCK,
        PROGRAMS=_PROGRAMS,
    )


def _or(first: Tensor | None, second: Tensor) -> Tensor:
    return second if first is None else first
