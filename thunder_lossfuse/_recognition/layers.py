"""The rules for the spellings of a linear layer, and its operands as the chunks want them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import torch

from thunder_lossfuse._core.query import Head
from thunder_lossfuse._core.tensors import (
    Tensor,
    are_static,
    cast,
    is_empty,
    permute,
    reshape,
    same_sizes,
    side_by_side,
    sizes,
    sliced,
    torch_dtype,
)
from thunder_lossfuse._recognition.logits import CLASSES_MIXED, Logits
from thunder_lossfuse._recognition.records import Kind, Known, Linear, Refusal, is_one, rule
from thunder_lossfuse._recognition.steps import CASTS

DETACHED = "the logits are detached, or made under no_grad. Compute the loss under the same no_grad"
_ADDED = (
    "a tensor is added to the logits that differs between rows and is no plain linear layer's result, as under DoRA "
    "or beside a quantised head. Merge it into the weight"
)
_UNCAST = (
    "a bias or an adapter of another dtype is added to its result. Give the bias to the layer, or cast the sum back"
)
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
def _bias(result: Known, input: object, other: object, *, alpha: object = None) -> Linear | Refusal | None:
    if not isinstance(input, Known) or not isinstance(other, Known):
        return None
    for product, bias in ((input, other), (other, input)) if is_one(alpha) else ():
        if (linear := product.linear) and not (linear.bias or linear.derivation) and is_one_a_class(bias, product):
            return replace(linear, bias=bias, skipped=(*linear.skipped, product))
    return (is_one(alpha) and (_adapted(input, other) or _adapted(other, input))) or Refusal(_ADDED)


def _width(linear: Linear) -> int:
    return sizes(linear.weight.shape)[0 if linear.is_transposed else 1]


def _layer_behind(known: Known, *kinds: Kind) -> Logits | None:
    """Its steps may stop no gradient that the layer would otherwise get."""
    found = Logits(known, (known.ndim - 1,)).unwound(lambda step, _: step.kind in (Kind.SAME, *kinds))
    return found if found.root.linear and found.is_detached <= found.root.is_detached else None


def _adapted(base: Known, added: Known) -> Linear | None:
    """Recognises `base + B(A(x)) * s`, in which A(x) is the second layer's hidden states."""
    if not same_sizes(base.shape, added.shape) or base.tensor.device != added.tensor.device:
        return None
    first, second = _layer_behind(base), _layer_behind(added, Kind.SCALE, Kind.UPCAST, Kind.DOWNCAST)
    if first is None or second is None or not (linear := first.root.linear) or not (adapter := second.root.linear):
        return None
    if linear.derivation or adapter.derivation:
        return None
    narrowest = min(known.dtype.itemsize for known in (second.root, *second.skipped))
    if (
        adapter.bias
        or adapter.adapters
        or _width(adapter) > _width(linear)
        or narrowest < linear.product.dtype.itemsize
    ):
        return None
    skipped = (*linear.skipped, first.root, *first.skipped, second.root, *second.skipped)
    return replace(linear, adapters=(*linear.adapters, (adapter, second.scaling.scale)), skipped=skipped)


@rule(*CASTS)
def _cast_back(result: Known, source: Known, *_: object, **__: object) -> Linear | None:
    """PEFT adds an adapter's result in fp32, and rounds the sum to the layer's dtype."""
    linear = source.linear
    if linear is None or not linear.adapters or result.tensor.device != source.tensor.device:
        return None
    is_back = result.dtype is linear.product.dtype is not source.dtype
    return replace(linear, skipped=(*linear.skipped, source)) if is_back else None


def is_one_a_class(bias: Known, logits: Known) -> bool:
    is_one_row = 0 < bias.ndim <= logits.ndim and all(are_static(size) and size == 1 for size in bias.shape[:-1])
    return is_one_row and same_sizes(bias.shape[-1:], logits.shape[-1:])


def why_not_in_chunks(linear: Linear, logits: Known, knows_gradients: bool = False) -> str | None:
    """A front end that `knows_gradients` asks for none where a product is detached."""
    product, bias = linear.product, linear.bias
    if linear.derivation:  # the layers behind it have been checked
        return None
    if not product.dtype.is_floating_point or product.dtype.itemsize < 2 or is_empty(linear.weight.shape):
        return "its weight is empty, or not of fp16, bf16, fp32 or fp64"
    if bias and not is_one_a_class(bias, product):
        return _ADDED
    if any(known.dtype is not product.dtype for known in (logits, bias) if known):
        return _UNCAST
    if any(is_empty(adapter.weight.shape) for adapter, _ in linear.adapters):
        return "an adapter's weight is empty"
    if not (knows_gradients or logits.is_detached) and any(known.is_detached for known in (product, *linear.skipped)):
        return DETACHED
    return None


def why_no_class_loss(logits: Logits) -> str | None:
    """Returns None if a cross-entropy in chunks can do the steps that are pending on a layer's result."""
    if logits.dims != (logits.root.ndim - 1,):
        transposed = (known for known in logits.skipped if known.ndim == 2 and known.before(Kind.PERMUTE))
        return next((known.obstacle for known in transposed), CLASSES_MIXED)
    if logits.root.linear and logits.root.linear.is_joined and logits.roundings:
        return "joined logits are cast down. Cast each part first"
    if logits.row_scale:
        return (
            "a tensor scales the logits before a cast down, or the classes are not last. Cast first, and keep them last"
        )
    if len(set(logits.roundings)) > 1:
        return "the logits are cast down after a scale or another such cast. Cast once, first"
    return None


def layer_names(*layers: Linear | None) -> list[str]:
    """For `explain`. It takes the student's layer and then the teacher's, or None for one that is not fused."""
    named = zip(layers, ("linear", "teacher's linear"), strict=False)
    return [part for layer, name in named if layer for part in (name, *additions_to(layer))]


def additions_to(layer: Linear) -> tuple[str, ...]:
    return layer.derivation.names if layer.derivation else ("adapter",) if layer.adapters else ()


def heads_of(linear: Linear, classes: tuple[int, int] | None = None) -> list[Head]:
    """Returns the operands of those `classes`. Only a joined layer has several heads."""
    adapters = [(_own_operands(adapter), scale) for adapter, scale in linear.adapters]
    return [of_classes(head, classes) for head in linear.heads or [with_adapters(_own_operands(linear), adapters)]]


def with_adapters(head: Head, adapters: Sequence[tuple[Head, float]]) -> Head:
    """Joins them into one, each times its number."""
    if not adapters:
        return head
    hidden = _joined([adapter.hidden if scale == 1 else adapter.hidden * scale for adapter, scale in adapters])
    return head._replace(adapter_hidden=hidden, adapter_weight=_joined([adapter.weight for adapter, _ in adapters]))


def _joined(parts: Sequence[Tensor]) -> Tensor:
    dtype = reduce(torch.promote_types, map(torch_dtype, parts))
    return side_by_side(*(cast(part, dtype) for part in parts))


def of_classes(head: Head, classes: tuple[int, int] | None) -> Head:
    if classes is None:
        return head
    if head.replaced is not None:
        head = head._replace(replaced=head.replaced - classes[0])
    return head.map_classes(lambda rows: sliced(rows, ((classes[0], 0)[: rows.ndim], (classes[1], *rows.shape[1:]))))


def _own_operands(linear: Linear) -> Head:
    """Returns the operands from before autocast, so that no gradient is rounded."""
    weight, is_transposed = _before_transposes(linear.weight)
    weight, was_transposed = _before_transposes(_before_autocast(weight))
    matrix = permute(weight.tensor, (1, 0)) if linear.is_transposed ^ is_transposed ^ was_transposed else weight.tensor
    bias = linear.bias and _before_autocast(linear.bias).tensor
    flat_bias = bias if bias is None or bias.ndim == 1 else reshape(bias, bias.shape[-1:])
    return Head(_before_autocast(linear.hidden).tensor, matrix, flat_bias)


def _before_autocast(operand: Known) -> Known:
    wide = operand.before(Kind.DOWNCAST)
    return wide if wide and wide.dtype is torch.float32 and not operand.is_detached else operand


def _before_transposes(matrix: Known) -> tuple[Known, bool]:
    """Returns the matrix from before them, and whether it is the other way round."""
    is_transposed = False
    while (step := matrix.step) and step.kind is Kind.PERMUTE and not matrix.is_detached:
        matrix, is_transposed = step.source, is_transposed ^ (step.dims == (1, 0))
    return matrix, is_transposed
