"""`softmax`, `log_softmax` and `logsumexp`."""

from typing import NamedTuple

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
    logits: tl.tuple  # the softmax itself in a backward pass without `stats`
    stats: tl.tensor
    result: tl.tensor = None
    grad_output: tl.tensor = None
    addend: tl.tuple = None
    gradient: tl.tuple = None
    form: tl.constexpr = None


@triton.jit
def _read(state: tl.tuple, span: Span, job: _Job) -> tl.tuple:
    row_max, sum_exp, _ = advance(state[0], state[1], load_logits(span, job.logits))
    return row_max, sum_exp


@triton.jit
def _write(state: tl.tuple, span: Span, job: _Job, row_max: tl.tensor, sum_exp: tl.tensor) -> tl.tuple:
    logits = load_logits(span, job.logits)
    if job.form == "softmax":
        store(span, job.result, softmax_times(1.0, logits, row_max, sum_exp))
    else:
        store(span, job.result, log_softmax(logits, row_max, sum_exp))
    return state


@triton.jit
def softmax_forward(grid: Grid, job: _Job) -> None:
    row, exists = own_rows(grid)
    visit: tl.constexpr = ONLY if job.form == "logsumexp" else FIRST
    row_max, sum_exp = sweep(_read, (per_lane(grid, -INF), per_lane(grid, 0)), grid, job, job.logits, exists, visit, ())
    row_max, sum_exp = merge_lanes(row_max, sum_exp)
    if job.form == "logsumexp":
        tl.store(job.result + row, shift_of(row_max) + tl.log(sum_exp), exists)
    else:
        sum_exp = normalizer(row_max, sum_exp)
        sweep(_write, (), grid, job, job.result, exists, SECOND, (row_max, sum_exp))
    if job.stats is not None:
        tl.store(job.stats + row * _KEPT, row_max, exists)
        tl.store(job.stats + row * _KEPT + 1, sum_exp, exists)


@triton.jit
def _probabilities(span: Span, job: _Job, row_max: tl.tensor, sum_exp: tl.tensor) -> tl.tuple:
    if job.stats is None:
        probabilities = load(span, job.logits)
        logits = probabilities  # only a cap would look at them
    else:
        logits = load_logits(span, job.logits)
        probabilities = softmax_times(1.0, logits, row_max, sum_exp)
    return probabilities, logits


@triton.jit
def _read_grad_output(summed: tl.tensor, span: Span, job: _Job, row_max: tl.tensor, sum_exp: tl.tensor) -> tl.tensor:
    terms = load(span, job.grad_output)
    if job.form == "softmax":
        terms *= _probabilities(span, job, row_max, sum_exp)[0]
    return summed + tl.sum(terms, 2)


@triton.jit
def _write_gradient(
    state: tl.tuple, span: Span, job: _Job, row_max: tl.tensor, sum_exp: tl.tensor, summed: tl.tensor
) -> tl.tuple:
    probabilities, logits = _probabilities(span, job, row_max, sum_exp)
    if job.form == "softmax":
        gradient = probabilities * (load(span, job.grad_output) - spread(summed))
    elif job.form == "log_softmax":
        gradient = load(span, job.grad_output) - probabilities * spread(summed)
    else:
        gradient = probabilities * spread(summed)
    store_sum(span, job, through_scaling(job.logits, logits, gradient))
    return state


@triton.jit
def softmax_backward(grid: Grid, job: _Job) -> None:
    row, exists = own_rows(grid)
    row_max, sum_exp = 0.0, 1.0
    if job.stats is not None:
        row_max = load_row_values(grid, job.stats, row * _KEPT, exists)
        sum_exp = load_row_values(grid, job.stats + 1, row * _KEPT, exists)
    if job.form == "logsumexp":
        summed = load_row_values(grid, job.grad_output, row, exists)
    else:
        lanes = sweep(
            _read_grad_output, per_lane(grid, 0), grid, job, job.grad_output, exists, FIRST, (row_max, sum_exp)
        )
        summed = tl.sum(lanes, 1)
    visit: tl.constexpr = ONLY if job.form == "logsumexp" else SECOND
    sweep(_write_gradient, (), grid, job, job.gradient, exists, visit, (row_max, sum_exp, summed))


@launcher
def _forward(task: Softmax) -> Launch:
    logits, dtype = task.logits, compute_dtype(task.dtype)
    rows, reduces = row_shape(logits.shape, task.dims), task.form == "logsumexp"
    stats = None if task.saves_result() else new((*rows, _KEPT.value), dtype)
    result = new(rows, task.dtype) if reduces else written(new(logits.shape, task.dtype))
    job = _Job(read(logits, task.scaling), stats, result, form=task.form)
    return Launch(softmax_forward, job, task.dims[0], dtype, Passes.READ if reduces else Passes.READ_THEN_WRITE)


@launcher
def _backward(
    task: Softmax, stats: torch.Tensor | None, grad_output: torch.Tensor, addend: torch.Tensor | None
) -> Launch:
    reduces = task.form == "logsumexp"
    given, gradient = grad_output if reduces else read(grad_output), written(new_like(task.logits))
    job = _Job(read(task.logits, task.scaling), stats, None, given, read(addend), gradient, task.form)
    passes = Passes.WRITE if reduces else Passes.READ_THEN_WRITE
    return Launch(softmax_backward, job, task.dims[0], compute_dtype(task.dtype), passes)


def forward(task: Softmax) -> Outputs:
    """There are no statistics if the backward pass reads the result."""
    made = _forward(task)
    return Outputs(made["result"], made.get("stats"))


def backward(
    task: Softmax, stats: torch.Tensor | None, grad_output: torch.Tensor, addend: torch.Tensor | None = None
) -> torch.Tensor:
    """Without `stats`, the task holds the result in place of the logits."""
    return _backward(task, stats=stats, grad_output=grad_output, addend=addend)["gradient"]
