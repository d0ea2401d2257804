"""Turns a reader into the requests that the planner packs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

import torch

from thunder_lossfuse._core.query import CLASS_VALUED
from thunder_lossfuse._core.tensors import Tensor, detached, reshape, torch_dtype, where
from thunder_lossfuse._planner.packing import Column, Request, Side
from thunder_lossfuse._recognition.logits import Logits
from thunder_lossfuse._recognition.records import BoundReader, Known, Reader, RowValue
from thunder_lossfuse._recognition.rows import RowSet, forwards


def with_tangents(reader: Reader, is_trained: Callable[[Known], bool] = lambda _: True) -> Reader:
    """Gives a learned temperature s its gradient, by adding `dv/ds * (s - s.detach())` to each value v."""
    learned = [
        (place, side, logits)
        for place, value in enumerate(reader.values)
        for side, logits in enumerate(value.logits)
        if value.name not in CLASS_VALUED and logits.row_scale
        if logits.trains_row_scale and is_trained(logits.row_scale.factor)
    ]
    if reader.result.is_detached or not learned:
        return reader

    def bind() -> BoundReader:
        plain, count = reader.bind(), len(reader.values)

        def finish(*found: Tensor) -> Tensor:
            values = list(found[:count])
            for (place, _, logits), tangent in zip(learned, found[count:], strict=True):
                values[place] = values[place] + where(tangent - tangent == 0, tangent, 0.0) * _zero(logits, tangent)
            return plain.finish(*values)

        return plain._replace(finish=finish)

    tangents = (replace(reader.values[place], tangent=side) for place, side, _ in learned)
    return replace(reader, values=(*reader.values, *tangents), bind=bind)


def _zero(logits: Logits, like: Tensor) -> Tensor:
    assert logits.row_scale
    factor = forwards(logits.maps_around_row_scale[1], logits.row_scale.values(like, torch_dtype(like)))
    zero = factor - detached(factor)
    return zero if zero.ndim == like.ndim else reshape(zero, (*zero.shape, 1))


class Requester(ABC):
    """What differs between the front ends: which logits train, which are a teacher's, and when a vector is computed."""

    @abstractmethod
    def trains(self, logits: Logits) -> bool: ...

    @abstractmethod
    def teacher_of(self, logits: Logits, value: RowValue) -> object:
        """Returns None for the student's logits."""

    @abstractmethod
    def column(self, value: RowValue, key: Hashable, rows: RowSet, make: Callable[[Tensor], Tensor]) -> Column:
        """Returns the same one for the same key. `make` computes its values on the device of a given tensor."""

    def requests(self, reader: Reader, label: Column | None, dtype: torch.dtype) -> list[Request]:
        return [self._request(reader, value, label if value.is_labelled else None, dtype) for value in reader.values]

    def _request(self, reader: Reader, value: RowValue, label: Column | None, dtype: torch.dtype) -> Request:
        def column(key: Hashable, rows: RowSet, make: Callable[..., Tensor]) -> Column:
            return self.column(value, (key, dtype), rows, partial(make, dtype=dtype))

        sides, has_grad = [], value.tangent is None and value.name not in CLASS_VALUED
        for logits in value.logits:
            row_scale = logits.row_scale and column(logits.row_scale_key, logits.scaled_rows, logits.row_scale.values)
            sides.append(Side(logits.scaling, self.teacher_of(logits, value), row_scale))
        trains = tuple([has_grad and self.trains(logits) for logits in value.logits])
        mixture = [
            column((part.weight, part.logits.operand), part.logits.rows, part.log_weights) for part in value.parts
        ]
        class_weights = reader.class_weights if value.name == "log_prob_sum" else None
        return Request(
            value.name, dtype, (*sides,), trains, label, (*mixture,), class_weights, value.width, value.tangent
        )
