"""On the device: the sweeps that give each row's values. Mixtures and tangents need the softmaxes of a first one."""

import triton
import triton.language as tl

from thunder_lossfuse._kernels.layout import Grid
from thunder_lossfuse._kernels.readout.gradient import label_of, softmax_in_parts, softmax_share, with_term
from thunder_lossfuse._kernels.readout.job import (
    Job,
    all_logits,
    before_row_scales,
    class_weights_in,
    has_mixture,
    in_mixture,
    log_ratio,
    log_softmax_of,
    logits_at,
    softmax_of,
    statistic_at,
    with_row_scales,
)
from thunder_lossfuse._kernels.tiles import (
    FIRST,
    HEADROOM,
    INF,
    ONLY,
    SECOND,
    Span,
    advance,
    exp,
    is_confident,
    load_column,
    load_columns,
    log1p,
    merge_lanes,
    normalizer,
    per_lane,
    rebased,
    shift_of,
    sum_below_max,
    sweep,
)


@triton.jit
def _no_columns(grid: Grid) -> tl.tensor:
    return tl.zeros((grid.rows, grid.lanes), grid.classes.dtype) + grid.classes


@triton.jit
def _moved(statistic: tl.constexpr, state: tl.tuple, summed: tl.tensor, new_max: tl.tuple) -> tl.tensor:
    """Shifts a statistic's sum in each lane to new maxima."""
    row_max, sums_exp, mass, _ = state
    move = shift_of(new_max[statistic.p]) - shift_of(row_max[statistic.p])
    if statistic.q is None:
        summed -= mass * move
    else:
        q_move = shift_of(new_max[statistic.q]) - shift_of(row_max[statistic.q])
        move = q_move if statistic.name == "cross_entropy" else q_move - move
        weight = rebased(sums_exp[statistic.p], row_max[statistic.p], new_max[statistic.p]) * (1 / HEADROOM)
        summed = rebased(summed, row_max[statistic.p], new_max[statistic.p]) + weight * move
    return summed


@triton.jit
def _advanced(
    statistic: tl.constexpr, span: Span, job: Job, state: tl.tuple, own: tl.tensor, logits: tl.tuple, seen: tl.tuple
) -> tl.tensor:
    """Updates what a statistic keeps for each lane with one tile."""
    row_max, shifted = seen
    if statistic.name == "argmax":
        # Only where the lane's best group starts, which costs nothing for each element.
        best, before, start = tl.max(logits[statistic.p], 2), state[0][statistic.p], tl.min(span.columns, 2)
        own = tl.where((best > before) | ((best == before) & (start < own)), start, own).to(own.dtype)
    elif statistic.name == "log_prob_sum":
        terms = class_weights_in(span, job) * tl.where(span.mask, shifted[statistic.p], 0.0)
        own = _moved(statistic, state, own, row_max) + tl.sum(terms, 2)
    elif statistic.q is not None and statistic.mixture is None:
        p = exp(shifted[statistic.p]) * (1 / HEADROOM)
        terms = tl.where(span.mask, p * log_ratio(statistic, shifted[statistic.p], shifted[statistic.q]), 0.0)
        own = _moved(statistic, state, own, row_max) + tl.sum(terms, 2)
    return own


@triton.jit
def _read(state: tl.tuple, span: Span, job: Job) -> tl.tuple:
    row_max, sums_exp, mass, owns = state
    logits = all_logits(span, job)
    first = advance(row_max[0], sums_exp[0], logits[0])
    second = (
        (row_max[1], sums_exp[1], first[2]) if job.rescaled is None else advance(row_max[1], sums_exp[1], logits[1])
    )
    teacher = (
        (row_max[2], sums_exp[2], first[2]) if job.teacher is None else advance(row_max[2], sums_exp[2], logits[2])
    )
    row_max, shifted = (first[0], second[0], teacher[0]), (first[2], second[2], teacher[2])
    advanced: tl.tuple = ()
    for place in tl.static_range(job.count):
        advanced += (
            _advanced(statistic_at(job.statistics, place), span, job, state, owns[place], logits, (row_max, shifted)),
        )
    return row_max, (first[1], second[1], teacher[1]), mass + tl.sum(class_weights_in(span, job), 2), advanced


@triton.jit
def _read_below_max(below: tl.tuple, span: Span, job: Job, row_max: tl.tuple) -> tl.tuple:
    logits = all_logits(span, job)
    return [below[which] + sum_below_max(logits[which], row_max[which]) for which in (0, 1, 2)]


@triton.jit
def _excesses(
    grid: Grid, job: Job, valid: tl.tensor, row_max: tl.tuple, sums_exp: tl.tuple, visit: tl.constexpr
) -> tl.tuple:
    """Reads a confident row again, for the sum without its max."""
    confident = [is_confident(sums_exp[which] - 1) for which in (0, 1, 2)]
    zeros, rows = per_lane(grid, 0), valid & (confident[0] | confident[1] | confident[2])
    below = sweep(_read_below_max, (zeros, zeros, zeros), grid, job, job.logits, rows, visit, (row_max,))
    return [tl.where(confident[which], tl.sum(below[which], 1), sums_exp[which] - 1) for which in (0, 1, 2)]


@triton.jit
def _find_nan(found: tl.tensor, span: Span, job: Job, which: tl.tensor) -> tl.tensor:
    first, second, teacher = all_logits(span, job)
    logits = tl.where(which == 0, first, tl.where(which == 1, second, teacher))
    return tl.minimum(found, tl.min(tl.where(logits != logits, span.columns, span.grid.classes), 2)).to(found.dtype)


@triton.jit
def _argmax(
    which: tl.constexpr, grid: Grid, job: Job, valid: tl.tensor, starts: tl.tensor, is_best: tl.tensor, stats: tl.tuple
) -> tl.tensor:
    """Finds the first of the largest logits. As in eager, NaN is the largest."""
    row_max, excess = stats
    columns = tl.min(tl.where(is_best, starts, grid.classes), 1)[:, None] + tl.arange(0, grid.group)[None, :]
    is_max = logits_at(job, which, grid, load_columns, (columns, valid)) == row_max[:, None]
    has_nan = valid & (excess != excess)
    found = sweep(_find_nan, _no_columns(grid), grid, job, job.logits, has_nan, ONLY, (tl.full((), which, tl.int32),))
    nans = tl.min(found, 1)
    return tl.where(nans < grid.classes, nans, tl.min(tl.where(is_max, columns, grid.classes), 1)).to(grid.dtype)


@triton.jit
def _at_label(statistic: tl.constexpr, grid: Grid, job: Job, row: tl.tensor, valid: tl.tensor) -> tl.tensor:
    logit = tl.zeros((grid.rows,), grid.dtype)
    if statistic.label is not None:
        label = tl.load(job.labels + row * job.label_count + statistic.label, valid, 0)
        in_range = (label >= 0) & (label < grid.classes)
        logit = logits_at(job, statistic.p, grid, load_column, (tl.where(in_range, label, 0), valid))
        logit = tl.where(in_range, logit, float("nan"))
    return logit


@triton.jit
def _value(
    statistic: tl.constexpr, grid: Grid, job: Job, valid: tl.tensor, lanes: tl.tuple, own: tl.tuple, stats: tl.tuple
) -> tl.tensor:
    kept, at_label = own
    maxima, excesses, mass = stats
    row_max = maxima[statistic.p]
    excess = normalizer(row_max, excesses[statistic.p])
    as_lanes = (maxima[0][:, None], maxima[1][:, None], maxima[2][:, None])
    if statistic.name == "logsumexp":
        value = shift_of(row_max) + log1p(excesses[statistic.p])
    elif statistic.name == "argmax":
        is_best = lanes[0][statistic.p] == as_lanes[statistic.p]
        value = _argmax(statistic.p, grid, job, valid, kept, is_best, (row_max, excesses[statistic.p]))
    elif statistic.name == "logit":
        value = at_label
    elif statistic.name == "log_prob":
        value = (at_label - row_max) - log1p(excess)
    elif statistic.name == "log_prob_sum":
        value = tl.sum(_moved(statistic, lanes, kept, as_lanes), 1) - mass * log1p(excess)
    elif statistic.mixture is not None:  # a later sweep gives it
        value = tl.zeros_like(excess)
    else:
        q_excess = normalizer(maxima[statistic.q], excesses[statistic.q])
        value = tl.sum(_moved(statistic, lanes, kept, as_lanes), 1) * HEADROOM / (1 + excess)
        value -= log_ratio(statistic, log1p(excess), log1p(q_excess))
    return tl.where(valid, value, 0.0)


@triton.jit
def read_rows(grid: Grid, job: Job, row: tl.tensor, valid: tl.tensor, visit: tl.constexpr) -> tl.tuple:
    """Returns the three maxima, the three excesses, the class weights' sum, and each statistic's value."""
    lowest, zeros = per_lane(grid, -INF), per_lane(grid, 0)
    owns: tl.tuple = ()
    at_labels: tl.tuple = ()
    for place in tl.static_range(job.count):
        owns += (_no_columns(grid) if statistic_at(job.statistics, place).name == "argmax" else zeros,)
        at_labels += (
            _at_label(statistic_at(job.statistics, place), grid, job, row, valid),
        )  # early, to arrive meanwhile
    lanes = ((lowest, lowest, lowest), (zeros, zeros, zeros), zeros, owns)
    lanes = sweep(_read, lanes, grid, job, job.logits, valid, visit, ())

    first = merge_lanes(lanes[0][0], lanes[1][0])
    second = first if job.rescaled is None else merge_lanes(lanes[0][1], lanes[1][1])
    teacher = first if job.teacher is None else merge_lanes(lanes[0][2], lanes[1][2])
    mass = tl.zeros_like(first[0]) + grid.classes if job.class_weights is None else tl.sum(lanes[2], 1)
    row_max = (first[0], second[0], teacher[0])
    stats = (row_max, _excesses(grid, job, valid, row_max, (first[1], second[1], teacher[1]), visit), mass)
    values: tl.tuple = ()
    for place in tl.static_range(job.count):
        own = (lanes[3][place], at_labels[place])
        values += (_value(statistic_at(job.statistics, place), grid, job, valid, lanes, own, stats),)
    return stats[0], stats[1], mass, values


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
        row_max, excesses = stats
        zero_or_nan = 0 * normalizer(row_max[statistic.p], excesses[statistic.p])
        zero_or_nan *= normalizer(row_max[statistic.q], excesses[statistic.q])
        value = tl.where(valid, tl.sum(sums[0], 1) + zero_or_nan, 0.0)
        overlap = tl.where(valid, tl.sum(sums[1], 1), 0.0)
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
    row_max, excesses, mass, values = first
    overlaps = values
    if has_mixture(job.statistics):
        sums: tl.tuple = ()
        for _ in tl.static_range(job.count):
            sums += ((per_lane(grid, 0), per_lane(grid, 0)),)
        sums = sweep(_read_mixtures, sums, grid, job, job.logits, valid, SECOND, ((row_max, excesses),))
        values, overlaps = (), ()
        for place in tl.static_range(job.count):
            value, overlap = _of_mixture(
                statistic_at(job.statistics, place), valid, first[3][place], sums[place], (row_max, excesses)
            )
            values, overlaps = values + (value,), overlaps + (overlap,)  # noqa: RUF005  # Triton takes no star here
    if _has_tangent(job.statistics):
        values = _with_tangents(grid, job, row, valid, (row_max, excesses, mass), values, overlaps)
    return row_max, excesses, mass, values, overlaps
