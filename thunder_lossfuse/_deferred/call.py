"""One call of a head, and the state that all the tensors made from its logits share."""

import weakref
from contextlib import suppress
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from thunder_lossfuse._deferred.journal import Journal
from thunder_lossfuse._deferred.lazy import ChangedError, Lazy
from thunder_lossfuse._deferred.operands import Operands
from thunder_lossfuse._platform import torch_internals

_KEPT = "those of an earlier call are still held, and are smaller than the copy of the weight that they need"


class Call:
    def __init__(self, operands: Operands, journal: Journal, trains: bool) -> None:
        self.operands, self.journal, self.trains = operands, journal, trains
        self.saved_tensor_hooks = torch_internals.saved_tensor_hooks()
        # A checkpoint's second run must save what its first did, whatever has happened between them.
        self.expects_sharing = trains and journal.shares_backward and self.saved_tensor_hooks is None
        self.expected_formulas = journal.later_formulas[trains]
        self.later_formulas = journal.later_formulas[trains] = {}  # that readers ask for after the first
        self.awaits_backward = trains  # its own or a student's, whose nodes hold the operands
        self.is_whole = False  # from then on, everything runs as in eager
        self.is_watched = False  # the program asks for the gradient of the logits themselves
        self.stand_ins: list[weakref.ref[Lazy]] = []
        self.logsumexps: list[Any] = []  # that have been handed out
        journal.awaits_backward |= trains
        if len(journal.last_calls) == 2 and (kept := journal.last_calls[0]()):
            kept.shrink()
        journal.last_calls.append(weakref.ref(self))

    def logits(self, reason: str) -> Tensor:
        head = self.operands.checked()
        if not self.is_whole:
            self.journal.note_whole(reason, self.trains)
            self.is_whole = True
        return F.linear(head.hidden, head.weight, head.bias)

    def shrink(self) -> None:
        """Computes logits that a program collects, if that frees a larger copy of the weight."""
        if not self.awaits_backward and self.operands.are_larger_than_logits():
            for each in self._living():
                with suppress(ChangedError):  # a read of them will raise it
                    each.as_ordinary(_KEPT)

    def wants_dense_gradient(self) -> bool:
        """`backward(inputs=...)` tells no subclass, but leaves this flag."""
        return self.is_watched or any(each.retains_grad for each in self._living())

    def _living(self) -> list[Lazy]:
        return [each for ref in self.stand_ins if (each := ref()) is not None]
