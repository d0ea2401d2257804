"""The readout kernels' arguments. The statistics are compiled in, so a kernel does only what they need."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from thunder_lossfuse._core.query import FIRST_VALUE_COLUMN, MASS_COLUMN, PREPARED_COLUMN, Statistic
from thunder_lossfuse._kernels.layout import Grid
from thunder_lossfuse._kernels.tiles import (
    INF,
    Span,
    exp,
    load,
    load_logits,
    log1p,
    own_rows,
    scaled,
    softmax_times,
    spread,
)

MASS, PREPARED, FIRST_VALUE = map(tl.constexpr, (MASS_COLUMN, PREPARED_COLUMN, FIRST_VALUE_COLUMN))
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@dataclass(frozen=True)
class Statistics:
    """Wraps tuples, which Triton would take apart."""

    all: tuple[Statistic, ...]
    row_scales: tuple[int | None, ...]


class Job(NamedTuple):
    logits: tl.tuple
    rescaled: tl.tuple  # the logits again, under the second scaling
    teacher: tl.tuple
    class_weights: tl.tuple
    labels: tl.tensor  # `label_count` for each row
    weights: tl.tensor  # `weight_count` for each row
    constants: tl.tensor  # `constant_count` for each row
    valid: tl.tensor
    stats: tl.tensor  # `columns` for each row
    label_count: tl.constexpr
    weight_count: tl.constexpr
    constant_count: tl.constexpr
    columns: tl.constexpr
    count: tl.constexpr
    statistics: tl.constexpr
    gradient: tl.tuple = None
    expected_grad: tl.tensor = None
    grad_output: tl.tensor = None  # multiplies the weights
    addend: tl.tuple = None
    sums: tl.constexpr = None  # whether `grad_output` is one value for all rows


@triton.constexpr_function
def statistic_at(statistics: Statistics, place: int) -> Statistic:
    return statistics.all[place]


@triton.constexpr_function
def is_trained(statistics: Statistics, which: int) -> bool:
    return any(statistic.has_grad and which in (statistic.p, statistic.q) for statistic in statistics.all)


@triton.constexpr_function
def row_scale_of(statistics: Statistics, which: int) -> int | None:
    return statistics.row_scales[which]


@triton.constexpr_function
def has_mixture(statistics: Statistics) -> bool:
    return any(statistic.mixture for statistic in statistics.all)


@triton.constexpr_function
def _weight_place(statistic: Statistic, which: int) -> int:
    assert statistic.mixture
    return statistic.mixture[which != statistic.p]


@triton.jit
def stats_of(job: Job, row: tl.tensor) -> tl.tensor:
    return job.stats + row * job.columns


@triton.jit
def _constant(grid: Grid, job: Job, place: tl.constexpr) -> tl.tensor:
    row, exists = own_rows(grid)
    return tl.load(job.constants + row * job.constant_count + place, exists, 1.0).to(grid.dtype)


@triton.jit
def times_row_scale(grid: Grid, job: Job, which: tl.constexpr, values: tl.tensor) -> tl.tensor:
    """The rows are the first dimension of the values."""
    if row_scale_of(job.statistics, which) is not None:
        factor = _constant(grid, job, row_scale_of(job.statistics, which))
        for _ in tl.static_range(len(values.shape) - 1):
            factor = tl.expand_dims(factor, -1)
        values *= factor
    return values


@triton.jit
def _row_scaled(span: Span, job: Job, which: tl.constexpr, logits: tl.tensor) -> tl.tensor:
    if row_scale_of(job.statistics, which) is not None:
        logits = tl.where(span.mask, times_row_scale(span.grid, job, which, logits), -INF)
    return logits


@triton.jit
def with_row_scales(span: Span, job: Job, logits: tl.tuple) -> tl.tuple:
    first, second = _row_scaled(span, job, 0, logits[0]), _row_scaled(span, job, 1, logits[1])
    return first, second, _row_scaled(span, job, 2, logits[2])


@triton.jit
def all_logits(span: Span, job: Job) -> tl.tuple:
    return with_row_scales(span, job, before_row_scales(span, job))


@triton.jit
def before_row_scales(span: Span, job: Job) -> tl.tuple:
    """Loads the student's logits under both scalings, and the teacher's. The first stand in for any that are absent."""
    if job.rescaled is None:
        first = load_logits(span, job.logits)
        second = first
    else:
        logits = load(span, job.logits)
        first = tl.where(span.mask, scaled(logits, job.logits), -INF)
        second = tl.where(span.mask, scaled(logits, job.rescaled), -INF)
    return first, second, first if job.teacher is None else load_logits(span, job.teacher)


@triton.jit
def logits_at(job: Job, which: tl.constexpr, grid: tl.tuple, load: tl.constexpr, where: tl.tuple) -> tl.tensor:
    """Scales what `load(grid, matrix, *where)` gives of one of those three."""
    if which == 0:
        logits = scaled(load(grid, job.logits, *where), job.logits)
    elif which == 1:
        logits = scaled(load(grid, job.logits, *where), job.rescaled)
    else:
        logits = scaled(load(grid, job.teacher, *where), job.teacher)
    return times_row_scale(grid, job, which, logits)


@triton.jit
def softmax_of(which: tl.constexpr, factor: tl.tensor, logits: tl.tuple, stats: tl.tuple) -> tl.tensor:
    """Times a factor for each row. `stats` start with the three maxima, and then the three excesses."""
    return softmax_times(factor, logits[which], stats[0][which], 1 + stats[1][which])


@triton.jit
def log_softmax_of(which: tl.constexpr, logits: tl.tuple, stats: tl.tuple) -> tl.tensor:
    return (logits[which] - spread(stats[0][which])) - spread(log1p(stats[1][which]))


@triton.jit
def class_weights_in(span: Span, job: Job) -> tl.tensor:
    return span.mask.to(span.grid.dtype) if job.class_weights is None else load(span, job.class_weights)


@triton.jit
def log_ratio(statistic: tl.constexpr, log_p: tl.tensor, log_q: tl.tensor) -> tl.tensor:
    """Returns what a divergence averages under p."""
    if statistic.name == "cross_entropy":
        ratio = -log_q
    elif statistic.name == "divergence":
        ratio = log_p - log_q
    else:
        ratio = tl.where(log_p == -INF, 0.0, log_p) - log_q
    return ratio


@triton.jit
def _log_of_sum(larger: tl.tensor, smaller_share: tl.tensor) -> tl.tensor:
    """On a GPU, `tl.log` is a long polynomial. Between 1 and 2, the hardware's errs by at most 2^-21."""
    if _INTERPRETED or larger.dtype == tl.float64:
        result = larger + tl.log(1 + smaller_share)
    else:
        result = larger + libdevice.fast_logf(1 + smaller_share)
    return result


@triton.jit
def in_mixture(statistic: tl.constexpr, span: Span, job: Job, log_p: tl.tensor, log_q: tl.tensor) -> tl.tuple:
    """Returns log p - log m and b·q / m for m = a·p + b·q, and zeros where p is 0.

    It is symmetric up to the last steps, so the two halves of a Jensen-Shannon divergence share the work.
    """
    own = log_p + spread(_constant(span.grid, job, _weight_place(statistic, statistic.p)))
    other = log_q + spread(_constant(span.grid, job, _weight_place(statistic, statistic.q)))
    larger = tl.maximum(own, other)
    smaller_share = exp(tl.minimum(own, other) - larger)
    ratio = log_p - _log_of_sum(larger, smaller_share)
    inverse_root = tl.rsqrt(1 + smaller_share)  # a division takes thrice the instructions
    share = tl.where(other > own, 1.0, smaller_share) * (inverse_root * inverse_root)
    return tl.where(log_p == -INF, 0.0, ratio), tl.where(log_p == -INF, 0.0, share)
