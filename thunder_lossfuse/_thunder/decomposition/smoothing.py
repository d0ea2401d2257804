"""The N×V steps of label smoothing: each row's Σ w·(x - max), and the class weights w in the gradient.

Every logit then needs a weight too. On wide rows that slows both of nvFuser's kernels, and each has a remedy here.
"""

import math
from functools import reduce

import torch
from thunder.core import dtypes, prims
from thunder.core.proxies import TensorProxy

from thunder_lossfuse._core.query import UNSCALED
from thunder_lossfuse._core.tensors import are_static, cast, is_empty, not_recomputed, sum_over
from thunder_lossfuse._thunder.decomposition import rows
from thunder_lossfuse._thunder.decomposition.rows import LogitRows, RowStats
from thunder_lossfuse._thunder.traces.primitives import per_class
from thunder_lossfuse._thunder.traces.registry import opaque

# On an H100, blocks of 16,000 to 21,000 classes are fastest, and those of 8,000 or 32,000 about 12% slower.
_WIDEST_BLOCK = 24576
_VECTOR_WIDTH = 8  # half-precision values in a 16-byte load


class Smoothing:
    stats: RowStats
    weighted_sum: TensorProxy

    def __init__(self, logits: LogitRows, weight: TensorProxy | None, logits_in_memory: bool) -> None:
        self._logits = logits
        self._weight_parts: tuple[TensorProxy, ...] = () if weight is None else (weight,)
        count = _block_count(logits) if weight is not None and logits_in_memory else 1
        if weight is None or count == 1:
            self.stats = rows.row_stats(logits)
            self.weighted_sum = rows.weighted_sum(logits, self.stats, self.class_weights())
            return
        if logits.tensor.dtype.bytes == 2 and weight.dtype.bytes == 4:
            weight, high, low = _split_weight(weight)
            self._weight_parts = (high, low)
        self.stats, self.weighted_sum = _statistics_by_blocks(logits, weight, count)

    def class_weights(self) -> TensorProxy | None:
        """Returns them in the shape of the logits, and exact enough for a gradient in the logits' dtype."""
        if not self._weight_parts:
            return None
        weight = reduce(prims.add, (cast(part, self._logits.dtype) for part in self._weight_parts))
        return per_class(weight, self._logits.tensor.shape, *self._logits.dims)


def _block_count(logits: LogitRows) -> int:
    """Into how many equal, aligned blocks to cut a row; 1 if it is narrow or does not divide."""
    shape = logits.tensor.shape
    if logits.scaling != UNSCALED or logits.dims != (len(shape) - 1,) or is_empty(shape) or not are_static(shape[-1]):
        return 1
    fewest = math.ceil(shape[-1] / _WIDEST_BLOCK)
    return next((count for count in range(fewest, 2 * fewest) if shape[-1] % (_VECTOR_WIDTH * count) == 0), 1)


def _statistics_by_blocks(logits: LogitRows, weight: TensorProxy, count: int) -> tuple[RowStats, TensorProxy]:
    """Reduces each block of a row by itself and merges the results, so that no thread block waits for another."""
    (dim,) = logits.dims
    blocks = LogitRows(_as_blocks(logits.tensor, count), (dim + 1,), logits.dtype)
    weight = cast(_as_blocks(weight, count), logits.dtype)
    block_max = rows.row_max(blocks)
    shift = prims.where(block_max == -math.inf, 0.0, block_max)  # a whole block may be masked
    shifted = cast(blocks.tensor, logits.dtype) - blocks.spread(shift)
    block_sum = sum_over(prims.exp(shifted), blocks.dims)
    weighted = sum_over(shifted * prims.broadcast_in_dim(weight, shifted.shape, (dim, dim + 1)), blocks.dims)

    maxima = LogitRows(block_max, (dim,), logits.dtype)
    row_max = rows.row_max(maxima)
    sum_exp = sum_over(block_sum * prims.exp(block_max - maxima.spread(row_max)), (dim,))
    weighted = weighted + (shift - maxima.spread(row_max)) * per_class(sum_over(weight, (1,)), shift.shape, dim)
    return RowStats(row_max, not_recomputed(prims.reciprocal(sum_exp))), sum_over(weighted, (dim,))


# Opaque, because nvFuser reads out of bounds when one region both reshapes a dimension and gathers along it.
_as_blocks = opaque(
    "lossfuse_view_as_blocks",
    lambda tensor, count: TensorProxy(like=tensor, shape=(*tensor.shape[:-1], count, tensor.shape[-1] // count)),
    lambda tensor, count: tensor.unflatten(-1, (count, -1)),
)


def _with_bfloat16_parts(weight: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The weights, and two parts whose sum has 16 of their bits.

    nvFuser's widest operand sets its vector width, so fp32 weights would halve it. The weights are returned too
    because Thunder keeps in the forward pass only what the loss depends on.
    """
    high = weight.to(torch.bfloat16)
    return weight, high, torch.sub(weight, high, out=torch.empty_like(high))


_split_weight = opaque(
    "lossfuse_split_weight",
    lambda weight: tuple(TensorProxy(like=weight, dtype=dtype) for dtype in (weight.dtype, *[dtypes.bfloat16] * 2)),
    _with_bfloat16_parts,
)
