"""On the device: the values that need a row's softmaxes first, which are those of mixtures and the tangents."""

import triton
import triton.language as tl

from thunder_lossfuse._kernels.layout import Grid
from thunder_lossfuse._kernels.logits import is_confident, normalizer
from thunder_lossfuse._kernels.readout.gradient import label_of, softmax_in_parts, softmax_share, with_term
from thunder_lossfuse._kernels.readout.job import (
    Job,
    all_logits,
    before_row_scales,
    has_mixture,
    in_mixture,
    log_softmax_of,
    softmax_of,
    statistic_at,
    with_row_scales,
)
from thunder_lossfuse._kernels.tiles import FIRST, SECOND, Span, per_lane, sweep


@triton.jit
def _with_mixture(
    statistic: tl.constexpr, sums: tl.tuple, span: Span, job: Job, logits: tl.tuple, stats: tl.tuple
) -> tl.tuple:
    if statistic.mixture is not None:
        p = softmax_of(statistic.p, 1.0, logits, stats)
        log_p, log_q = log_softmax_of(statistic.p, logits, stats), log_softmax_of(statistic.q, logits, stats)
        ratio, share = in_mixture(statistic, span, job, log_p, log_q)
        sums = sums[0] + tl.sum(p * ratio, 2), sums[1] + tl.sum(p * share, 2)
    return sums


@triton.jit
def _read_mixtures(state: tl.tuple, span: Span, job: Job, stats: tl.tuple) -> tl.tuple:
    logits = all_logits(span, job)
    advanced: tl.tuple = ()
    for place in tl.static_range(job.count):
        advanced += (_with_mixture(statistic_at(job.statistics, place), state[place], span, job, logits, stats),)
    return advanced


@triton.jit
def _of_mixture(
    statistic: tl.constexpr, valid: tl.tensor, value: tl.tensor, sums: tl.tuple, stats: tl.tuple
) -> tl.tuple:
    """Returns a statistic's value and its overlap."""
    overlap = value
    if statistic.mixture is not None:
        largest, excesses = stats
        zero_or_nan = 0 * normalizer(largest[statistic.p], excesses[statistic.p])
        zero_or_nan *= normalizer(largest[statistic.q], excesses[statistic.q])
        value, overlap = tl.where(valid, tl.sum(sums[0], 1) + zero_or_nan, 0.0), tl.sum(sums[1], 1)
    return value, overlap


@triton.jit
def _with_slopes(
    statistic: tl.constexpr,
    sums: tl.tensor,
    span: Span,
    job: Job,
    plain: tl.tuple,
    stats: tl.tuple,
    own: tl.tuple,
    splits: tl.constexpr,
) -> tl.tensor:
    if statistic.tangent is not None:
        which: tl.constexpr = statistic.tangent
        logits, share = with_row_scales(span, job, plain), softmax_share(statistic, which, own[0], stats[2], own[3])
        parts = softmax_in_parts(which, share, logits, stats, splits)
        parts = with_term(statistic, which, parts, span, job, logits, stats, own, splits)
        slopes = parts[0] + parts[1] if splits else parts[0]
        sums += tl.sum(tl.where(span.mask & (slopes != 0), slopes * plain[which], 0.0), 2)
    return sums


@triton.jit
def _read_tangents(
    state: tl.tuple, span: Span, job: Job, stats: tl.tuple, owns: tl.tuple, splits: tl.constexpr
) -> tl.tuple:
    plain = before_row_scales(span, job)
    advanced: tl.tuple = ()
    for place in tl.static_range(job.count):
        advanced += (
            _with_slopes(
                statistic_at(job.statistics, place), state[place], span, job, plain, stats, owns[place], splits
            ),
        )
    return advanced


@triton.jit
def _read_plain_tangents(state: tl.tuple, span: Span, job: Job, stats: tl.tuple, owns: tl.tuple) -> tl.tuple:
    return _read_tangents(state, span, job, stats, owns, False)


@triton.jit
def _read_split_tangents(state: tl.tuple, span: Span, job: Job, stats: tl.tuple, owns: tl.tuple) -> tl.tuple:
    return _read_tangents(state, span, job, stats, owns, True)


@triton.constexpr_function
def _has_tangent(statistics: tl.constexpr) -> bool:
    return any(statistic.tangent is not None for statistic in statistics.all)


@triton.jit
def _with_tangents(
    grid: Grid, job: Job, row: tl.tensor, valid: tl.tensor, stats: tl.tuple, values: tl.tuple, overlaps: tl.tuple
) -> tl.tuple:
    owns: tl.tuple = ()
    sums: tl.tuple = ()
    for place in tl.static_range(job.count):
        label = label_of(statistic_at(job.statistics, place), grid, job, row, valid)
        owns += ((tl.full((grid.rows,), 1, grid.dtype), label, values[place], overlaps[place]),)
        sums += (per_lane(grid, 0),)
    splits = is_confident(stats[1][0]) | is_confident(stats[1][1])
    sums = sweep(_read_plain_tangents, sums, grid, job, job.logits, valid & ~splits, FIRST, (stats, owns))
    sums = sweep(_read_split_tangents, sums, grid, job, job.logits, valid & splits, FIRST, (stats, owns))
    found: tl.tuple = ()
    for place in tl.static_range(job.count):
        found += (values[place] if statistic_at(job.statistics, place).tangent is None else tl.sum(sums[place], 1),)
    return found


@triton.jit
def completed(grid: Grid, job: Job, row: tl.tensor, valid: tl.tensor, first: tl.tuple) -> tl.tuple:
    """Takes what `read_rows` returns, completes the values, and adds each mixture's overlap."""
    largest, excesses, mass, values = first
    overlaps = values
    if has_mixture(job.statistics):
        sums: tl.tuple = ()
        for _ in tl.static_range(job.count):
            sums += ((per_lane(grid, 0), per_lane(grid, 0)),)
        sums = sweep(_read_mixtures, sums, grid, job, job.logits, valid, SECOND, ((largest, excesses),))
        values, overlaps = (), ()
        for place in tl.static_range(job.count):
            value, overlap = _of_mixture(
                statistic_at(job.statistics, place), valid, first[3][place], sums[place], (largest, excesses)
            )
            values, overlaps = values + (value,), overlaps + (overlap,)  # noqa: RUF005  # Triton takes no star here
    if _has_tangent(job.statistics):
        values = _with_tangents(grid, job, row, valid, (largest, excesses, mass), values, overlaps)
    return largest, excesses, mass, values, overlaps
