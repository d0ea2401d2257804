"""Runs a reader that the table has recognised on the heads behind its operands."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from thunder_lossfuse._chunked import passes
from thunder_lossfuse._chunked.sweeps import Gradients
from thunder_lossfuse._core.losses import head_task
from thunder_lossfuse._core.options import ClassOptions
from thunder_lossfuse._core.tasks import CLASS_VALUED, with_head
from thunder_lossfuse._core.tensors import cast
from thunder_lossfuse._deferred.given import Given, Teacher
from thunder_lossfuse._deferred.head import Head, Share
from thunder_lossfuse._deferred.lazy import Needed
from thunder_lossfuse._deferred.nodes import Deferred
from thunder_lossfuse._deferred.quantities import Formula, Quantity, Side, Weighted
from thunder_lossfuse._deferred.vectors import Rows, Vector
from thunder_lossfuse._recognition.layers import layer_names, why_not_in_chunks
from thunder_lossfuse._recognition.logits import Logits, names_of
from thunder_lossfuse._recognition.readers import BOTH_TRAINED, OTHER_ROWS, TRAINED_CLASS_WEIGHTS, TRAINED_MIXTURE
from thunder_lossfuse._recognition.records import Known, Part, Reader, RowValue
from thunder_lossfuse._recognition.rows import RowMap
from thunder_lossfuse._recognition.tangents import with_tangents

Heads = Mapping[Known, Head]  # by what is known of each one's result


def why_no_head(logits: Logits) -> str:
    root = logits.root
    return (root.linear and why_not_in_chunks(root.linear, root, knows_gradients=True)) or logits.obstacle


def _head_of(logits: Logits, heads: Heads) -> Head:
    if logits.root not in heads:
        raise Needed(why_no_head(logits))
    return heads[logits.root].cut(logits.classes)


def _trains(logits: Logits, result: Known) -> bool:
    return not (result.is_detached or logits.is_detached or logits.root.is_detached)


def _note(loss: str, operands: Sequence[Logits], heads: Heads) -> None:
    roots = dict.fromkeys(each.root for each in operands if each.root in heads)
    layers = layer_names(*(root.linear for root in roots))
    steps = dict.fromkeys([*layers, *(name for each in operands for name in names_of(each.skipped))])
    for call in dict.fromkeys(heads[root].call for root in roots):
        call.journal.note_fused(loss, list(steps), call.operands.uses_kernels)


class Reading:
    """Raises `Needed` if the heads cannot serve the reader."""

    def __init__(self, reader: Reader, heads: Heads) -> None:
        self._reader, self._heads = with_tangents(reader), heads
        if any(each.tensor.is_meta for each in reader.constants):
            raise Needed
        if reader.class_weights and not reader.class_weights.is_detached:
            raise Needed(TRAINED_CLASS_WEIGHTS)
        if not reader.result.is_detached and not all(each.is_detached for each in reader.mixture_weights):
            raise Needed(TRAINED_MIXTURE)
        self._students = [self._student(value) for value in self._reader.values]
        self._rows = {each: self._rows_of(each, each.row_maps) for each in self._students}
        self._request, self._teachers = self._reader.request(), dict[Known, Teacher]()

    def result(self, operands: Sequence[Tensor], is_first_class_loss: bool = False) -> Tensor:
        """Its gradient reaches the heads as shares. Through the `operands` go only Nones, which keep the order."""
        found: dict[Quantity, Tensor] = {}
        for student in dict.fromkeys(self._students):
            own = [each for each, its in zip(self._asked, self._students, strict=True) if its is student]
            valid = self._valid if len(self._rows) == 1 else lambda: None
            found |= zip(own, _head_of(student, self._heads).values(own, self._rows[student], valid), strict=True)
        _note(self._reader.name, self._reader.logits, self._heads)
        values = [found[each] for each in self._asked]
        trained = {place: each for place, each in enumerate(self._asked) if any(each.trains)}
        for place, each in trained.items():
            if each.formula.width and each.label is None:  # the backward pass reads the same top classes
                trained[place] = replace(each, label=Vector([(self._rows[self._students[0]], values[0].clone())]))
        if trained:
            share = partial(self._share, trained, len(operands), is_first_class_loss)
            with_history = Deferred.apply(partial(tuple, [values[place] for place in trained]), share, *operands)
            for place, each in zip(trained, with_history, strict=True):
                values[place] = each
        return self._finished(values)

    def weighted(self, upstream: Tensor) -> Weighted:
        """Works out the upstream gradients of a reader that is linear in its values, without those."""
        student = self._students[0]
        zeros = partial(torch.zeros, math.prod(student.operand.shape[:-1]), device=upstream.device, requires_grad=True)
        values = [zeros(dtype=quantity.formula.dtype) for quantity in self._asked]
        with torch.enable_grad():
            weights = torch.autograd.grad(self._finished(values), values, upstream)
        return [(each, Vector([(self._rows[student], own)])) for each, own in zip(self._asked, weights, strict=True)]

    def _student(self, value: RowValue) -> Logits:
        """Chooses the side whose head computes the value. The other, if of another head, is its teacher."""
        sides = [each for each in value.logits if not isinstance(each.root, Given)]
        devices = {_head_of(each, self._heads).call.operands.device for each in sides}
        trained = [each for each in sides if _trains(each, self._reader.result)]
        if len({(each.root, each.classes) for each in trained}) > 1:
            raise Needed(BOTH_TRAINED)
        if len(sides) == 2 and not sides[0].has_rows_of(sides[1]):
            raise Needed(OTHER_ROWS)
        if len(devices) != 1:
            raise Needed
        return (trained or sorted(sides, key=lambda each: _head_of(each, self._heads).number if value.parts else 0))[0]

    def _rows_of(self, logits: Logits, row_maps: Sequence[RowMap]) -> Rows:
        return Rows(logits.root.shape[:-1], row_maps, self._heads[logits.root].call.operands.device)

    def _teacher(self, value: RowValue, student: Logits) -> Head | Teacher | None:
        other = next((each for each in value.logits if _is_teachers(each, student)), None)
        if other is None:
            return None
        if not isinstance(other.root, Given):
            return _head_of(other, self._heads)
        if other.root not in self._teachers:
            self._teachers[other.root] = Teacher(other.root, student)
        return self._teachers[other.root]

    @cached_property
    def _asked(self) -> list[Quantity]:
        reader, dtype, asked = self._reader, self._reader.dtype, []
        label, first = self._request.label, self._students[0]
        label = None if label is None else Vector([(self._rows[first], _flat(label, first.operand.ndim - 1))])
        for value, student in zip(reader.values, self._students, strict=True):
            sides = [Side(each.scaling, _is_teachers(each, student), bool(each.row_scale)) for each in value.logits]
            is_trained = value.tangent is None and value.name not in CLASS_VALUED
            quantity = Quantity(
                Formula(value.name, dtype, sides[0], sides[1] if value.q else None, value.width, value.tangent),
                self._teacher(value, student),
                label if value.is_labelled else None,
                reader.class_weights.tensor if reader.class_weights and value.name == "log_prob_sum" else None,
                tuple(is_trained and _trains(each, reader.result) for each in value.logits),
                tuple(self._row_scale(each, student, dtype) for each in value.logits),
                tuple(self._mixture_weight(each, student, dtype) for each in value.parts),
            )
            asked.append(quantity)
        return asked

    def _row_scale(self, logits: Logits, student: Logits, dtype: torch.dtype) -> Vector | None:
        if (scale := logits.row_scale) is None:
            return None
        rows = self._rows_of(logits, logits.maps_around_row_scale[0])
        return self._constant(student, (scale.result, dtype), rows, partial(scale.values, dtype=dtype))

    def _mixture_weight(self, part: Part, student: Logits, dtype: torch.dtype) -> Vector:
        key = part.logits.operand, part.weight, dtype
        return self._constant(student, key, self._rows[student], partial(part.log_weights, dtype=dtype))

    def _constant(self, student: Logits, key: Hashable, rows: Rows, values: Callable[..., Tensor]) -> Vector:
        head = _head_of(student, self._heads)
        if key not in head.constants:
            head.constants[key] = Vector([(rows, values(head.operands().hidden).detach().reshape(-1))])
        return head.constants[key]

    def _valid(self) -> Tensor | None:
        rows, valid = self._rows[self._students[0]], self._request.valid
        if valid is None and not rows.are_all:
            valid = torch.ones_like(rows.index, dtype=torch.bool)
        return None if valid is None else Vector([(rows, valid.reshape(-1))]).in_all_rows()

    def _finished(self, values: Sequence[Tensor]) -> Tensor:
        own_rows = []
        for quantity, logits, value in zip(self._asked, self._students, values, strict=True):
            if isinstance(quantity.teacher, Teacher):
                value = quantity.teacher.corrected(quantity.formula, value, self._rows[logits])
            own_rows.append(value.view(*logits.operand.shape[:-1], *value.shape[1:]))
        result = self._reader.result
        return cast(self._request.finish(*own_rows), result.dtype).reshape(result.shape).contiguous()

    def _share(
        self, trained: dict[int, Quantity], operand_count: int, is_first_class_loss: bool, *upstreams: Tensor | None
    ) -> list[None]:
        weighted: dict[Head, Weighted] = {}
        for (place, quantity), upstream in zip(trained.items(), upstreams, strict=True):
            if upstream is not None:
                student = self._students[place]
                own = weighted.setdefault(_head_of(student, self._heads), [])
                own.append((quantity, Vector([(self._rows[student], upstream)])))
        for head, own in weighted.items():
            head.add(Share(own.copy, is_first_class_loss=is_first_class_loss))
        return [None] * operand_count


def _is_teachers(logits: Logits, student: Logits) -> bool:
    return logits.root is not student.root or logits.classes != student.classes


def _flat(values: Tensor, row_dims: int) -> Tensor:
    return values.reshape(-1, *values.shape[row_dims:])


class ClassLoss:
    """A cross-entropy over labels that prepares its own gradient, which takes three GEMMs in all."""

    def __init__(
        self, logits: Logits, head: Head, labels: Tensor, weight: Tensor | None, options: ClassOptions
    ) -> None:
        self._logits, self._head, self._is_first = logits, head, not head.reads
        options = replace(options, dim=logits.dims[0], scaling=logits.scaling)
        operands = replace(head.operands(), rounding=next(iter(logits.roundings), None))
        self._task = head_task(operands, logits.to_root_rows(labels, options.ignore_index), weight, options)

    def result(self, name: str, trains: bool) -> Tensor:
        head, task = self._head, self._task if trains else with_head(self._task, self._task.logits.frozen())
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
        upstream = upstream if self._task.sums else self._logits.to_root_rows(upstream)
        return passes.backward(self._task, upstream, self._link, tuple(self._prepared))
