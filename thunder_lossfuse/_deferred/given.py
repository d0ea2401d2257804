"""A teacher whose probabilities, or their logarithms, are an ordinary tensor. Its softmax, if it had one, ran unseen.

Any such row is a softmax times its own sum. So the table is told of a softmax, and each statistic is then corrected.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from thunder_lossfuse._core.tensors import compute_dtype
from thunder_lossfuse._deferred.head import numbers
from thunder_lossfuse._deferred.lazy import Needed
from thunder_lossfuse._deferred.vectors import in_rows
from thunder_lossfuse._head.gemms import pieces
from thunder_lossfuse._planner.packing import Column, Request
from thunder_lossfuse._recognition.logits import is_matrix
from thunder_lossfuse._recognition.records import Kind, Known, Step
from thunder_lossfuse._recognition.rows import RowSet


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Given(Known):
    """The logits of which the `source` is taken to be a softmax."""

    source: Tensor
    holds_logarithms: bool


def as_softmax(known: Known, kind: Kind, other: Known) -> Known:
    """Returns it as it is unless it is an ordinary tensor that could be the other's teacher."""
    tensor = known.tensor
    if tensor.is_meta or not is_matrix(known) or known.shape != other.shape or not known.is_detached:
        return known
    meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    root = Given(meta, True, source=tensor, holds_logarithms=kind is Kind.LOG_SOFTMAX)
    return Known(meta, True, step=Step(kind, root, (tensor.ndim - 1,)))


class GivenTeacher:
    """A copy of given logits, for the rows of a student's head that its reader has."""

    def __init__(self, given: Given, rows: RowSet) -> None:
        source, self.number = given.source.detach(), next(numbers)
        matrix, wide = source.reshape(-1, source.shape[-1]), compute_dtype(source.dtype)
        # The logarithm of a probability needs more bits than the probability.
        logits = torch.empty_like(
            matrix, dtype=source.dtype if given.holds_logarithms else wide, memory_format=torch.contiguous_format
        )
        self._logits, self._log_sums = Column(rows, logits), matrix.new_empty(len(matrix), dtype=wide)
        for part in pieces(*logits.shape):
            logits[part] = own = matrix[part].to(wide) if given.holds_logarithms else matrix[part].to(wide).log()
            self._log_sums[part] = own.logsumexp(-1)
        # Logarithms that are far from those of a distribution would cancel in the correction.
        if not (self._log_sums.abs() < 1 if given.holds_logarithms else self._log_sums < math.inf).all():
            raise Needed("the tensor beside them holds neither probabilities nor their logarithms")

    def in_rows(self, rows: RowSet) -> Tensor:
        return in_rows(rows, [self._logits])

    def corrected(self, request: Request, value: Tensor) -> Tensor:
        log_sum, is_teachers = self._log_sums, request.sides[0].teacher is not None
        if request.tangent is not None:  # no constant has a derivative
            return value * log_sum.exp() if is_teachers else value
        if not is_teachers:
            return value - log_sum
        value = value if request.name == "cross_entropy" else value + log_sum
        return value.masked_fill(log_sum == -math.inf, 0.0) * log_sum.exp()
