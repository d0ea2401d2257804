"""On the device: walking along rows with 16-byte accesses wherever they start, and the online softmax of their logits.

A tile has the shape (rows, lanes, group). A running value has one entry a lane, so that threads need not wait for each
other until the row ends. Assigning a tuple to a name turns its constants into run-time values, so `grid`, `job` and
spans are only ever passed on, and `arguments` hold no constants.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from thunder_lossfuse._core.tasks import CrossEntropy, Divergence
from thunder_lossfuse._kernels import layout
from thunder_lossfuse._kernels.layout import Grid, Matrix

_ALIGNED, _SCATTERED = tl.constexpr(layout.ALIGNED), tl.constexpr(layout.SCATTERED)
# Which visit of a row a sweep is, as the cache policy of its accesses.
ONLY, FIRST, SECOND = tl.constexpr(""), tl.constexpr("evict_last"), tl.constexpr("evict_first")
INF = tl.constexpr(math.inf)
# A lane that has seen only masked classes, such as -3e38, weighs them fully. Its terms must not overflow meanwhile.
HEADROOM = tl.constexpr(2.0**32)
_CONFIDENT_EXCESS = tl.constexpr(2.0**-10)  # a larger one keeps 12 bits when 1 is subtracted from the sum
_LOG2_E = tl.constexpr(math.log2(math.e))
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Span(NamedTuple):
    """The part of its rows that a program is at."""

    grid: Grid
    columns: tl.tensor
    mask: tl.tensor
    phase: tl.constexpr  # of the matrices that have whole vectors here
    visit: tl.constexpr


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


@triton.jit
def number(value: float, like: tl.tensor) -> tl.tensor:
    return tl.full((), value, like.dtype)


@triton.jit
def exp(values: tl.tensor) -> tl.tensor:
    return tl.exp(values) if values.dtype == tl.float64 else tl.exp2(values * _LOG2_E)


@triton.jit
def _tanh(values: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # it has no libdevice
        result = (1 - 2 / (tl.exp(2 * values.to(tl.float64)) + 1)).to(values.dtype)
    else:
        result = libdevice.tanh(values)
    return result


@triton.jit
def scaled(logits: tl.tensor, matrix: Matrix) -> tl.tensor:
    if matrix.is_scaled:
        logits = logits * number(matrix.scale, logits)
    if matrix.is_capped:
        logits = _tanh(logits) * number(matrix.cap, logits)
    return logits


@triton.jit
def load_logits(span: Span, matrix: Matrix) -> tl.tensor:
    """Loads and scales a span's logits, with -inf outside it."""
    if matrix.is_scaled or matrix.is_capped:
        logits = tl.where(span.mask, scaled(load(span, matrix), matrix), -INF)
    else:
        logits = load(span, matrix, -INF)
    return logits


@triton.jit
def through_scaling(matrix: Matrix, logits: tl.tensor, gradient: tl.tensor) -> tl.tensor:
    if matrix.is_capped:
        cap = number(matrix.cap, logits)
        gradient = gradient * ((cap - logits) * (1 + logits * (1 / cap)))
    if matrix.is_scaled:
        gradient = gradient * number(matrix.scale, logits)
    return gradient


@triton.jit
def store_sum(span: Span, job: tl.tuple, gradient: tl.tensor) -> None:
    """Adds any `job.addend` before the one rounding."""
    if job.addend is not None:
        gradient += load(span, job.addend)
    store(span, job.gradient, gradient)


@triton.jit
def shift_of(running_max: tl.tensor) -> tl.tensor:
    """Returns what to subtract before `exp`. A lane may have seen only -inf so far."""
    return tl.where(tl.abs(running_max) == INF, 0.0, running_max)


@triton.jit
def rebased(sum_exp: tl.tensor, running_max: tl.tensor, new_max: tl.tensor) -> tl.tensor:
    """Shifts a sum of exponentials to a new max."""
    return sum_exp * exp(running_max - shift_of(new_max))


@triton.jit
def advance(running_max: tl.tensor, sum_exp: tl.tensor, logits: tl.tensor) -> tl.tuple:
    """Returns each lane's max and Σ exp(logit - max) after a tile, and the tile less that max."""
    new_max = tl.maximum(running_max, tl.max(logits, 2))
    shifted = logits - shift_of(new_max)[:, :, None]
    return new_max, rebased(sum_exp, running_max, new_max) + tl.sum(exp(shifted), 2), shifted


@triton.jit
def merge_lanes(running_max: tl.tensor, sum_exp: tl.tensor) -> tl.tuple:
    row_max = tl.max(running_max, 1)
    return row_max, tl.sum(rebased(sum_exp, running_max, row_max[:, None]), 1)


@triton.jit
def is_confident(excess: tl.tensor) -> tl.tensor:
    """Whether one class has so much of a row's probability that sums must keep it apart. Those rows take longer."""
    return tl.abs(excess) < _CONFIDENT_EXCESS


@triton.jit
def sum_below_max(logits: tl.tensor, running_max: tl.tensor) -> tl.tensor:
    """Returns each lane's share of a confident row's excess."""
    return tl.sum(tl.where(logits < spread(running_max), exp(logits - spread(running_max)), 0.0), 2)


@triton.jit
def log1p(excess: tl.tensor) -> tl.tensor:
    """The quotient undoes the rounding of the sum. The interpreter has no libdevice."""
    sum_exp = 1 + excess
    return tl.where(sum_exp == 1, excess, tl.log(sum_exp) * tl.where(sum_exp < 2, excess / (sum_exp - 1), 1.0))


@triton.jit
def normalizer(running_max: tl.tensor, sum_exp: tl.tensor) -> tl.tensor:
    """Returns the sum that a softmax divides by. As in eager, a row with an infinite max is NaN throughout."""
    return tl.where(tl.abs(running_max) == INF, float("nan"), sum_exp)


@triton.jit
def spread(per_row: tl.tensor) -> tl.tensor:
    return per_row[:, None, None]


@triton.jit
def softmax_times(factor: tl.tensor, logits: tl.tensor, running_max: tl.tensor, sum_exp: tl.tensor) -> tl.tensor:
    return exp(logits - spread(running_max)) * spread(factor / sum_exp)


@triton.jit
def log_softmax(logits: tl.tensor, running_max: tl.tensor, sum_exp: tl.tensor) -> tl.tensor:
    return (logits - spread(running_max)) - spread(tl.log(sum_exp))


@triton.jit
def load_row_values(grid: Grid, pointer: tl.tensor, row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return tl.load(pointer + row, rows, 1.0).to(grid.dtype)


@triton.jit
def valid_rows(job: tl.tuple, row: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return exists if job.valid is None else tl.load(job.valid + row, exists, 0) != 0


def divisors(task: CrossEntropy | Divergence) -> tuple[torch.Tensor | None, float | None]:
    """Returns a job's `divisor` and `host_divisor`. Kernels divide each row's loss, and torch adds the rows up."""
    if isinstance(task.divisor, torch.Tensor) or task.divisor is None:
        return task.divisor, None
    return None, float(task.divisor)


@triton.jit
def divided(job: tl.tuple, values: tl.tensor) -> tl.tensor:
    if job.divisor is not None:
        values /= tl.load(job.divisor)
    if job.host_divisor is not None:
        values /= number(job.host_divisor, values)
    return values


def reduced(task: CrossEntropy | Divergence, losses: torch.Tensor) -> torch.Tensor:
    if not task.sums:
        return losses
    sum_exp = losses.sum()
    if task.divisor is not None and not losses.numel():
        sum_exp = sum_exp / task.divisor
    return sum_exp if sum_exp.dtype is task.dtype else sum_exp.to(task.dtype)
