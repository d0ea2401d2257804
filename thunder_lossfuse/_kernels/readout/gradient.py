"""On the device: the readers' gradients, summed and rounded once."""

import triton
import triton.language as tl

from thunder_lossfuse._kernels.layout import Grid
from thunder_lossfuse._kernels.logits import INF, log_softmax, softmax_times, spread, store_sum, through_scaling
from thunder_lossfuse._kernels.readout.job import Job, class_weights_in, is_trained, load_views, log_ratio, reader_at
from thunder_lossfuse._kernels.tiles import Span, sweep


@triton.jit
def _weight(grid: Grid, job: Job, place: tl.constexpr, row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return tl.load(job.weights + row * job.weight_count + place, rows, 0.0).to(grid.dtype)


@triton.jit
def _upstream(
    reader: tl.constexpr, grid: Grid, job: Job, row: tl.tensor, rows: tl.tensor, largest: tl.tuple, value: tl.tensor
) -> tl.tensor:
    """Before the common factor. It is NaN where all of eager's row would be."""
    upstream = tl.zeros_like(value)
    if reader.weight is not None:
        upstream = _weight(grid, job, reader.weight, row, rows)
    if reader.slope is not None:
        slope = _weight(grid, job, reader.slope, row, rows)
        upstream += tl.where(slope == 0, 0.0, slope * value)
    if reader.partner is not None:
        is_spoilt = (tl.abs(largest[reader.view]) == INF) | (tl.abs(largest[reader.partner]) == INF)
    else:
        is_spoilt = value != value
    return tl.where(is_spoilt & (upstream != 0), float("nan"), upstream)


@triton.jit
def _label(reader: tl.constexpr, grid: Grid, job: Job, row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """-1 for none. In a block of the classes, a label may well be outside."""
    label = tl.full((grid.rows,), -1, tl.int64)
    if reader.label is not None:
        label = tl.load(job.labels + row * job.label_count + reader.label, rows, -1)
    return tl.where((label >= 0) & (label < grid.classes), label, -1).to(grid.classes.dtype)


@triton.jit
def _softmax_share(reader: tl.constexpr, view: tl.constexpr, upstream: tl.tensor, mass: tl.tensor) -> tl.tensor:
    """The multiple of the view's softmax in a reader's gradient."""
    share = tl.zeros_like(upstream)
    if reader.view == view:
        if reader.statistic == "logsumexp":
            share = upstream
        elif reader.statistic == "log_prob":
            share = -upstream
        elif reader.statistic == "log_prob_sum":
            share = -upstream * mass
    elif reader.partner == view and reader.trains_partner:
        share = upstream
    return share


@triton.jit
def _with_term(
    reader: tl.constexpr,
    view: tl.constexpr,
    gradient: tl.tensor,
    span: Span,
    job: Job,
    logits: tl.tuple,
    stats: tl.tuple,
    own: tl.tuple,
) -> tl.tensor:
    """Adds the rest of a reader's gradient for the view."""
    upstream, label, value = own
    largest, totals = stats[0], stats[1]
    if reader.partner is None:
        if reader.view == view and reader.label is not None:
            gradient = tl.where(span.columns == spread(label), gradient + spread(upstream), gradient)
        if reader.view == view and reader.statistic == "log_prob_sum":
            gradient += class_weights_in(span, job) * spread(upstream)
    else:
        p = softmax_times(upstream, logits[reader.view], largest[reader.view], totals[reader.view])
        # The other scores may be NaN in a row that this reader leaves out.
        if reader.view == view and reader.trains_view:
            log_p = log_softmax(logits[view], largest[view], totals[view])
            log_q = log_softmax(logits[reader.partner], largest[reader.partner], totals[reader.partner])
            gradient += tl.where(spread(upstream == 0), 0.0, p * (log_ratio(reader, log_p, log_q) - spread(value)))
        elif reader.view != view and reader.partner == view and reader.trains_partner:
            gradient -= tl.where(spread(upstream == 0), 0.0, p)
    return gradient


@triton.jit
def _for_view(
    view: tl.constexpr, span: Span, job: Job, logits: tl.tuple, stats: tl.tuple, shares: tl.tuple, owns: tl.tuple
) -> tl.tensor:
    gradient = softmax_times(shares[view], logits[view], stats[0][view], stats[1][view])
    for place in tl.static_range(job.count):
        if reader_at(job.readers, place).has_gradient:
            gradient = _with_term(reader_at(job.readers, place), view, gradient, span, job, logits, stats, owns[place])
    return gradient


@triton.jit
def _write(state: tl.tuple, span: Span, job: Job, stats: tl.tuple, shares: tl.tuple, owns: tl.tuple) -> tl.tuple:
    logits = load_views(span, job)
    gradient = through_scaling(job.scores, logits[0], _for_view(0, span, job, logits, stats, shares, owns))
    if is_trained(job.readers, 1):
        gradient += through_scaling(job.rescaled, logits[1], _for_view(1, span, job, logits, stats, shares, owns))
    store_sum(span, job, gradient)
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
    live: tl.tensor,
    factor: tl.tensor,
    stats: tl.tuple,
    visit: tl.constexpr,
) -> None:
    """Both passes call this, so a prepared gradient has the bits of a fresh one."""
    largest, _, mass, values = stats
    first, second = tl.zeros_like(mass), tl.zeros_like(mass)
    is_weighted = first != 0
    owns: tl.tuple = ()
    for place in tl.static_range(job.count):
        upstream = _upstream(reader_at(job.readers, place), grid, job, row, rows & live, largest, values[place])
        is_weighted |= upstream != 0
        upstream = tl.where(upstream == 0, 0.0, upstream * factor)
        if reader_at(job.readers, place).has_gradient:
            first += _softmax_share(reader_at(job.readers, place), 0, upstream, mass)
            second += _softmax_share(reader_at(job.readers, place), 1, upstream, mass)
        owns += ((upstream, _label(reader_at(job.readers, place), grid, job, row, rows), values[place]),)
    sweep(_write, (), grid, job, job.gradient, rows & is_weighted, visit, (stats, (first, second), owns))
    sweep(_write_zeros, (), grid, job, job.gradient, rows & ~is_weighted, visit, ())
