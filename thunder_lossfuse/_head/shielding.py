"""Shields a backward pass from writes to the operands that eager's would not read.

Eager saves a linear layer's logits, and each factor only for the other's gradient. So a program may update a teacher,
a bias or the hidden states of a frozen head before its backward pass. Ours makes the logits again from all of them.
Nothing announces every write: one through `.data` moves no version counter, and runs no hook.
"""

import weakref
from collections.abc import Hashable
from itertools import repeat

import torch
from torch import Tensor

from thunder_lossfuse._core import ownership
from thunder_lossfuse._core.query import NO_GRADS, Head, Readout
from thunder_lossfuse._kernels import is_captured

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_latest: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()


def snapshot(weight: Tensor, cast: Tensor | None = None) -> Tensor:
    """Returns the weight's values, or those of its `cast`, in a tensor that nothing will write to.

    Calls share a snapshot while the weight has its bits. Comparing them syncs the host, but only if one is still held.
    """
    is_copy = cast is not None and cast.dtype is not weight.dtype
    values = (weight if cast is None else cast).detach()
    stream = torch.accelerator.current_stream(weight.device) if weight.is_cuda else None
    key = weight.data_ptr(), weight.shape, weight.stride(), values.dtype, stream
    if (earlier := _latest.get(key)) is not None and _have_same_bits(earlier, values):
        return earlier
    # A later call that trains may share it, and could not save a tensor of inference mode.
    with torch.inference_mode(False):
        _latest[key] = values = values if is_copy and not values.is_inference() else values.clone()
    return values


def _have_same_bits(first: Tensor, second: Tensor) -> bool:
    """Compares them as integers, among which NaN equals itself."""
    if first.data_ptr() == second.data_ptr():
        return True
    integers = _INTEGERS[first.itemsize]
    return first.view(integers).equal(second.resolve_neg().view(integers))


def shielded(readout: Readout, saved: Tensor, shields_all: bool = False) -> Readout:
    """Takes what the readout's forward pass has `saved`. Under hooks that offload, eager has copies of all factors."""
    query, head, teacher = readout.query, readout.logits, readout.teacher
    wanted = query.grad_dtypes or NO_GRADS
    is_exposed = Head(*[True] * len(head))
    if not shields_all:
        factors = not wanted.weight, not wanted.hidden, True, not wanted.adapter_weight, not wanted.adapter_hidden
        is_exposed = Head(*factors, *is_exposed[len(factors) :])
    is_plain = head.bias is None and head.adapter_weight is None and not query.edits
    is_plain = is_plain and teacher is None and not shields_all
    if not any(wanted) or (is_plain and wanted.weight and wanted.hidden):
        return readout
    receipt = ownership.receipt_of(saved)

    def kept(name: str, operand: Tensor | None, is_exposed: bool = True, budget: int | None = None) -> Tensor | None:
        if operand is None or not is_exposed:
            return operand
        if receipt.is_prepared and name != "bias":
            # Nothing reads its values then, so an alias will do. That of `data` has a version counter of its own.
            receipt.is_irreplaceable = True
            return operand.data
        if name == "hidden" and budget is not None:  # a copy would grow with the tokens, past the budget
            return operand
        return snapshot(operand) if name == "weight" and not is_captured(operand.get_device()) else operand.data.clone()

    teacher = Head(*map(kept, Head._fields, teacher)) if isinstance(teacher, Head) else teacher
    head = Head(*map(kept, Head._fields, head, is_exposed, repeat(query.memory_budget)))
    return readout._replace(logits=head, teacher=teacher)
