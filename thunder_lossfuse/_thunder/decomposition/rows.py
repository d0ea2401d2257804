"""Row statistics in prims.

Each function widens the logits afresh. A widened tensor shared between the forward and the backward pass would be
saved, at twice the size of the logits.
"""

import math
from dataclasses import dataclass

import torch
from thunder.core import prims
from thunder.core.proxies import TensorProxy

from thunder_lossfuse._core.query import UNSCALED, Scaling
from thunder_lossfuse._core.statistics import scaled, through_scaling
from thunder_lossfuse._core.tasks import CrossEntropy, Divergence
from thunder_lossfuse._core.tensors import (
    Dims,
    cast,
    compute_dtype,
    is_empty,
    not_recomputed,
    row_shape,
    sum_all,
    sum_over,
)
from thunder_lossfuse._thunder.traces.primitives import filled, per_row


@dataclass(frozen=True)
class LogitRows:
    """A tensor read as rows of logits, before their scaling."""

    tensor: TensorProxy
    dims: Dims  # the class dimensions
    dtype: torch.dtype  # of the arithmetic
    scaling: Scaling = UNSCALED

    def values(self) -> TensorProxy:
        return scaled(cast(self.tensor, self.dtype), self.scaling, prims.tanh)

    def through_scaling(self, gradient: TensorProxy) -> TensorProxy:
        return through_scaling(gradient, self.values(), self.scaling)

    def spread(self, values: TensorProxy) -> TensorProxy:
        return per_row(values, self.tensor.shape, self.dims)

    def filled_rows(self, value: float) -> TensorProxy:
        return filled(row_shape(self.tensor.shape, self.dims), value, self.tensor, self.dtype)


@dataclass(frozen=True)
class RowStats:
    """One value a row. The max stays apart from the sum: at 1e8, adding the two would round the sum away."""

    max: TensorProxy
    inverse_sum: TensorProxy  # 1 / Σ exp(x - max)

    @property
    def log_sum(self) -> TensorProxy:
        return -prims.log(self.inverse_sum)


def row_max(logits: LogitRows) -> TensorProxy:
    wide = logits.values()
    # Adding zeros avoids two crashes of nvFuser: on expanded logits, and on logits that the program also sums.
    return prims.amax(wide + filled(wide.shape, 0.0, wide, wide.dtype), logits.dims) if logits.dims else wide


def row_stats(logits: LogitRows) -> RowStats:
    if is_empty(logits.tensor.shape):
        return RowStats(logits.filled_rows(-math.inf), logits.filled_rows(1.0))
    maximum = row_max(logits)
    sum_exp = sum_over(prims.exp(logits.values() - logits.spread(maximum)), logits.dims)
    return RowStats(maximum, not_recomputed(prims.reciprocal(sum_exp)))


def shifted(logits: LogitRows, stats: RowStats) -> TensorProxy:
    return logits.values() - logits.spread(stats.max)


def weighted_sum(logits: LogitRows, stats: RowStats, coefficients: TensorProxy | None) -> TensorProxy:
    """Σ coefficient·(x - max) of each row; no coefficients means ones."""
    terms = shifted(logits, stats)
    return sum_over(terms if coefficients is None else terms * coefficients, logits.dims)


def log_probabilities(logits: LogitRows, stats: RowStats) -> TensorProxy:
    return shifted(logits, stats) - logits.spread(stats.log_sum)


def probabilities(logits: LogitRows, stats: RowStats, scale: TensorProxy | None = None) -> TensorProxy:
    """The softmax, times one `scale` a row."""
    factor = stats.inverse_sum if scale is None else stats.inverse_sum * scale
    return prims.exp(shifted(logits, stats)) * logits.spread(factor)


class Reduction:
    """`none`, `sum` or a mean of the rows' losses, forward and backward."""

    def __init__(self, task: CrossEntropy | Divergence) -> None:
        self._sums = task.sums
        self._dtype = task.dtype
        self._divisor = task.divisor
        # A division in each thread would slow nvFuser's backward kernel.
        self._inverse = (
            not_recomputed(prims.reciprocal(task.divisor)) if isinstance(task.divisor, TensorProxy) else None
        )

    def forward(self, losses: TensorProxy) -> TensorProxy:
        return cast(self._divided(sum_all(losses) if self._sums else losses), self._dtype)

    def backward(self, grad_output: TensorProxy) -> TensorProxy:
        """Returns the grad_output of each row's loss, which is a single value if they were summed."""
        return self._divided(cast(grad_output, compute_dtype(self._dtype)))

    def _divided(self, value: TensorProxy) -> TensorProxy:
        if self._inverse is not None:
            return value * self._inverse
        return value if self._divisor is None else value / self._divisor
