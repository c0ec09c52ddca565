"""The row op's kernel for GPUs. This module needs Triton, which both engines install."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from rolltap.worker.backends.engine.inside.edits import KINDS, STEP_FIELDS

# Each program takes every _PROGRAMS-th row. A small grid keeps the launch cheap in a pass that wants nothing.
_PROGRAMS = 64
_WARPS = 8
_STEER, _PROJECT = tl.constexpr(KINDS.index("steer")), tl.constexpr(KINDS.index("project"))
_STEP_FIELDS = tl.constexpr(STEP_FIELDS)


@triton.jit  # type: ignore[untyped-decorator]
def _edit_row(row, inside, table, site, position, steers, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """`row` points to each value of one row, and `table` to the `RunEdits.table` of its run."""
    step, end = tl.load(table + site), tl.load(table + site + 1)
    if step < end:
        values = tl.load(row, mask=inside, other=0.0).to(tl.float32)
        while step < end:
            if (tl.load(table + step) <= position) & (position < tl.load(table + step + 1)):
                kind = tl.load(table + step + 2)
                array = tl.load(table + step + 3).to(tl.pointer_type(tl.float32)) + tl.arange(0, BLOCK)
                if kind == _STEER:
                    if steers:
                        scale = tl.load(table + step + 4).to(tl.int32).to(tl.float32, bitcast=True)
                        values += scale * tl.load(array, mask=inside, other=0.0)
                elif kind == _PROJECT:
                    unit = tl.load(array, mask=inside, other=0.0)
                    unit /= tl.max(tl.abs(unit))  # keeps the squares within float32
                    unit /= tl.sqrt(tl.sum(unit * unit))
                    values -= tl.sum(values * unit) * unit
                else:
                    values = tl.zeros([BLOCK], tl.float32)
            step += _STEP_FIELDS
        tl.store(row, values.to(row.dtype.element_ty), mask=inside)


@triton.jit
def _mark(marks, height):  # type: ignore[no-untyped-def]
    if tl.program_id(0) == 0:
        tl.store(marks, tl.load(marks) + 1)
        tl.store(marks + 1, height)


@triton.jit(do_not_specialize=["height", "site", "edits", "copies", "leads"])  # type: ignore[untyped-decorator]
def _visit_rows(  # type: ignore[no-untyped-def]
    value, value_stride, value_step, residual, residual_stride, residual_step, height, width,
    site, edits, copies, leads, edited_rows, row_edits, bounds, sources, buffer, marks,
    PAIR: tl.constexpr, BLOCK: tl.constexpr, PROGRAMS: tl.constexpr,
):  # fmt: skip
    program, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < width
    value_row, residual_row = value + columns * value_step, residual + columns * residual_step

    edited = tl.load(edited_rows + site) * edits
    if edited > 0:
        _mark(marks + 4 * site + 2, height)
        row = program
        while row < tl.minimum(edited, height):
            address, position = tl.load(row_edits + 2 * row), tl.load(row_edits + 2 * row + 1)
            if address != 0:
                table = address.to(tl.pointer_type(tl.int64))
                if PAIR:
                    _edit_row(value_row + row * value_stride, inside, table, site, position, False, BLOCK)
                    _edit_row(residual_row + row * residual_stride, inside, table, site, position, True, BLOCK)
                else:
                    _edit_row(value_row + row * value_stride, inside, table, site, position, leads != 0, BLOCK)
            row += PROGRAMS
        tl.debug_barrier()

    place, end = tl.load(bounds + site), tl.load(bounds + site + 1) * copies
    if place < end:
        _mark(marks + 4 * site, height)
        # Programs cannot wait for each other, so after an edit each copies only the rows that it has edited itself.
        stride = tl.where(edited > 0, 1, PROGRAMS)
        place += tl.where(edited > 0, 0, program)
        while place < end:
            source = tl.minimum(tl.load(sources + place), height - 1)
            if (edited == 0) | (source % PROGRAMS == program):
                values = tl.load(value_row + source * value_stride, mask=inside).to(tl.float32)
                if PAIR:  # noqa: SIM102 (Triton decides this test as it compiles, and the next as it runs)
                    if leads != 0:
                        values += tl.load(residual_row + source * residual_stride, mask=inside).to(tl.float32)
                tl.store(buffer + place * width + columns, values.to(buffer.dtype.element_ty), mask=inside)
            place += stride


def launch(value: Tensor, residual: Tensor | None, visit: Sequence[int], tables: Sequence[Tensor]) -> None:
    """`visit` is the kernel's arguments from `site` to `leads`, and `tables` those from `edited_rows` to `marks`."""
    other = value if residual is None else residual
    _visit_rows[(_PROGRAMS,)](
        *(value, *value.stride(), other, *other.stride(), *value.shape, *map(int, visit), *tables),
        PAIR=residual is not None,
        BLOCK=triton.next_power_of_2(value.shape[1]),
        PROGRAMS=_PROGRAMS,
        num_warps=_WARPS,
    )
