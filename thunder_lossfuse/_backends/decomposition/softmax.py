"""`softmax`, `log_softmax` and `logsumexp` in prims."""

import math

from thunder.core import prims
from thunder.core.proxies import TensorProxy

from thunder_lossfuse._backends.decomposition import rows
from thunder_lossfuse._backends.decomposition.rows import Logits, Statistics
from thunder_lossfuse._backends.primitives import Backward, sum_over
from thunder_lossfuse._core.tensors import cast, torch_dtype
from thunder_lossfuse._tasks import Softmax, compute_dtype, saves_result


def _read(task: Softmax) -> tuple[Logits, Statistics]:
    logits = Logits(task.scores, task.dims, compute_dtype(task.dtype), task.scaling)
    return logits, rows.statistics(logits)


def through_log_softmax(logits: Logits, stats: Statistics, gradient: TensorProxy) -> TensorProxy:
    """From the gradient of the log-probabilities to that of the scores."""
    return rows.gradient(logits, stats, -sum_over(gradient, logits.dims), dense=gradient)


def softmax(task: Softmax) -> tuple[TensorProxy, Backward]:
    logits, stats = _read(task)
    result = cast(rows.probabilities(logits, stats), task.dtype)

    def backward(upstream: TensorProxy) -> tuple[TensorProxy]:
        from_result = saves_result(task, torch_dtype(task.scores))
        probabilities = cast(result, logits.dtype) if from_result else rows.probabilities(logits, stats)
        wide = cast(upstream, logits.dtype)
        expected = sum_over(wide * probabilities, logits.dims)
        gradient = logits.through_scaling(probabilities * (wide - logits.spread(expected)))
        return (cast(gradient, task.scores.dtype),)

    return result, backward


def log_softmax(task: Softmax) -> tuple[TensorProxy, Backward]:
    logits, stats = _read(task)

    def backward(upstream: TensorProxy) -> tuple[TensorProxy]:
        return (through_log_softmax(logits, stats, cast(upstream, logits.dtype)),)

    return cast(rows.log_probabilities(logits, stats), task.dtype), backward


def logsumexp(task: Softmax) -> tuple[TensorProxy, Backward]:
    logits, stats = _read(task)
    # An infinite max makes the sum NaN, and is itself the answer.
    stats = Statistics(stats.max, prims.where(prims.abs(stats.max) == math.inf, 1.0, stats.inverse_sum))

    def backward(upstream: TensorProxy) -> tuple[TensorProxy]:
        return (rows.gradient(logits, stats, cast(upstream, logits.dtype)),)

    return cast(stats.max + stats.log_sum, task.dtype), backward
