"""The rules for the spellings of a linear layer, and its operands as the chunks want them."""

import re
from dataclasses import replace
from typing import Any

import torch

from thunder_lossfuse._core.tasks import Tensor
from thunder_lossfuse._core.tensors import are_static, is_empty, permute, reshape, same_sizes
from thunder_lossfuse._recognition.logits import CLASSES_MIXED, Logits
from thunder_lossfuse._recognition.records import Kind, Known, Linear, Refusal
from thunder_lossfuse._recognition.table import is_one, rule

DETACHED = "the logits are detached, or made under no_grad. Compute the loss under the same no_grad"
_ADDED = "another tensor, such as an adapter's output, is added to the logits. Merge it into the weight or the bias"
# Any rows, and one contracted index; then the classes, and that index on either side.
_EQUATION = re.compile(r"(\.\.\.|[a-zA-Z]*)([a-zA-Z]),(?:([a-zA-Z])\2|\2([a-zA-Z]))->\1(?:\3|\4)")


@rule("linear")
def _linear(result: Known, input: Known, weight: Known, bias: Known | None = None) -> Linear | None:
    return Linear(result, input, weight, False, bias) if weight.ndim == 2 and input.ndim else None


@rule("matmul", "mm")
def _matmul(result: Known, input: Known, other: Known) -> Linear | None:
    return Linear(result, input, other, True) if other.ndim == 2 and input.ndim else None


@rule("addmm")
def _addmm(result: Known, input: Known, mat1: Known, mat2: Known) -> Linear:
    return Linear(result, mat1, mat2, True, input)


@rule("einsum")
def _einsum(result: Known, equation: Any, *operands: Any) -> Linear | None:
    operands = tuple(operands[0]) if len(operands) == 1 and isinstance(operands[0], (tuple, list)) else operands
    parts = _EQUATION.fullmatch(equation.replace(" ", "")) if type(equation) is str else None
    if parts is None:
        return None
    (hidden, weight), is_transposed = operands, bool(parts[4])
    letters = parts[1].strip(".") + parts[2] + (parts[3] or parts[4])
    broadcasts = not same_sizes(hidden.shape[-1:], [weight.shape[0 if is_transposed else 1]])
    return None if broadcasts or len({*letters}) < len(letters) else Linear(result, hidden, weight, is_transposed)


@rule("add")
def _bias(result: Known, input: Any, other: Any, *, alpha: Any = None) -> Linear | Refusal | None:
    if not isinstance(input, Known) or not isinstance(other, Known):
        return None
    for product, bias in ((input, other), (other, input)) if is_one(alpha) else ():
        if product.linear and product.linear.bias is None and _is_one_value_a_class(bias, product):
            return replace(product.linear, bias=bias)
    return Refusal(_ADDED)


def _is_one_value_a_class(bias: Known, logits: Known) -> bool:
    is_one_row = 0 < bias.ndim <= logits.ndim and all(are_static(size) and size == 1 for size in bias.shape[:-1])
    return is_one_row and same_sizes(bias.shape[-1:], logits.shape[-1:])


def why_not_in_chunks(linear: Linear, logits: Known) -> str | None:
    product, bias = linear.product, linear.bias
    if not product.dtype.is_floating_point or product.dtype.itemsize < 2 or is_empty(linear.weight.shape):
        return "its weight is empty, or not of fp16, bf16, fp32 or fp64"
    if bias and not _is_one_value_a_class(bias, product):
        return _ADDED
    if any(each.dtype is not product.dtype for each in (logits, bias) if each):
        return "a bias of another dtype is added to its result. Give the bias to the layer"
    if product.is_detached and not logits.is_detached:
        return DETACHED
    return None


def why_no_class_loss(logits: Logits) -> str | None:
    """Returns None if a cross-entropy in chunks can do the steps that are pending on a layer's result."""
    if logits.dims != (logits.root.ndim - 1,):
        return CLASSES_MIXED
    if len(set(logits.roundings)) > 1:
        return "the logits are cast down after a scale or another such cast. Cast once, first"
    return None


def operands_of(linear: Linear) -> list[Tensor | None]:
    """Returns the hidden states, a V×H weight and a flat bias, from before autocast so that no gradient is rounded."""
    weight, turned = _before_transposes(linear.weight)
    weight, turned_earlier = _before_transposes(_before_autocast(weight))
    matrix = permute(weight.tensor, (1, 0)) if linear.is_transposed ^ turned ^ turned_earlier else weight.tensor
    bias = linear.bias and _before_autocast(linear.bias).tensor
    flat_bias = bias if bias is None or bias.ndim == 1 else reshape(bias, bias.shape[-1:])
    return [_before_autocast(linear.hidden).tensor, matrix, flat_bias]


def _before_autocast(operand: Known) -> Known:
    wide = operand.before(Kind.DOWNCAST)
    return wide if wide and wide.dtype is torch.float32 and not operand.is_detached else operand


def _before_transposes(matrix: Known) -> tuple[Known, bool]:
    """Returns the matrix from before them, and whether it is the other way round."""
    turned = False
    while (step := matrix.step) and step.kind is Kind.PERMUTE and not matrix.is_detached:
        matrix, turned = step.source, turned ^ (step.dims == (1, 0))
    return matrix, turned
