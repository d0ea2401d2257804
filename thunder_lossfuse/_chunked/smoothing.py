"""Label smoothing for the softmax inside the GEMM. Its uniform target is linear in the logits, so it needs none."""

import torch
from torch import Tensor

from thunder_lossfuse._chunked import products
from thunder_lossfuse._core.tasks import Head
from thunder_lossfuse._kernels.head import BIAS_COLUMNS, UNIFORM, UNIFORM_ROWS, Smoothing


def of_head(head: Head, amount: float) -> Smoothing:
    """The mean class has the mean logit."""
    classes = len(head.weight)
    mean_weight = _weighted_sums(head.weight.new_ones(classes, BIAS_COLUMNS), head.weight)[0].div_(classes)
    return Smoothing(amount, mean_weight, None if head.bias is None else head.bias.mean(dtype=torch.float32))


def add_rows(
    chunk: Tensor, states: Tensor, coefficients: Tensor, scaled_states: Tensor | None, scaled_ones: Tensor | None
) -> None:
    """Fills the last rows of the factors of the weight's and the bias's gradients with the uniform target's term.

    It cancels much of the softmax's, so it must meet that inside the GEMM, before anything is rounded.
    """
    chunk[-UNIFORM_ROWS:] = 1
    uniform = coefficients[:, UNIFORM]
    if scaled_states is not None:
        parts = states.new_zeros(len(states), BIAS_COLUMNS)
        _split(uniform, parts.T[:UNIFORM_ROWS])
        _split(_weighted_sums(parts, states).sum(0), scaled_states[-UNIFORM_ROWS:])
    if scaled_ones is not None:
        _split(uniform.sum(), scaled_ones[-UNIFORM_ROWS:].zero_()[:, 0])


def _weighted_sums(weights: Tensor, matrix: Tensor) -> Tensor:
    """Of the matrix's rows, for each column of `weights`. torch's column sum takes memory of its own."""
    sums = matrix.new_empty(BIAS_COLUMNS, matrix.shape[1], dtype=torch.float32)
    products.weight_gradient(weights, matrix, sums, adds=False)
    return sums


def _split(values: Tensor, out: Tensor) -> None:
    """Into two parts, which together have 16 bits."""
    high, low = out.unbind()
    torch.sub(values, high.copy_(values), out=low)
