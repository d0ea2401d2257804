"""The readout kernels' arguments. The statistics are compiled in, so a kernel does only what they need."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from thunder_lossfuse._core import tasks
from thunder_lossfuse._core.tasks import Statistic
from thunder_lossfuse._kernels.logits import INF, load_logits, scaled
from thunder_lossfuse._kernels.tiles import Span, load

MASS, PREPARED = tl.constexpr(tasks.MASS_COLUMN), tl.constexpr(tasks.PREPARED_COLUMN)
FIRST_VALUE = tl.constexpr(tasks.FIRST_VALUE_COLUMN)


@dataclass(frozen=True)
class Statistics:
    """Wraps a tuple, which Triton would take apart."""

    all: tuple[Statistic, ...]


class Job(NamedTuple):
    logits: Any
    rescaled: Any  # the logits again, under the second scaling
    teacher: Any
    class_weights: Any
    labels: Any  # `label_count` for each row
    weights: Any  # `weight_count` for each row
    valid: Any
    stats: Any
    label_count: Any
    weight_count: Any
    count: Any
    statistics: Any
    gradient: Any = None
    expected_upstream: Any = None
    upstream: Any = None  # multiplies the weights
    addend: Any = None
    sums: Any = None  # whether `upstream` is one value for all rows


@triton.constexpr_function
def statistic_at(statistics: Statistics, place: int) -> Statistic:
    return statistics.all[place]


@triton.constexpr_function
def is_trained(statistics: Statistics, which: int) -> bool:
    return any(statistic.has_gradient and which in (statistic.p, statistic.q) for statistic in statistics.all)


@triton.jit
def stats_of(job: Job, row: tl.tensor) -> tl.tensor:
    return job.stats + row * (FIRST_VALUE + job.count)


@triton.jit
def all_logits(span: Span, job: Job) -> tl.tuple:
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
    return logits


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
