"""On the device: the one sweep that gives every reader's value."""

import triton
import triton.language as tl

from thunder_lossfuse._kernels.layout import Grid
from thunder_lossfuse._kernels.logits import (
    HEADROOM,
    INF,
    advance,
    exp,
    merge_lanes,
    normalizer,
    rebased,
    shift_of,
)
from thunder_lossfuse._kernels.readout.job import Job, class_weights_in, load_views, log_ratio, reader_at, view_at
from thunder_lossfuse._kernels.tiles import ONLY, Span, load_column, load_columns, per_lane, sweep


@triton.jit
def _no_columns(grid: Grid) -> tl.tensor:
    return tl.zeros((grid.rows, grid.lanes), grid.classes.dtype) + grid.classes


@triton.jit
def _moved(reader: tl.constexpr, state: tl.tuple, summed: tl.tensor, new_largest: tl.tuple) -> tl.tensor:
    """A reader's sum in each lane, shifted by new maxima."""
    largest, totals, mass, _ = state
    move = shift_of(new_largest[reader.view]) - shift_of(largest[reader.view])
    if reader.partner is None:
        summed -= mass * move
    else:
        partner_move = shift_of(new_largest[reader.partner]) - shift_of(largest[reader.partner])
        move = partner_move if reader.statistic == "cross_entropy" else partner_move - move
        weight = rebased(totals[reader.view], largest[reader.view], new_largest[reader.view]) * (1 / HEADROOM)
        summed = rebased(summed, largest[reader.view], new_largest[reader.view]) + weight * move
    return summed


@triton.jit
def _advanced(
    reader: tl.constexpr, span: Span, job: Job, state: tl.tuple, own: tl.tensor, logits: tl.tuple, seen: tl.tuple
) -> tl.tensor:
    """What a reader keeps for each lane, after a tile."""
    largest, shifted = seen
    if reader.statistic == "argmax":
        # Only where the lane's best group starts, which costs nothing for each element.
        best, before, start = tl.max(logits[reader.view], 2), state[0][reader.view], tl.min(span.columns, 2)
        own = tl.where((best > before) | ((best == before) & (start < own)), start, own).to(own.dtype)
    elif reader.statistic == "log_prob_sum":
        terms = class_weights_in(span, job) * tl.where(span.mask, shifted[reader.view], 0.0)
        own = _moved(reader, state, own, largest) + tl.sum(terms, 2)
    elif reader.partner is not None:
        p = exp(shifted[reader.view]) * (1 / HEADROOM)
        terms = tl.where(span.mask, p * log_ratio(reader, shifted[reader.view], shifted[reader.partner]), 0.0)
        own = _moved(reader, state, own, largest) + tl.sum(terms, 2)
    return own


@triton.jit
def _read(state: tl.tuple, span: Span, job: Job) -> tl.tuple:
    largest, totals, mass, owns = state
    logits = load_views(span, job)
    first = advance(largest[0], totals[0], logits[0])
    second = (largest[1], totals[1], first[2]) if job.rescaled is None else advance(largest[1], totals[1], logits[1])
    other = (largest[2], totals[2], first[2]) if job.other is None else advance(largest[2], totals[2], logits[2])
    largest, shifted = (first[0], second[0], other[0]), (first[2], second[2], other[2])
    advanced: tl.tuple = ()
    for place in tl.static_range(job.count):
        advanced += (
            _advanced(reader_at(job.readers, place), span, job, state, owns[place], logits, (largest, shifted)),
        )
    return largest, (first[1], second[1], other[1]), mass + tl.sum(class_weights_in(span, job), 2), advanced


@triton.jit
def _find_nan(found: tl.tensor, span: Span, job: Job, view: tl.tensor) -> tl.tensor:
    first, second, other = load_views(span, job)
    logits = tl.where(view == 0, first, tl.where(view == 1, second, other))
    return tl.minimum(found, tl.min(tl.where(logits != logits, span.columns, span.grid.classes), 2)).to(found.dtype)


@triton.jit
def _argmax(
    view: tl.constexpr, grid: Grid, job: Job, live: tl.tensor, starts: tl.tensor, is_best: tl.tensor, stats: tl.tuple
) -> tl.tensor:
    """The first of the largest logits. As in eager, NaN is the largest."""
    largest, total = stats
    columns = tl.min(tl.where(is_best, starts, grid.classes), 1)[:, None] + tl.arange(0, grid.group)[None, :]
    is_largest = view_at(job, view, grid, load_columns, (columns, live)) == largest[:, None]
    has_nan = live & (total != total)
    nans = tl.min(
        sweep(_find_nan, _no_columns(grid), grid, job, job.scores, has_nan, ONLY, (tl.full((), view, tl.int32),)), 1
    )
    return tl.where(nans < grid.classes, nans, tl.min(tl.where(is_largest, columns, grid.classes), 1)).to(grid.dtype)


@triton.jit
def _at_label(reader: tl.constexpr, grid: Grid, job: Job, row: tl.tensor, live: tl.tensor) -> tl.tensor:
    logit = tl.zeros((grid.rows,), grid.dtype)
    if reader.label is not None:
        label = tl.load(job.labels + row * job.label_count + reader.label, live, 0)
        in_range = (label >= 0) & (label < grid.classes)
        logit = view_at(job, reader.view, grid, load_column, (tl.where(in_range, label, 0), live))
        logit = tl.where(in_range, logit, float("nan"))
    return logit


@triton.jit
def _value(
    reader: tl.constexpr, grid: Grid, job: Job, live: tl.tensor, lanes: tl.tuple, own: tl.tuple, stats: tl.tuple
) -> tl.tensor:
    kept, at_label = own
    all_largest, totals, mass = stats
    largest = all_largest[reader.view]
    total = normalizer(largest, totals[reader.view])
    as_lanes = (all_largest[0][:, None], all_largest[1][:, None], all_largest[2][:, None])
    if reader.statistic == "logsumexp":
        value = shift_of(largest) + tl.log(totals[reader.view])
    elif reader.statistic == "argmax":
        is_best = lanes[0][reader.view] == as_lanes[reader.view]
        value = _argmax(reader.view, grid, job, live, kept, is_best, (largest, totals[reader.view]))
    elif reader.statistic == "logit":
        value = at_label
    elif reader.statistic == "log_prob":
        value = (at_label - largest) - tl.log(total)
    elif reader.statistic == "log_prob_sum":
        value = tl.sum(_moved(reader, lanes, kept, as_lanes), 1) - mass * tl.log(total)
    else:
        partner_total = normalizer(all_largest[reader.partner], totals[reader.partner])
        value = tl.sum(_moved(reader, lanes, kept, as_lanes), 1) * HEADROOM / total
        value -= log_ratio(reader, tl.log(total), tl.log(partner_total))
    return tl.where(live, value, 0.0)


@triton.jit
def read_rows(grid: Grid, job: Job, row: tl.tensor, live: tl.tensor, visit: tl.constexpr) -> tl.tuple:
    """Each view's max, each view's sum, the class weights' sum, and each reader's value."""
    lowest, zeros = per_lane(grid, -INF), per_lane(grid, 0)
    owns: tl.tuple = ()
    at_labels: tl.tuple = ()
    for place in tl.static_range(job.count):
        owns += (_no_columns(grid) if reader_at(job.readers, place).statistic == "argmax" else zeros,)
        at_labels += (_at_label(reader_at(job.readers, place), grid, job, row, live),)  # early, to arrive meanwhile
    lanes = ((lowest, lowest, lowest), (zeros, zeros, zeros), zeros, owns)
    lanes = sweep(_read, lanes, grid, job, job.scores, live, visit, ())

    first = merge_lanes(lanes[0][0], lanes[1][0])
    second = first if job.rescaled is None else merge_lanes(lanes[0][1], lanes[1][1])
    other = first if job.other is None else merge_lanes(lanes[0][2], lanes[1][2])
    mass = tl.zeros_like(first[0]) + grid.classes if job.class_weights is None else tl.sum(lanes[2], 1)
    stats = ((first[0], second[0], other[0]), (first[1], second[1], other[1]), mass)
    values: tl.tuple = ()
    for place in tl.static_range(job.count):
        own = (lanes[3][place], at_labels[place])
        values += (_value(reader_at(job.readers, place), grid, job, live, lanes, own, stats),)
    return stats[0], stats[1], mass, values
