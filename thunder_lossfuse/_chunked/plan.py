"""How large the chunks are. The budget bounds the memory above the operands, their gradients and O(N) vectors."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch

from thunder_lossfuse._chunked.products import suits_gemm
from thunder_lossfuse._chunked.rows import Rows
from thunder_lossfuse._core.tasks import Head, Tensor, compute_dtype
from thunder_lossfuse._kernels.head import ADAPTER_CLASSES, HIGHEST_RANK_IN_ONE_READ, TILE_CLASSES

# A row of logits takes a multiple of this many elements, so that each starts at a cache line whatever V is.
_LINE = 128
# Each chunk reads and writes the whole weight gradient. Without a budget, a chunk has the rows that make this cheap.
_DEFAULT_ROWS = {"cuda": 4096, "cpu": 512}
# With fewer rows than this, that costs more than computing the logits a second time.
_FEWEST_ROWS = {"cuda": 512, "cpu": 1}
# Each chunk rounds a half-precision sum, and so does the upstream gradient. Four roundings err twice as much as one.
_MOST_NARROW_CHUNKS = 3
_STRETCH = 1.5  # of the default chunk, where that spares the fp32 sum
_BUFFER_STEP = 512  # rows
_TEACHER_PARTS = 4  # a teacher's logits are made for a part of a chunk at a time
# With the softmax inside the GEMM, a walk that needs no whole row of logits takes more rows, and then few classes.
_ROWS_OF_BLOCKS, _CLASSES_OF_BLOCKS = 4, 2  # times a default chunk's rows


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


def default_chunk_bytes(head: Head) -> int:
    return _DEFAULT_ROWS[head.device.type] * head.shape[-1] * head.hidden.itemsize


def copies_weight(head: Head, rows: Rows) -> bool:
    """Whether a padded, contiguous copy pays, and leaves most of the budget."""
    classes, width = head.weight.shape
    # cuBLAS adds a bias for free only to a contiguous result.
    pads_for_bias = head.uses_kernels and head.bias is not None and classes % _LINE != 0 and rows.count > width
    pads_for_bias = pads_for_bias and not head.has_wide_logits
    fits = head.budget is None or head.budget >= 3 * padded(classes) * width * head.weight.itemsize
    return fits and (pads_for_bias or not suits_gemm(head.weight))


def adds_bias_apart(weight: Tensor, budget: int | None) -> bool:
    """cuBLAS may round before it adds a bias to a strided result. Chunks and blocks must then both do so."""
    return weight.is_cuda and budget is not None and len(weight) % _LINE != 0


def part_of(buffer: Tensor, rows: int, classes: int) -> Tensor:
    """Views the buffer as a matrix with padded rows, which is contiguous if they need no padding."""
    return buffer.as_strided((rows, classes), (padded(classes), 1))


def buffer_rows(head: Head, rows: Rows, size: int) -> int:
    """Rounds a chunk's rows up. Ignored labels vary their count, and torch's allocator keeps a block for each size."""
    if rows.index is None or head.budget is not None or head.device.type == "cpu":
        return size
    return min(-(-size // _BUFFER_STEP) * _BUFFER_STEP, math.prod(head.shape[:-1]))


def inner_rows(head: Head, size: int, has_teacher: bool) -> int:
    """Says for how many of a chunk's rows a teacher's logits, and wide ones, exist at once. They need no large GEMM."""
    if not (head.has_wide_logits or (has_teacher and not head.budget)):
        return size
    if head.budget:
        return math.ceil(size / _TEACHER_PARTS)
    parts = _TEACHER_PARTS * head.logits_dtype.itemsize // head.hidden.itemsize
    return _evenly(size, math.ceil(max(size, _DEFAULT_ROWS[head.device.type]) / parts))


def chunks(head: Head, rows: Rows, teacher: Tensor | None, in_gemm: bool = False, extras: int = 0) -> Chunks:
    """Plans chunks of whole rows. If the weight gradient's sum does not fit beside them, blocks must make it."""
    dtype, budget, count = head.gradient_dtypes[1], head.budget, rows.count
    sum_dtype, default = dtype and compute_dtype(dtype), _DEFAULT_ROWS[head.device.type]
    if budget is None:
        if sum_dtype is not dtype and count <= _MOST_NARROW_CHUNKS * _STRETCH * default:
            return Chunks(_evenly(count, int(_STRETCH * default)), dtype)
        return Chunks(_evenly(count, default), sum_dtype)

    logit_bytes, state_bytes = _bytes(head, rows, head.gradient_dtypes[0], teacher, _TEACHER_PARTS)
    if in_gemm:  # beside the states are their scaled copy, and then their gradient in fp32
        state_bytes = _sums_bytes(head, rows, extras) + 4 * head.hidden.shape[-1]
        state_bytes += 4 * rank_in_one_read(head) * -(-head.shape[-1] // ADAPTER_CLASSES)
    row_bytes = padded(head.shape[-1]) * logit_bytes + state_bytes
    size = budget // row_bytes
    if dtype is None or count <= _MOST_NARROW_CHUNKS * size:
        return Chunks(_evenly(count, size), dtype)
    gradient_bytes = head.weight.numel() * dtype.itemsize
    if sum_dtype is not dtype:
        # The sum stands in for the gradient until it is rounded, and then both exist.
        size = (budget - gradient_bytes) // row_bytes if budget >= 2 * gradient_bytes else 0
    if size >= _FEWEST_ROWS[head.device.type]:
        return Chunks(_evenly(count, size), sum_dtype)
    return Chunks(_evenly(count, (budget + gradient_bytes) // row_bytes), None)  # the gradient does not exist yet


def rank_in_one_read(head: Head) -> int:
    """Returns the adapter's rank if one kernel gives both its gradients, or else 0."""
    rank = head.adapter_weight.shape[1] if head.adapter_weight is not None and all(head.gradient_dtypes[3:]) else 0
    return rank if rank <= HIGHEST_RANK_IN_ONE_READ else 0


def blocks(head: Head, rows: Rows, teacher: Tensor | None) -> Blocks:
    """Plans blocks of some rows and some classes, with about as many of each."""
    dtype, budget = head.gradient_dtypes[1], head.budget
    assert dtype is not None and budget is not None
    logit_bytes, state_bytes = _bytes(head, rows, None, teacher)
    size = _evenly(rows.count, min(math.isqrt(2 * budget // logit_bytes), budget // max(1, 3 * state_bytes)))
    sum_dtype = dtype if rows.count <= _MOST_NARROW_CHUNKS * size else compute_dtype(dtype)
    class_bytes = size * logit_bytes + (0 if sum_dtype is dtype else head.weight.shape[1] * sum_dtype.itemsize)
    classes = (budget - size * state_bytes) // class_bytes // _LINE * _LINE
    return Blocks(size, min(max(classes, _LINE), padded(head.shape[-1])), sum_dtype)


def rows_without_logits(head: Head, rows: Rows, extras: int) -> int:
    """Says how many rows a GEMM takes at once if it keeps only their sums of exponentials."""
    default = _ROWS_OF_BLOCKS * _DEFAULT_ROWS[head.device.type]
    return _evenly(rows.count, min(default, head.budget // _sums_bytes(head, rows, extras)) if head.budget else default)


def blocks_in_gemm(head: Head, rows: Rows) -> Blocks | None:
    """Plans blocks of many rows and few classes, which give all the gradients in one walk, if they fit the budget."""
    dtype, (classes, width), default = head.gradient_dtypes[1], head.weight.shape, _DEFAULT_ROWS[head.device.type]
    assert dtype is not None
    if head.budget is None:
        size = _evenly(rows.count, _ROWS_OF_BLOCKS * default)
        is_narrow = rows.count <= _MOST_NARROW_CHUNKS * size
        # Fewer rows take more classes, or the host would need longer to launch a block than the GPU to compute it.
        most_classes = _CLASSES_OF_BLOCKS * default * (_ROWS_OF_BLOCKS * default // buffer_rows(head, rows, size))
        return Blocks(size, _whole_tiles(classes, most_classes), dtype if is_narrow else torch.float32)
    itemsize = head.hidden.itemsize
    state_bytes = width * (itemsize * rows.are_copied(head.hidden) + 4 * (head.gradient_dtypes[0] is not None))
    size = _evenly(rows.count, head.budget // (2 * max(state_bytes, TILE_CLASSES * itemsize)))
    most_classes = (head.budget - size * state_bytes) // (size * itemsize)
    if most_classes < TILE_CLASSES or rows.count > _MOST_NARROW_CHUNKS * size:
        return None
    return Blocks(size, _whole_tiles(classes, most_classes), dtype)


def _whole_tiles(classes: int, most: int) -> int:
    tiles = -(-classes // TILE_CLASSES)
    return math.ceil(tiles / math.ceil(tiles / max(1, most // TILE_CLASSES))) * TILE_CLASSES


def _sums_bytes(head: Head, rows: Rows, extras: int) -> int:
    """A row holds a sum and some extras for each tile of classes, and perhaps a copy of its hidden state."""
    classes, width = head.weight.shape
    return 4 * (1 + extras) * -(-classes // TILE_CLASSES) + width * head.hidden.itemsize * rows.are_copied(head.hidden)


def parts(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def _bytes(
    head: Head, rows: Rows, gradient_dtype: torch.dtype | None, teacher: Tensor | None, parts: int = 1
) -> tuple[int, int]:
    """Returns the scratch bytes that each logit takes, and those that each row takes. Wide logits come in `parts`."""
    beside, state_bytes = 0, _state_bytes(head, rows, gradient_dtype)
    if isinstance(teacher, Head):
        beside = _logit_bytes(teacher, teacher.logits_dtype)
        state_bytes += _state_bytes(teacher, rows, None)
    elif teacher is not None:
        beside = teacher.itemsize * rows.are_copied(teacher)
    if head.has_wide_logits:
        beside = math.ceil((beside + _logit_bytes(head, head.logits_dtype)) / parts)
    return _logit_bytes(head, head.hidden.dtype) + beside, state_bytes


def _logit_bytes(head: Head, dtype: torch.dtype) -> int:
    temporaries = dtype.itemsize // 2 if head.device.type == "cpu" else 0
    return dtype.itemsize + temporaries + (head.rounding.itemsize if head.rounding else 0)


def _state_bytes(head: Head, rows: Rows, gradient_dtype: torch.dtype | None) -> int:
    """A row holds a copy of its hidden state, and later that state's gradient on the way to its place."""
    copy = head.hidden.itemsize * rows.are_copied(head.hidden)
    widened = 4 if head.device.type == "cpu" and head.hidden.itemsize < 4 else 0
    gradient = gradient_dtype.itemsize if gradient_dtype and rows.index is not None else 0
    return head.hidden.shape[-1] * (max(copy, gradient) + widened)


def _evenly(count: int, most: int) -> int:
    """Returns the size of equal parts, in whole tiles of a GEMM where that takes no more parts."""
    most = max(most, 1)
    even = math.ceil(count / math.ceil(count / most))
    return min(padded(even), count) if padded(even) <= most else even


def naming_the_budget(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the cure to an error for lack of memory. The function's first argument is a task."""

    @wraps(function)
    def call(task: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return function(task, *args, **kwargs)
        except torch.OutOfMemoryError as error:
            if hasattr(task.logits, "budget"):
                cure = f"A smaller memory_budget (now {task.logits.budget}) bounds its scratch memory, in bytes"
                error.args = (f"thunder_lossfuse: the fused linear layer ran out of memory. {cure}.\n{error}",)
            raise

    return call
