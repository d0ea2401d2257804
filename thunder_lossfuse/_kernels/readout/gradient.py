"""On the device: the gradients of a readout's statistics, summed and rounded once. `which` picks one of the logits.

A gradient is kept in two parts until the end. The first holds the terms that cancel at a confident class, such as a
label's 1 and the 1 in its p = 1 - ε. The second holds the small ones, which the first would round away. Only a sweep
that `splits` takes ε apart, which would slow the other rows down by a third.
"""

import triton
import triton.language as tl

from thunder_lossfuse._kernels.layout import Grid
from thunder_lossfuse._kernels.readout.job import (
    Job,
    before_row_scales,
    class_weights_in,
    in_mixture,
    is_trained,
    log_ratio,
    log_softmax_of,
    softmax_of,
    statistic_at,
    times_row_scale,
    with_row_scales,
)
from thunder_lossfuse._kernels.tiles import INF, Span, is_confident, spread, store_sum, sweep, through_scaling


@triton.jit
def _weight(grid: Grid, job: Job, place: tl.constexpr, row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return tl.load(job.weights + row * job.weight_count + place, rows, 0.0).to(grid.dtype)


@triton.jit
def _grad_output(
    statistic: tl.constexpr, grid: Grid, job: Job, row: tl.tensor, rows: tl.tensor, row_max: tl.tuple, value: tl.tensor
) -> tl.tensor:
    """Returns a statistic's grad_output, but for the common factor. It is NaN where eager's row would be."""
    grad_output = tl.zeros_like(value)
    if statistic.weight is not None:
        grad_output = _weight(grid, job, statistic.weight, row, rows)
    if statistic.slope is not None:
        slope = _weight(grid, job, statistic.slope, row, rows)
        grad_output += tl.where(slope == 0, 0.0, slope * value)
    if statistic.q is not None:
        is_undefined = (tl.abs(row_max[statistic.p]) == INF) | (tl.abs(row_max[statistic.q]) == INF)
    else:
        is_undefined = value != value
    return tl.where(is_undefined & (grad_output != 0), float("nan"), grad_output)


@triton.jit
def label_of(statistic: tl.constexpr, grid: Grid, job: Job, row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Loads the statistic's label, or -1. In a block of the classes, a label may well be outside."""
    label = tl.full((grid.rows,), -1, tl.int64)
    if statistic.label is not None:
        label = tl.load(job.labels + row * job.label_count + statistic.label, rows, -1)
    return tl.where((label >= 0) & (label < grid.classes), label, -1).to(grid.classes.dtype)


@triton.jit
def softmax_share(
    statistic: tl.constexpr, which: tl.constexpr, grad_output: tl.tensor, mass: tl.tensor, overlap: tl.tensor
) -> tl.tensor:
    """Returns the multiple of these logits' softmax that a statistic's gradient holds."""
    share = tl.zeros_like(grad_output)
    if statistic.p == which:
        if statistic.name == "logsumexp":
            share = grad_output
        elif statistic.name == "log_prob":
            share = -grad_output
        elif statistic.name == "log_prob_sum":
            share = -grad_output * mass
    elif statistic.q == which and statistic.trains_q:
        share = grad_output if statistic.mixture is None else tl.where(grad_output == 0, 0.0, grad_output * overlap)
    return share


@triton.jit
def softmax_in_parts(
    which: tl.constexpr, factor: tl.tensor, logits: tl.tuple, stats: tl.tuple, splits: tl.constexpr
) -> tl.tuple:
    large = softmax_of(which, factor, logits, stats)
    small = tl.zeros_like(large)
    if splits:
        row_max, excess = stats[0][which], stats[1][which]
        is_top = logits[which] == spread(tl.where(is_confident(excess), row_max, float("nan")))
        large = tl.where(is_top, spread(factor), large)
        small = tl.where(is_top, spread(-factor * excess / (1 + excess)), small)
    return large, small


@triton.jit
def _with_small(large: tl.tensor, small: tl.tensor, term: tl.tensor, splits: tl.constexpr) -> tl.tuple:
    return (large, small + term) if splits else (large + term, small)


@triton.jit
def with_term(
    statistic: tl.constexpr,
    which: tl.constexpr,
    parts: tl.tuple,
    span: Span,
    job: Job,
    logits: tl.tuple,
    stats: tl.tuple,
    own: tl.tuple,
    splits: tl.constexpr,
) -> tl.tuple:
    """Adds the rest of a statistic's gradient for these logits."""
    grad_output, label, value, overlap = own
    large, small = parts
    is_idle = spread(grad_output == 0)  # the teacher's logits may be NaN in a row that this statistic leaves out
    if statistic.q is None:
        if statistic.p == which and statistic.label is not None:
            large = tl.where(span.columns == spread(label), large + spread(grad_output), large)
        if statistic.p == which and statistic.name == "log_prob_sum":
            large, small = _with_small(large, small, class_weights_in(span, job) * spread(grad_output), splits)
    else:
        p = softmax_of(statistic.p, grad_output, logits, stats)
        log_p, log_q = log_softmax_of(statistic.p, logits, stats), log_softmax_of(statistic.q, logits, stats)
        if statistic.mixture is None:
            p_slopes = log_ratio(statistic, log_p, log_q) - spread(value)
            q_terms = softmax_in_parts(statistic.p, grad_output, logits, stats, splits)
        else:
            ratio, share = in_mixture(statistic, span, job, log_p, log_q)
            p_slopes, q_terms = ratio - spread(value), (p * share,)
            if statistic.trains_mixture:
                p_slopes += share - spread(overlap)
        if statistic.p == which and statistic.trains_p:
            large, small = _with_small(large, small, tl.where(is_idle, 0.0, p * p_slopes), splits)
        elif statistic.p != which and statistic.q == which and statistic.trains_q:
            large -= tl.where(is_idle, 0.0, q_terms[0])
            if splits and statistic.mixture is None:
                small -= tl.where(is_idle, 0.0, q_terms[1])
    return large, small


@triton.jit
def _of_logits(
    which: tl.constexpr,
    span: Span,
    job: Job,
    logits: tl.tuple,
    stats: tl.tuple,
    shares: tl.tuple,
    owns: tl.tuple,
    splits: tl.constexpr,
) -> tl.tensor:
    parts = softmax_in_parts(which, shares[which], logits, stats, splits)
    for place in tl.static_range(job.count):
        if statistic_at(job.statistics, place).has_grad:
            parts = with_term(
                statistic_at(job.statistics, place), which, parts, span, job, logits, stats, owns[place], splits
            )
    return times_row_scale(span.grid, job, which, parts[0] + parts[1] if splits else parts[0])


@triton.jit
def _write(span: Span, job: Job, stats: tl.tuple, shares: tl.tuple, owns: tl.tuple, splits: tl.constexpr) -> None:
    plain = before_row_scales(span, job)
    logits = with_row_scales(span, job, plain)
    gradient = through_scaling(job.logits, plain[0], _of_logits(0, span, job, logits, stats, shares, owns, splits))
    if is_trained(job.statistics, 1):
        second = _of_logits(1, span, job, logits, stats, shares, owns, splits)
        gradient += through_scaling(job.rescaled, plain[1], second)
    store_sum(span, job, gradient)


@triton.jit
def _write_plain(state: tl.tuple, span: Span, job: Job, stats: tl.tuple, shares: tl.tuple, owns: tl.tuple) -> tl.tuple:
    _write(span, job, stats, shares, owns, False)
    return state


@triton.jit
def _write_split(state: tl.tuple, span: Span, job: Job, stats: tl.tuple, shares: tl.tuple, owns: tl.tuple) -> tl.tuple:
    _write(span, job, stats, shares, owns, True)
    return state


@triton.jit
def _write_zeros(state: tl.tuple, span: Span, job: Job) -> tl.tuple:
    store_sum(span, job, tl.zeros(span.mask.shape, span.grid.dtype))
    return state


@triton.jit
def write_gradient(
    grid: Grid,
    job: Job,
    row: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    factor: tl.tensor,
    stats: tl.tuple,
    visit: tl.constexpr,
) -> None:
    """Both passes call this, so a prepared gradient has the bits of a fresh one."""
    row_max, excesses, mass, values, overlaps = stats
    first, second = tl.zeros_like(mass), tl.zeros_like(mass)
    is_weighted = first != 0
    owns: tl.tuple = ()
    for place in tl.static_range(job.count):
        grad_output = _grad_output(
            statistic_at(job.statistics, place), grid, job, row, rows & valid, row_max, values[place]
        )
        is_weighted |= grad_output != 0
        grad_output = tl.where(grad_output == 0, 0.0, grad_output * factor)
        if statistic_at(job.statistics, place).has_grad:
            first += softmax_share(statistic_at(job.statistics, place), 0, grad_output, mass, overlaps[place])
            second += softmax_share(statistic_at(job.statistics, place), 1, grad_output, mass, overlaps[place])
        label = label_of(statistic_at(job.statistics, place), grid, job, row, rows)
        owns += ((grad_output, label, values[place], overlaps[place]),)
    splits, arguments = is_confident(excesses[0]) | is_confident(excesses[1]), (stats, (first, second), owns)
    sweep(_write_plain, (), grid, job, job.gradient, rows & is_weighted & ~splits, visit, arguments)
    sweep(_write_split, (), grid, job, job.gradient, rows & is_weighted & splits, visit, arguments)
    sweep(_write_zeros, (), grid, job, job.gradient, rows & ~is_weighted, visit, ())
