"""Cross-entropy over class labels, of logits that a linear layer makes from hidden states."""

from collections.abc import Sequence

import torch
from thunder.core.proxies import TensorProxy

from thunder_lossfuse._backends import choice, linear
from thunder_lossfuse._backends.primitives import Backward, cast, torch_dtype
from thunder_lossfuse._rules.cross_entropy import label_task
from thunder_lossfuse._rules.labels import weight_gradient
from thunder_lossfuse._rules.operators import operator
from thunder_lossfuse._rules.options import ProjectionOptions
from thunder_lossfuse._tasks import Projection, Tensor


def projection(
    operands: Sequence[Tensor | None],
    dtype: torch.dtype,
    budget: int | None,
    uses_kernels: bool,
    rounding: torch.dtype | None = None,
) -> Projection:
    """Of the hidden states, the weight and the bias. Each gradient gets its operand's dtype, however wide."""
    hidden, weight, bias = (None if each is None else cast(each, dtype) for each in operands)
    gradient_dtypes = tuple(None if each is None else torch_dtype(each) for each in operands)
    return Projection(hidden, weight, bias, gradient_dtypes, rounding, budget, uses_kernels)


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
    result, backward = linear.trace(label_task(scores, target, weight, options, for_kernels=True))
    return result, lambda upstream: (*backward(upstream), None, weight_gradient(weight, upstream))
