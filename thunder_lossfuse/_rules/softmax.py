"""`softmax`, `log_softmax` and `logsumexp`."""

import math

from thunder.core import prims
from thunder.core.proxies import TensorProxy

from thunder_lossfuse._backends import decomposition as backend
from thunder_lossfuse._backends.decomposition import Logits, Statistics
from thunder_lossfuse._backends.primitives import cast, compute_dtype, sum_over
from thunder_lossfuse._rules.operators import Backward, operator
from thunder_lossfuse._rules.options import SoftmaxOptions


def _read(scores: TensorProxy, options: SoftmaxOptions) -> tuple[Logits, Statistics]:
    logits = Logits(scores, options.dims, compute_dtype(options.dtype))
    return logits, backend.statistics(logits)


def through_log_softmax(logits: Logits, stats: Statistics, gradient: TensorProxy) -> TensorProxy:
    """From the gradient of the log-probabilities to that of the logits."""
    return backend.gradient(logits, stats, -sum_over(gradient, logits.dims), dense=gradient)


@operator
def softmax(scores: TensorProxy, options: SoftmaxOptions) -> tuple[TensorProxy, Backward]:
    logits, stats = _read(scores, options)
    result = cast(backend.probabilities(logits, stats), options.dtype)

    def backward(upstream: TensorProxy) -> tuple[TensorProxy]:
        # Whichever of the input and the result is narrower gets saved.
        narrow_input = scores.dtype.bytes < result.dtype.bytes
        probabilities = backend.probabilities(logits, stats) if narrow_input else cast(result, logits.dtype)
        wide = cast(upstream, logits.dtype)
        expected = sum_over(wide * probabilities, logits.dims)
        return (cast(probabilities * (wide - logits.spread(expected)), scores.dtype),)

    return result, backward


@operator
def log_softmax(scores: TensorProxy, options: SoftmaxOptions) -> tuple[TensorProxy, Backward]:
    logits, stats = _read(scores, options)

    def backward(upstream: TensorProxy) -> tuple[TensorProxy]:
        return (through_log_softmax(logits, stats, cast(upstream, logits.dtype)),)

    return cast(backend.log_probabilities(logits, stats), options.dtype), backward


@operator
def logsumexp(scores: TensorProxy, options: SoftmaxOptions) -> tuple[TensorProxy, Backward]:
    logits, stats = _read(scores, options)
    # An infinite max makes the sum NaN, and is itself the answer.
    stats = Statistics(stats.max, prims.where(prims.abs(stats.max) == math.inf, 1.0, stats.inverse_sum))

    def backward(upstream: TensorProxy) -> tuple[TensorProxy]:
        return (backend.gradient(logits, stats, cast(upstream, logits.dtype)),)

    return cast(stats.max + stats.log_sum, options.dtype), backward
