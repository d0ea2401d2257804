"""The readout kernels' arguments. The readers are compiled in, so a kernel does only what they need."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from thunder_lossfuse import _tasks
from thunder_lossfuse._kernels.logits import INF, load_logits, scaled
from thunder_lossfuse._kernels.tiles import Span, load
from thunder_lossfuse._tasks import Reader

MASS, PREPARED = tl.constexpr(_tasks.MASS_COLUMN), tl.constexpr(_tasks.PREPARED_COLUMN)
FIRST_VALUE = tl.constexpr(_tasks.FIRST_VALUE_COLUMN)


@dataclass(frozen=True)
class Readers:
    """Triton would take a tuple apart."""

    all: tuple[Reader, ...]


class Job(NamedTuple):
    scores: Any
    rescaled: Any  # the scores again, for the second view's scaling
    other: Any
    class_weights: Any
    labels: Any  # `label_count` for each row
    weights: Any  # `weight_count` for each row
    live: Any
    stats: Any
    label_count: Any
    weight_count: Any
    count: Any
    readers: Any
    gradient: Any = None
    forecast: Any = None
    upstream: Any = None  # multiplies the weights
    addend: Any = None
    sums: Any = None  # whether `upstream` is one value for all rows


@triton.constexpr_function
def reader_at(readers: Readers, place: int) -> Reader:
    return readers.all[place]


@triton.constexpr_function
def is_trained(readers: Readers, view: int) -> bool:
    return any(reader.has_gradient and view in (reader.view, reader.partner) for reader in readers.all)


@triton.jit
def stats_of(job: Job, row: tl.tensor) -> tl.tensor:
    return job.stats + row * (FIRST_VALUE + job.count)


@triton.jit
def load_views(span: Span, job: Job) -> tl.tuple:
    """The logits of each view. The first stands in for those that the job lacks."""
    if job.rescaled is None:
        first = load_logits(span, job.scores)
        second = first
    else:
        scores = load(span, job.scores)
        first = tl.where(span.mask, scaled(scores, job.scores), -INF)
        second = tl.where(span.mask, scaled(scores, job.rescaled), -INF)
    return first, second, first if job.other is None else load_logits(span, job.other)


@triton.jit
def view_at(job: Job, view: tl.constexpr, grid: tl.tuple, load: tl.constexpr, where: tl.tuple) -> tl.tensor:
    """The logits of one view, from `load(grid, matrix, *where)`."""
    if view == 0:
        logits = scaled(load(grid, job.scores, *where), job.scores)
    elif view == 1:
        logits = scaled(load(grid, job.scores, *where), job.rescaled)
    else:
        logits = scaled(load(grid, job.other, *where), job.other)
    return logits


@triton.jit
def class_weights_in(span: Span, job: Job) -> tl.tensor:
    return span.mask.to(span.grid.dtype) if job.class_weights is None else load(span, job.class_weights)


@triton.jit
def log_ratio(reader: tl.constexpr, log_p: tl.tensor, log_q: tl.tensor) -> tl.tensor:
    """What a reader with a partner averages under p."""
    if reader.statistic == "cross_entropy":
        ratio = -log_q
    elif reader.statistic == "divergence":
        ratio = log_p - log_q
    else:
        ratio = tl.where(log_p == -INF, 0.0, log_p) - log_q
    return ratio
