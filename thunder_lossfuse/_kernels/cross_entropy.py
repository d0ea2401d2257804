"""Cross-entropy against a label, a dense target, or both."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from thunder_lossfuse._core.tasks import CrossEntropy, can_prepare
from thunder_lossfuse._core.tensors import compute_dtype, row_shape
from thunder_lossfuse._kernels import SAVED_STATS, preparation
from thunder_lossfuse._kernels.calls import Outputs
from thunder_lossfuse._kernels.layout import Grid, Passes
from thunder_lossfuse._kernels.preparation import write_unless_prepared
from thunder_lossfuse._kernels.strided import Launch, launcher, new, new_like, read, written
from thunder_lossfuse._kernels.tiles import (
    FIRST,
    INF,
    ONLY,
    SECOND,
    Span,
    advance,
    divided,
    divisors,
    exp,
    is_confident,
    load,
    load_column,
    load_logits,
    load_row_values,
    log1p,
    merge_lanes,
    normalizer,
    number,
    own_rows,
    per_lane,
    reduced,
    scaled,
    shift_of,
    softmax_times,
    spread,
    store_sum,
    sum_below_max,
    sweep,
    through_scaling,
    valid_rows,
)

# The max, the excess of the sum over 1, the target's mass, and the grad_output for which a gradient was prepared.
_KEPT = tl.constexpr(SAVED_STATS[CrossEntropy])


class _Job(NamedTuple):
    logits: tl.tuple
    soft: tl.tuple
    class_weights: tl.tuple
    label: tl.tensor
    label_weight: tl.tensor
    valid: tl.tensor
    kept: tl.tensor
    share: tl.tensor
    divisor: tl.tensor
    host_divisor: tl.tensor
    stats: tl.tensor = None
    gradient: tl.tuple = None
    expected_grad: tl.tensor = None
    losses: tl.tensor = None
    grad_output: tl.tensor = None
    addend: tl.tuple = None
    sums: tl.constexpr = None


@triton.jit
def _dense_target(span: Span, job: _Job, like: tl.tensor) -> tl.tensor:
    target = tl.zeros_like(like)
    if job.soft is not None:
        target = load(span, job.soft) * number(job.kept, like)
    if job.share is not None:
        target += number(job.share, like)
    if job.class_weights is not None:
        target *= load(span, job.class_weights)
    return target


@triton.jit
def _label(grid: Grid, job: _Job, row: tl.tensor, exists: tl.tensor, valid: tl.tensor) -> tl.tuple:
    """Loads each row's label, the target's probability there, and the logit there if the row is valid."""
    index, on_label, logit = 0, 0.0, 0.0
    if job.label is not None:
        given = tl.load(job.label + row, exists, 0)
        in_range = (given >= 0) & (given < grid.classes)
        index = tl.where(in_range, given, 0).to(grid.classes.dtype)
        on_label = tl.where(in_range, tl.full((), job.kept, grid.dtype), float("nan"))
        if job.label_weight is not None:
            on_label *= load_row_values(grid, job.label_weight, row, exists)
        logit = load_column(grid, job.logits, index, valid)
    return index, on_label, logit


@triton.jit
def _read(state: tl.tuple, span: Span, job: _Job) -> tl.tuple:
    row_max, sum_exp, mass, weighted = state  # weighted is Σ target·(logit - max)
    logits = load_logits(span, job.logits)
    new_max, sum_exp, shifted = advance(row_max, sum_exp, logits)
    if job.soft is not None or job.share is not None:
        target = tl.where(span.mask, _dense_target(span, job, logits), 0.0)
        weighted += mass * (shift_of(row_max) - shift_of(new_max))
        weighted += tl.sum(target * tl.where(span.mask, shifted, 0.0), 2)
        mass += tl.sum(target, 2)
    return new_max, sum_exp, mass, weighted


@triton.jit
def _read_below_max(below: tl.tensor, span: Span, job: _Job, row_max: tl.tensor) -> tl.tensor:
    return below + sum_below_max(load_logits(span, job.logits), row_max)


@triton.jit
def _write_valid(
    state: tl.tuple, span: Span, job: _Job, scale: tl.tensor, stats: tl.tuple, label: tl.tuple
) -> tl.tuple:
    row_max, excess, mass = stats
    logits = load_logits(span, job.logits)
    gradient = softmax_times(scale * mass, logits, row_max, 1 + excess)
    if job.label is not None:
        gradient = tl.where(span.columns == spread(label[0]), spread(label[1]), gradient)
    if job.soft is not None or job.share is not None:
        gradient -= _dense_target(span, job, logits) * spread(scale)
    store_sum(span, job, through_scaling(job.logits, logits, gradient))
    return state


@triton.jit
def _gradient_at_label(job: _Job, scale: tl.tensor, stats: tl.tuple, label: tl.tuple) -> tl.tensor:
    """A confident label's p - 1 would cancel, so it comes from the probability of the other classes."""
    row_max, excess, mass = stats
    logit, share = scaled(label[2], job.logits), scale * mass / (1 + excess)
    plain = exp(logit - row_max) * share - scale * label[1]
    return tl.where((logit == row_max) & is_confident(excess), scale * (mass - label[1]) - share * excess, plain)


@triton.jit
def _write_ignored(state: tl.tuple, span: Span, job: _Job) -> tl.tuple:
    store_sum(span, job, tl.zeros(span.mask.shape, span.grid.dtype))
    return state


@triton.jit
def _write_gradient(
    grid: Grid,
    job: _Job,
    rows: tl.tensor,
    valid: tl.tensor,
    grad_output: tl.tensor,
    stats: tl.tuple,
    label: tl.tuple,
    visit: tl.constexpr,
) -> None:
    """Both passes call this, so a prepared gradient has the bits of a fresh one."""
    scale = divided(job, grad_output)
    at_label = (label[0], 0.0 if job.label is None else _gradient_at_label(job, scale, stats, label))
    sweep(_write_valid, (), grid, job, job.gradient, rows & valid, visit, (scale, stats, at_label))
    if job.valid is not None:
        sweep(_write_ignored, (), grid, job, job.gradient, rows & ~valid, visit, ())


@triton.jit
def cross_entropy_forward(grid: Grid, job: _Job) -> None:
    row, exists = own_rows(grid)
    valid = valid_rows(job, row, exists)
    expected_grad = 0.0 if job.expected_grad is None else tl.load(job.expected_grad + 1).to(grid.dtype)
    label = _label(grid, job, row, exists, valid)  # early, to arrive while the row is read
    zeros = per_lane(grid, 0)
    visit: tl.constexpr = ONLY if job.gradient is None else FIRST
    state = sweep(_read, (per_lane(grid, -INF), zeros, zeros, zeros), grid, job, job.logits, valid, visit, ())
    lane_max, lane_sum_exp, lane_mass, lane_weighted = state
    row_max, sum_exp = merge_lanes(lane_max, lane_sum_exp)
    excess = tl.where(valid, normalizer(row_max, sum_exp) - 1, 0.0)
    below = sweep(_read_below_max, zeros, grid, job, job.logits, valid & is_confident(excess), visit, (row_max,))
    excess = tl.where(is_confident(excess), tl.sum(below, 1), excess)

    mass = tl.zeros_like(excess)
    losses = tl.zeros_like(excess)
    if job.soft is not None or job.share is not None:
        mass = tl.sum(lane_mass, 1)
        weighted = tl.sum(lane_weighted + lane_mass * (shift_of(lane_max) - shift_of(row_max)[:, None]), 1)
        losses = mass * log1p(excess) - weighted
    if job.label is not None:
        losses += label[1] * (log1p(excess) - (scaled(label[2], job.logits) - row_max))
        mass += label[1]
    tl.store(job.losses + row, divided(job, tl.where(valid, losses, 0.0)), exists)

    stats = job.stats + row * _KEPT
    tl.store(stats, row_max, exists)
    tl.store(stats + 1, excess, exists)
    tl.store(stats + 2, tl.where(valid, mass, 0.0), exists)
    grad_output = tl.zeros_like(excess) + expected_grad
    tl.store(stats + 3, grad_output, exists)
    if job.expected_grad is not None:
        rows = exists & (grad_output == grad_output)  # none if no grad_output is expected
        _write_gradient(grid, job, rows, valid, grad_output, (row_max, excess, mass), label, SECOND)
    if job.grad_output is not None:
        grad_output = load_row_values(grid, job.grad_output, row * 0 if job.sums else row, exists)
        tl.debug_barrier()  # the gradient replaces logits that another warp may still read
        _write_gradient(grid, job, exists, valid, grad_output, (row_max, excess, mass), label, SECOND)


@triton.jit
def _write_from_statistics(grid: Grid, job: _Job) -> None:
    row, exists = own_rows(grid)
    grad_output = load_row_values(grid, job.grad_output, row * 0 if job.sums else row, exists)
    row_max = load_row_values(grid, job.stats, row * _KEPT, exists)
    excess = load_row_values(grid, job.stats + 1, row * _KEPT, exists)
    mass = load_row_values(grid, job.stats + 2, row * _KEPT, exists)
    valid = valid_rows(job, row, exists)
    label = _label(grid, job, row, exists, valid)
    _write_gradient(grid, job, exists, valid, grad_output, (row_max, excess, mass), label, ONLY)


@triton.jit
def cross_entropy_backward(grid: Grid, job: _Job) -> None:
    write_unless_prepared(_write_from_statistics, grid, job, job.stats + 3)


def _job(task: CrossEntropy, **rest: object) -> _Job:
    shape, weights = task.logits.shape, task.class_weights
    if weights is not None:
        weights = weights.as_strided(shape, [weights.stride(0) * (dim in task.dims) for dim in range(len(shape))])
    matrices = read(task.logits, task.scaling), read(task.soft), read(weights)
    vectors = task.label, task.label_weight, task.valid
    return _Job(*matrices, *vectors, task.kept, task.share, *divisors(task), sums=task.sums, **rest)


@launcher
def _forward(task: CrossEntropy, gradient: torch.Tensor | None, **rest: object) -> Launch:
    rows, dtype = row_shape(task.logits.shape, task.dims), compute_dtype(task.dtype)
    stats, losses = new((*rows, _KEPT.value), dtype), new(rows, dtype if task.sums else task.dtype)
    job = _job(task, stats=stats, gradient=written(gradient), losses=losses, **rest)
    # The tile decides the order of the sums, so it must not depend on whether this call prepares.
    passes = Passes.READ_THEN_WRITE if can_prepare(task) or gradient is not None else Passes.READ
    return Launch(cross_entropy_forward, job, task.dims[0], dtype, passes)


@launcher
def _backward(task: CrossEntropy, gradient: torch.Tensor | None, addend: torch.Tensor | None, **rest: object) -> Launch:
    output = written(new_like(task.logits) if gradient is None else gradient)
    job = _job(task, gradient=output, addend=read(addend), **rest)
    passes = Passes.WRITE if job.expected_grad is None else Passes.SELDOM_WRITE
    return Launch(cross_entropy_backward, job, task.dims[0], compute_dtype(task.dtype), passes)


def forward(task: CrossEntropy, prepare: bool = False) -> Outputs:
    gradient, expected = preparation.reserve(task.logits, task.dims[0]) if prepare else (None, None)
    made = _forward(task, gradient=None if expected is None else gradient, expected_grad=expected)
    return Outputs(reduced(task, made["losses"]), made["stats"], gradient)


def backward(
    task: CrossEntropy, stats: Tensor, grad_output: Tensor, addend: Tensor | None = None, prepared: Tensor | None = None
) -> Tensor:
    """Returns the logits' gradient. It takes a `prepared` gradient or an `addend`, never both."""
    gradient, expected = preparation.claim(prepared, task.dims[0])
    made = _backward(
        task, gradient=gradient, addend=addend, expected_grad=expected, stats=stats, grad_output=grad_output
    )
    return made["gradient"]


def forward_tile(task: CrossEntropy, grad_output: Tensor | None, out: Tensor) -> tuple[Tensor, Tensor]:
    made = _forward(task, gradient=None if grad_output is None else out, grad_output=grad_output)
    return made["losses"], made["stats"]


def backward_tile(task: CrossEntropy, stats: Tensor, grad_output: Tensor, out: Tensor) -> None:
    _backward(task, gradient=out, addend=None, stats=stats, grad_output=grad_output)
