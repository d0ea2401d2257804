"""The three rewrites that make cross-entropy one nvFuser kernel in each pass. docs/rewrites.md derives them.

As autograd has it, the forward pass writes log_softmax(z) and gathers from it. The backward pass scatters into zeros,
sums each row of that, and subtracts softmax(z) times the sum.

1. `take_along_axis` comes before the log-softmax, so no log-probability is written.
2. `iota` and `where` stand for the scatter, so the one-hot rows never exist.
3. The row sum is dropped, since it is known beforehand, so the backward pass is pointwise.
"""

import torch
from thunder import clang
from thunder.core import dtypes, prims
from thunder.core.compile_data import using_symbolic_values
from thunder.core.proxies import TensorProxy

from thunder_lossfuse._core.query import UNSCALED
from thunder_lossfuse._core.tensors import Shape, are_static, cast, is_empty, not_recomputed, sum_over, take
from thunder_lossfuse._thunder.decomposition.rows import LogitRows, RowStats, probabilities, shifted
from thunder_lossfuse._thunder.traces.primitives import filled, per_class, per_row


def logit_at_label(
    logits: LogitRows, labels: TensorProxy, in_memory: bool, stats: RowStats | None = None
) -> TensorProxy:
    """The first rewrite: log_softmax(z)[y] is z[y] - max - log_sum, of which this is all but the last term.

    The labels must be in range. nvFuser can gather only from logits that are `in_memory` as they are.
    """
    (dim,) = logits.dims
    if stats and not _can_gather(in_memory and logits.scaling == UNSCALED):
        # Shifted before the sum: nvFuser fails to compile a sum of wide rows that does not wait for their max.
        return _pick(shifted(logits, stats), labels, dim, logits.dtype, in_memory=False)
    picked = _pick(logits.tensor, labels, dim, logits.dtype, in_memory)
    return picked - stats.max if stats else picked


def one_hot(logits: LogitRows, labels: TensorProxy, scale: TensorProxy) -> TensorProxy:
    """The second rewrite: `scale` at each row's label and 0 elsewhere. A comparison fuses, and a scatter does not."""
    shape = logits.tensor.shape
    if is_empty(shape):
        return logits.spread(scale)
    return prims.where(_is_at(labels, shape, *logits.dims), logits.spread(scale), 0.0)


def gradient_without_row_sum(
    logits: LogitRows,
    stats: RowStats,
    mass: TensorProxy,
    at_labels: tuple[TensorProxy, TensorProxy] | None = None,
    dense: TensorProxy | None = None,
    valid: TensorProxy | None = None,
) -> TensorProxy:
    """The third rewrite: g - softmax·Σg, for the log-probabilities' gradient g = one_hot(*at_labels) + dense.

    A loss knows -Σg without reading g: it is the target's `mass`, times the grad_output. The result is exactly 0
    outside the `valid` rows, and is rounded only at the end.
    """
    result = probabilities(logits, stats, mass)
    if at_labels is not None:
        result = result + one_hot(logits, *at_labels)
    if dense is not None:
        result = result + dense
    result = logits.through_scaling(result)
    if valid is not None:
        result = prims.where(logits.spread(valid), result, 0.0)
    return cast(result, logits.tensor.dtype)


def gradient_with_row_sum(logits: LogitRows, stats: RowStats, gradient: TensorProxy) -> TensorProxy:
    """For any other gradient of the log-probabilities, whose rows must be summed after all."""
    return gradient_without_row_sum(logits, stats, -sum_over(gradient, logits.dims), dense=gradient)


def _is_at(indices: TensorProxy, shape: Shape, dim: int) -> TensorProxy:
    """A mask of `shape` that is true at one index along `dim` in each row."""
    count = shape[dim]
    dtype = dtypes.int32 if are_static(count) and count < 2**31 else dtypes.int64
    positions = prims.iota(count, start=0, step=1, device=indices.device, dtype=dtype)
    return per_class(positions, shape, dim) == per_row(cast(indices, dtype), shape, (dim,))


def _can_gather(in_memory: bool) -> bool:
    # Thunder's nvFuser checker of take_along_axis raises on symbolic sizes.
    return in_memory and not using_symbolic_values()


def _pick(values: TensorProxy, indices: TensorProxy, dim: int, dtype: torch.dtype, in_memory: bool) -> TensorProxy:
    if is_empty(values.shape):
        return filled(indices.shape, 0.0, values, dtype)
    if not _can_gather(in_memory):
        return prims.sum(prims.where(_is_at(indices, values.shape, dim), cast(values, dtype), 0.0), (dim,))
    return cast(prims.squeeze(prims.take_along_axis(values, clang.unsqueeze(indices, dim), dim), (dim,)), dtype)


@take.register(TensorProxy)
def _take(table: TensorProxy, indices: TensorProxy, dtype: torch.dtype) -> TensorProxy:
    """The labels' class weights are gathered in the same way."""
    rows = per_class(table, (*indices.shape, table.shape[0]), indices.ndim)
    return not_recomputed(_pick(rows, indices, indices.ndim, dtype, in_memory=True))
