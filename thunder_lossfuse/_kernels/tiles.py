"""On the device: walking along rows with 16-byte accesses, wherever the rows start.

A tile has the shape (rows, lanes, group). A running value has one entry a lane, so that threads need not wait for each
other until the row ends. Assigning a tuple to a name turns its constants into run-time values, so `grid`, `job` and
spans are only ever passed on, and `arguments` hold no constants.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from thunder_lossfuse._kernels import layout
from thunder_lossfuse._kernels.layout import Grid, Matrix

_ALIGNED, _SCATTERED = tl.constexpr(layout.ALIGNED), tl.constexpr(layout.SCATTERED)
# Which visit of a row a sweep is, as the cache policy of its accesses.
ONLY, FIRST, SECOND = tl.constexpr(""), tl.constexpr("evict_last"), tl.constexpr("evict_first")


class Span(NamedTuple):
    """The part of its rows that a program is at."""

    grid: Any
    columns: Any
    mask: Any
    phase: Any  # of the matrices that have whole vectors here
    visit: Any


@triton.jit
def _position(grid: Grid) -> tl.tuple:
    program = tl.program_id(0) + grid.offset
    first = (program % grid.programs_per_outer).to(tl.int64) * grid.rows
    return (program // grid.programs_per_outer).to(tl.int64), first + tl.arange(0, grid.rows)


@triton.jit
def own_rows(grid: Grid) -> tl.tuple:
    """Returns the numbers of this program's rows, and which of them exist."""
    outer, inner = _position(grid)
    return outer * grid.inner + inner, inner < grid.inner


@triton.jit
def _row_starts(grid: Grid, matrix: Matrix) -> tl.tensor:
    outer, inner = _position(grid)
    return matrix.pointer + (outer * matrix.outer_stride + inner * matrix.inner_stride)


@triton.jit
def load_column(grid: Grid, matrix: Matrix, column: tl.tensor, rows: tl.tensor) -> tl.tensor:
    addresses = _row_starts(grid, matrix) + column * matrix.class_stride
    return tl.load(addresses, rows & (column < grid.classes), 0.0).to(grid.dtype)


@triton.jit
def load_columns(grid: Grid, matrix: Matrix, columns: tl.tensor, rows: tl.tensor) -> tl.tensor:
    addresses = _row_starts(grid, matrix)[:, None] + columns * matrix.class_stride
    return tl.load(addresses, rows[:, None] & (columns < grid.classes), 0.0).to(grid.dtype)


@triton.jit
def _addresses(span: Span, matrix: Matrix) -> tl.tensor:
    tl.static_assert(matrix.phase is not None, "Triton lost a constant; see `strided.Launch`")
    addresses = _row_starts(span.grid, matrix)[:, None, None] + span.columns * matrix.class_stride
    if matrix.phase == span.phase and span.phase != _SCATTERED:
        element_bytes: tl.constexpr = matrix.pointer.dtype.element_ty.primitive_bitwidth // 8
        addresses = tl.multiple_of(addresses, [1, 1, span.grid.group * element_bytes])
    return addresses


@triton.jit
def load(span: Span, matrix: Matrix, outside: tl.constexpr = 0.0) -> tl.tensor:
    policy: tl.constexpr = ONLY if matrix.is_repeated else span.visit
    return tl.load(_addresses(span, matrix), span.mask, outside, eviction_policy=policy).to(span.grid.dtype)


@triton.jit
def store(span: Span, matrix: Matrix, values: tl.tensor) -> None:
    tl.store(_addresses(span, matrix), values, span.mask, eviction_policy=span.visit)


@triton.jit
def per_lane(grid: Grid, value: tl.constexpr) -> tl.tensor:
    return tl.full((grid.rows, grid.lanes), value, grid.dtype)


@triton.jit
def sweep(
    step: tl.constexpr,
    state: tl.tuple,
    grid: Grid,
    job: tl.tuple,
    lead: Matrix,
    rows: tl.tensor,
    visit: tl.constexpr,
    arguments: tl.tuple,
) -> tl.tuple:
    """Folds `state = step(state, span, job, *arguments)` over the chosen rows, in vectors of the matrix `lead`."""
    if tl.max(rows.to(tl.int32)) > 0:
        phase: tl.constexpr = lead.phase
        chosen = rows[:, None, None]
        lanes = tl.arange(0, grid.lanes)[None, :, None]
        head, body = 0, grid.classes
        if phase == _ALIGNED:
            body = body // grid.group * grid.group  # the same, but visibly a multiple
        elif phase != _SCATTERED:
            element_bytes: tl.constexpr = lead.pointer.dtype.element_ty.primitive_bitwidth // 8
            elements = _row_starts(grid, lead).to(tl.int64) // element_bytes
            head = (-elements & (lead.boundary - 1)).to(tl.int32)[:, None, None]
            body = (body - head) // grid.group * grid.group

        offsets = lanes * grid.group + tl.arange(0, grid.group)[None, None, :]
        if grid.is_one_tile:
            state = step(state, Span(grid, head + offsets, chosen & (offsets < body), phase, ONLY), job, *arguments)
        else:
            width: tl.constexpr = grid.lanes * grid.group
            tiles = tl.cdiv(grid.classes, width)
            done = tiles * 0
            while done < tiles:
                # The second visit goes backwards, to start with what the first left in the cache.
                at = (tiles - 1 - done if visit == SECOND else done) * width + offsets
                state = step(state, Span(grid, head + at, chosen & (at < body), phase, visit), job, *arguments)
                done += 1

        if phase != _ALIGNED and phase != _SCATTERED:  # last, when their neighbours have brought them into the cache
            edges = tl.where(lanes < head, lanes, lanes + body)
            state = step(state, Span(grid, edges, chosen & (edges < grid.classes), _SCATTERED, ONLY), job, *arguments)
    return state
