"""Keeps a head's operands as they were at its call, for as long as anything may still ask for its logits."""

import weakref
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from thunder_lossfuse._core.tasks import Head
from thunder_lossfuse._platform import torch_internals

_CHANGED = (
    "thunder_lossfuse: the {} changed after its call, so defer_logits can no longer give these logits or their "
    "gradient. Read them before the change"
)
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_sharing_a_trained_weight: weakref.WeakSet["Operands"] = weakref.WeakSet()


class Operands:
    """A trained weight is copied before anything may update it: after a backward pass, and before an optimizer's step.

    Any other change raises an error. A write through `.data` shows only in the values, so a column is compared.
    """

    def __init__(self, head: Head, given: tuple[Tensor, Tensor, Tensor | None], weight_is_freed: bool) -> None:
        """`head` has the `given` operands, detached, and cast if autocast asks for that."""
        hidden, weight, _ = given
        self.device, self.uses_kernels = head.device, head.uses_kernels
        is_shared = head.weight.dtype is weight.dtype
        # With no history, they may be a buffer that is written again.
        reused = head.hidden.dtype is hidden.dtype and torch_internals.viewed(hidden).grad_fn is None
        self._head = head = replace(
            head,
            hidden=head.hidden.clone() if reused else head.hidden,
            weight=head.weight.clone() if is_shared and weight_is_freed else head.weight,
            bias=None if head.bias is None else head.bias.clone(),
        )
        self._versions = [torch_internals.version(each) for each in (head.hidden, head.weight)]
        self._column = self._bits().clone() if is_shared and not weight_is_freed else None
        if self._column is not None and weight.requires_grad:
            _before_each_step()
            _sharing_a_trained_weight.add(self)

    def checked(self, compares: bool = True) -> Head:
        """`compares` syncs the host."""
        head = self._head
        if torch_internals.version(head.hidden) != self._versions[0]:
            raise RuntimeError(_CHANGED.format("head's input"))
        is_written = torch_internals.version(head.weight) != self._versions[1]
        if is_written or (compares and self._column is not None and not self._bits().equal(self._column)):
            raise RuntimeError(_CHANGED.format("head's weight"))
        return head

    def copy_weight(self, copies: dict[Any, Tensor]) -> None:
        weight = self._head.weight
        if torch_internals.version(weight) == self._versions[1]:
            key = weight.data_ptr(), weight.shape, weight.stride()
            if key not in copies:
                copies[key] = weight.clone()
            self._head, self._versions[1] = replace(self._head, weight=copies[key]), 0

    def _bits(self) -> Tensor:
        """NaN equals itself here."""
        weight = self._head.weight
        return weight.select(1, 0).view(_INTEGERS[weight.itemsize])


@torch.compiler.disable
def copy_trained_weights(*_: Any) -> None:
    copies: dict[Any, Tensor] = {}
    while _sharing_a_trained_weight:
        _sharing_a_trained_weight.pop().copy_weight(copies)


@cache
def _before_each_step() -> None:
    register_optimizer_step_pre_hook(copy_trained_weights)
