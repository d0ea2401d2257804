"""Runs a reader that the table has recognised on the heads behind its operands."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from thunder_lossfuse._chunked import passes
from thunder_lossfuse._chunked.sweeps import Gradients
from thunder_lossfuse._core.losses import head_task
from thunder_lossfuse._core.options import ClassOptions
from thunder_lossfuse._core.tensors import cast
from thunder_lossfuse._deferred.given import Given, Teacher
from thunder_lossfuse._deferred.head import Head, Share, Weighted
from thunder_lossfuse._deferred.lazy import Needed
from thunder_lossfuse._deferred.nodes import Deferred
from thunder_lossfuse._deferred.quantities import Formula, Quantity, Side
from thunder_lossfuse._recognition.logits import Logits, names_of
from thunder_lossfuse._recognition.readers import BOTH_TRAINED, OTHER_ROWS, TRAINED_CLASS_WEIGHTS
from thunder_lossfuse._recognition.records import Known, Reader, RowValue

Heads = Mapping[Known, Head]  # by what is known of each one's result


def _head_of(logits: Logits, heads: Heads) -> Head:
    if logits.root not in heads:
        raise Needed(logits.obstacle)
    return heads[logits.root]


def _trains(logits: Logits, result: Known) -> bool:
    return not (result.is_detached or logits.is_detached or logits.root.is_detached)


def _note(loss: str, operands: Sequence[Logits], heads: Heads) -> None:
    layers = ["linear", "teacher's linear"][: len({each.root for each in operands if each.root in heads})]
    steps = dict.fromkeys([*layers, *(name for each in operands for name in names_of(each.skipped))])
    for call in dict.fromkeys(heads[each.root].call for each in operands if each.root in heads):
        call.journal.note_fused(loss, list(steps), call.operands.uses_kernels)


class Reading:
    """Raises `Needed` if the heads cannot serve the reader."""

    def __init__(self, reader: Reader, heads: Heads) -> None:
        self._reader, self._heads = reader, heads
        if any(each.tensor.is_meta for each in reader.constants):
            raise Needed
        if reader.class_weights and not reader.class_weights.is_detached:
            raise Needed(TRAINED_CLASS_WEIGHTS)
        self._students = [self._student(value) for value in reader.values]
        self._request = reader.request()

    def result(self, operands: Sequence[Tensor], is_first_class_loss: bool = False) -> Tensor:
        """Its gradient reaches the heads as shares. Through the `operands` go only Nones, which keep the order."""
        values: dict[Quantity, Tensor] = {}
        for head in dict.fromkeys(head for head, _ in self._asked):
            own = [quantity for its_head, quantity in self._asked if its_head is head]
            is_alike = all(each is self._students[0] for each in self._students)
            values |= zip(own, head.values(own, self._valid if is_alike else lambda: None), strict=True)
        _note(self._reader.name, self._reader.logits, self._heads)

        def copies() -> tuple[Tensor, ...]:
            return tuple([values[quantity].clone() for _, quantity in self._asked])

        if not any(any(quantity.trains) for _, quantity in self._asked):
            return self._finished(copies())
        return self._finished(
            Deferred.apply(copies, partial(self._share, len(operands), is_first_class_loss), *operands)
        )

    def weighted(self, upstream: Tensor) -> Weighted:
        """Works out the upstream gradients of a reader that is linear in its values, without those."""
        zeros = partial(torch.zeros, self._students[0].root.shape[:-1], device=upstream.device, requires_grad=True)
        values = [zeros(dtype=quantity.formula.dtype) for _, quantity in self._asked]
        with torch.enable_grad():
            weights = torch.autograd.grad(self._finished(values), values, upstream)
        return [(quantity, each) for (_, quantity), each in zip(self._asked, weights, strict=True)]

    def _student(self, value: RowValue) -> Logits:
        """Chooses the side whose head computes the value. The other, if of another head, is its teacher."""
        sides = [each for each in value.logits if not isinstance(each.root, Given)]
        devices = {_head_of(each, self._heads).call.operands.device for each in sides}
        trained = [each for each in sides if _trains(each, self._reader.result)]
        if len({each.root for each in trained}) > 1:
            raise Needed(BOTH_TRAINED)
        if len(sides) == 2 and not sides[0].has_rows_of(sides[1]):
            raise Needed(OTHER_ROWS)
        if len(devices) != 1:
            raise Needed
        return (trained or sides)[0]

    def _teacher(self, value: RowValue, student: Logits) -> Head | Teacher | None:
        root = next((each.root for each in value.logits if each.root is not student.root), None)
        return Teacher(root, student) if isinstance(root, Given) else self._heads[root] if root else None

    @cached_property
    def _asked(self) -> list[tuple[Head, Quantity]]:
        reader, asked = self._reader, []
        tensors = *reader.skipped, reader.result, *(each.root for each in reader.logits)
        dtype = torch.float64 if any(each.dtype is torch.float64 for each in tensors) else torch.float32
        label = self._request.label
        label = None if label is None else self._students[0].to_root_rows(label)
        for value, student in zip(reader.values, self._students, strict=True):
            sides = [Side(each.scaling, each.root is not student.root) for each in value.logits]
            quantity = Quantity(
                Formula(value.name, dtype, *sides),
                self._teacher(value, student),
                label if value.name in ("logit", "log_prob") else None,
                reader.class_weights.tensor if reader.class_weights and value.name == "log_prob_sum" else None,
                tuple(_trains(each, reader.result) for each in value.logits),
            )
            asked.append((self._heads[student.root], quantity))
        return asked

    def _valid(self) -> Tensor | None:
        logits, valid = self._students[0], self._request.valid
        if valid is None and logits.is_sliced:
            device = self._heads[logits.root].call.operands.device
            valid = torch.ones(logits.skipped[-1].shape[:-1], dtype=torch.bool, device=device)
        return None if valid is None else logits.to_root_rows(valid)

    def _finished(self, values: Sequence[Tensor]) -> Tensor:
        own_rows = []
        for (_, quantity), logits, value in zip(self._asked, self._students, values, strict=True):
            if isinstance(quantity.teacher, Teacher):
                value = quantity.teacher.corrected(quantity.formula, value)
            own_rows.append(logits.to_operand_rows(value))
        result = self._reader.result
        return cast(self._request.finish(*own_rows), result.dtype).reshape(result.shape).contiguous()

    def _share(self, operand_count: int, is_first_class_loss: bool, *upstreams: Tensor | None) -> list[None]:
        weighted: dict[Head, Weighted] = {}
        for (head, quantity), upstream in zip(self._asked, upstreams, strict=True):
            if upstream is not None and any(quantity.trains):
                weighted.setdefault(head, []).append((quantity, upstream))
        for head, own in weighted.items():
            head.add(Share(own.copy, is_first_class_loss=is_first_class_loss))
        return [None] * operand_count


class ClassLoss:
    """A cross-entropy over labels that prepares its own gradient, which takes three GEMMs in all."""

    def __init__(
        self, logits: Logits, head: Head, labels: Tensor, weight: Tensor | None, options: ClassOptions
    ) -> None:
        self._logits, self._head, self._is_first = logits, head, not head.reads
        options = replace(options, dim=logits.dims[0], scaling=logits.scaling)
        self._rounding = next(iter(logits.roundings), None)
        self._task = head_task(logits.root.tensor, logits.to_root_rows(labels, options.ignore_index), weight, options)

    def result(self, name: str, trains: bool) -> Tensor:
        head = self._head
        operands = replace(head.operands(), rounding=self._rounding)
        task = replace(self._task, logits=operands if trains else operands.with_gradients([False] * 3))
        result, self._link, *self._prepared = passes.forward(task)
        head.reads += 1
        _note(name, [self._logits], {self._logits.root: head})
        return result if task.sums else self._logits.to_operand_rows(result).contiguous()

    def share(self, as_reading: Callable[[], Reading | None], is_first_class_loss: bool, upstream: Tensor) -> None:
        def weighted() -> Weighted | None:
            reading = as_reading()
            weighted = reading.weighted(upstream) if reading else None
            if weighted and not self._is_first:
                self._head.as_later_reader([quantity for quantity, _ in weighted])
            return weighted

        self._head.add(Share(weighted, partial(self._gradients, upstream), is_first_class_loss))

    def _gradients(self, upstream: Tensor) -> Gradients:
        task = replace(self._task, logits=replace(self._head.operands(compares=False), rounding=self._rounding))
        upstream = upstream if task.sums else self._logits.to_root_rows(upstream)
        return passes.backward(task, upstream, self._link, tuple(self._prepared))
