"""`softmax`, `log_softmax` and `logsumexp`."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from thunder_lossfuse._core.tasks import Softmax
from thunder_lossfuse._core.tensors import compute_dtype, row_shape
from thunder_lossfuse._kernels import SAVED_STATS
from thunder_lossfuse._kernels.calls import Outputs
from thunder_lossfuse._kernels.layout import Grid, Passes
from thunder_lossfuse._kernels.strided import Launch, launcher, new, new_like, read, written
from thunder_lossfuse._kernels.tiles import (
    FIRST,
    INF,
    ONLY,
    SECOND,
    Span,
    advance,
    load,
    load_logits,
    load_row_values,
    log_softmax,
    merge_lanes,
    normalizer,
    own_rows,
    per_lane,
    shift_of,
    softmax_times,
    spread,
    store,
    store_sum,
    sweep,
    through_scaling,
)

_KEPT = tl.constexpr(SAVED_STATS[Softmax])  # the max and the sum


class _Job(NamedTuple):
    logits: Any  # the softmax itself in a backward pass without `stats`
    stats: Any
    result: Any = None
    upstream: Any = None
    addend: Any = None
    gradient: Any = None
    form: Any = None


@triton.jit
def _read(state: tl.tuple, span: Span, job: _Job) -> tl.tuple:
    largest, total, _ = advance(state[0], state[1], load_logits(span, job.logits))
    return largest, total


@triton.jit
def _write(state: tl.tuple, span: Span, job: _Job, largest: tl.tensor, total: tl.tensor) -> tl.tuple:
    logits = load_logits(span, job.logits)
    if job.form == "softmax":
        store(span, job.result, softmax_times(1.0, logits, largest, total))
    else:
        store(span, job.result, log_softmax(logits, largest, total))
    return state


@triton.jit
def softmax_forward(grid: Grid, job: _Job) -> None:
    row, exists = own_rows(grid)
    visit: tl.constexpr = ONLY if job.form == "logsumexp" else FIRST
    largest, total = sweep(_read, (per_lane(grid, -INF), per_lane(grid, 0)), grid, job, job.logits, exists, visit, ())
    largest, total = merge_lanes(largest, total)
    if job.form == "logsumexp":
        tl.store(job.result + row, shift_of(largest) + tl.log(total), exists)
    else:
        total = normalizer(largest, total)
        sweep(_write, (), grid, job, job.result, exists, SECOND, (largest, total))
    if job.stats is not None:
        tl.store(job.stats + row * _KEPT, largest, exists)
        tl.store(job.stats + row * _KEPT + 1, total, exists)


@triton.jit
def _probabilities(span: Span, job: _Job, largest: tl.tensor, total: tl.tensor) -> tl.tuple:
    if job.stats is None:
        probabilities = load(span, job.logits)
        logits = probabilities  # only a cap would look at them
    else:
        logits = load_logits(span, job.logits)
        probabilities = softmax_times(1.0, logits, largest, total)
    return probabilities, logits


@triton.jit
def _read_upstream(summed: tl.tensor, span: Span, job: _Job, largest: tl.tensor, total: tl.tensor) -> tl.tensor:
    terms = load(span, job.upstream)
    if job.form == "softmax":
        terms *= _probabilities(span, job, largest, total)[0]
    return summed + tl.sum(terms, 2)


@triton.jit
def _write_gradient(
    state: tl.tuple, span: Span, job: _Job, largest: tl.tensor, total: tl.tensor, summed: tl.tensor
) -> tl.tuple:
    probabilities, logits = _probabilities(span, job, largest, total)
    if job.form == "softmax":
        gradient = probabilities * (load(span, job.upstream) - spread(summed))
    elif job.form == "log_softmax":
        gradient = load(span, job.upstream) - probabilities * spread(summed)
    else:
        gradient = probabilities * spread(summed)
    store_sum(span, job, through_scaling(job.logits, logits, gradient))
    return state


@triton.jit
def softmax_backward(grid: Grid, job: _Job) -> None:
    row, exists = own_rows(grid)
    largest, total = 0.0, 1.0
    if job.stats is not None:
        largest = load_row_values(grid, job.stats, row * _KEPT, exists)
        total = load_row_values(grid, job.stats + 1, row * _KEPT, exists)
    if job.form == "logsumexp":
        summed = load_row_values(grid, job.upstream, row, exists)
    else:
        lanes = sweep(_read_upstream, per_lane(grid, 0), grid, job, job.upstream, exists, FIRST, (largest, total))
        summed = tl.sum(lanes, 1)
    visit: tl.constexpr = ONLY if job.form == "logsumexp" else SECOND
    sweep(_write_gradient, (), grid, job, job.gradient, exists, visit, (largest, total, summed))


@launcher
def _forward(task: Softmax) -> Launch:
    logits, dtype = task.logits, compute_dtype(task.dtype)
    rows, reduces = row_shape(logits.shape, task.dims), task.form == "logsumexp"
    stats = None if task.saves_result() else new((*rows, _KEPT.value), dtype)
    result = new(rows, task.dtype) if reduces else written(new(logits.shape, task.dtype))
    job = _Job(read(logits, task.scaling), stats, result, form=task.form)
    return Launch(softmax_forward, job, task.dims[0], dtype, Passes.READ if reduces else Passes.READ_THEN_WRITE)


@launcher
def _backward(task: Softmax, stats: torch.Tensor | None, upstream: torch.Tensor, addend: torch.Tensor | None) -> Launch:
    reduces = task.form == "logsumexp"
    given, gradient = upstream if reduces else read(upstream), written(new_like(task.logits))
    job = _Job(read(task.logits, task.scaling), stats, None, given, read(addend), gradient, task.form)
    passes = Passes.WRITE if reduces else Passes.READ_THEN_WRITE
    return Launch(softmax_backward, job, task.dims[0], compute_dtype(task.dtype), passes)


def forward(task: Softmax) -> Outputs:
    """There are no statistics if the backward pass reads the result."""
    made = _forward(task)
    return Outputs(made["result"], made.get("stats"))


def backward(
    task: Softmax, stats: torch.Tensor | None, upstream: torch.Tensor, addend: torch.Tensor | None = None
) -> torch.Tensor:
    """Without `stats`, the task holds the result in place of the logits."""
    return _backward(task, stats=stats, upstream=upstream, addend=addend)["gradient"]
