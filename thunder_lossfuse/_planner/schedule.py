"""The walks over a head's logits, once the rows that take part are counted: their back end, tiles and buffers.

The memory budget bounds what is allocated above the operands, their gradients and vectors of length N.
"""

import math
from functools import cached_property, lru_cache

import torch

from thunder_lossfuse._core.query import NO_GRADS, Head
from thunder_lossfuse._core.tensors import compute_dtype
from thunder_lossfuse._planner.fp8 import NO_ROOM, Fp8Sizes
from thunder_lossfuse._planner.hardware import (
    ADAPTER_CLASSES,
    FP8_ROW_STATS,
    HEAD_ROW_STATS,
    HIGHEST_RANK_IN_ONE_READ,
    MASK_WORDS,
    TILE_CLASSES,
)
from thunder_lossfuse._planner.plan import OTHER_SMOOTHING, OTHER_STATISTICS, HeadShape, Plan
from thunder_lossfuse._planner.walk import MOST_NARROW_CHUNKS, BackendName, Walk, block_classes, evenly, round_up

_BUFFER_STEP = 512  # rows. Ignored labels vary their count, and torch's allocator keeps a block for each size.
_TEACHER_PARTS = 4  # a teacher's logits are made for a part of a chunk at a time
# With the softmax inside the GEMM, a walk that needs no whole row of logits takes more rows, and then few classes.
_ROWS_OF_BLOCKS, _CLASSES_OF_BLOCKS = 4, 2  # times a default chunk's rows
_IN_EPILOGUE = ("cross_entropy", "log_prob_sum", "argmax")  # each takes one more number for each tile and row


def bucket(count: int) -> int:
    """Rounds a count of rows up a little, so that steps with about as many share a schedule."""
    return round_up(count, min(TILE_CLASSES, 1 << max(count.bit_length() - 6, 0)))


@lru_cache(4096)
def schedule(
    plan: Plan,
    count: int,
    is_compacted: bool,
    with_grads: bool,
    row_stats: int,
    has_class_weights: bool,
    may_keep: bool = False,
    kept: Walk | None = None,
) -> tuple[Walk, ...]:
    """Takes the number of rows, and whether they are gathered from among others.

    A backward pass may have so many `row_stats` for each row, and the walk of a forward pass that has `kept` rows.
    A walk without gradients has the chunks of the one with them, so that their values have the same bits.
    """
    scheduler, query = _Scheduler(plan, min(count, plan.shape.rows), is_compacted), plan.query
    reason = plan.why_no_fp8 if query.precision else None
    needs_grad = with_grads or plan.prepares or query.is_summed
    # The epilogue has a class weight only at the label.
    if has_class_weights and (not query.loss or query.loss.smoothing):
        reason = reason or (OTHER_SMOOTHING if query.loss else OTHER_STATISTICS)
    elif needs_grad and not plan.has_grad_in_gemm:
        reason = reason or OTHER_STATISTICS
    elif plan.has_epilogue and (walks := scheduler.in_gemm(row_stats > 0)):
        if not with_grads:
            return (scheduler.before_backward(may_keep),)
        return scheduler.after_kept(scheduler.in_fp8(walks, row_stats), kept)
    reason = reason or scheduler.why_unsuited() or NO_ROOM
    return tuple(walk._replace(why_no_fp8=reason) for walk in scheduler.after_gemm(with_grads))


def scratch_bytes(plan: Plan, walk: Walk, count: int) -> int:
    """Adds up a walk's large buffers, as the scheduler has sized them."""
    shape, wanted = plan.shape, (plan.query.grad_dtypes or NO_GRADS).weight
    scheduler = _Scheduler(plan, count, is_compacted=count < shape.rows)
    total = walk.grad_dtypes.weight if walk.grad_dtypes.weight is not wanted else None
    wider_sum = shape.vocab_size * shape.hidden_size * (total.itemsize - wanted.itemsize) if total and wanted else 0
    return scheduler.buffer_bytes(walk) + wider_sum


class _Scheduler:
    def __init__(self, plan: Plan, count: int, is_compacted: bool) -> None:
        self._plan = plan
        self._query, self._shape, self._teacher, self._hardware = plan.query, plan.shape, plan.teacher, plan.hardware
        self._count, self._is_compacted, self._has_kernels = count, is_compacted, plan.has_kernels
        self._wanted, self._budget = plan.query.grad_dtypes or NO_GRADS, plan.query.memory_budget
        # A bias's and an adapter weight's gradients are small, so they are always added up in fp32.
        bias, adapter = (dtype and compute_dtype(dtype) for dtype in (self._wanted.bias, self._wanted.adapter_weight))
        self._sums = self._wanted._replace(bias=bias, adapter_weight=adapter)
        if plan.query.split:  # so are the hidden states', until the ranks have summed them
            self._sums = self._sums.map_rows(compute_dtype)
        self._is_wide = plan.query.widens_logits and plan.shape.dtype.itemsize < 4
        names = () if plan.query.loss else [statistic.name for statistic in plan.query.statistics]
        self._epilogue = tuple(name for name in _IN_EPILOGUE if name in names)

    def after_gemm(self, with_grads: bool) -> tuple[Walk, ...]:
        """Chunks; and under a small budget, blocks for the weight's gradient, of which only one need be in fp32."""
        if copies_weight := self._copies_weight():
            self._budget = self._budget and self._budget - self._padded_weight_bytes()
        logit_bytes, hidden_bytes = self._bytes(self._sums.hidden, _TEACHER_PARTS)
        rows, sum_dtype = self._chunks(logit_bytes, hidden_bytes)
        walk = self._walk("cublas" if self._has_kernels else "torch", rows, self._shape.vocab_size)
        walk = walk._replace(inner_rows=self._inner_rows(rows), copies_weight=copies_weight)
        if not with_grads:
            return (walk,)
        walk = walk._replace(grad_dtypes=self._sums._replace(weight=sum_dtype))
        if sum_dtype or not self._wanted.weight:
            return (walk,)
        rows, classes, sum_dtype = self._blocks()
        blocks = Walk(walk.backend, rows, classes, rows, Head(weight=self._wanted.weight), True, rows, copies_weight)
        return walk._replace(blocks_follow=True), blocks._replace(block_sum_dtype=sum_dtype)

    def why_unsuited(self) -> str | None:
        """Why the operands rule out the softmax inside the GEMM, and with it 8 bits."""
        shape = self._shape
        if not (shape.weights_are_aligned and (shape.hidden_is_aligned or self._is_compacted)):
            return "8 bits need operands with contiguous rows that are aligned to 16 bytes"
        # The blocks have no adapter.
        return "8 bits need a frozen weight beside an adapter" if shape.rank and self._wanted.weight else None

    def in_gemm(self, has_row_stats: bool) -> tuple[Walk, ...]:
        """Chunks of exponentials; or, given the row statistics, blocks of the gradient. Empty if neither fits."""
        shape, wanted = self._shape, self._wanted
        if self.why_unsuited():
            return ()
        fuses_adapter = bool(wanted.adapter_hidden and wanted.adapter_weight) and shape.rank <= HIGHEST_RANK_IN_ONE_READ
        # Beside the hidden states are their scaled copy, and then their gradient in fp32.
        hidden_bytes = self._sums_bytes() + 4 * shape.hidden_size
        hidden_bytes += 4 * shape.rank * fuses_adapter * math.ceil(shape.vocab_size / ADAPTER_CLASSES)
        rows, sum_dtype = self._chunks(self._logit_bytes(shape.dtype), hidden_bytes)
        if wanted.weight and (has_row_stats or not sum_dtype) and (blocks := self._blocks_in_gemm()):
            return (blocks,) if has_row_stats else (self.values_in_gemm("in_gemm"), blocks)
        if wanted.weight and not sum_dtype:
            return ()
        chunks = self._walk("in_gemm", rows, shape.vocab_size, self._sums._replace(weight=sum_dtype))
        return (chunks._replace(epilogue=() if has_row_stats else self._epilogue, fuses_adapter=fuses_adapter),)

    def in_fp8(self, walks: tuple[Walk, ...], row_stats: int) -> tuple[Walk, ...]:
        """Replaces the walks with the softmax inside the GEMM, if 8 bits are permitted and the quicker."""
        if not self._query.precision:
            return walks
        found = self._plan.why_no_fp8 or self._fp8.instead_of(walks[-1], self._sums)
        if isinstance(found, Walk) and found.from_row_stats and row_stats == HEAD_ROW_STATS:  # it has no picks
            found = NO_ROOM
        if isinstance(found, str):
            return tuple(walk._replace(why_no_fp8=found) for walk in walks)
        return (self.values_in_gemm("fp8"), found) if found.from_row_stats and not row_stats else (found,)

    def before_backward(self, may_keep: bool) -> Walk:
        """A forward pass that prepares nothing. For blocks, it finds any picks, and keeps the rows that fit."""
        if self._query.is_summed or not self._wanted.weight or not (walks := self.in_gemm(has_row_stats=True)):
            return self.values_in_gemm("in_gemm")
        (later,) = self.in_fp8(walks, FP8_ROW_STATS)
        walk = self.values_in_gemm(later.backend)
        if not (may_keep and self._budget and later.from_row_stats):
            return walk
        fitting = self._fp8.chunk_rows if later.backend == "fp8" else lambda room: room // self._chunk_row_bytes()
        if fitting(self._budget) >= self._count:
            return walk._replace(kept_rows=self._count)
        rows = min(walk.rows, self._hardware.chunk_rows)  # of the others, whose sums need room beside those
        kept = fitting(self._budget - rows * self._values_bytes(walk.backend)) // TILE_CLASSES * TILE_CLASSES
        return walk._replace(rows=rows, kept_rows=kept) if kept >= 2 * self._hardware.fewest_chunk_rows else walk

    def after_kept(self, walks: tuple[Walk, ...], kept: Walk | None) -> tuple[Walk, ...]:
        """The blocks of a backward pass have only the rows that its forward pass has not kept."""
        blocks = walks[0]
        if not kept or not blocks.from_row_stats or blocks.backend != kept.backend:
            return walks
        if (others := self._count - kept.kept_rows) > (MOST_NARROW_CHUNKS - 1) * blocks.rows:
            return walks
        rows = evenly(max(others, 1), blocks.rows)
        return (blocks._replace(kept_rows=kept.kept_rows, rows=rows, buffer_rows=rows),)

    def values_in_gemm(self, backend: BackendName) -> Walk:
        """It keeps only a few numbers of each tile, so it takes many rows at once."""
        most = (_ROWS_OF_BLOCKS // 2 if backend == "fp8" else _ROWS_OF_BLOCKS) * self._hardware.chunk_rows
        rows = self._evenly(min(most, self._budget // self._values_bytes(backend)) if self._budget else most)
        return Walk(backend, rows, self._shape.vocab_size, buffer_rows=0, epilogue=self._epilogue)

    def buffer_bytes(self, walk: Walk) -> int:
        shape, classes = self._shape, round_up(walk.classes)
        if walk.backend == "fp8":
            return self._fp8.scratch_bytes(walk)
        if walk.backend == "in_gemm":
            logits = max(walk.buffer_rows * classes, walk.kept_rows * round_up(shape.vocab_size))
            sums = self._mask_bytes() if walk.from_row_stats else self._sums_bytes()
            return logits * shape.dtype.itemsize + walk.rows * (sums + 4 * shape.hidden_size * any(walk.grad_dtypes))
        logit_bytes, hidden_bytes = self._bytes(walk.grad_dtypes.hidden, wide_parts=1)
        own = self._logit_bytes(shape.dtype)
        tile = classes * (walk.buffer_rows * own + walk.inner_rows * (logit_bytes - own))
        return tile + walk.rows * hidden_bytes + self._padded_weight_bytes() * walk.copies_weight

    def _values_bytes(self, backend: BackendName) -> int:
        return self._sums_bytes() + (self._fp8.offers_bytes if backend == "fp8" else 0)

    def _chunk_row_bytes(self) -> int:
        """Beside a row's exponentials are its sums, its scaled hidden state, and then that state's gradient in fp32."""
        shape = self._shape
        return round_up(shape.vocab_size) * shape.dtype.itemsize + self._sums_bytes() + 4 * shape.hidden_size

    @cached_property
    def _fp8(self) -> Fp8Sizes:
        return Fp8Sizes(self._plan, self._count, self._sums_bytes())

    def _walk(self, backend: BackendName, rows: int, classes: int, sums: Head = NO_GRADS) -> Walk:
        return Walk(backend, rows, classes, self._buffer_rows(rows), sums)

    def _buffer_rows(self, rows: int) -> int:
        if not self._is_compacted or self._budget is not None or self._hardware.is_cpu:
            return rows
        return min(round_up(rows, _BUFFER_STEP), self._shape.rows)

    def _chunks(self, logit_bytes: int, hidden_bytes: int) -> tuple[int, torch.dtype | None]:
        """Returns a chunk's rows, and the dtype of the weight gradient's sum, or None if that does not fit too."""
        dtype, budget, default = self._wanted.weight, self._budget, self._hardware.chunk_rows
        sum_dtype = dtype and compute_dtype(dtype)
        if budget is None:
            longest = int(self._hardware.chunk_stretch * default)
            if sum_dtype is not dtype and self._count <= MOST_NARROW_CHUNKS * longest:
                return self._evenly(longest), dtype
            return self._evenly(default), sum_dtype
        row_bytes = round_up(self._shape.vocab_size) * logit_bytes + hidden_bytes
        rows = budget // row_bytes
        if dtype is None or self._count <= MOST_NARROW_CHUNKS * rows:
            return self._evenly(rows), dtype
        grad_bytes = self._shape.vocab_size * self._shape.hidden_size * dtype.itemsize
        if sum_dtype is not dtype:  # the sum stands in for the gradient until it is rounded, and then both exist
            rows = (budget - grad_bytes) // row_bytes if budget >= 2 * grad_bytes else 0
        if rows >= self._hardware.fewest_chunk_rows:
            return self._evenly(rows), sum_dtype
        return self._evenly((budget + grad_bytes) // row_bytes), None  # the gradient does not exist yet

    def _inner_rows(self, rows: int) -> int:
        if not (self._is_wide or (self._teacher and not self._budget)):
            return rows
        if self._budget:
            return math.ceil(rows / _TEACHER_PARTS)
        parts = _TEACHER_PARTS * (2 if self._is_wide else 1)
        return evenly(rows, math.ceil(max(rows, self._hardware.chunk_rows) / parts))

    def _blocks(self) -> tuple[int, int, torch.dtype]:
        """Returns about as many rows as classes, and the dtype of a block's sum."""
        dtype, budget, (logit_bytes, hidden_bytes) = self._wanted.weight, self._budget or 0, self._bytes(None, 1)
        rows = self._evenly(min(math.isqrt(2 * budget // logit_bytes), budget // max(1, 3 * hidden_bytes)))
        sum_dtype = dtype if self._count <= MOST_NARROW_CHUNKS * rows else compute_dtype(dtype)
        class_bytes = rows * logit_bytes + (0 if sum_dtype is dtype else self._shape.hidden_size * sum_dtype.itemsize)
        classes = (budget - rows * hidden_bytes) // class_bytes // TILE_CLASSES * TILE_CLASSES
        return rows, min(max(classes, TILE_CLASSES), round_up(self._shape.vocab_size)), sum_dtype

    def _blocks_in_gemm(self) -> Walk | None:
        """Blocks of many rows and few classes give all the gradients in one walk, if they fit the budget."""
        shape, default, itemsize = self._shape, self._hardware.chunk_rows, self._shape.dtype.itemsize
        if self._budget is None:
            rows = self._evenly(_ROWS_OF_BLOCKS * default)
            # Fewer rows take more classes, or the host would need longer to launch a block than the GPU to compute it.
            most_classes = _CLASSES_OF_BLOCKS * default * (_ROWS_OF_BLOCKS * default // self._buffer_rows(rows))
        else:
            hidden_bytes = shape.hidden_size * (itemsize * self._is_copied(shape) + 4 * bool(self._wanted.hidden))
            hidden_bytes += self._mask_bytes()
            rows = self._evenly(self._budget // (2 * max(hidden_bytes, TILE_CLASSES * itemsize)))
            most_classes = (self._budget - rows * hidden_bytes) // (rows * itemsize)
        is_narrow = self._count <= MOST_NARROW_CHUNKS * rows
        if self._budget and (most_classes < TILE_CLASSES or not is_narrow):
            return None
        classes = block_classes(shape.vocab_size, most_classes)
        sums = self._sums if is_narrow else self._sums._replace(weight=torch.float32)
        return self._walk("in_gemm", rows, classes, sums)._replace(from_row_stats=True)

    def _copies_weight(self) -> bool:
        """Whether a padded, contiguous copy pays, and leaves most of the budget."""
        shape = self._shape
        # cuBLAS adds a bias for free only to a contiguous result.
        has_ragged_bias = self._has_kernels and shape.has_bias and shape.vocab_size % TILE_CLASSES != 0
        pads_for_bias = has_ragged_bias and self._count > shape.hidden_size and not self._is_wide
        fits = self._budget is None or self._budget >= 3 * self._padded_weight_bytes()
        return fits and (pads_for_bias or not shape.weight_suits_gemm)

    def _padded_weight_bytes(self) -> int:
        return round_up(self._shape.vocab_size) * self._shape.hidden_size * self._shape.dtype.itemsize

    def _bytes(self, grad_dtype: torch.dtype | None, wide_parts: int) -> tuple[int, int]:
        """Returns the scratch bytes that each logit of a tile takes, and those that each of its rows takes."""
        beside, hidden_bytes, teacher = 0, self._hidden_bytes(self._shape, grad_dtype), self._teacher
        if teacher and teacher.hidden_size:
            beside = self._logit_bytes(compute_dtype(teacher.dtype) if self._query.widens_logits else teacher.dtype)
            hidden_bytes += self._hidden_bytes(teacher, None)
        elif teacher:
            beside = teacher.dtype.itemsize * self._is_copied(teacher)
        if self._query.edits and self._query.edits.tanh_scale:  # for the slopes
            beside += compute_dtype(self._shape.dtype).itemsize
        if self._is_wide:
            beside = math.ceil((beside + self._logit_bytes(torch.float32)) / wide_parts)
        return self._logit_bytes(self._shape.dtype) + beside, hidden_bytes

    def _logit_bytes(self, dtype: torch.dtype) -> int:
        temporaries = dtype.itemsize // 2 if self._hardware.is_cpu else 0
        return dtype.itemsize + temporaries + (self._query.rounding.itemsize if self._query.rounding else 0)

    def _hidden_bytes(self, shape: HeadShape, grad_dtype: torch.dtype | None) -> int:
        """A row holds a copy of its hidden state, and later that state's gradient on the way to its place."""
        widened = 4 if self._hardware.is_cpu and shape.dtype.itemsize < 4 else 0
        grad = grad_dtype.itemsize if grad_dtype and self._is_compacted else 0
        return shape.hidden_size * (max(shape.dtype.itemsize * self._is_copied(shape), grad) + widened)

    def _sums_bytes(self) -> int:
        """A row holds the epilogue's numbers for each tile of classes, and perhaps a copy of its hidden state."""
        shape, tiles = self._shape, math.ceil(self._shape.vocab_size / TILE_CLASSES)
        copy = shape.hidden_size * shape.dtype.itemsize * self._is_copied(shape)
        return 4 * (1 + len(self._epilogue)) * tiles + self._mask_bytes() + copy

    def _mask_bytes(self) -> int:
        return 4 * MASK_WORDS * math.ceil(self._shape.vocab_size / TILE_CLASSES) if self._shape.replaced else 0

    def _is_copied(self, shape: HeadShape) -> bool:
        return self._is_compacted or not shape.is_contiguous

    def _evenly(self, most: int) -> int:
        return evenly(self._count, most)
