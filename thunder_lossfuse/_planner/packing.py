"""Packs the statistics that readers request of the same logits into as few queries as can hold them.

Readers of different rows, as in a loop over the batch, share a statistic. Their vectors then share a *lane*, which is
one vector for all rows.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from thunder_lossfuse._core.query import (
    MOST_STATISTICS,
    RESCALED_STUDENT,
    STUDENT,
    TEACHER,
    UNSCALED,
    Query,
    Scaling,
    Statistic,
    StatisticName,
)
from thunder_lossfuse._core.tensors import Tensor

_TOO_MANY_SOFTMAXES = "they are read at more than two temperatures, or beside more than one teacher's logits"
_TOO_MANY_READERS = (
    f"a row has more than {MOST_STATISTICS} readers, or two smoothed losses have different class weights"
)


@dataclass(eq=False)
class Column:
    """A value for each of some rows: a label, a temperature or the weight of a mixture. The planner reads no value."""

    rows: Any  # its `bits` has a 1 for each of them, or is None if they are not known
    values: Tensor = None


Lane = tuple[Column, ...]  # with no row in common


class Side(NamedTuple):
    """A softmax that a statistic reads."""

    scaling: Scaling = UNSCALED
    teacher: Any = None  # any token for other logits than the student's
    row_scale: Any = None  # a `Column`


class Request(NamedTuple):
    name: StatisticName
    dtype: torch.dtype
    sides: tuple[Side, ...]  # p, and perhaps q
    trains: tuple[bool, ...] = ()  # whether a gradient reaches each side
    label: Any = None  # a `Column`, as are the weights of a `mixture`
    mixture: tuple[Any, ...] = ()
    class_weights: Any = None  # any token for them
    width: int | None = None
    tangent: int | None = None  # the index of a side

    def map_columns(self, change: Callable[[Hashable, Column], object]) -> "Request":
        """`change` also gets the column's role. Only columns with the same one may share a lane."""
        sides = [Side(*side[:2], side.row_scale and change(side[:2], side.row_scale)) for side in self.sides]
        label, mixture = self.label and change(self.width, self.label), map(partial(change, "mixture"), self.mixture)
        return self._replace(sides=tuple(sides), label=label, mixture=tuple(mixture))


class Group(NamedTuple):
    """A query, and where its operands come from."""

    query: Query
    places: dict[Request, int]  # of each request's statistic
    labels: list[Lane]
    constants: list[Lane]
    teacher: Any
    class_weights: Any
    reason: str | None  # why the first group could not take it


def lanes(columns: Collection[Column]) -> list[Lane]:
    """Puts each column with the first others that have none of its rows."""
    if len(columns) == 1:
        return [tuple(columns)]
    found: list[tuple[list[Column], int]] = []
    for column in columns:
        bits = column.rows.bits or -1  # unknown rows may be any
        place = next((place for place, (_, taken) in enumerate(found) if not taken & bits), len(found))
        members, taken = found[place] if place < len(found) else ([], 0)
        found[place : place + 1] = [([*members, column], taken | bits)]
    return [tuple(members) for members, _ in found]


def pack(requests: Collection[Request]) -> list[Group]:
    """Each request goes into the first group that can take it."""
    roles: dict[Hashable, dict[Column, None]] = defaultdict(dict)
    for request in requests:
        request.map_columns(lambda role, column: roles[role].setdefault(column))
    lane_of = {(role, column): lane for role, columns in roles.items() for lane in lanes(columns) for column in lane}
    alike: dict[Request, list[Request]] = defaultdict(list)
    for request in requests:
        alike[request.map_columns(lambda *key: lane_of[key])].append(request)
    groups: list[list[Request]] = []
    for shared in alike:
        if group := next((group for group in groups if not _misfit([*group, shared])), None):
            group.append(shared)
        else:
            groups.append([shared])
    return [_group(group, alike, None if group is groups[0] else _misfit(groups[0] + group)) for group in groups]


def _softmaxes(group: Sequence[Request]) -> tuple[list[Side], list[Side]]:
    """Returns the student's, and the teachers'."""
    sides = dict.fromkeys(side for request in group for side in request.sides)
    return [side for side in sides if side.teacher is None], [side for side in sides if side.teacher is not None]


def _misfit(group: Sequence[Request]) -> str | None:
    students, teachers = _softmaxes(group)
    if len(students) > 2 or len(teachers) > 1:
        return _TOO_MANY_SOFTMAXES
    class_weights = {request.class_weights for request in group if request.name == "log_prob_sum"}
    is_mixed = len(class_weights) > 1 or len({request.dtype for request in group}) > 1
    return _TOO_MANY_READERS if is_mixed or len(group) > MOST_STATISTICS else None


def _group(group: Sequence[Request], alike: Mapping[Request, list[Request]], reason: str | None) -> Group:
    """Takes requests whose columns are lanes."""
    students, teachers = _softmaxes(group)
    which = dict(zip(students, (STUDENT, RESCALED_STUDENT), strict=False)) | dict.fromkeys(teachers, TEACHER)
    sides = [*students, Side(), Side()][:2] + [*teachers, Side()][:1]
    labels = list(dict.fromkeys(request.label for request in group if request.label))
    mixtures = [lane for request in group for lane in request.mixture]
    constants = list(dict.fromkeys([*mixtures, *(side.row_scale for side in which if side.row_scale)]))
    statistics = list[Statistic]()
    for request in group:
        softmaxes, has_grad = [which[side] for side in request.sides], any(request.trains)
        trains = request.trains if has_grad else [request.tangent in (None, side) for side in range(len(softmaxes))]
        statistic = Statistic(
            request.name,
            p=softmaxes[0],
            q=softmaxes[1] if len(softmaxes) > 1 else None,
            label=request.label and labels.index(request.label),
            weight=sum(earlier.has_grad for earlier in statistics) if has_grad else None,
            trains_p=trains[0],
            trains_q=all(trains[1:]),
            width=request.width,
            mixture=tuple(map(constants.index, request.mixture)) or None,
            tangent=None if request.tangent is None else softmaxes[request.tangent],
        )
        statistics.append(statistic)
    row_scales = tuple(side.row_scale and constants.index(side.row_scale) for side in sides)
    query = Query(tuple(statistics), group[0].dtype, tuple(side.scaling for side in sides), row_scales)
    places = {request: place for place, shared in enumerate(group) for request in alike[shared]}
    class_weights = next((request.class_weights for request in group if request.class_weights), None)
    return Group(query, places, labels, constants, sides[TEACHER].teacher, class_weights, reason)
