"""Keeps a head's operands as they were at its call, for as long as anything may still ask for its logits."""

import math
import weakref
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from thunder_lossfuse._core.tasks import Head
from thunder_lossfuse._deferred.lazy import ChangedError
from thunder_lossfuse._platform import torch_internals

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_sharing_a_trained_weight: weakref.WeakSet["Operands"] = weakref.WeakSet()


class Operands:
    """A trained weight is copied before anything may update it: after a backward pass, and before an optimizer's step.

    Any other change raises an error. A write through `.data` shows only in the values, so a column is compared.
    """

    def __init__(self, head: Head, given: tuple[Tensor, Tensor, Tensor | None], weight_is_freed: bool) -> None:
        """`head` has the `given` operands, detached, and cast if autocast asks for that."""
        hidden, weight, bias = given
        self.device, self.uses_kernels = head.device, head.uses_kernels
        self._shares_weight = head.weight.dtype is weight.dtype and not weight_is_freed
        copied = {"weight": head.weight} if head.weight.dtype is weight.dtype and weight_is_freed else {}
        if torch_internals.viewed(hidden).grad_fn is None:  # they may be a buffer that is written again
            copied["hidden"] = head.hidden
        if bias is not None:
            copied["bias"] = head.bias
        self._head = head = replace(head, **{name: each.clone() for name, each in copied.items()}) if copied else head
        self._versions = [torch_internals.version(head.hidden), torch_internals.version(head.weight)]
        self._column = _column_of(head.weight) if self._shares_weight else None
        self._column_at_call: Any = None if self._column is None else self._column.clone()
        if self._shares_weight and weight.requires_grad:
            _before_each_step()
            _sharing_a_trained_weight.add(self)

    def checked(self, compares: bool = True) -> Head:
        """`compares` syncs the host."""
        head = self._head
        if torch_internals.version(head.hidden) != self._versions[0]:
            raise ChangedError("the head's input")
        is_written = torch_internals.version(head.weight) != self._versions[1]
        if is_written or (compares and self._column is not None and not self._column.equal(self._column_at_call)):
            raise ChangedError("the head's weight")
        return head

    def are_larger_than_logits(self) -> bool:
        *rows, width = self._head.hidden.shape
        return not self._shares_weight and math.prod(rows) < width

    def copy_weight(self, copies: dict[Any, Tensor]) -> None:
        weight = self._head.weight
        if torch_internals.version(weight) == self._versions[1]:
            key = weight.data_ptr(), weight.shape, weight.stride()
            if key not in copies:
                copies[key] = weight.clone()
            self._head, self._column = replace(self._head, weight=copies[key]), _column_of(copies[key])
            self._versions[1], self._shares_weight = 0, False


def _column_of(weight: Tensor) -> Tensor:
    """As integers, among which NaN equals itself."""
    return weight.select(1, 0).view(_INTEGERS[weight.itemsize])


@torch.compiler.disable
def copy_trained_weights(*_: Any) -> None:
    copies: dict[Any, Tensor] = {}
    while _sharing_a_trained_weight:
        _sharing_a_trained_weight.pop().copy_weight(copies)


@cache
def _before_each_step() -> None:
    register_optimizer_step_pre_hook(copy_trained_weights)
