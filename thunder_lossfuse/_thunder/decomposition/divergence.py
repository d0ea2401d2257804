"""KL divergence in prims."""

import math

from thunder import clang
from thunder.core import prims
from thunder.core.proxies import TensorProxy

from thunder_lossfuse._core.query import UNSCALED, Scaling
from thunder_lossfuse._core.tasks import Divergence
from thunder_lossfuse._core.tensors import broadcast_shape, cast, compute_dtype, sum_over
from thunder_lossfuse._thunder.decomposition import rows
from thunder_lossfuse._thunder.decomposition.rewrites import gradient_with_row_sum, gradient_without_row_sum
from thunder_lossfuse._thunder.decomposition.rows import LogitRows, Reduction
from thunder_lossfuse._thunder.traces.primitives import Backward, sum_to_shape


class _Distribution:
    """The input or the target. Values are computed at each use, so that only the operand and O(N) are saved."""

    def __init__(self, tensor: TensorProxy, scaling: Scaling | None, is_log: bool, task: Divergence) -> None:
        self.logits = LogitRows(tensor, task.dims, compute_dtype(task.dtype), scaling or UNSCALED)
        self.stats = rows.row_stats(self.logits) if scaling else None
        self._is_log = is_log
        self._shape = broadcast_shape(task.input, task.target)

    def unnormalized_log(self) -> TensorProxy:
        if self.stats:
            return rows.shifted(self.logits, self.stats)
        return self._given() if self._is_log else prims.log(self._given())

    def unnormalized(self) -> TensorProxy:
        return prims.exp(self.unnormalized_log()) if self.stats or self._is_log else self._given()

    def log_probabilities(self) -> TensorProxy:
        return rows.log_probabilities(self.logits, self.stats) if self.stats else self.unnormalized_log()

    def probabilities(self) -> TensorProxy:
        return rows.probabilities(self.logits, self.stats) if self.stats else self.unnormalized()

    def as_gradient(self, broadcast_gradient: TensorProxy) -> TensorProxy:
        tensor = self.logits.tensor
        return cast(sum_to_shape(broadcast_gradient, tensor.shape), tensor.dtype)

    def through_log(self, gradient: TensorProxy) -> TensorProxy:
        """Turns the gradient of the log-probabilities into that of the operand."""
        return gradient_with_row_sum(self.logits, self.stats, gradient) if self.stats else self.as_gradient(gradient)

    def _given(self) -> TensorProxy:
        return clang.expand(cast(self.logits.tensor, self.logits.dtype), self._shape)


def _terms(p: TensorProxy, log_p: TensorProxy, log_q: TensorProxy, log_target: bool) -> TensorProxy:
    # A probability of 0 contributes 0. Eager makes no such exception for a log-probability of -inf.
    return p * ((log_p if log_target else prims.where(log_p == -math.inf, 0.0, log_p)) - log_q)


def kl_div(task: Divergence) -> tuple[TensorProxy, Backward]:
    reduction = Reduction(task)
    q = _Distribution(task.input, task.input_scaling, True, task)
    p = _Distribution(task.target, task.target_scaling, task.log_target, task)

    mass = None  # of each target row, where it is not known to be 1
    if q.stats and task.sums:
        # Normalising after the row sum, not inside it, saves a pass over both operands.
        terms = _terms(p.unnormalized(), p.unnormalized_log(), q.unnormalized_log(), task.log_target)
        losses = sum_over(terms, task.dims)
        if p.stats:
            losses = losses * p.stats.inverse_sum + (q.stats.log_sum - p.stats.log_sum)
        else:
            mass = sum_over(p.probabilities(), task.dims)
            losses = losses + mass * q.stats.log_sum
    else:
        losses = _terms(p.probabilities(), p.log_probabilities(), q.log_probabilities(), task.log_target)

    def backward(grad_output: TensorProxy) -> tuple[TensorProxy, TensorProxy]:
        scale = reduction.backward(grad_output)
        scaled_p = p.probabilities() * scale
        if q.stats and task.sums:
            grad_input = gradient_without_row_sum(
                q.logits, q.stats, scale if mass is None else scale * mass, dense=-scaled_p
            )
        elif q.stats and not p.stats:
            # Never true. nvFuser cannot schedule logits that reach both gradients but not the row sum between them.
            grad_input = q.through_log(prims.where(q.unnormalized_log() > 0, 0.0, -scaled_p))
        else:
            grad_input = q.through_log(-scaled_p)

        log_ratio = p.log_probabilities() - q.log_probabilities()
        if p.stats or task.log_target:
            return grad_input, p.through_log(scaled_p * (log_ratio + 1))
        # p / p is 1, or NaN at a target of 0, where eager's gradient is NaN too.
        given = p.probabilities()
        return grad_input, p.as_gradient((log_ratio + given / given) * scale)

    return reduction.forward(losses), backward
