"""A linear layer as the scores of a task, and a readout of one or two of them."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from thunder_lossfuse._core.options import ReadoutOptions
from thunder_lossfuse._core.tensors import cast, torch_dtype
from thunder_lossfuse._tasks import Projection, Readout, Tensor

Vectors = tuple[Tensor, ...]


def projection(
    operands: Sequence[Tensor | None],
    dtype: torch.dtype,
    budget: int | None,
    uses_kernels: bool,
    rounding: torch.dtype | None = None,
) -> Projection:
    """Of the hidden states, the weight and the bias. A GEMM's result has the dtype of its factors or fp32.

    So an fp32 operand's gradient is never rounded, and any other's is cast afterwards, as in eager.
    """
    hidden, weight, bias = (None if each is None else cast(each, dtype) for each in operands)
    given = [None if each is None else torch_dtype(each) for each in operands]
    gradient_dtypes = tuple(each if each in (None, torch.float32) else dtype for each in given)
    return Projection(hidden, weight, bias, gradient_dtypes, rounding, budget, uses_kernels)


def readout_task(
    scores: Tensor,
    other: Tensor | None,
    labels: Vectors,
    weights: Vectors,
    live: Tensor | None,
    class_weights: Tensor | None,
    options: ReadoutOptions,
) -> Readout:
    views = options.scaling, options.second_scaling, other, options.other_scaling
    return Readout(scores, options.readers, options.dtype, *views, labels, class_weights, live, bool(weights), weights)


def projections(
    operands: Sequence[Tensor | None], other: Sequence[Tensor | None], options: ReadoutOptions, uses_kernels: bool
) -> tuple[Projection, Tensor | None]:
    """`other` is a layer's three operands, or logits, or empty."""
    dtype, other_dtype = options.operand_dtypes
    assert dtype is not None
    scores = projection(operands, dtype, options.memory_budget, uses_kernels)
    if other_dtype is None:
        return scores, next(iter(other), None)
    return scores, replace(projection(other, other_dtype, None, uses_kernels), gradient_dtypes=(None, None, None))
