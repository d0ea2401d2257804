"""Shields a backward pass from writes to the operands that eager's would not read.

Eager saves a linear layer's logits, and each factor only for the other's gradient. So a program may update a teacher,
a bias or the hidden states of a frozen head before its backward pass. Ours makes the logits again from all of them.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor

from thunder_lossfuse._core import ownership
from thunder_lossfuse._core.snapshots import snapshot
from thunder_lossfuse._core.tasks import ChunkedTask, Head, Readout, with_head
from thunder_lossfuse._kernels import is_captured

# For each of a head's operands, the place of the gradient for which eager saves it.
_SAVED_FOR = (1, 0, None, 4, 3)


def for_backward(task: ChunkedTask, link: Tensor) -> ChunkedTask:
    """Takes the `link` from the task's forward pass."""
    if not any(task.logits.gradient_dtypes):
        return task
    receipt = ownership.receipt_of(link)
    task = with_head(task, _shielded(task.logits, receipt))
    if isinstance(task, Readout) and isinstance(task.teacher, Head):
        task = replace(task, teacher=_shielded(task.teacher, receipt))
    return task


def _shielded(head: Head, receipt: ownership.Receipt) -> Head:
    wanted = head.gradient_dtypes
    free = [
        operand is not None and (place is None or not wanted[place])
        for operand, place in zip(head.operands, _SAVED_FOR, strict=False)
    ]
    if not any(free):
        return head
    pairs = zip(head.operands, free, strict=True)
    return head.with_operands([_kept(each, head, receipt) if is_free else each for each, is_free in pairs])


def _kept(operand: Any, head: Head, receipt: ownership.Receipt) -> Tensor:
    if receipt.is_prepared and operand is not head.bias:
        # Nothing reads its values then, so an alias will do. That of `data` has a version counter of its own.
        receipt.is_irreplaceable = True
        return operand.data
    if operand is head.hidden and head.budget is not None:  # a copy would grow with the tokens, past the budget
        return operand
    may_be_shared = operand is head.weight and not is_captured(operand.get_device())
    return snapshot(operand) if may_be_shared else operand.data.clone()
