"""One call of a head, and the state that all the tensors made from its logits share."""

import weakref
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from thunder_lossfuse._deferred.journal import Journal
from thunder_lossfuse._deferred.operands import Operands
from thunder_lossfuse._platform import torch_internals


class Call:
    def __init__(self, operands: Operands, journal: Journal, trains: bool) -> None:
        self.operands, self.journal, self.trains = operands, journal, trains
        self.saved_tensor_hooks = torch_internals.saved_tensor_hooks()
        # A checkpoint's second run must save what its first did, whatever has happened between them.
        self.expects_sharing = trains and journal.shares_backward and self.saved_tensor_hooks is None
        self.expected_formulas = journal.later_formulas[trains]
        self.later_formulas = journal.later_formulas[trains] = {}  # that readers ask for after the first
        self.is_whole = False  # from then on, everything runs as in eager
        self.is_watched = False  # the program asks for the gradient of the logits themselves
        self.stand_ins: list[weakref.ref[Tensor]] = []
        self.logsumexps: list[Any] = []  # that have been handed out

    def logits(self, reason: str) -> Tensor:
        head = self.operands.checked()
        if not self.is_whole:
            self.journal.note_whole(reason, self.trains)
            self.is_whole = True
        return F.linear(head.hidden, head.weight, head.bias)

    def wants_dense_gradient(self) -> bool:
        """`backward(inputs=...)` tells no subclass, but leaves this flag."""
        return self.is_watched or any((each := ref()) is not None and each.retains_grad for ref in self.stand_ins)
