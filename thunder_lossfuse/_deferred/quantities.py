"""A statistic that some reader asks of a head, and how several are packed into readouts."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thunder_lossfuse._core import tasks
from thunder_lossfuse._core.tasks import MOST_STATISTICS, UNSCALED, Readout, Scaling, Statistic, StatisticName

numbers = itertools.count(1)  # name the teachers in keys, which must not keep them alive


class Side(NamedTuple):
    """One of the softmaxes that a statistic reads."""

    scaling: Scaling
    is_teachers: bool = False


class Formula(NamedTuple):
    """All of a statistic that can be the same in the next step."""

    name: StatisticName
    dtype: torch.dtype
    p: Side
    q: Side | None = None

    @property
    def sides(self) -> list[Side]:
        return [self.p, self.q] if self.q else [self.p]

    @property
    def needs_teacher(self) -> bool:
        return any(side.is_teachers for side in self.sides)


@dataclass(frozen=True, eq=False)
class Quantity:
    formula: Formula
    teacher: Any = None  # another `Head`, or a given `Teacher`
    label: Tensor | None = None  # for all the head's rows
    class_weights: Tensor | None = None
    trains: tuple[bool, ...] = (False,)  # for each side

    @property
    def is_reusable(self) -> bool:
        return self.label is None and self.class_weights is None

    @property
    def key(self) -> Hashable:
        """Those with the same key have the same values."""
        return (self.formula, self.teacher and self.teacher.number) if self.is_reusable else self


def _scalings(group: Iterable[Quantity]) -> list[Scaling]:
    return list({side.scaling: None for each in group for side in each.formula.sides if not side.is_teachers})


def _teachers(group: Iterable[Quantity]) -> list[tuple[Any, Scaling]]:
    return list({(each.teacher, side.scaling) for each in group for side in each.formula.sides if side.is_teachers})


def _fit_one_readout(group: Sequence[Quantity]) -> bool:
    class_weights = {id(each.class_weights) for each in group if each.formula.name == "log_prob_sum"}
    counts = len(_teachers(group)), len(class_weights), len({each.formula.dtype for each in group})
    return len(group) <= MOST_STATISTICS and len(_scalings(group)) <= 2 and max(counts) == 1


def grouped(quantities: Iterable[Quantity]) -> list[list[Quantity]]:
    """Each goes into the first readout that can take it."""
    groups: list[list[Quantity]] = []
    for each in quantities:
        if group := next((group for group in groups if _fit_one_readout([*group, each])), None):
            group.append(each)
        else:
            groups.append([each])
    return groups


def readout_of(
    group: Sequence[Quantity], head: tasks.Head, teacher: tasks.Head | Tensor | None, weights: Sequence[Tensor] = ()
) -> Readout:
    """With `weights`, the upstream gradient of each quantity, it is the task of a backward pass."""
    scalings, labelled = _scalings(group), [each for each in group if each.label is not None]

    def statistic(place: int, quantity: Quantity) -> Statistic:
        sides = quantity.formula.sides
        p, q, *_ = *(tasks.TEACHER if side.is_teachers else scalings.index(side.scaling) for side in sides), None
        label = None if quantity.label is None else labelled.index(quantity)
        gradient = (place, None, *quantity.trains) if weights else ()
        return Statistic(quantity.formula.name, p, q, label, *gradient)  # type: ignore[arg-type]

    return Readout(
        head,
        tuple(statistic(*each) for each in enumerate(group)),
        group[0].formula.dtype,
        scalings[0],
        next(iter(scalings[1:]), None),
        teacher,
        next((scaling for _, scaling in _teachers(group)), UNSCALED),
        tuple(each.label for each in labelled),
        next((each.class_weights for each in group if each.class_weights is not None), None),
        weights=tuple(weights),
    )
