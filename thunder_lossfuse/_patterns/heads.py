"""Recognises the spellings of a linear layer, and finds the tensors from before its casts and transposes."""

import re
from dataclasses import dataclass, replace

import thunder.torch as ltorch
import torch
from thunder import clang
from thunder.core import prims
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.utils import same_shape

from thunder_lossfuse import _internals
from thunder_lossfuse._core.tensors import are_static, torch_dtype
from thunder_lossfuse._patterns.dataflow import Dataflow, tensor_inputs
from thunder_lossfuse._patterns.steps import Kind, is_detached, step_before

_LINEARS = (ltorch.linear, prims.linear)
_MATMULS = (ltorch.matmul, prims.matmul, *(_internals.torch_to_thunder[each] for each in (torch.mm, torch.Tensor.mm)))
_ADDMMS = tuple(_internals.torch_to_thunder[each] for each in (torch.addmm, torch.Tensor.addmm))
# Any rows, and one contracted index; then the classes, and that index on either side.
_EQUATION = re.compile(r"(\.\.\.|[a-zA-Z]*)([a-zA-Z]),(?:([a-zA-Z])\2|\2([a-zA-Z]))->\1(?:\3|\4)")


@dataclass(frozen=True)
class Head:
    product: BoundSymbol
    hidden: TensorProxy
    weight: TensorProxy
    is_transposed: bool  # the weight is H×V
    bias: TensorProxy | None = None

    @property
    def tensors(self) -> list[TensorProxy]:
        return [each for each in (self.hidden, self.weight, self.bias) if each is not None]

    def trace_operands(self, flow: Dataflow) -> list[TensorProxy | None]:
        """The hidden states, a V×H weight and a flat bias. From before a downcast, a gradient is never rounded."""
        weight, turned = _behind_transposes(self.weight, flow)
        weight, turned_earlier = _behind_transposes(_behind_downcast(weight, flow), flow)
        if self.is_transposed ^ turned ^ turned_earlier:
            weight = prims.transpose(weight, (1, 0))
        bias = None if self.bias is None else _behind_downcast(self.bias, flow)
        if bias is not None and bias.ndim > 1:
            bias = clang.reshape(bias, bias.shape[-1:])
        return [_behind_downcast(self.hidden, flow), weight, bias]


def as_head(bsym: BoundSymbol | None) -> Head | None:
    """If it multiplies rows by one matrix."""
    head = None if bsym is None else _parsed(bsym)
    if head is None or head.weight.ndim != 2 or not head.hidden.ndim:
        return None
    width = head.weight.shape[0 if head.is_transposed else 1]
    broadcasts = head.product.sym is ltorch.einsum and not same_shape((width,), head.hidden.shape[-1:])
    return None if broadcasts else head


def with_added_bias(addition: BoundSymbol | None, flow: Dataflow) -> Head | None:
    """If it adds a value for each class to the result of a head that has no bias."""
    if addition is None or addition.sym is not ltorch.add or addition.kwargs.get("alpha", 1) not in (1, None):
        return None
    terms = tensor_inputs(addition)
    if len(terms) != 2:
        return None
    for product, bias in (terms, terms[::-1]):
        head = as_head(flow.producer(product))
        if head and head.bias is None and is_one_value_a_class(bias, product):
            return replace(head, bias=bias)
    return None


def is_one_value_a_class(bias: TensorProxy, logits: TensorProxy) -> bool:
    is_one_row = 0 < bias.ndim <= logits.ndim and all(are_static(size) and size == 1 for size in bias.shape[:-1])
    return is_one_row and same_shape(bias.shape[-1:], logits.shape[-1:])


def _parsed(bsym: BoundSymbol) -> Head | None:
    tensors = tensor_inputs(bsym)
    has_settings = any(not isinstance(value, TensorProxy) and value is not None for value in bsym.flat_args)
    if bsym.sym is ltorch.einsum:
        equation = _EQUATION.fullmatch(bsym.args[0].replace(" ", "")) if type(bsym.args[0]) is str else None
        if equation is None or len(tensors) != 2:
            return None
        letters = equation[1].strip(".") + equation[2] + (equation[3] or equation[4])
        return Head(bsym, tensors[0], tensors[1], bool(equation[4])) if len({*letters}) == len(letters) else None
    # Keywords would come in any order.
    if has_settings or any(isinstance(value, TensorProxy) for name, value in bsym.kwargs.items() if name != "bias"):
        return None
    if bsym.sym in _LINEARS:
        return Head(bsym, tensors[0], tensors[1], False, *tensors[2:])
    if bsym.sym in _MATMULS:
        return Head(bsym, tensors[0], tensors[1], True)
    return Head(bsym, tensors[1], tensors[2], True, tensors[0]) if bsym.sym in _ADDMMS else None


def _behind_downcast(tensor: TensorProxy, flow: Dataflow) -> TensorProxy:
    step = step_before(tensor, flow)
    is_autocast = step and step.kind is Kind.DOWNCAST and torch_dtype(step.source) is torch.float32
    return step.source if step and is_autocast and not is_detached(tensor) else tensor


def _behind_transposes(matrix: TensorProxy, flow: Dataflow) -> tuple[TensorProxy, bool]:
    """The matrix before them, and whether it is the other way round."""
    turned = False
    while (step := step_before(matrix, flow)) and step.kind is Kind.PERMUTE and not is_detached(matrix):
        matrix, turned = step.source, turned ^ (step.bsym.args[1][0] % 2 == 1)
    return matrix, turned
