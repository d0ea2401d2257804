"""A statistic that some reader asks of a head, and how several are packed into readouts."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thunder_lossfuse._core import tasks
from thunder_lossfuse._core.tasks import MOST_STATISTICS, UNSCALED, Readout, Scaling, Statistic, StatisticName
from thunder_lossfuse._deferred.vectors import Vector, joined, summed


class Side(NamedTuple):
    """One of the softmaxes that a statistic reads."""

    scaling: Scaling
    is_teachers: bool = False
    has_row_scale: bool = False


class Formula(NamedTuple):
    """All of a statistic that can be the same in the next step."""

    name: StatisticName
    dtype: torch.dtype
    p: Side
    q: Side | None = None
    width: int | None = None
    tangent: int | None = None  # the side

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
    label: Vector | None = None
    class_weights: Tensor | None = None
    trains: tuple[bool, ...] = (False,)  # for each side, as are these two
    row_scales: tuple[Vector | None, ...] = (None, None)
    mixture: tuple[Vector, ...] = ()

    @property
    def is_reusable(self) -> bool:
        return self.label is None and self.class_weights is None

    @property
    def constants(self) -> list[Vector]:
        return [*filter(None, self.row_scales[: len(self.formula.sides)]), *self.mixture]

    @property
    def distributions(self) -> list[tuple[Side, Vector | None]]:
        return list(zip(self.formula.sides, self.row_scales, strict=False))

    @property
    def key(self) -> Hashable:
        """Those with the same key have the same values."""
        if not self.is_reusable:
            return self
        return self.formula, self.teacher and self.teacher.number, *(each.number for each in self.constants)

    def with_name(self, name: StatisticName, width: int | None = None) -> "Quantity":
        """Another statistic of the first softmax."""
        return Quantity(Formula(name, self.formula.dtype, self.formula.p, width=width), row_scales=self.row_scales)

    def mirrored(self) -> "Quantity":
        formula = self.formula._replace(p=self.formula.sides[1], q=self.formula.p)
        return replace(self, formula=formula, row_scales=self.row_scales[::-1], mixture=self.mixture[::-1])


Weighted = list[tuple[Quantity, Vector]]  # each with its upstream gradient


def merged(weighted: Weighted) -> dict[Quantity, Tensor]:
    """Sums the upstream gradients of each quantity. Those that differ only in their rows become one."""
    roles: dict[Hashable, dict[Vector, None]] = defaultdict(dict)
    for each, _ in weighted:
        for side, scale in each.distributions:
            roles[side] |= {scale: None} if scale else {}
        roles["mixture"] |= dict.fromkeys(each.mixture)
    shared: Any = {role: joined(list(vectors)) | {None: None} for role, vectors in roles.items()}
    alike: dict[Hashable, Weighted] = defaultdict(list)
    for each, weights in weighted:
        if each.constants:
            row_scales = tuple(shared[side][scale] for side, scale in each.distributions)
            each = replace(each, row_scales=row_scales, mixture=tuple(map(shared["mixture"].get, each.mixture)))
        key = each.formula, each.teacher, id(each.class_weights), each.trains, *each.constants
        alike[key].append((each, weights))
    found = {}
    for group in alike.values():
        labels: Any = joined([each.label for each, _ in group if each.label]) | {None: None}
        for label in dict.fromkeys(labels[each.label] for each, _ in group):
            own = [weights for each, weights in group if labels[each.label] is label]
            found[replace(group[0][0], label=label)] = summed(own)
    return found


def _distributions(group: Iterable[Quantity], of_teacher: bool) -> list[tuple[Any, Scaling, Vector | None]]:
    found = (
        (each.teacher if of_teacher else None, side.scaling, scale)
        for each in group
        for side, scale in each.distributions
        if side.is_teachers == of_teacher
    )
    return list(dict.fromkeys(found))


def _fit_one_readout(group: Sequence[Quantity]) -> bool:
    class_weights = {id(each.class_weights) for each in group if each.formula.name == "log_prob_sum"}
    counts = len(_distributions(group, True)), len(class_weights), len({each.formula.dtype for each in group})
    return len(group) <= MOST_STATISTICS and len(_distributions(group, False)) <= 2 and max(counts) == 1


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
    absent: Any = None, None, None
    own, teachers = _distributions(group, False), _distributions(group, True)
    distributions = [*own, absent][:2] + [*teachers, (None, UNSCALED, None)][:1]
    labels = list(dict.fromkeys(each.label for each in group if each.label))
    constants = list(dict.fromkeys(constant for each in group for constant in each.constants))

    def statistic(place: int, quantity: Quantity) -> Statistic:
        formula = quantity.formula
        sides = [
            tasks.TEACHER if side.is_teachers else own.index((None, side.scaling, scale))
            for side, scale in quantity.distributions
        ]
        trains = quantity.trains if weights else (True, True)
        trains = trains if formula.tangent is None else (formula.tangent == 0, formula.tangent == 1)
        return Statistic(
            formula.name,
            sides[0],
            sides[1] if formula.q else None,
            labels.index(quantity.label) if quantity.label else None,
            place if weights else None,
            trains_p=trains[0],
            trains_q=trains[-1] or not formula.q,
            width=formula.width,
            mixture=tuple(map(constants.index, quantity.mixture)) or None,  # type: ignore[arg-type]
            tangent=None if formula.tangent is None else sides[formula.tangent],
        )

    def in_rows(values: Tensor) -> Tensor:
        return values.reshape(*head.shape[:-1], *values.shape[1:])

    return Readout(
        head,
        tuple(statistic(*each) for each in enumerate(group)),
        group[0].formula.dtype,
        distributions[0][1],
        distributions[1][1],
        teacher,
        distributions[2][1],
        tuple(in_rows(each.in_all_rows()) for each in labels),
        next((each.class_weights for each in group if each.class_weights is not None), None),
        weights=tuple(map(in_rows, weights)),
        constants=tuple(in_rows(each.in_all_rows(1)) for each in constants),
        row_scales=tuple(scale and constants.index(scale) for _, _, scale in distributions),
    )
