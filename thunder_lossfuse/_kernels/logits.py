"""On the device: scores read as logits, their running statistics, and the way back for a gradient."""

import math

import triton
import triton.language as tl
from triton.language.extra import libdevice

from thunder_lossfuse._kernels.layout import Grid, Matrix
from thunder_lossfuse._kernels.tiles import Span, load, store

INF = tl.constexpr(math.inf)
# A lane that has seen only masked classes, such as -3e38, weighs them fully. Its terms must not overflow meanwhile.
HEADROOM = tl.constexpr(2.0**32)
_LOG2_E = tl.constexpr(math.log2(math.e))
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def number(value: float, like: tl.tensor) -> tl.tensor:
    return tl.full((), value, like.dtype)


@triton.jit
def exp(values: tl.tensor) -> tl.tensor:
    return tl.exp(values) if values.dtype == tl.float64 else tl.exp2(values * _LOG2_E)


@triton.jit
def _tanh(values: tl.tensor) -> tl.tensor:
    if _INTERPRETED:  # it has no libdevice
        result = (1 - 2 / (tl.exp(2 * values.to(tl.float64)) + 1)).to(values.dtype)
    else:
        result = libdevice.tanh(values)
    return result


@triton.jit
def scaled(scores: tl.tensor, matrix: Matrix) -> tl.tensor:
    if matrix.is_scaled:
        scores = scores * number(matrix.scale, scores)
    if matrix.is_capped:
        scores = _tanh(scores) * number(matrix.cap, scores)
    return scores


@triton.jit
def load_logits(span: Span, matrix: Matrix) -> tl.tensor:
    """-inf outside the span."""
    if matrix.is_scaled or matrix.is_capped:
        logits = tl.where(span.mask, scaled(load(span, matrix), matrix), -INF)
    else:
        logits = load(span, matrix, -INF)
    return logits


@triton.jit
def store_gradient(span: Span, job: tl.tuple, scores: Matrix, logits: tl.tensor, gradient: tl.tensor) -> None:
    """Takes the logits' gradient back through the scaling, adds `job.addend`, and rounds once."""
    store_sum(span, job, through_scaling(scores, logits, gradient))


@triton.jit
def through_scaling(scores: Matrix, logits: tl.tensor, gradient: tl.tensor) -> tl.tensor:
    if scores.is_capped:
        cap = number(scores.cap, logits)
        gradient = gradient * ((cap - logits) * (1 + logits * (1 / cap)))
    if scores.is_scaled:
        gradient = gradient * number(scores.scale, logits)
    return gradient


@triton.jit
def store_sum(span: Span, job: tl.tuple, gradient: tl.tensor) -> None:
    if job.addend is not None:
        gradient += load(span, job.addend)
    store(span, job.gradient, gradient)


@triton.jit
def shift_of(largest: tl.tensor) -> tl.tensor:
    """What is subtracted before `exp`. A lane may have seen only -inf so far."""
    return tl.where(tl.abs(largest) == INF, 0.0, largest)


@triton.jit
def rebased(total: tl.tensor, largest: tl.tensor, new_largest: tl.tensor) -> tl.tensor:
    """A sum of exponentials, shifted by a new max."""
    return total * exp(largest - shift_of(new_largest))


@triton.jit
def advance(largest: tl.tensor, total: tl.tensor, logits: tl.tensor) -> tl.tuple:
    """Each lane's max and Σ exp(logit - max) after a tile, and the tile less that max."""
    new_largest = tl.maximum(largest, tl.max(logits, 2))
    shifted = logits - shift_of(new_largest)[:, :, None]
    return new_largest, rebased(total, largest, new_largest) + tl.sum(exp(shifted), 2), shifted


@triton.jit
def merge_lanes(largest: tl.tensor, total: tl.tensor) -> tl.tuple:
    row_largest = tl.max(largest, 1)
    return row_largest, tl.sum(rebased(total, largest, row_largest[:, None]), 1)


@triton.jit
def normalizer(largest: tl.tensor, total: tl.tensor) -> tl.tensor:
    """The sum that a softmax divides by. As in eager, a row with an infinite max is NaN throughout."""
    return tl.where(tl.abs(largest) == INF, float("nan"), total)


@triton.jit
def spread(per_row: tl.tensor) -> tl.tensor:
    return per_row[:, None, None]


@triton.jit
def softmax_times(factor: tl.tensor, logits: tl.tensor, largest: tl.tensor, total: tl.tensor) -> tl.tensor:
    return exp(logits - spread(largest)) * spread(factor / total)


@triton.jit
def log_softmax(logits: tl.tensor, largest: tl.tensor, total: tl.tensor) -> tl.tensor:
    return (logits - spread(largest)) - spread(tl.log(total))


@triton.jit
def load_row_values(grid: Grid, pointer: tl.tensor, row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return tl.load(pointer + row, rows, 1.0).to(grid.dtype)


@triton.jit
def live_rows(job: tl.tuple, row: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return exists if job.live is None else tl.load(job.live + row, exists, 0) != 0
