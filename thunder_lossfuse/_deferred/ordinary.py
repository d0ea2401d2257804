"""What can be found out about an ordinary tensor beside a stand-in, whose making the front end has not seen."""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse._deferred.given import as_softmax
from thunder_lossfuse._deferred.head import DeferredHead
from thunder_lossfuse._platform import torch_internals
from thunder_lossfuse._recognition.logits import logits_of
from thunder_lossfuse._recognition.records import Kind, Known, RowNumbers, Step


class Logsumexp:
    """One that a head has handed out. It may come back in `z - z.logsumexp(...)`."""

    def __init__(self, values: Tensor, known: Known) -> None:
        self._values, self._version, self.known = values.detach(), torch_internals.versions([values]), known
        self._node = weakref.ref(values.grad_fn) if values.grad_fn else None

    def is_unsqueezed_in(self, tensor: Tensor) -> bool:
        is_same = tensor.data_ptr() == self._values.data_ptr() and torch_internals.versions([tensor]) == self._version
        if not (is_same and tensor.shape == (*self.known.shape, 1) and tensor.is_contiguous()):
            return False
        node, own = tensor.grad_fn, self._node and self._node()
        has_its_history = own and node and node.name() == "UnsqueezeBackward0" and node.next_functions[0][0] is own
        return tensor.dtype is self._values.dtype and bool(has_its_history or not tensor.requires_grad)


def constant(tensor: Tensor, heads: Iterable[DeferredHead]) -> Known:
    """Holds a copy, as it is read later."""
    calls, step = [head.call for head in heads], None
    if totals := [total for call in calls for total in call.logsumexps if total.is_unsqueezed_in(tensor)]:
        step = Step(Kind.UNSQUEEZE, totals[0].known)
        for call, watched in product(calls, (tensor, torch_internals.viewed(tensor))):
            call.watchers.add_tensor(watched)
    return Known(_copied(tensor), not (tensor.requires_grad and torch.is_grad_enabled()), step=step)


def _copied(tensor: Tensor) -> Tensor:
    """One that is expanded stays so, unless its gradient would then reach only the first of its repeats."""
    if 0 not in tensor.stride() or tensor.requires_grad:
        return tensor.clone()
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())].clone().expand(tensor.shape)


def with_facts_for(name: str, args: Sequence[Any]) -> Sequence[Any]:
    """Adds what the rules of this operation would ask of its ordinary arguments."""
    if name == "__getitem__":
        return args[0], _with_row_numbers(args[1])
    if len(args) < 2 or not isinstance(args[0], Known) or not isinstance(args[1], Known):
        return args
    first, second, *others = args
    if name == "lossfuse_soft_cross_entropy":
        return first, as_softmax(second, Kind.SOFTMAX, first), *others
    if name == "lossfuse_kl_div":
        kinds = Kind.LOG_SOFTMAX, Kind.LOG_SOFTMAX if args[-1].log_target else Kind.SOFTMAX
    elif name == "sub" or (name == "mul" and (logits_of(first, Kind.SOFTMAX) or logits_of(second, Kind.SOFTMAX))):
        kinds = Kind.LOG_SOFTMAX, Kind.LOG_SOFTMAX
    elif name == "mul":
        kinds = Kind.SOFTMAX, Kind.SOFTMAX
    else:
        return args
    return as_softmax(first, kinds[0], second), as_softmax(second, kinds[1], first), *others


def _with_row_numbers(key: Any) -> Any:
    """The values tell whether the first index is `torch.arange`'s."""
    rows = key[0].tensor if type(key) is tuple and len(key) == 2 and isinstance(key[0], Known) else None
    if rows is None or rows.is_meta or rows.ndim != 1 or rows.dtype not in (torch.int32, torch.int64):
        return key
    are_numbers = rows.equal(torch.arange(len(rows), dtype=rows.dtype, device=rows.device))
    return (replace(key[0], row_numbers=RowNumbers()), key[1]) if are_numbers else key
