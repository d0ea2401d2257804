"""Whether a walk with the softmax inside the GEMM is quicker with its tail in 8 bits, and with which tiles."""

import math

from thunder_lossfuse._core.query import NO_GRADS, Head
from thunder_lossfuse._core.tensors import compute_dtype
from thunder_lossfuse._planner.hardware import BIAS_COLUMNS, TILE_CLASSES, TILE_GROUPS
from thunder_lossfuse._planner.plan import Plan
from thunder_lossfuse._planner.walk import MOST_NARROW_CHUNKS, Walk, block_classes, evenly, round_up

_BLOCKS_OF_LEAST_WORK = 8  # the host takes as long for so many blocks as for the smallest step that gains
NO_ROOM = "8 bits are no quicker in the tiles that fit the memory. A larger memory_budget would allow them"


class Fp8Sizes:
    def __init__(self, plan: Plan, count: int, sums_bytes: int) -> None:
        """`sums_bytes` is what a row takes beside its exponentials at the default precision."""
        shape, wanted = plan.shape, plan.query.grad_dtypes or NO_GRADS
        self._plan, self._count, self._wanted, self._sums_bytes = plan, count, wanted, sums_bytes
        self._fewest, self._classes = plan.hardware.fewest_in_fp8 or 0, round_up(shape.vocab_size)
        # The features of the two small factors.
        self._of_weights = shape.hidden_size * bool(wanted.hidden) + shape.rank * bool(wanted.adapter_hidden)
        self._of_states = shape.hidden_size * bool(wanted.weight) + shape.rank * bool(wanted.adapter_weight)
        self._of_states += 2 * BIAS_COLUMNS * bool(wanted.bias)
        self._copies = 2 if self._of_states else 1
        self.offers_bytes = 4 * TILE_GROUPS * self._classes // TILE_CLASSES

    def instead_of(self, default: Walk, sums: Head) -> Walk | str:
        """Returns the walk, or why the default one is as quick."""
        if not (self._wanted.hidden or self._wanted.weight):
            return "8 bits are no quicker while the hidden states and the weight are both frozen"
        if reason := self._plan.why_too_small_for_fp8(self._count):
            return reason
        room = self._plan.query.memory_budget or self._default_room(default)
        if not default.from_row_stats:
            if chunks := self._chunks(default, sums, room):
                return chunks
            # Blocks make the logits twice, and so gain only on short chunks.
            if 2 * default.rows >= self._fewest or not self._wanted.weight:
                return NO_ROOM
        return self._blocks(default, sums, room) or NO_ROOM

    def chunk_rows(self, room: int) -> int:
        """First a row has its offers or a sampled class, and then its product or its part of a small factor."""
        shape = self._plan.shape
        beside = max(self.offers_bytes, 2 * (shape.hidden_size + shape.rank))
        rows = (room - self._classes * self._of_weights) // (self._copies * self._classes + self._sums_bytes + beside)
        return max(rows, 0) // TILE_CLASSES * TILE_CLASSES

    def scratch_bytes(self, walk: Walk) -> int:
        classes = round_up(walk.classes)
        tail = self._copies * max(walk.buffer_rows * classes, walk.kept_rows * self._classes)
        factors = classes * self._of_weights + walk.rows * self._of_states if tail else 0
        return tail + factors + walk.rows * (self._sums_bytes + self.offers_bytes)

    def _default_room(self, default: Walk) -> int:
        """Returns the budget that keeps the peak near the default walk's, of which it counts only the large parts."""
        shape, grad_dtypes = self._plan.shape, self._wanted
        weight = shape.vocab_size * shape.hidden_size
        grad = weight * grad_dtypes.weight.itemsize if grad_dtypes.weight else 0
        total = weight * default.grad_dtypes.weight.itemsize if grad else 0
        scratch = default.rows * (round_up(default.classes) * shape.dtype.itemsize + 4 * shape.hidden_size)
        return int(self._plan.hardware.largest_fp8_peak * (total + max(scratch, grad * (total > grad)))) - grad

    def _chunks(self, default: Walk, sums: Head, room: int) -> Walk | None:
        rows, dtype, fewest = self.chunk_rows(room), self._wanted.weight, self._fewest
        if dtype and dtype is not compute_dtype(dtype) and self._count > MOST_NARROW_CHUNKS * rows:
            grad = self._plan.shape.vocab_size * self._plan.shape.hidden_size * dtype.itemsize
            rows, dtype = self.chunk_rows(room - grad) if room >= 2 * grad else 0, compute_dtype(dtype)
        if rows < fewest:
            return None
        rows = evenly(self._count, rows)
        sums = sums._replace(weight=dtype)
        return Walk("fp8", rows, default.classes, rows, sums, epilogue=default.epilogue)

    def _blocks(self, default: Walk, sums: Head, room: int) -> Walk | None:
        """Each row has its gradient's sum in fp32, a product, and its part of a small factor."""
        shape, dtype, hardware = self._plan.shape, self._wanted.weight, self._plan.hardware
        row_bytes = self._sums_bytes + 6 * self._of_weights + self._of_states
        rows = evenly(self._count, room // (2 * row_bytes) if self._plan.query.memory_budget else default.rows)
        if self._count > MOST_NARROW_CHUNKS * rows and dtype is not compute_dtype(dtype):
            if self._plan.query.memory_budget:
                return None
            room, dtype = room - shape.vocab_size * shape.hidden_size * dtype.itemsize, compute_dtype(dtype)
        most = (room - round_up(rows) * row_bytes) // (2 * round_up(rows) + self._of_weights)
        is_little = math.prod((rows, most, shape.hidden_size)) * _BLOCKS_OF_LEAST_WORK < hardware.least_fp8_work
        if is_little or min(rows, most) < self._fewest or most < TILE_CLASSES:
            return None
        return Walk("fp8", rows, block_classes(shape.vocab_size, most), rows, sums._replace(weight=dtype), True)
