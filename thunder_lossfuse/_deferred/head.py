"""Logits that are never whole: their readers share the sweeps of the forward pass, and one backward pass."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import torch
from torch import Tensor

from thunder_lossfuse._chunked import passes
from thunder_lossfuse._chunked.products import logits_at
from thunder_lossfuse._chunked.sweeps import Gradients
from thunder_lossfuse._core import tasks
from thunder_lossfuse._core.formulas import scaled
from thunder_lossfuse._core.tasks import Readout
from thunder_lossfuse._deferred.call import Call
from thunder_lossfuse._deferred.quantities import Formula, Quantity, grouped, numbers, readout_of
from thunder_lossfuse._platform import torch_internals

Weighted = list[tuple[Quantity, Tensor]]  # each with its upstream gradient


@dataclass
class Share:
    """What one reader adds to the gradient. `weighted` gives None if a readout cannot stand in for `alone`."""

    weighted: Callable[[], Weighted | None]
    alone: Callable[[], Gradients] | None = None  # quicker, if no other reader has a share
    is_first_class_loss: bool = False


@dataclass(eq=False)
class Head:
    call: Call
    bias: Tensor | None = None  # that the program has added to the call's result
    trains_bias: bool = False
    number: int = field(default_factory=numbers.__next__)
    reads: int = 0
    has_class_loss: bool = False  # with a gradient
    _values: dict[Hashable, Tensor] = field(default_factory=dict)
    _maxima_and_sums: dict[Formula, Sequence[Tensor]] = field(default_factory=dict)  # beside each argmax
    _shares: dict[int, list[Share]] = field(default_factory=dict)  # by the backward pass
    _ready: dict[int, list[Gradients]] = field(default_factory=dict)

    def operands(self, compares: bool = True) -> tasks.Head:
        head = self.call.operands.checked(compares)
        if self.bias is None:
            return head
        dtypes = *head.gradient_dtypes[:2], self.bias.dtype if self.trains_bias else None
        return replace(head, bias=self.bias, gradient_dtypes=dtypes)

    def values(self, asked: Sequence[Quantity], valid: Callable[[], Tensor | None]) -> list[Tensor]:
        """Returns each quantity's value in each row. The reader ignores the rows that are not `valid`."""
        is_first, self.reads = not self.reads, self.reads + 1
        needed = asked if is_first else self.as_later_reader(asked)
        found = dict(self._values)
        if missing := [each for each in needed if each.key not in found]:
            ahead = self._ahead(missing, is_first)
            mask = valid() if is_first and not ahead else None
            ahead += [Quantity(Formula("logsumexp", each.formula.dtype, each.formula.p)) for each in missing[:1]]
            wanted = {each.key: each for each in (*missing, *ahead) if each.key not in found}
            for group in grouped(each for each in wanted.values() if each.teacher or not each.formula.needs_teacher):
                if any(wanted[each.key] in group for each in missing):
                    found |= self._swept(group, mask)
        return [found[each.key] if each.key in found else self._at_label(each) for each in asked]

    def as_later_reader(self, asked: Sequence[Quantity]) -> list[Quantity]:
        """Returns what must come from a sweep, and has the next call compute that in its first."""
        needed = [each if each.label is None else _argmax_for(each) for each in asked]
        self.call.later_formulas |= {each.formula: None for each in needed if each.is_reusable}
        return needed

    def _ahead(self, missing: Sequence[Quantity], is_first: bool) -> list[Quantity]:
        """Guesses what later readers will ask for: what they did last time, or after a surprise all that it can."""
        formulas = list(self.call.expected_formulas)
        _, dtype, *sides = surprise = missing[0].formula
        if not is_first and surprise not in formulas:
            own = next(side for side in sides if side and not side.is_teachers)
            formulas += [Formula(name, dtype, own) for name in ("logsumexp", "argmax", "log_prob_sum")]
            formulas += [Formula("cross_entropy", dtype, own, own)]
        teacher = next((each.teacher for each in missing if each.teacher), None)
        return [Quantity(each, teacher if each.needs_teacher else None) for each in formulas]

    def _swept(self, group: Sequence[Quantity], mask: Tensor | None) -> dict[Hashable, Tensor]:
        task = replace(self._readout(group), valid=mask)
        stats = passes.statistics(task)
        found = {each.key: values for each, values in zip(group, task.results(stats), strict=True)}
        for each, statistic in zip(group, task.statistics, strict=True):
            if mask is None and each.is_reusable:
                self._values[each.key] = found[each.key]
            if mask is None and statistic.name == "argmax":
                self._maxima_and_sums[each.formula] = stats.unbind(-1)[2 * statistic.p :][:2]
        return found

    def _at_label(self, quantity: Quantity) -> Tensor:
        """Takes a dot product for each row, in place of a sweep."""
        assert quantity.label is not None
        head, argmax, formula = self.operands(), _argmax_for(quantity), quantity.formula
        largest, total = self._maxima_and_sums[argmax.formula]
        raw = logits_at(head.hidden, head.weight, head.bias, quantity.label, head.budget)
        # It may round otherwise than the GEMM did, which a confident label's tiny loss would not survive.
        logit = scaled(raw.to(formula.dtype), formula.p.scaling).clamp(max=largest.nan_to_num(torch.inf))
        logit = largest.where(quantity.label == self._values[argmax.key], logit)
        return logit if formula.name == "logit" else (logit - largest) - total.log()

    def _readout(self, group: Sequence[Quantity], weights: Sequence[Tensor] = ()) -> Readout:
        head = self.operands(compares=not weights)
        teacher = next((each.teacher.operands(compares=not weights) for each in group if each.teacher), None)
        if isinstance(teacher, tasks.Head):
            hidden = teacher.hidden.reshape(*head.shape[:-1], -1)
            teacher = replace(teacher, hidden=hidden, budget=None).with_gradients([False] * 3)
        return readout_of(group, head, teacher, weights)

    def add(self, share: Share) -> None:
        """Each reader's node calls this. Autograd runs the head's own node after all of them."""
        self._shares.setdefault(torch_internals.backward_pass(), []).append(share)

    def add_ready(self, gradients: Gradients) -> None:
        self._ready.setdefault(torch_internals.backward_pass(), []).append(gradients)

    def gradients(self) -> list[Gradients]:
        """Returns parts of the gradient, which add up to the shares of this backward pass."""
        parts, upstreams = self._sorted_out(self._shares.pop(torch_internals.backward_pass(), []))
        parts += self._ready.pop(torch_internals.backward_pass(), [])
        for group in grouped(upstreams):
            task = self._readout(group, [upstreams[each] for each in group])
            parts = [total([*parts, passes.backward(task, None, task.weights[0].new_ones(()), ())])]
        return parts

    def _sorted_out(self, shares: Sequence[Share]) -> tuple[list[Gradients], dict[Quantity, Tensor]]:
        """Returns the gradients of the readers that go alone, and the upstream gradient of what the others read."""
        parts: list[Gradients] = []
        summed: dict[Hashable, tuple[Quantity, Tensor]] = {}
        for share in shares:
            self.call.journal.shares_backward = len(shares) > 1 or not share.is_first_class_loss
            weighted = None if share.alone and len(shares) == 1 else share.weighted()
            parts += [share.alone()] if share.alone and weighted is None else []
            for quantity, weights in weighted or ():
                key = quantity.key, quantity.trains
                summed[key] = quantity, summed[key][1] + weights if key in summed else weights
        return parts, dict(summed.values())


def total(parts: Sequence[Gradients]) -> Gradients:
    """Adds up each operand's gradients."""
    each_operands = ([part[place] for part in parts if part[place] is not None] for place in range(3))
    return tuple([reduce(torch.add, gradients) if gradients else None for gradients in each_operands])


def _argmax_for(quantity: Quantity) -> Quantity:
    return Quantity(Formula("argmax", quantity.formula.dtype, quantity.formula.p))
