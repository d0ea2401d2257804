"""Logits that are never whole: their readers share the sweeps of the forward pass, and one backward pass."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from thunder_lossfuse._chunked import passes
from thunder_lossfuse._chunked.products import logits_at
from thunder_lossfuse._chunked.sweeps import Gradients
from thunder_lossfuse._core import tasks
from thunder_lossfuse._core.formulas import scaled
from thunder_lossfuse._core.tasks import Readout, compute_dtype
from thunder_lossfuse._core.tensors import cast
from thunder_lossfuse._deferred.call import Call
from thunder_lossfuse._deferred.quantities import Formula, Quantity, Weighted, grouped, merged, readout_of
from thunder_lossfuse._deferred.vectors import Rows, Vector, numbers
from thunder_lossfuse._platform import torch_internals
from thunder_lossfuse._recognition.layers import BY_CLASS, as_one_adapter, of_classes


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
    adapters: Sequence[tuple["Head", float]] = ()  # whose logits it has added, each times its number
    classes: tuple[int, int] | None = None  # to which it has cut them
    number: int = field(default_factory=numbers.__next__, init=False)
    reads: int = field(default=0, init=False)
    has_class_loss: bool = field(default=False, init=False)  # with a gradient

    def __post_init__(self) -> None:
        self.constants: dict[Hashable, Vector] = {}  # row scales and weights of mixtures, by what they are made from
        self._values: dict[Hashable, Tensor] = {}  # in flat rows
        self._maxima_and_excesses: dict[Hashable, Tensor] = {}  # beside each argmax
        self._shares: dict[int, list[Share]] = {}  # by the backward pass
        self._ready: dict[int, list[Gradients]] = {}
        self._cuts: dict[tuple[int, int], Head] = {}

    def cut(self, classes: tuple[int, int] | None) -> "Head":
        """Returns the head of some of its classes, whose gradients it collects."""
        if classes and classes not in self._cuts:
            self._cuts[classes] = replace(self, classes=classes)
        return self._cuts[classes] if classes else self

    def operands(self) -> tasks.Head:
        head = self.call.operands
        if self.bias is not None:
            dtypes = *head.gradient_dtypes[:2], self.bias.dtype if self.trains_bias else None
            head = replace(head, bias=self.bias, gradient_dtypes=dtypes)
        if self.adapters:
            head = _with_adapters(head, [(each.operands(), scale) for each, scale in self.adapters])
        if self.classes:
            head = head.with_operands(of_classes(head.operands, self.classes))
        return head

    def values(self, asked: Sequence[Quantity], rows: Rows, valid: Callable[[], Tensor | None]) -> list[Tensor]:
        """Returns each quantity's values in the rows, as new tensors. The reader ignores those that are not `valid`."""
        is_first, self.reads = not self.reads, self.reads + 1
        needed = asked if is_first else self.as_later_reader(asked)
        found = dict(self._values)
        if missing := [each for each in needed if each.key not in found]:
            ahead = self._ahead(missing, is_first)
            is_for_one = (
                is_first and not ahead and not any(each.mixture or each.formula.name == "top" for each in asked)
            )
            ahead += [each.mirrored() for each in missing if each.mixture and each.formula.tangent is None]
            ahead += [each.with_name("logsumexp") for each in missing[:1] if not each.formula.p.is_teachers]
            wanted = {each.key: each for each in (*missing, *ahead) if each.key not in found}
            for group in grouped(wanted.values()):
                if any(wanted[each.key] in group for each in missing):
                    found |= self._swept(group, valid() if is_for_one else None)
        return [rows.of(found[each.key], copies=True) if each.key in found else self._at_label(each) for each in asked]

    def as_later_reader(self, asked: Sequence[Quantity]) -> list[Quantity]:
        """Returns what must come from a sweep, and has the next call compute that in its first."""
        needed = [each.with_name("argmax") if _is_one_label(each) else each for each in asked]
        self.call.later_formulas |= {each.formula: None for each in needed if each.is_reusable and not each.mixture}
        return needed

    def _ahead(self, missing: Sequence[Quantity], is_first: bool) -> list[Quantity]:
        """Guesses what later readers will ask for: what they did last time, or after a surprise all that it can."""
        formulas = list(self.call.expected_formulas)
        surprise = missing[0].formula
        if not is_first and surprise not in formulas:
            own = next(side for side in surprise.sides if not side.is_teachers)
            formulas += [Formula(name, surprise.dtype, own) for name in ("logsumexp", "argmax", "log_prob_sum")]
            formulas += [Formula("cross_entropy", surprise.dtype, own, own)]
        teacher = next((each.teacher for each in missing if each.teacher), None)
        scales = {side: scale for each in missing for side, scale in each.distributions}
        classes = self.operands().shape[-1] if formulas else 0
        return [
            Quantity(each, teacher if each.needs_teacher else None, row_scales=tuple(map(scales.get, each.sides)))
            for each in formulas
            if (teacher or not each.needs_teacher) and (each.width or 0) <= classes
            if all(side in scales for side in each.sides if side.has_row_scale)
        ]

    def _swept(self, group: Sequence[Quantity], mask: Tensor | None) -> dict[Hashable, Tensor]:
        """Without a mask, it keeps the values for later readers. A constant of all of them bounds their rows."""
        task, keeps = self._readout(group), mask is None
        partial = (each.parts[0][0] for each in group[0].constants if all(each in other.constants for other in group))
        if keeps and (rows := next((each for each in partial if not each.are_all), None)):
            mask = Vector([(rows, torch.ones_like(rows.index, dtype=torch.bool))]).in_all_rows()
        task = replace(task, valid=None if mask is None else mask.view(task.logits.shape[:-1]))
        stats = passes.statistics(task).flatten(0, -2)
        found = {each.key: values for each, values in zip(group, task.results(stats), strict=True)}
        for each, statistic in zip(group, task.statistics, strict=True):
            if keeps and each.is_reusable:
                self._values[each.key] = found[each.key]
            if keeps and statistic.name == "argmax":
                self._maxima_and_excesses[each.key] = stats[:, 2 * statistic.p : 2 * statistic.p + 2]
        return found

    def _at_label(self, quantity: Quantity) -> Tensor:
        """Takes a dot product for each row, in place of a sweep."""
        assert quantity.label is not None
        ((rows, label),), head, formula = quantity.label.parts, self.operands(), quantity.formula
        argmax, (row_scale, *_) = quantity.with_name("argmax").key, quantity.row_scales
        largest, excess = rows.of(self._maxima_and_excesses[argmax]).unbind(1)
        raw = logits_at(rows.of(head.hidden.flatten(0, -2)), head.weight, head.bias, label, head.budget)
        if head.adapter_hidden is not None and head.adapter_weight is not None:
            raw += logits_at(rows.of(head.adapter_hidden.flatten(0, -2)), head.adapter_weight, None, label, head.budget)
        logit = scaled(raw.to(formula.dtype), formula.p.scaling)
        logit = logit if row_scale is None else logit * rows.of(row_scale.in_all_rows())
        # It may round otherwise than the GEMM did, which a confident label's tiny loss would not survive.
        logit = largest.where(label == rows.of(self._values[argmax]), logit.clamp(max=largest.nan_to_num(torch.inf)))
        return logit if formula.name == "logit" else (logit - largest) - excess.log1p()

    def _readout(self, group: Sequence[Quantity], weights: Sequence[Tensor] = ()) -> Readout:
        head = self.operands()
        teacher = next((each.teacher.operands() for each in group if each.teacher), None)
        if isinstance(teacher, tasks.Head):
            states = {"hidden": teacher.hidden, "adapter_hidden": teacher.adapter_hidden}
            in_rows = {name: each.reshape(*head.shape[:-1], -1) for name, each in states.items() if each is not None}
            teacher = replace(teacher, budget=None, **in_rows).frozen()
        return readout_of(group, head, teacher, weights)

    def add(self, share: Share) -> None:
        """Each reader's node calls this. Autograd runs the head's own node after all of them."""
        self._shares.setdefault(torch_internals.backward_pass(), []).append(share)

    def add_ready(self, gradients: Gradients) -> None:
        if self.call.trains:  # or no node would collect them
            self._ready.setdefault(torch_internals.backward_pass(), []).append(gradients)

    def gradients(self) -> list[Gradients]:
        """Returns parts of the gradient, which add up to the shares of this backward pass."""
        parts, upstreams = self._sorted_out(self._shares.pop(torch_internals.backward_pass(), []))
        parts += self._ready.pop(torch_internals.backward_pass(), [])
        for (start, end), cut in self._cuts.items():
            margins = start, self.call.operands.shape[-1] - end
            parts += [_in_all_classes(each, margins) for each in cut.gradients()]
        for group in grouped(upstreams):
            task = self._readout(group, [upstreams[each] for each in group])
            parts = [total([*parts, passes.backward(task, None, task.weights[0].new_ones(()), ())])]
        return parts

    def _sorted_out(self, shares: Sequence[Share]) -> tuple[list[Gradients], dict[Quantity, Tensor]]:
        """Returns the gradients of the readers that go alone, and the upstream gradient of what the others read."""
        parts: list[Gradients] = []
        together: Weighted = []
        for share in shares:
            self.call.journal.shares_backward = len(shares) > 1 or not share.is_first_class_loss
            weighted = None if share.alone and len(shares) == 1 else share.weighted()
            parts += [share.alone()] if share.alone and weighted is None else []
            together += weighted or ()
        return parts, merged(together)


def total(parts: Sequence[Gradients]) -> Gradients:
    """Adds up each operand's gradients."""
    places = range(max(map(len, parts), default=3))
    each_operands = ([part[place] for part in parts if part[place] is not None] for place in places)
    return tuple([reduce(torch.add, gradients) if gradients else None for gradients in each_operands])


def _is_one_label(quantity: Quantity) -> bool:
    return quantity.label is not None and quantity.formula.width is None and quantity.formula.tangent is None


def _with_adapters(head: tasks.Head, adapters: Sequence[tuple[tasks.Head, float]]) -> tasks.Head:
    both: Any = as_one_adapter([(each.hidden, each.weight, scale) for each, scale in adapters])
    wanted = [{each.gradient_dtypes[place] for each, _ in adapters} - {None} for place in range(2)]
    dtypes = [
        (head.hidden.dtype if each == {head.hidden.dtype} else compute_dtype(head.hidden.dtype)) if each else None
        for each in wanted
    ]
    hidden, weight = (cast(each, head.hidden.dtype) for each in both)
    return replace(head, adapter_hidden=hidden, adapter_weight=weight, gradient_dtypes=(*head.gradient_dtypes, *dtypes))


def _in_all_classes(gradients: Gradients, margins: tuple[int, int]) -> Gradients:
    return tuple(
        F.pad(each, (*[0, 0] * (each.ndim - 1), *margins)) if each is not None and place in BY_CLASS else each
        for place, each in enumerate(gradients)
    )
