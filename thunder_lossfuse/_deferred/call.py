"""One call of a head, and the state that all the tensors made from its logits share."""

import itertools
import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from thunder_lossfuse._core.query import Head
from thunder_lossfuse._core.split import Split
from thunder_lossfuse._deferred.lazy import Lazy
from thunder_lossfuse._deferred.recipes import Memory, viewed
from thunder_lossfuse._deferred.step_log import StepLog
from thunder_lossfuse._head import ranks
from thunder_lossfuse._planner.predictor import Forecast
from thunder_lossfuse._platform import torch_internals

_KEPT = "those of an earlier call are still held, and are smaller than the copies of the operands that they need"


@dataclass(eq=False)
class Watchers:
    """True if the program looks at a gradient that a fused reader would skip. It holds no node, as those hold it."""

    reason: str | None = None  # if the program has asked a stand-in for its gradient
    has_hooks: bool = False  # on stand-ins, which get a stand-in for the gradient and so do not count here
    # They do once a learned factor has gone into a head's operands, where no hook's share can follow it.
    hooks_count: bool = False
    _hooks: dict[int, Mapping[int, object]] = field(default_factory=dict)
    _tensors: list[weakref.ref[Tensor]] = field(default_factory=list)

    def __bool__(self) -> bool:
        held = [each for ref in self._tensors if (each := ref()) is not None]
        # Nothing says which tensors `autograd.grad` was given, but the program must hold them.
        may_be_asked_for = bool(held) and torch_internals.backward_pass_has_inputs()
        return (
            self.reason is not None
            or may_be_asked_for
            or (self.has_hooks and self.hooks_count)
            or any([*self._hooks.values(), *[own.retains_grad for own in held]])
        )

    def add_node(self, node: Any) -> None:
        """Takes a `grad_fn` that the program has seen, and so may hook."""
        if node is not None:
            self._add_hooks(node.register_hook(_nothing), node.register_prehook(_nothing))

    def add_tensor(self, tensor: Tensor) -> None:
        """Takes an ordinary tensor, which reports nothing that is done to it."""
        if tensor.requires_grad:
            self._tensors.append(weakref.ref(tensor))
            self._add_hooks(tensor.register_hook(_nothing))
            self.add_node(tensor.grad_fn)

    def _add_hooks(self, *handles: RemovableHandle) -> None:
        """A handle leads to the dictionary that has all hooks of its kind, earlier and later ones too."""
        for handle in handles:
            if (hooks := handle.hooks_dict_ref()) is not None:
                self._hooks[id(hooks)] = hooks
            handle.remove()


def _nothing(*_: object) -> None:
    pass


class HeadCall:
    def __init__(
        self,
        operands: Head,
        grad_dtypes: Head,
        memory_budget: int | None,
        log: StepLog,
        trains: bool,
        split: Split | None,
    ) -> None:
        """Nothing else writes to the `operands`. With a `split`, they have only this rank's classes."""
        self.split, self.shape = split, (*operands.hidden.shape[:-1], split.classes if split else len(operands.weight))
        self.operands, self.grad_dtypes, self.memory_budget = operands, grad_dtypes, memory_budget
        self.log, self.trains, self.device = log, trains, operands.hidden.device
        self.saved_tensor_hooks = torch_internals.saved_tensor_hooks()
        # A checkpoint's second run must save what its first did, whatever has happened between them.
        self._may_prepare, self._derived_heads = trains and self.saved_tensor_hooks is None, itertools.count()
        self.forecast = Forecast(log.predictor, trains, self._may_prepare)
        self.cause: tuple[str, str] | None = None  # the reason and the line from which on everything runs as in eager
        self.watchers = Watchers()
        self.handed_out: dict[int, Any] = {}  # logsumexps and gathered logits, by their address
        self.stand_ins: list[weakref.ref[Lazy]] = []
        # Each with the bytes that its values would take on this device, as far as they are this call's.
        self.memories: weakref.WeakKeyDictionary[Memory, int] = weakref.WeakKeyDictionary()
        self.backward_passes: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()  # that nodes still hold
        log.add_call(self, operands.weight, trains)
        self._step, self._frozen_call = log.steps, log.frozen_calls
        self._retains_grad: dict[int, bool] = {}  # by the backward pass

    def derived_forecast(self) -> Forecast:
        """For the next head that is derived from this one, whose readers are others."""
        return Forecast(self.log.derived_predictors[next(self._derived_heads)], self.trains, self._may_prepare)

    def logits(self, reason: str, view: Tensor | None = None) -> Tensor:
        """Computes them all, or only those that the meta tensor `view` picks from them."""
        piece = None if view is None or self.split else _piece(self.operands, view)
        if piece is not None and reason is _KEPT:
            return piece
        if self.split:
            ranks.meet(self.split)
        if self.cause is None:
            self.cause = reason, self.log.note_whole(reason, self.trains and reason is not _KEPT)
        if piece is not None:
            return piece
        if self.cause[0] is not _KEPT:
            self.log.note_setback(self.trains, self._step if self.trains else self._frozen_call, *self.cause)
        logits = torch_internals.linear(self.operands.hidden, self.operands.weight, self.operands.bias)
        return viewed(ranks.side_by_side(self.split, logits) if self.split else logits, view)

    def release(self) -> None:
        """Computes what the program still holds of the logits, if that frees larger operands."""
        # A checkpoint's second run would not do the same, so its calls wait for their backward pass to end.
        if self.backward_passes or (self.saved_tensor_hooks is not None and self._step == self.log.steps):
            return
        if self.split:  # computing them takes all ranks, and the others may hold nothing
            return
        hidden, weight = self.operands.hidden, self.operands.weight
        kept = {memory: size for memory, size in self.memories.items() if memory.recipe}
        operand_bytes = hidden.nbytes + (0 if self.log.is_latest(weight) else weight.nbytes)
        if sum(kept.values()) < operand_bytes:
            for held in kept:
                held.compute(_KEPT)
            for stand_in in self._living():
                stand_in.fill(_KEPT)

    def must_compute(self, copy: Lazy, is_cast: bool) -> bool:
        """A split head cannot `release` later what a loop collects, so it gives no stand-in for such a copy."""
        meta, hidden = copy.meta, self.operands.hidden
        operand_bytes = hidden.nbytes + self.shape[-1] * hidden.shape[-1] * hidden.itemsize
        is_piece = meta.numel() < math.prod(self.shape) and meta.nbytes < operand_bytes
        return copy.device != self.device or (is_piece and not copy.requires_grad and (self.trains or not is_cast))

    def wants_dense_gradient(self) -> bool:
        """`backward(inputs=...)` tells no subclass, but sets `retains_grad` before its pass begins."""
        current = torch_internals.backward_pass()
        if current not in self._retains_grad:  # each reader asks, and a loop has as many stand-ins as readers
            self._retains_grad = {current: True in [stand_in.retains_grad for stand_in in self._living()]}
        return bool(self.watchers) or self._retains_grad[current]

    def _living(self) -> list[Lazy]:
        return [each for ref in self.stand_ins if (each := ref()) is not None]


def _piece(head: Head, view: Tensor) -> Tensor | None:
    """Multiplies only the rows and the classes that a view has. Returns None if it runs from one row into the next."""
    classes = head.shape[-1]
    first_row, first_class = divmod(int(view.storage_offset()), classes)
    row_strides, class_strides = zip(*(divmod(stride, classes) for stride in view.stride() or (0,)), strict=True)
    shape = view.shape or (1,)
    width = 1 + sum((size - 1) * stride for size, stride in zip(shape, class_strides, strict=True))
    if not view.numel() or first_class + width > classes:
        return None
    hidden = head.hidden.reshape(-1, head.hidden.shape[-1])
    row_shape = [size if stride else 1 for size, stride in zip(shape, row_strides, strict=True)]
    rows = torch.arange(len(hidden), device=hidden.device).as_strided(row_shape, row_strides, first_row)
    own = slice(first_class, first_class + width)
    logits = torch_internals.linear(
        hidden[rows], head.weight[own], None if head.bias is None else head.bias[own]
    ).contiguous()
    strides = [own * bool(row) + by for own, row, by in zip(logits.stride(), row_strides, class_strides, strict=False)]
    return logits.as_strided(shape, strides).reshape(view.shape)
