"""KL divergence: what the reduction means."""

import math

from thunder_lossfuse._core.options import DivergenceOptions
from thunder_lossfuse._core.tensors import broadcast_shape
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
