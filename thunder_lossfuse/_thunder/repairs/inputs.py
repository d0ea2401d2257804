"""How the real inputs of a trace lie in memory, which decides what a write to one of them changes."""

import enum
from collections.abc import Sequence
from typing import Any

import torch
from thunder.core import prims
from thunder.core.trace import TraceCtx
from torch import Tensor

from thunder_lossfuse._platform import torch_internals
from thunder_lossfuse._thunder.traces.edits import with_operations
from thunder_lossfuse._thunder.traces.registry import registry


class Sharing(enum.Enum):
    APART = enum.auto()  # in one storage, so autograd counts a write to one as a write to both
    RESHAPE = enum.auto()  # the same elements in the same order, with the same history
    OVERLAP = enum.auto()


def sharing(first: Any, second: Any) -> Sharing | None:
    if not (is_plain(first) and is_plain(second)) or first.untyped_storage() is not second.untyped_storage():
        return None
    if first is second:
        return Sharing.RESHAPE
    (start, end), (other_start, other_end) = _extent(first), _extent(second)
    if end <= other_start or other_end <= start:
        return Sharing.APART
    are_alike = first.dtype is second.dtype and first.is_contiguous() and second.is_contiguous()
    is_trained = first.requires_grad or second.requires_grad
    has_one_history = not is_trained or torch_internals.viewed(first) is torch_internals.viewed(second)
    is_reshape = are_alike and has_one_history and (start, end) == (other_start, other_end)
    return Sharing.RESHAPE if is_reshape else Sharing.OVERLAP


def is_plain(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.layout is torch.strided


def _extent(tensor: Tensor) -> tuple[int, int]:
    """Returns the first address of its elements, and the one past the last."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + tensor.itemsize * (span if tensor.numel() else 0)


def _layouts(inputs: Sequence[Any], written: Sequence[int]) -> list[Any]:
    strides = [each.is_contiguous() or each.stride() for each in inputs if is_plain(each)]
    if not written:
        return strides
    neighbours: dict[Any, list[int]] = {}
    for place, each in enumerate(inputs):
        neighbours.setdefault(is_plain(each) and each.untyped_storage(), []).append(place)
    pairs = ((place, other) for place in written for other in neighbours[inputs[place].untyped_storage()])
    return [*strides, *((place, other, sharing(inputs[place], inputs[other])) for place, other in pairs)]


def _check_layouts(inputs: Sequence[Any], written: Sequence[int], expected: list[Any]) -> None:
    if _layouts(inputs, written) != expected:
        raise AssertionError("The inputs lie otherwise in memory than those that the trace was made for")


_check = registry.register_operator(
    "lossfuse_check_layouts", meta=lambda *_: None, fn=_check_layouts, tags=[prims.OpTags.DONT_DCE]
)


def with_layout_guard(prologue: TraceCtx, inputs: Sequence[Any], written: Sequence[int]) -> TraceCtx:
    """Thunder's own guards know no strides. `written` are places among the real `inputs`."""
    *before, last = prologue.bound_symbols
    guard = _check.bind(last.args[0][0], written, _layouts(inputs, written), output=None)
    return with_operations(prologue, [*before, guard, last], "lossfuse layout guard")
