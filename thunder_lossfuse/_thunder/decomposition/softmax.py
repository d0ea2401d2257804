"""`softmax`, `log_softmax` and `logsumexp` in prims."""

import math

from thunder.core import prims
from thunder.core.proxies import TensorProxy

from thunder_lossfuse._core.tasks import Softmax
from thunder_lossfuse._core.tensors import cast, compute_dtype, sum_over
from thunder_lossfuse._thunder.decomposition import rows
from thunder_lossfuse._thunder.decomposition.rewrites import gradient_with_row_sum, gradient_without_row_sum
from thunder_lossfuse._thunder.decomposition.rows import LogitRows, RowStats
from thunder_lossfuse._thunder.traces.primitives import Backward


def _read(task: Softmax) -> tuple[LogitRows, RowStats]:
    logits = LogitRows(task.logits, task.dims, compute_dtype(task.dtype), task.scaling)
    return logits, rows.row_stats(logits)


def softmax(task: Softmax) -> tuple[TensorProxy, Backward]:
    logits, stats = _read(task)
    result = cast(rows.probabilities(logits, stats), task.dtype)

    def backward(grad_output: TensorProxy) -> tuple[TensorProxy]:
        from_result = task.saves_result()
        probabilities = cast(result, logits.dtype) if from_result else rows.probabilities(logits, stats)
        wide = cast(grad_output, logits.dtype)
        expected = sum_over(wide * probabilities, logits.dims)
        gradient = logits.through_scaling(probabilities * (wide - logits.spread(expected)))
        return (cast(gradient, task.logits.dtype),)

    return result, backward


def log_softmax(task: Softmax) -> tuple[TensorProxy, Backward]:
    logits, stats = _read(task)

    def backward(grad_output: TensorProxy) -> tuple[TensorProxy]:
        return (gradient_with_row_sum(logits, stats, cast(grad_output, logits.dtype)),)

    return cast(rows.log_probabilities(logits, stats), task.dtype), backward


def logsumexp(task: Softmax) -> tuple[TensorProxy, Backward]:
    logits, stats = _read(task)
    # An infinite max makes the sum NaN, and is itself the answer.
    stats = RowStats(stats.max, prims.where(prims.abs(stats.max) == math.inf, 1.0, stats.inverse_sum))

    def backward(grad_output: TensorProxy) -> tuple[TensorProxy]:
        return (gradient_without_row_sum(logits, stats, cast(grad_output, logits.dtype)),)

    return cast(stats.max + stats.log_sum, task.dtype), backward
