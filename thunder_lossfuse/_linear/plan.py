"""How large the chunks are. The budget bounds the memory above the operands, their gradients and O(N) vectors."""

import math
from dataclasses import dataclass

import torch

from thunder_lossfuse._linear.products import suits_gemm
from thunder_lossfuse._linear.rows import Rows
from thunder_lossfuse._tasks import Projection, Tensor, compute_dtype

# A row of logits takes a multiple of this many elements, so that each starts at a cache line whatever V is.
_LINE = 128
# Each chunk reads and writes the whole weight gradient. Without a budget, a chunk has the rows that make this cheap.
_DEFAULT_ROWS = {"cuda": 4096, "cpu": 512}
# Below this, that costs more than computing the logits a second time.
_FEWEST_ROWS = {"cuda": 512, "cpu": 1}
# Each chunk rounds a half-precision sum, and so does the upstream value. Four roundings err twice as much as one.
_MOST_NARROW_CHUNKS = 3
_STRETCH = 1.5  # of the default chunk, where that spares the fp32 sum
_BUFFER_STEP = 512  # rows
_OTHER_PARTS = 4  # without a budget, a teacher's logits are made for a part of a chunk at a time


@dataclass(frozen=True)
class Chunks:
    rows: int
    sum_dtype: torch.dtype | None  # of the weight gradient; None if the chunks do not compute it


@dataclass(frozen=True)
class Blocks:
    rows: int
    classes: int
    sum_dtype: torch.dtype


def padded(classes: int) -> int:
    return -(-classes // _LINE) * _LINE


def default_chunk_bytes(scores: Projection) -> int:
    return _DEFAULT_ROWS[scores.device.type] * scores.shape[-1] * scores.hidden.itemsize


def copies_weight(scores: Projection, rows: Rows) -> bool:
    """Whether a padded, contiguous copy pays, and leaves most of the budget."""
    classes, width = scores.weight.shape
    # cuBLAS adds a bias for free only to a contiguous result.
    pads_for_bias = scores.uses_kernels and scores.bias is not None and classes % _LINE != 0 and rows.count > width
    fits = scores.budget is None or scores.budget >= 3 * padded(classes) * width * scores.weight.itemsize
    return fits and (pads_for_bias or not suits_gemm(scores.weight))


def adds_bias_apart(weight: Tensor, budget: int | None) -> bool:
    """cuBLAS may round before it adds a bias to a strided result. Chunks and blocks must then both do so."""
    return weight.is_cuda and budget is not None and len(weight) % _LINE != 0


def part_of(buffer: Tensor, rows: int, classes: int) -> Tensor:
    """A matrix with padded rows, which is contiguous if they need no padding."""
    return buffer.as_strided((rows, classes), (padded(classes), 1))


def buffer_rows(scores: Projection, rows: Rows, size: int) -> int:
    """For chunks of `size` rows. Ignored labels vary that, and torch's allocator keeps a block for each larger size."""
    if rows.index is None or scores.budget is not None or scores.device.type == "cpu":
        return size
    return min(-(-size // _BUFFER_STEP) * _BUFFER_STEP, math.prod(scores.shape[:-1]))


def other_rows(scores: Projection, size: int) -> int:
    """For how many of a chunk's rows the other scores exist at once. Their GEMM has no weight gradient to sum."""
    most = max(size, _DEFAULT_ROWS[scores.device.type]) / _OTHER_PARTS
    return size if scores.budget else _evenly(size, math.ceil(most))


def chunks(scores: Projection, rows: Rows, other: Tensor | None) -> Chunks:
    """Of whole rows. If the budget cannot hold the weight gradient's sum beside them, `blocks` must follow."""
    dtype, budget, count = scores.gradient_dtypes[1], scores.budget, rows.count
    sum_dtype, default = dtype and compute_dtype(dtype), _DEFAULT_ROWS[scores.device.type]
    if budget is None:
        if sum_dtype is not dtype and count <= _MOST_NARROW_CHUNKS * _STRETCH * default:
            return Chunks(_evenly(count, int(_STRETCH * default)), dtype)
        return Chunks(_evenly(count, default), sum_dtype)

    logit_bytes, state_bytes = _bytes(scores, rows, scores.gradient_dtypes[0], other)
    row_bytes = padded(scores.shape[-1]) * logit_bytes + state_bytes
    size = budget // row_bytes
    if dtype is None or count <= _MOST_NARROW_CHUNKS * size:
        return Chunks(_evenly(count, size), dtype)
    gradient_bytes = scores.weight.numel() * dtype.itemsize
    if sum_dtype is not dtype:
        # The sum stands in for the gradient until it is rounded, and then both exist.
        size = (budget - gradient_bytes) // row_bytes if budget >= 2 * gradient_bytes else 0
    if size >= _FEWEST_ROWS[scores.device.type]:
        return Chunks(_evenly(count, size), sum_dtype)
    return Chunks(_evenly(count, (budget + gradient_bytes) // row_bytes), None)  # the gradient does not exist yet


def blocks(scores: Projection, rows: Rows, other: Tensor | None) -> Blocks:
    """Of some rows and some classes, about as many of each."""
    dtype, budget = scores.gradient_dtypes[1], scores.budget
    assert dtype is not None and budget is not None
    logit_bytes, state_bytes = _bytes(scores, rows, None, other)
    size = _evenly(rows.count, min(math.isqrt(2 * budget // logit_bytes), budget // max(1, 3 * state_bytes)))
    sum_dtype = dtype if rows.count <= _MOST_NARROW_CHUNKS * size else compute_dtype(dtype)
    class_bytes = size * logit_bytes + (0 if sum_dtype is dtype else scores.weight.shape[1] * sum_dtype.itemsize)
    classes = (budget - size * state_bytes) // class_bytes // _LINE * _LINE
    return Blocks(size, min(max(classes, _LINE), padded(scores.shape[-1])), sum_dtype)


def parts(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def _bytes(scores: Projection, rows: Rows, gradient_dtype: torch.dtype | None, other: Tensor | None) -> tuple[int, int]:
    """For each logit, and for each row."""
    logit_bytes, state_bytes = _logit_bytes(scores), _state_bytes(scores, rows, gradient_dtype)
    if isinstance(other, Projection):
        return logit_bytes + _logit_bytes(other), state_bytes + _state_bytes(other, rows, None)
    return logit_bytes + (0 if other is None else other.itemsize * rows.are_copied(other)), state_bytes


def _logit_bytes(scores: Projection) -> int:
    own = scores.hidden.itemsize
    temporaries = own // 2 if scores.device.type == "cpu" else 0
    return own + temporaries + (scores.rounding.itemsize if scores.rounding else 0)


def _state_bytes(scores: Projection, rows: Rows, gradient_dtype: torch.dtype | None) -> int:
    """For a row's copy of its hidden state, or later for its gradient on the way to its place."""
    copy = scores.hidden.itemsize * rows.are_copied(scores.hidden)
    widened = 4 if scores.device.type == "cpu" and scores.hidden.itemsize < 4 else 0
    gradient = gradient_dtype.itemsize if gradient_dtype and rows.index is not None else 0
    return scores.hidden.shape[-1] * (max(copy, gradient) + widened)


def _evenly(count: int, most: int) -> int:
    """The size of equal parts, in whole tiles of a GEMM where that takes no more of them."""
    most = max(most, 1)
    even = math.ceil(count / math.ceil(count / most))
    return min(padded(even), count) if padded(even) <= most else even
