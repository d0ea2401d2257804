"""KL divergence Σ p·(log p - log q), from log-probabilities or straight from logits."""

import math

from thunder.core.proxies import TensorProxy

from thunder_lossfuse._backends import choice
from thunder_lossfuse._backends.primitives import Backward, broadcast_shape
from thunder_lossfuse._rules.operators import operator
from thunder_lossfuse._rules.options import DivergenceOptions
from thunder_lossfuse._tasks import Divergence, Tensor


def divergence_task(input: Tensor, target: Tensor, options: DivergenceOptions) -> Divergence:
    divisor = None
    if options.reduction == "mean":
        divisor = math.prod(broadcast_shape(input, target))
    elif options.reduction == "batchmean" and input.ndim:
        divisor = input.shape[0]
    scalings = options.input_scaling, options.target_scaling
    sums = options.reduction != "none"
    return Divergence(input, target, options.dims, *scalings, options.log_target, options.dtype, sums, divisor)


@operator
def kl_div(input: TensorProxy, target: TensorProxy, options: DivergenceOptions) -> tuple[TensorProxy, Backward]:
    return choice.trace(divergence_task(input, target, options), options.stands_alone)
