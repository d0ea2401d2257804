"""The facts about tensors that are made from rows' statistics, and the requests for those that the planner packs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from thunder_lossfuse._core.query import CLASS_VALUED, StatisticName
from thunder_lossfuse._core.tensors import Tensor, detached, in_each_row, log, reshape, torch_dtype, where
from thunder_lossfuse._planner.packing import Column, Request, Side
from thunder_lossfuse._recognition.logits import Logits
from thunder_lossfuse._recognition.records import Known
from thunder_lossfuse._recognition.rows import RowSet, forwards


@dataclass(frozen=True, eq=False)
class Part:
    """A softmax times a weight, whose logarithm is a number plus some terms."""

    logits: Logits
    number: float = 0.0
    terms: tuple[tuple[Known, int, bool], ...] = ()  # a tensor, its sign, and whether it is a logarithm already

    @property
    def weight(self) -> Hashable:
        """Parts with equal ones have the same weight, if their operands have the same shape."""
        return self.number, self.terms

    @property
    def tensors(self) -> list[Known]:
        return [tensor for tensor, *_ in self.terms]

    def log_weights(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        """For each of the operand's rows."""
        rows = self.logits.operand.shape[:-1]
        total = in_each_row(like, self.number, rows, dtype)
        for tensor, sign, is_logarithm in self.terms:
            values = in_each_row(like, tensor.tensor, rows, dtype)
            values = values if is_logarithm else log(values)
            total = total + values if sign > 0 else total - values
        return total


@dataclass(frozen=True, eq=False)
class Mixture:
    """The tensor is the sum of one or two weighted softmaxes, or the logarithm of that."""

    parts: tuple[Part, ...]
    is_logarithm: bool
    stacked_in: int | None = None  # the dimension along which the parts' logarithms lie, not summed yet


@dataclass(frozen=True, eq=False)
class RowValue:
    """A statistic of each row of some logits p. A divergence compares them with q."""

    name: StatisticName
    p: Logits
    q: Logits | None = None
    width: int | None = None  # if it has several values, at as many labels or at the top classes
    is_at_top: bool = False
    parts: tuple[Part, ...] = ()  # of a mixture: p's and q's
    tangent: int | None = None  # asks for the derivative by the row scale of p (0) or of q (1)

    @property
    def is_labelled(self) -> bool:
        return self.name in ("logit", "log_prob", "rank") and not self.is_at_top

    def of_operand(self, statistic: Tensor) -> Tensor:
        """Adds the constant by which a sigmoid differs from the tanh that the kernels take."""
        is_shifted = self.p.is_sigmoid and self.name in ("logit", "logsumexp")
        return statistic + self.p.scaling.cap if is_shifted else statistic

    @property
    def logits(self) -> list[Logits]:
        return [self.p, self.q] if self.q else [self.p]


@dataclass(frozen=True, eq=False)
class Terms:
    """The tensor has a term for each class, and each row's sum of them is a formula of the row's statistics."""

    values: tuple[RowValue, ...]
    formula: Callable[..., Tensor] = lambda value: value  # its arguments keep a last dimension of size 1
    constants: tuple[Known, ...] = ()  # the other tensors that the formula reads
    skipped: tuple[Known, ...] = ()  # the tensors between the logits and the terms
    is_detached: bool = False  # one of those stops the gradient, which the formula would not

    def through(self, later: Known) -> "Terms":
        return replace(self, skipped=(*self.skipped, later), is_detached=self.is_detached or later.is_detached)

    def then(self, function: Callable[[Tensor], Tensor], *constants: Known) -> "Terms":
        formula, constants = self.formula, self.constants + constants
        return replace(self, formula=lambda *values: function(formula(*values)), constants=constants)


class BoundReader(NamedTuple):
    """A reader with its labels, which are for the rows of its own operand."""

    finish: Callable[..., Tensor]  # computes the reader's result from its values, in any shape and dtype
    label: Tensor | None = None
    valid: Tensor | None = None  # which rows are not ignored


@dataclass(frozen=True, eq=False)
class Reader:
    """The tensor depends on logits only through statistics of their rows."""

    name: str  # for `explain`
    result: Known
    values: tuple[RowValue, ...]
    bind: Callable[[], BoundReader]  # it may compute on the labels, so a front end calls it only if it fuses
    own_constants: tuple[Known, ...] = ()
    own_skipped: tuple[Known, ...] = ()
    class_weights: Known | None = None

    @property
    def constants(self) -> list[Known]:
        """Its operands beside the logits."""
        factors = (logits.row_scale.factor for logits in self.logits if logits.row_scale)
        return [*self.own_constants, *factors, *self.mixture_weights]

    @property
    def dtype(self) -> torch.dtype:
        """Of its statistics."""
        tensors = *self.skipped, self.result, *(logits.root for logits in self.logits)
        return torch.float64 if any(tensor.dtype is torch.float64 for tensor in tensors) else torch.float32

    @property
    def mixture_weights(self) -> list[Known]:
        return [known for value in self.values for part in value.parts for known in part.tensors]

    @property
    def logits(self) -> list[Logits]:
        return [logits for value in self.values for logits in value.logits]

    @property
    def skipped(self) -> list[Known]:
        """The N×V tensors that a readout never makes."""
        return [*self.own_skipped, *(known for logits in self.logits for known in logits.skipped)]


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
