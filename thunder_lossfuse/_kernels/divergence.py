"""KL divergence of p from q, each given as it is or as logits."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from thunder_lossfuse._core.tasks import Divergence
from thunder_lossfuse._core.tensors import compute_dtype, row_shape
from thunder_lossfuse._kernels import SAVED_STATS
from thunder_lossfuse._kernels.calls import Outputs
from thunder_lossfuse._kernels.layout import Grid, Passes
from thunder_lossfuse._kernels.strided import Launch, launcher, new, new_like, read, written
from thunder_lossfuse._kernels.tiles import (
    FIRST,
    HEADROOM,
    INF,
    ONLY,
    SECOND,
    Span,
    advance,
    divided,
    divisors,
    exp,
    load,
    load_logits,
    load_row_values,
    log_softmax,
    merge_lanes,
    normalizer,
    own_rows,
    per_lane,
    rebased,
    reduced,
    shift_of,
    softmax_times,
    store,
    store_sum,
    sweep,
    through_scaling,
)

# The max and the sum of q, then of p. If p is not logits, its sum is its mass.
_KEPT = tl.constexpr(SAVED_STATS[Divergence])


class _Job(NamedTuple):
    input: tl.tuple  # q
    target: tl.tuple  # p
    q_is_logits: tl.constexpr
    p_is_logits: tl.constexpr
    log_target: tl.constexpr
    sums: tl.constexpr
    divisor: tl.tensor
    host_divisor: tl.tensor
    stats: tl.tensor
    result: tl.tensor = None
    grad_output: tl.tensor = None
    addend: tl.tuple = None
    gradient: tl.tuple = None
    wrt_q: tl.constexpr = None


@triton.jit
def _load_p(span: Span, job: _Job) -> tl.tuple:
    """Loads a target that is not logits, and its log."""
    if job.log_target:
        log_p = load(span, job.target, -INF)
        p = exp(log_p)
    else:
        p = load(span, job.target)
        log_p = tl.log(p)
    return p, log_p


@triton.jit
def _terms(job: _Job, p: tl.tensor, log_p: tl.tensor, log_q: tl.tensor) -> tl.tensor:
    # A probability of 0 contributes 0. Eager makes no such exception for a log-probability of -inf.
    return p * ((log_p if job.log_target else tl.where(log_p == -INF, 0.0, log_p)) - log_q)


@triton.jit
def _moved(job: _Job, state: tl.tuple, q_max: tl.tensor, p_max: tl.tensor) -> tl.tensor:
    """Shifts the lanes' sums of terms to new maxima."""
    old_q_max, _, old_p_max, mass, summed = state
    move = shift_of(q_max) - shift_of(old_q_max)
    if job.p_is_logits:
        move -= shift_of(p_max) - shift_of(old_p_max)
        mass = rebased(mass, old_p_max, p_max) * (1 / HEADROOM)
        summed = rebased(summed, old_p_max, p_max)
    return summed + mass * move


@triton.jit
def _read(state: tl.tuple, span: Span, job: _Job) -> tl.tuple:
    q_max, q_sum_exp, p_max, p_sum_exp, summed = state
    log_q = load_logits(span, job.input)
    if job.q_is_logits:
        q_max, q_sum_exp, log_q = advance(q_max, q_sum_exp, log_q)
    if job.p_is_logits:
        p_max, p_sum_exp, log_p = advance(p_max, p_sum_exp, load_logits(span, job.target))
        p = exp(log_p) * (1 / HEADROOM)
    elif job.sums:
        p, log_p = _load_p(span, job)
        p_sum_exp += tl.sum(p, 2)
    if job.sums:
        terms = tl.where(span.mask, _terms(job, p, log_p, log_q), 0.0)
        summed = _moved(job, state, q_max, p_max) + tl.sum(terms, 2)
    return q_max, q_sum_exp, p_max, p_sum_exp, summed


@triton.jit
def _distributions(span: Span, job: _Job, stats: tl.tuple) -> tl.tuple:
    """Returns p, log p and log q, and then q and p as they were before any softmax."""
    q_max, q_sum_exp, p_max, p_sum_exp = stats
    q_logits = load_logits(span, job.input)
    log_q = log_softmax(q_logits, q_max, q_sum_exp) if job.q_is_logits else q_logits
    if job.p_is_logits:
        p_logits = load_logits(span, job.target)
        p, log_p = softmax_times(1.0, p_logits, p_max, p_sum_exp), log_softmax(p_logits, p_max, p_sum_exp)
    else:
        p, log_p = _load_p(span, job)
        p_logits = p
    return p, log_p, log_q, q_logits, p_logits


@triton.jit
def _write(state: tl.tuple, span: Span, job: _Job, stats: tl.tuple) -> tl.tuple:
    p, log_p, log_q, _, _ = _distributions(span, job, stats)
    store(span, job.result, _terms(job, p, log_p, log_q))
    return state


@triton.jit
def divergence_forward(grid: Grid, job: _Job) -> None:
    row, exists = own_rows(grid)
    lowest, zeros = per_lane(grid, -INF), per_lane(grid, 0)
    state = (lowest, zeros, lowest, zeros, zeros)
    reads_first: tl.constexpr = job.sums or job.q_is_logits or job.p_is_logits
    if reads_first:
        state = sweep(_read, state, grid, job, job.input, exists, ONLY if job.sums else FIRST, ())
    q_max, q_sum_exp = merge_lanes(state[0], state[1])
    p_max, p_sum_exp = merge_lanes(state[2], state[3])
    q_sum_exp = normalizer(q_max, q_sum_exp)
    p_sum_exp = normalizer(p_max, p_sum_exp) if job.p_is_logits else tl.sum(state[3], 1)

    if job.sums:
        losses, mass = tl.sum(_moved(job, state, q_max[:, None], p_max[:, None]), 1), p_sum_exp
        if job.p_is_logits:
            losses, mass = losses * HEADROOM / p_sum_exp - tl.log(p_sum_exp), 1.0
        if job.q_is_logits:
            losses += mass * tl.log(q_sum_exp)
        tl.store(job.result + row, divided(job, losses), exists)
    stats = (q_max, q_sum_exp, p_max, p_sum_exp)
    if not job.sums:
        sweep(_write, (), grid, job, job.result, exists, SECOND if reads_first else ONLY, (stats,))
    if job.stats is not None:
        for position in tl.static_range(_KEPT):
            tl.store(job.stats + row * _KEPT + position, stats[position], exists)


@triton.jit
def _scale(grid: Grid, job: _Job) -> tl.tensor:
    return divided(job, tl.load(job.grad_output).to(grid.dtype))


@triton.jit
def _before_softmax(span: Span, job: _Job, stats: tl.tuple) -> tl.tuple:
    """Returns the gradient of an operand's log-probabilities, or its own if it is not logits; and the operand."""
    p, log_p, log_q, q_logits, p_logits = _distributions(span, job, stats)
    scale = _scale(span.grid, job) if job.sums else load(span, job.grad_output)
    if job.wrt_q:
        gradient = p * -scale
    elif job.p_is_logits or job.log_target:
        gradient = p * scale * (log_p - log_q + 1)
    else:
        # p / p is 1, or NaN at a target of 0, where eager's gradient is NaN too.
        gradient = (log_p - log_q + p / p) * scale
    return gradient, q_logits if job.wrt_q else p_logits


@triton.jit
def _read_gradient(summed: tl.tensor, span: Span, job: _Job, stats: tl.tuple) -> tl.tensor:
    return summed + tl.sum(tl.where(span.mask, _before_softmax(span, job, stats)[0], 0.0), 2)


@triton.jit
def _write_gradient(state: tl.tuple, span: Span, job: _Job, stats: tl.tuple, summed: tl.tensor) -> tl.tuple:
    gradient, logits = _before_softmax(span, job, stats)
    if job.wrt_q and job.q_is_logits:
        gradient -= softmax_times(summed, logits, stats[0], stats[1])
    elif not job.wrt_q and job.p_is_logits:
        gradient -= softmax_times(summed, logits, stats[2], stats[3])
    store_sum(span, job, through_scaling(job.input if job.wrt_q else job.target, logits, gradient))
    return state


@triton.jit
def divergence_backward(grid: Grid, job: _Job) -> None:
    row, exists = own_rows(grid)
    stats = [0.0, 0.0, 0.0, 0.0]
    if job.stats is not None:
        stats = [load_row_values(grid, job.stats + position, row * _KEPT, exists) for position in (0, 1, 2, 3)]
    is_logits: tl.constexpr = job.q_is_logits if job.wrt_q else job.p_is_logits
    reads_first: tl.constexpr = is_logits and not (job.wrt_q and job.sums)
    summed = 0.0
    if reads_first:
        summed = tl.sum(sweep(_read_gradient, per_lane(grid, 0), grid, job, job.input, exists, FIRST, (stats,)), 1)
    elif is_logits:
        summed = -_scale(grid, job) * (1.0 if job.p_is_logits else stats[3])
    sweep(_write_gradient, (), grid, job, job.gradient, exists, SECOND if reads_first else ONLY, (stats, summed))


def _job(task: Divergence, stats: torch.Tensor | None, **rest: object) -> _Job:
    q, p = torch.broadcast_tensors(task.input, task.target)
    operands = read(q, task.input_scaling), read(p, task.target_scaling)
    are_logits = task.input_scaling is not None, task.target_scaling is not None
    return _Job(*operands, *are_logits, task.log_target, task.sums, *divisors(task), stats, **rest)


def _shape_and_dim(task: Divergence) -> tuple[torch.Size, int]:
    shape = torch.broadcast_tensors(task.input, task.target)[0].shape
    return shape, task.dims[0] if task.dims else len(shape) - 1


@launcher
def _forward(task: Divergence) -> Launch:
    (shape, dim), dtype = _shape_and_dim(task), compute_dtype(task.dtype)
    rows = row_shape(shape, (dim,))
    stats = new((*rows, _KEPT.value), dtype) if task.dims else None
    job = _job(task, stats, result=new(rows, dtype) if task.sums else written(new(shape, task.dtype)))
    passes = Passes.READ if task.sums else Passes.READ_THEN_WRITE if task.dims else Passes.WRITE
    return Launch(divergence_forward, job, dim, dtype, passes)


@launcher
def _backward(
    task: Divergence,
    stats: torch.Tensor | None,
    grad_output: torch.Tensor,
    addend: torch.Tensor | None,
    wrt_input: bool,
) -> Launch:
    (shape, dim), dtype = _shape_and_dim(task), compute_dtype(task.dtype)
    operand, scaling = (task.input, task.input_scaling) if wrt_input else (task.target, task.target_scaling)
    gradient, inside = (new_like(operand), read(addend)) if operand.shape == shape else (new(shape, dtype), None)
    given = grad_output if task.sums else read(grad_output)
    job = _job(task, stats, grad_output=given, addend=inside, gradient=written(gradient), wrt_q=wrt_input)
    reads_first = scaling is not None and not (wrt_input and task.sums)
    return Launch(divergence_backward, job, dim, dtype, Passes.READ_THEN_WRITE if reads_first else Passes.WRITE)


def forward(task: Divergence) -> Outputs:
    """There are statistics if an operand is logits."""
    made = _forward(task)
    return Outputs(reduced(task, made["result"]), made.get("stats"))


def backward(
    task: Divergence,
    stats: torch.Tensor | None,
    grad_output: torch.Tensor,
    addend: torch.Tensor | None = None,
    wrt_input: bool = True,
) -> torch.Tensor:
    """Returns the gradient of the input, or of the target."""
    gradient = _backward(task, stats=stats, grad_output=grad_output, addend=addend, wrt_input=wrt_input)["gradient"]
    operand = task.input if wrt_input else task.target
    if gradient.shape == operand.shape:
        return gradient
    summed = gradient.sum_to_size(operand.shape)
    return (summed if addend is None else summed + addend).to(operand.dtype)
