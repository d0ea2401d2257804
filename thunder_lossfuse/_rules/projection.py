"""Cross-entropy over class labels, of logits that a linear layer makes from hidden states."""

from thunder.core.proxies import TensorProxy

from thunder_lossfuse._backends import choice, linear
from thunder_lossfuse._backends.primitives import Backward
from thunder_lossfuse._core.heads import projection
from thunder_lossfuse._core.options import ProjectionOptions
from thunder_lossfuse._rules.labels import traced_label_task, weight_gradient
from thunder_lossfuse._rules.operators import operator


@operator
def linear_cross_entropy(
    hidden: TensorProxy,
    linear_weight: TensorProxy,
    bias: TensorProxy | None,
    target: TensorProxy,
    weight: TensorProxy | None,
    options: ProjectionOptions,
) -> tuple[TensorProxy, Backward]:
    settings = options.operand_dtype, options.memory_budget, choice.chunks_take_kernels(hidden.device), options.rounding
    scores = projection((hidden, linear_weight, bias), *settings)
    result, backward = linear.trace(traced_label_task(scores, target, weight, options, for_kernels=True))
    return result, lambda upstream: (*backward(upstream), None, weight_gradient(weight, upstream))
