"""Gives the values that a group's readers ask for their places in one readout.

Readers of different rows, as in a loop over the batch, share a statistic, and fill its labels and constants together.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from thunder_lossfuse._core.tasks import CLASS_VALUED, Statistic
from thunder_lossfuse._core.tensors import are_static, sizes
from thunder_lossfuse._recognition.logits import Logits
from thunder_lossfuse._recognition.records import Known, Part, Reader, RowValue
from thunder_lossfuse._recognition.rows import RowMap, in_lanes

_Item = TypeVar("_Item")


class Layout:
    def __init__(self, readers: Sequence[Reader], student: Known, trained: Sequence[Logits]) -> None:
        self._trained, self._rows = set(trained), student.shape[:-1]
        everything = [*trained, *(each for reader in readers for each in reader.logits)]
        # Each distribution is a list of logits: those that differ only in their rows.
        found = self._distributions(list(dict.fromkeys(everything)))
        own, teachers = ([each for each in found if (each[0].root is student) == is_own] for is_own in (True, False))
        self.has_too_many_distributions = len(own) > 2 or len(teachers) > 1
        self.distributions: list[list[Logits]] = [*own, []][:2] + [*teachers, []][:1]
        self._places = {each: place for place, lane in enumerate(self.distributions) for each in lane}

        labelled = [reader for reader in readers if any(value.is_labelled for value in reader.values)]
        widths = _by_key(labelled, lambda reader: reader.values[0].width)
        self.labels = [lane for each in widths for lane in self._lanes(each, lambda reader: reader.logits[0])]
        self._label_places = {reader: place for place, lane in enumerate(self.labels) for reader in lane}

        parts = (part for reader in readers for value in reader.values for part in value.parts)
        equal = _by_key(parts, lambda part: (part.weight, part.logits.operand))
        lanes = self._lanes(equal, lambda same: same[0].logits)
        # The mixtures' weights come first among the constants, and the row scales follow.
        self.mixtures: list[list[Part]] = [[same[0] for same in lane] for lane in lanes]
        self._mixture_places = {part: place for place, lane in enumerate(lanes) for same in lane for part in same}

        self.statistics: list[Statistic] = []
        self._known: dict[Statistic, int] = {}
        self.value_places = (
            {}
            if self.has_too_many_distributions
            else {reader: [self._place_of(value, reader) for value in reader.values] for reader in readers}
        )

    def row_scales(self, place: int) -> list[Logits]:
        """Returns one of the logits for each row scale of this distribution."""
        return [same[0] for same in _with_same_row_scale(self.distributions[place]) if same[0].row_scale]

    def _distributions(self, everything: Sequence[Logits]) -> list[list[Logits]]:
        found = []
        for alike in _by_key(everything, lambda each: (each.root, each.scaling, each.row_scale is None)):
            if alike[0].row_scale is None:
                found.append(alike)
                continue
            lanes = self._lanes(_with_same_row_scale(alike), lambda same: same[0], _before_row_scale)
            found += [[each for same in lane for each in same] for lane in lanes]
        return found

    def _lanes(
        self,
        items: Iterable[_Item],
        logits_of: Callable[[_Item], Logits],
        maps_of: Callable[[Logits], Sequence[RowMap]] = lambda logits: logits.row_maps,
    ) -> list[list[_Item]]:
        def numbers(item: _Item) -> Any:
            logits = logits_of(item)
            return logits.row_numbers(maps_of(logits)) if are_static(*self._rows) else None

        return in_lanes(items, math.prod(sizes(self._rows)), numbers)

    def _place_of(self, value: RowValue, reader: Reader) -> int:
        places = [self._places[each] for each in value.logits]
        trains = [each in self._trained and value.name not in CLASS_VALUED for each in value.logits]
        has_gradient = any(trains) and value.tangent is None
        trains = trains if value.tangent is None else [side == value.tangent for side in range(len(places))]
        statistic = Statistic(
            value.name,
            places[0],
            places[1] if value.q else None,
            self._label_places[reader] if value.is_labelled else None,
            0 if has_gradient else None,
            trains_p=trains[0],
            trains_q=trains[-1] or not value.q,
            width=value.width,
            mixture=tuple(map(self._mixture_places.get, value.parts)) or None,  # type: ignore[arg-type]
            tangent=None if value.tangent is None else places[value.tangent],
        )
        if statistic not in self._known:
            weight = sum(each.has_gradient for each in self.statistics) if has_gradient else None
            self._known[statistic] = len(self.statistics)
            self.statistics.append(replace(statistic, weight=weight))
        return self._known[statistic]


def _before_row_scale(logits: Logits) -> Sequence[RowMap]:
    return logits.maps_around_row_scale[0]


def _by_key(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    groups: dict[Hashable, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _with_same_row_scale(alike: Sequence[Logits]) -> list[list[Logits]]:
    groups: list[list[Logits]] = []
    for each in alike:
        if group := next((group for group in groups if group[0].has_row_scale_of(each)), None):
            group.append(each)
        else:
            groups.append([each])
    return groups
