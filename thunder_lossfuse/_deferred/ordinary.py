"""What can be found out about an ordinary tensor beside a stand-in, whose making the front end has not seen."""

import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse._core.tensors import compute_dtype
from thunder_lossfuse._deferred import gradients
from thunder_lossfuse._deferred.head import DeferredHead, numbers
from thunder_lossfuse._deferred.lazy import Needed
from thunder_lossfuse._deferred.lineage import Lineage
from thunder_lossfuse._deferred.nodes import Deferred
from thunder_lossfuse._deferred.vectors import in_rows
from thunder_lossfuse._head.gemms import pieces
from thunder_lossfuse._planner.packing import Column, Request
from thunder_lossfuse._platform import torch_internals
from thunder_lossfuse._recognition.logits import is_matrix, logits_of
from thunder_lossfuse._recognition.readers import GATHER
from thunder_lossfuse._recognition.records import Diagonal, Kind, Known, RowNumbers, Step
from thunder_lossfuse._recognition.rows import RowSet
from thunder_lossfuse._recognition.values import Reader


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Given(Known):
    """The logits of which the `source` is taken to be a softmax."""

    source: Tensor
    holds_logarithms: bool


def as_softmax(known: Known, kind: Kind, other: Known) -> Known:
    """Returns it as it is unless it is an ordinary tensor that could be the other's teacher."""
    tensor = known.tensor
    if tensor.is_meta or not is_matrix(known) or known.shape != other.shape or not known.is_detached:
        return known
    meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    root = Given(meta, True, source=tensor, holds_logarithms=kind is Kind.LOG_SOFTMAX)
    return Known(meta, True, step=Step(kind, root, (tensor.ndim - 1,)))


class GivenTeacher:
    """A copy of probabilities, or of their logarithms, whose softmax ran unseen if they had one.

    Any such row is a softmax times its own sum. So the table is told of a softmax, and each statistic is corrected.
    """

    def __init__(self, given: Given, rows: RowSet) -> None:
        source, self.number = given.source.detach(), next(numbers)
        matrix, wide = source.reshape(-1, source.shape[-1]), compute_dtype(source.dtype)
        # The logarithm of a probability needs more bits than the probability.
        logits = torch.empty_like(
            matrix, dtype=source.dtype if given.holds_logarithms else wide, memory_format=torch.contiguous_format
        )
        self._logits, self._log_sums = Column(rows, logits), matrix.new_empty(len(matrix), dtype=wide)
        for part in pieces(*logits.shape):
            logits[part] = own = matrix[part].to(wide) if given.holds_logarithms else matrix[part].to(wide).log()
            self._log_sums[part] = own.logsumexp(-1)
        # Logarithms that are far from those of a distribution would cancel in the correction.
        if not (self._log_sums.abs() < 1 if given.holds_logarithms else self._log_sums < math.inf).all():
            raise Needed("the tensor beside them holds neither probabilities nor their logarithms")

    def in_rows(self, rows: RowSet) -> Tensor:
        return in_rows(rows, [self._logits])

    def corrected(self, request: Request, value: Tensor) -> Tensor:
        log_sum, is_teachers = self._log_sums, request.sides[0].teacher is not None
        if request.tangent is not None:  # no constant has a derivative
            return value * log_sum.exp() if is_teachers else value
        if not is_teachers:
            return value - log_sum
        value = value if request.name == "cross_entropy" else value + log_sum
        return value.masked_fill(log_sum == -math.inf, 0.0) * log_sum.exp()


class HandedOut:
    """A reader's result, which may come back in `z - z.logsumexp(...)` or in `z > z.gather(...)`."""

    def __init__(self, values: Tensor, known: Known, lineage: Lineage) -> None:
        self.lineage = weakref.ref(lineage)  # its node holds it
        self._values, self._version, self.known = values.detach(), torch_internals.versions([values]), known
        self._node = weakref.ref(values.grad_fn) if values.grad_fn else None

    def has_values_of(self, tensor: Tensor) -> bool:
        """Takes a tensor that starts at the same address."""
        is_unchanged = torch_internals.versions([tensor]) == self._version
        is_alike = (tensor.numel(), tensor.dtype) == (self._values.numel(), self._values.dtype)
        return is_unchanged and is_alike and tensor.is_contiguous()

    def is_unsqueezed_in(self, tensor: Tensor) -> bool:
        if not (self.has_values_of(tensor) and tensor.shape == (*self.known.shape, 1)):
            return False
        node, own = tensor.grad_fn, self._node and self._node()
        has_its_history = own and node and node.name() == "UnsqueezeBackward0" and node.next_functions[0][0] is own
        return bool(has_its_history or not tensor.requires_grad)


def constant(tensor: Tensor, heads: Iterable[DeferredHead]) -> tuple[Known, Lineage | None]:
    """Holds a copy, as it is read later. One that trains has a lineage, since a hook may change its gradient."""
    calls, step, lineage = [head.call for head in heads], None, None
    trains = tensor.requires_grad and torch.is_grad_enabled()
    at_its_address = [call.handed_out.get(tensor.data_ptr()) for call in calls if call.handed_out]
    readers = {own: own.known.fact(Reader) for own in at_its_address if own and own.has_values_of(tensor)}
    gathers = tuple(reader for reader in readers.values() if reader.name == GATHER)
    if totals := [own for own in readers if not gathers and own.is_unsqueezed_in(tensor)]:
        step, copy = Step(Kind.RESHAPE, totals[0].known), _copied(tensor)
        for call, watched in product(calls, (tensor, torch_internals.viewed(tensor))):
            call.watchers.add_tensor(watched)
        if trains and (source := totals[0].lineage()):
            key = totals[0].known.tensor
            lineage = Lineage(partial(_given, copy.detach()), {id(key): source}, Tensor.view, ([key, tensor.shape], {}))
    elif trains:
        lineage = Lineage(partial(_given, values := tensor.detach().clone()))
        copy = Deferred.apply(values.detach, lambda grad: [gradients.completed(lineage, grad)], tensor)
    else:
        copy = _copied(tensor)
    return Known(copy, not trains, step=step, facts=gathers), lineage


def _given(values: Tensor, reason: str) -> Tensor:
    return values


def _copied(tensor: Tensor) -> Tensor:
    """One that is expanded stays so, unless its gradient would then reach only the first of its repeats."""
    if 0 not in tensor.stride() or tensor.requires_grad:
        return tensor.clone()
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())].clone().expand(tensor.shape)


def with_facts_for(name: str, args: Sequence[Any]) -> Sequence[Any]:
    """Adds what the rules of this operation would ask of its ordinary arguments."""
    if name in ("__getitem__", "setitem"):
        return args[0], _with_row_numbers(args[1]), *args[2:]
    if name in ("masked_fill", "where"):
        return [_with_diagonal(arg) for arg in args]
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


def _with_diagonal(known: object) -> object:
    if not isinstance(known, Known) or known.dtype is not torch.bool or known.tensor.is_meta or known.ndim != 2:
        return known
    mask = known.tensor
    if min(mask.shape) < 2 or not mask.diagonal().all():
        return known
    count = sum(mask[part].count_nonzero() for part in pieces(*mask.shape))  # each makes a copy in int64
    return replace(known, facts=(Diagonal(),)) if count == min(mask.shape) else known


def _with_row_numbers(key: Any) -> Any:
    """The values tell whether the first index is `torch.arange`'s."""
    rows = key[0].tensor if type(key) is tuple and len(key) == 2 and isinstance(key[0], Known) else None
    if rows is None or rows.is_meta or not rows.ndim or rows.dtype not in (torch.int32, torch.int64):
        return key
    are_numbers = rows.flatten().equal(torch.arange(len(rows), dtype=rows.dtype, device=rows.device))
    return (replace(key[0], facts=(RowNumbers(),)), key[1]) if are_numbers else key
