"""Row statistics and gradients in prims.

Each function widens the logits afresh. A widened tensor shared between the forward and the backward pass would be
saved, at twice the size of the logits.
"""

import math
from dataclasses import dataclass

import torch
from thunder.core import prims
from thunder.core.proxies import TensorProxy

from thunder_lossfuse import _formulas
from thunder_lossfuse._backends.primitives import can_gather, filled, held, is_at, per_row, pick, sum_over
from thunder_lossfuse._core.tensors import cast, is_empty
from thunder_lossfuse._tasks import UNSCALED, Dims, Scaling, row_shape


@dataclass(frozen=True)
class Logits:
    """A tensor read as rows of class scores."""

    tensor: TensorProxy
    dims: Dims  # the class dimensions
    dtype: torch.dtype  # of the arithmetic
    scaling: Scaling = UNSCALED

    def values(self) -> TensorProxy:
        return _formulas.scaled(cast(self.tensor, self.dtype), self.scaling, prims.tanh)

    def through_scaling(self, gradient: TensorProxy) -> TensorProxy:
        return _formulas.through_scaling(gradient, self.values(), self.scaling)

    def spread(self, values: TensorProxy) -> TensorProxy:
        return per_row(values, self.tensor.shape, self.dims)

    def filled_rows(self, value: float) -> TensorProxy:
        return filled(row_shape(self.tensor.shape, self.dims), value, self.tensor, self.dtype)


@dataclass(frozen=True)
class Statistics:
    """One value a row. The max stays apart from the sum: at 1e8, adding the two would round the sum away."""

    max: TensorProxy
    inverse_sum: TensorProxy  # 1 / Σ exp(x - max)

    @property
    def log_sum(self) -> TensorProxy:
        return -prims.log(self.inverse_sum)


def row_max(logits: Logits) -> TensorProxy:
    wide = logits.values()
    # Adding zeros avoids two crashes of nvFuser: on expanded logits, and on logits that the program also sums.
    return prims.amax(wide + filled(wide.shape, 0.0, wide, wide.dtype), logits.dims) if logits.dims else wide


def statistics(logits: Logits) -> Statistics:
    if is_empty(logits.tensor.shape):
        return Statistics(logits.filled_rows(-math.inf), logits.filled_rows(1.0))
    largest = row_max(logits)
    sum_exp = sum_over(prims.exp(logits.values() - logits.spread(largest)), logits.dims)
    return Statistics(largest, held(prims.reciprocal(sum_exp)))


def at_label(logits: Logits, labels: TensorProxy, gather: bool, stats: Statistics | None = None) -> TensorProxy:
    """The logit at each row's label, less the row's max if `stats` is given. The labels must be in range."""
    (dim,) = logits.dims
    if stats and not can_gather(gather and logits.scaling == UNSCALED):
        # Shifted before the sum: nvFuser fails to compile a sum of wide rows that does not wait for their max.
        return pick(shifted(logits, stats), labels, dim, logits.dtype, gather=False)
    picked = pick(logits.tensor, labels, dim, logits.dtype, gather)
    return picked - stats.max if stats else picked


def shifted(logits: Logits, stats: Statistics) -> TensorProxy:
    return logits.values() - logits.spread(stats.max)


def weighted_sum(logits: Logits, stats: Statistics, coefficients: TensorProxy | None) -> TensorProxy:
    """Σ coefficient·(x - max) of each row; no coefficients means ones."""
    terms = shifted(logits, stats)
    return sum_over(terms if coefficients is None else terms * coefficients, logits.dims)


def log_probabilities(logits: Logits, stats: Statistics) -> TensorProxy:
    return shifted(logits, stats) - logits.spread(stats.log_sum)


def probabilities(logits: Logits, stats: Statistics, scale: TensorProxy | None = None) -> TensorProxy:
    """The softmax, times one `scale` a row."""
    factor = stats.inverse_sum if scale is None else stats.inverse_sum * scale
    return prims.exp(shifted(logits, stats)) * logits.spread(factor)


def one_hot(logits: Logits, labels: TensorProxy, scale: TensorProxy) -> TensorProxy:
    """`scale` at each row's label and 0 elsewhere. A comparison fuses into a pointwise kernel; a scatter does not."""
    shape = logits.tensor.shape
    if is_empty(shape):
        return logits.spread(scale)
    (dim,) = logits.dims
    return prims.where(is_at(labels, shape, dim), logits.spread(scale), 0.0)


def gradient(
    logits: Logits,
    stats: Statistics,
    softmax_scale: TensorProxy,
    *,
    at_labels: tuple[TensorProxy, TensorProxy] | None = None,
    dense: TensorProxy | None = None,
    live: TensorProxy | None = None,
) -> TensorProxy:
    """softmax_scale·softmax + one_hot(*at_labels) + dense, exactly 0 outside the `live` rows.

    Pointwise, and rounded to the logits' dtype only at the end.
    """
    result = probabilities(logits, stats, softmax_scale)
    if at_labels is not None:
        result = result + one_hot(logits, *at_labels)
    if dense is not None:
        result = result + dense
    result = logits.through_scaling(result)
    if live is not None:
        result = prims.where(logits.spread(live), result, 0.0)
    return cast(result, logits.tensor.dtype)
