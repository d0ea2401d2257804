"""A teacher whose probabilities, or their logarithms, are an ordinary tensor. Its softmax, if it had one, ran unseen.

Any such row is a softmax times its own sum. So the table is told of a softmax, and each statistic is then corrected.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from thunder_lossfuse._chunked.products import pieces
from thunder_lossfuse._core.tasks import compute_dtype
from thunder_lossfuse._deferred.lazy import Needed
from thunder_lossfuse._deferred.quantities import Formula
from thunder_lossfuse._deferred.vectors import Rows, numbers
from thunder_lossfuse._recognition.logits import Logits, is_matrix
from thunder_lossfuse._recognition.records import Kind, Known, Step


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


class Teacher:
    """A copy of given logits, in the rows of a student's head."""

    def __init__(self, given: Given, student: Logits) -> None:
        source, self.number = given.source.detach(), next(numbers)
        *rows, classes = source.shape
        index = student.to_root_rows(torch.arange(math.prod(rows), device=source.device).view(rows))
        matrix, wide = source.reshape(-1, classes), compute_dtype(source.dtype)
        # The logarithm of a probability needs more bits than the probability.
        logits = matrix.new_empty(index.numel(), classes, dtype=source.dtype if given.holds_logarithms else wide)
        log_sums = matrix.new_empty(index.numel(), dtype=wide)
        for part in pieces(*logits.shape):
            own = matrix[index.reshape(-1)[part]].to(wide)
            logits[part] = own = own if given.holds_logarithms else own.log_()
            log_sums[part] = own.logsumexp(-1)
        # Logarithms that are far from those of a distribution would cancel in the correction.
        is_usual = log_sums.abs() < 1 if given.holds_logarithms else log_sums < math.inf
        if not is_usual.all():
            raise Needed("the tensor beside them holds neither probabilities nor their logarithms")
        self._logits, self._log_sums = logits.view(*index.shape, classes), log_sums

    def operands(self) -> Tensor:
        return self._logits

    def corrected(self, formula: Formula, value: Tensor, rows: Rows) -> Tensor:
        log_sum = rows.of(self._log_sums)
        if formula.tangent is not None:  # no constant has a derivative
            return value * log_sum.exp() if formula.p.is_teachers else value
        if not formula.p.is_teachers:
            return value - log_sum
        value = value if formula.name == "cross_entropy" else value + log_sum
        return value.masked_fill(log_sum == -math.inf, 0.0) * log_sum.exp()
