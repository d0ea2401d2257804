"""`softmax`, `log_softmax` and `logsumexp`."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from thunder_lossfuse._kernels import STATISTICS
from thunder_lossfuse._kernels.launch import launch, read, written
from thunder_lossfuse._kernels.layout import Grid, Passes
from thunder_lossfuse._kernels.logits import (
    INF,
    advance,
    load_logits,
    load_row_values,
    log_softmax,
    merge_lanes,
    normalizer,
    shift_of,
    softmax_times,
    spread,
    store_gradient,
)
from thunder_lossfuse._kernels.tiles import FIRST, ONLY, SECOND, Span, load, own_rows, per_lane, store, sweep
from thunder_lossfuse._tasks import Outputs, Softmax, compute_dtype, row_shape, saves_result

_KEPT = tl.constexpr(STATISTICS[Softmax])  # the max and the sum


class _Job(NamedTuple):
    scores: Any  # the softmax itself in a backward pass without `stats`
    stats: Any
    result: Any = None
    upstream: Any = None
    addend: Any = None
    gradient: Any = None
    form: Any = None


@triton.jit
def _read(state: tl.tuple, span: Span, job: _Job) -> tl.tuple:
    largest, total, _ = advance(state[0], state[1], load_logits(span, job.scores))
    return largest, total


@triton.jit
def _write(state: tl.tuple, span: Span, job: _Job, largest: tl.tensor, total: tl.tensor) -> tl.tuple:
    logits = load_logits(span, job.scores)
    if job.form == "softmax":
        store(span, job.result, softmax_times(1.0, logits, largest, total))
    else:
        store(span, job.result, log_softmax(logits, largest, total))
    return state


@triton.jit
def softmax_forward(grid: Grid, job: _Job) -> None:
    row, exists = own_rows(grid)
    visit: tl.constexpr = ONLY if job.form == "logsumexp" else FIRST
    largest, total = sweep(_read, (per_lane(grid, -INF), per_lane(grid, 0)), grid, job, job.scores, exists, visit, ())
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
        probabilities = load(span, job.scores)
        logits = probabilities  # only a cap would look at them
    else:
        logits = load_logits(span, job.scores)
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
    store_gradient(span, job, job.scores, logits, gradient)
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


def forward(task: Softmax) -> Outputs:
    """There are no statistics if the backward pass reads the result."""
    scores, dtype = task.scores, compute_dtype(task.dtype)
    stats = None
    if not saves_result(task, scores.dtype):
        stats = scores.new_empty((*row_shape(scores.shape, task.dims), _KEPT.value), dtype=dtype)
    reduces = task.form == "logsumexp"
    result = scores.new_empty(row_shape(scores.shape, task.dims) if reduces else scores.shape, dtype=task.dtype)
    job = _Job(read(scores, task.scaling), stats, result if reduces else written(result), form=task.form)
    launch(softmax_forward, job, task.dims[0], dtype, Passes.READ if reduces else Passes.READ_THEN_WRITE)
    return Outputs(result, stats)


def backward(
    task: Softmax, stats: torch.Tensor | None, upstream: torch.Tensor, addend: torch.Tensor | None = None
) -> torch.Tensor:
    """Without `stats`, the task holds the result in place of the scores."""
    gradient, reduces = torch.empty_like(task.scores), task.form == "logsumexp"
    given = upstream.contiguous() if reduces else read(upstream)
    job = _Job(read(task.scores, task.scaling), stats, None, given, read(addend), written(gradient), task.form)
    passes = Passes.WRITE if reduces else Passes.READ_THEN_WRITE
    launch(softmax_backward, job, task.dims[0], compute_dtype(task.dtype), passes)
    return gradient
