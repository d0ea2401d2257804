"""Runs a reader that the table has recognised on the heads behind its operands."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse._core.query import Head, LabelLoss, Readout, label_loss_query
from thunder_lossfuse._deferred.head import DeferredHead, Share, Weighted
from thunder_lossfuse._deferred.lazy import Needed
from thunder_lossfuse._deferred.nodes import Deferred
from thunder_lossfuse._deferred.ordinary import Given, GivenTeacher
from thunder_lossfuse._head import passes
from thunder_lossfuse._planner.packing import Column, Request
from thunder_lossfuse._recognition.layers import layer_names, why_not_in_chunks
from thunder_lossfuse._recognition.logits import Logits, names_of
from thunder_lossfuse._recognition.readers import (
    BOTH_TRAINED,
    EDITED_TEACHER,
    OTHER_ROWS,
    TRAINED_CLASS_WEIGHTS,
    TRAINED_MIXTURE,
)
from thunder_lossfuse._recognition.records import Known
from thunder_lossfuse._recognition.rows import RowSet, backwards
from thunder_lossfuse._recognition.values import Reader, Requester, RowValue, with_tangents

Heads = Mapping[Known, Any]  # each `DeferredHead` or `JoinedHead`, by what is known of its result


def why_no_head(logits: Logits) -> str:
    root = logits.root
    return (root.linear and why_not_in_chunks(root.linear, root, knows_gradients=True)) or logits.obstacle


def _head_of(logits: Logits, heads: Heads) -> DeferredHead:
    if logits.root not in heads:
        raise Needed(why_no_head(logits))
    return heads[logits.root].cut(logits.classes)


def _is_of_head(logits: Logits, student: Logits) -> bool:
    return logits.root is student.root and logits.classes == student.classes


def _may_teach(logits: Logits) -> bool:
    return logits.root.linear is None or logits.root.linear.may_teach


def note_fused(loss: str, operands: Sequence[Logits], heads: Heads) -> None:
    calls = {logits.root: heads[logits.root].call for logits in operands if logits.root in heads}
    skipped = [name for logits in operands for name in names_of(logits.skipped)]
    steps = dict.fromkeys(layer_names(*[root.linear for root in calls]) + skipped)
    for call in dict.fromkeys(calls.values()):
        call.log.note_fused(loss, steps, call.device)


class Reading(Requester):
    """Raises `Needed` if the heads cannot serve the reader."""

    def __init__(self, reader: Reader, heads: Heads) -> None:
        self._reader, self._heads = with_tangents(reader), heads
        if any(constant.tensor.is_meta for constant in reader.constants):
            raise Needed
        if reader.class_weights and not reader.class_weights.is_detached:
            raise Needed(TRAINED_CLASS_WEIGHTS)
        if not reader.result.is_detached and not all(weight.is_detached for weight in reader.mixture_weights):
            raise Needed(TRAINED_MIXTURE)
        self._students = {value: self._student(value) for value in self._reader.values}
        self._bound, self._teachers = self._reader.bind(), dict[Known, GivenTeacher]()

    def _student(self, value: RowValue) -> Logits:
        """Chooses the side whose head computes the value. The other, if of another head, is its teacher."""
        sides = [logits for logits in value.logits if not isinstance(logits.root, Given)]
        heads = {logits: _head_of(logits, self._heads) for logits in sides}
        trained = list(filter(self.trains, sides))
        if len({heads[logits] for logits in trained}) > 1:
            raise Needed(BOTH_TRAINED)
        if len(sides) == 2 and not sides[0].has_rows_of(sides[1]):
            raise Needed(OTHER_ROWS)
        if len({head.call.device for head in heads.values()}) != 1:
            raise Needed
        sides.sort(key=lambda logits: (not heads[logits].split, heads[logits].number if value.parts else 0))
        student = (trained or sorted(sides, key=_may_teach))[0]
        is_joined = student.root.linear and student.root.linear.is_joined
        if any(is_joined or not _may_teach(logits) for logits in value.logits if not _is_of_head(logits, student)):
            raise Needed(EDITED_TEACHER)
        if any(head.split and not head.split.is_like(heads[student].split) for head in heads.values()):
            raise Needed("the teacher's classes are split otherwise than the student's")
        return student

    def trains(self, logits: Logits) -> bool:
        return not (self._reader.result.is_detached or logits.is_detached or logits.root.is_detached)

    @property
    def trained(self) -> list[Logits]:
        return list(filter(self.trains, self._reader.logits))

    def teacher_of(self, logits: Logits, value: RowValue) -> DeferredHead | GivenTeacher | None:
        student = self._students[value]
        if _is_of_head(logits, student):
            return None
        if not isinstance(logits.root, Given):
            return _head_of(logits, self._heads)
        if logits.root not in self._teachers:
            self._teachers[logits.root] = GivenTeacher(logits.root, student.rows)
        return self._teachers[logits.root]

    def column(self, value: RowValue, key: Hashable, rows: RowSet, make: Callable[[Tensor], Tensor]) -> Column:
        head = _head_of(self._students[value], self._heads)
        if key not in head.columns:
            head.columns[key] = Column(rows, make(head.call.operands.hidden).detach().reshape(-1))
        return head.columns[key]

    @cached_property
    def _asked(self) -> list[tuple[Request, Logits]]:
        """Each request, with its student."""
        label, students = self._bound.label, [self._students[value] for value in self._reader.values]
        row_dims = students[0].operand.ndim - 1
        column = None if label is None else Column(students[0].rows, label.reshape(-1, *label.shape[row_dims:]))
        return list(zip(self.requests(self._reader, column, self._reader.dtype), students, strict=True))

    def result(self, operands: Sequence[Tensor], is_first_class_loss: bool = False) -> Tensor:
        """Its gradient reaches the heads as shares. Through the `operands` go only Nones, which keep the order."""
        found, students = dict[tuple[Request, Logits], Tensor](), dict.fromkeys(self._students.values())
        for student in students:
            own = [asked for asked in self._asked if asked[1] is student]
            valid = self._bound.valid if len(students) == 1 else None
            head = _head_of(student, self._heads)
            found |= zip(own, head.values([request for request, _ in own], student, valid), strict=True)
        note_fused(self._reader.name, self._reader.logits, self._heads)
        values = [found[asked] for asked in self._asked]
        trained = {place: asked for place, asked in enumerate(self._asked) if any(asked[0].trains)}
        for place, (request, student) in trained.items():
            if request.width and request.label is None:  # the backward pass reads the same top classes
                trained[place] = request._replace(label=Column(student.rows, values[0].clone())), student
        if trained:
            share = partial(self._share, trained.values(), len(operands), is_first_class_loss)
            with_history = Deferred.apply(partial(tuple, [values[place] for place in trained]), share, *operands)
            for place, own in zip(trained, with_history, strict=True):
                values[place] = own
        return self._finished(values)

    def weighted(self, grad_output: Tensor) -> Weighted:
        """Works out the grad_outputs of a reader that is linear in its values, without those."""
        zeros = partial(torch.zeros, device=grad_output.device, requires_grad=True)
        values = [zeros(student.rows.count, dtype=request.dtype) for request, student in self._asked]
        with torch.enable_grad():
            grads = torch.autograd.grad(self._finished(values), values, grad_output)
        return [
            (request, Column(student.rows, grad)) for (request, student), grad in zip(self._asked, grads, strict=True)
        ]

    def _finished(self, values: Sequence[Tensor]) -> Tensor:
        own_rows, result = [], self._reader.result
        for (request, student), own, value in zip(self._asked, self._reader.values, values, strict=True):
            for side in request.sides:
                value = side.teacher.corrected(request, value) if isinstance(side.teacher, GivenTeacher) else value
            own_rows.append(own.of_operand(value.view((*student.operand.shape[:-1], *value.shape[1:]))))
        return self._bound.finish(*own_rows).to(result.dtype).reshape(result.shape).contiguous()

    def _share(
        self,
        trained: Iterable[tuple[Request, Logits]],
        operand_count: int,
        is_first_class_loss: bool,
        *grads: Tensor | None,
    ) -> list[None]:
        weighted: dict[DeferredHead, Weighted] = defaultdict(list)
        for (request, student), grad in zip(trained, grads, strict=True):
            if grad is not None:
                weighted[_head_of(student, self._heads)].append((request, Column(student.rows, grad)))
        for head, own in weighted.items():
            head.add(Share(self, own.copy, is_first_class_loss=is_first_class_loss))
        return [None] * operand_count


_label_loss_query = lru_cache(256)(label_loss_query)


class ClassLoss:
    """A cross-entropy over labels that prepares its own gradient, which takes three GEMMs in all."""

    def __init__(
        self, logits: Logits, head: DeferredHead, labels: Tensor, weight: Tensor | None, loss: LabelLoss
    ) -> None:
        self._logits, self._head, self._is_first, self._loss = logits, head, not head.readers, loss
        self._labels, self._weight = backwards(logits.row_maps, labels, loss.ignore_index), weight

    def result(self, trains: bool) -> Tensor:
        logits, head = self._logits, self._head
        query = _label_loss_query(
            self._loss,
            logits.scaling,
            operand_dtype=head.operands.hidden.dtype,
            grad_dtypes=head.grad_dtypes if trains else None,
            rounding=next(iter(logits.roundings), None),
            memory_budget=head.call.memory_budget,
            precision=head.call.log.precision,
            split=head.split,
            edits=head.edits,
            widens_logits=head.edits is not None,
        )
        query = replace(query, log=head.walks)
        self._readout = Readout(query, head.operands, labels=(self._labels,), class_weights=self._weight)
        result, self._saved, self._prepared = passes.forward(self._readout)
        head.readers.append(logits)
        is_narrow = self._loss.dtype.itemsize < 4
        head.call.log.predictor.has_only_narrow_losses &= is_narrow and self._is_first and query.is_summed
        return result if query.is_summed else logits.to_operand_rows(result).contiguous()

    def share(self, as_reading: Callable[[], Reading | None], is_first_class_loss: bool, grad_output: Tensor) -> None:
        def weighted() -> Weighted | None:
            reading = as_reading()
            weighted = reading.weighted(grad_output) if reading else None
            if weighted and not self._is_first:
                self._head.forecast.note_later([request for request, _ in weighted])
            return weighted

        self._head.add(Share(self, weighted, partial(self.grads, grad_output), is_first_class_loss))

    def grads(self, grad_output: Tensor, factor: float) -> Head:
        grad_output = grad_output if factor == 1 else grad_output.to(self._readout.query.dtype) * factor
        grad_output = grad_output if self._readout.query.is_summed else backwards(self._logits.row_maps, grad_output)
        return passes.backward(self._readout, grad_output, self._saved, self._prepared)
