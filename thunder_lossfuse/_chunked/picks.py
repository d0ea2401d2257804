"""The wide statistics, which read several classes of each row. They are picked from the chunk around its kernel.

To the kernel each is a logsumexp, which has the part of their gradient that reaches all classes.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse._core import formulas
from thunder_lossfuse._core.formulas import Scaled
from thunder_lossfuse._core.tasks import FIRST_VALUE_COLUMN, TEACHER, ChunkedTask, Readout, Statistic

_GROUP = 128  # classes


def are_in(task: ChunkedTask) -> bool:
    return isinstance(task, Readout) and any(each.width for each in task.statistics)


def narrowed(task: Any, classes: int) -> Readout:
    """Returns the kernel's task. Its rows are flat."""
    weights, statistics = list(task.weights), list(task.statistics)
    labels = [each if each.ndim == 1 else each[:, 0] for each in task.labels]
    for place, each in enumerate(task.statistics):
        if not each.width:
            continue
        tangent = each.tangent if each.name == "log_prob" else None
        statistics[place] = Statistic("logsumexp", each.p, weight=each.weight, tangent=tangent)
        if each.weight is not None and weights:
            given = task.weights[each.weight].to(task.dtype)
            total = -given.sum(1) if each.name == "log_prob" else given.new_zeros(len(given))
            if each.label is not None:
                is_outside = (task.labels[each.label] < 0) | (task.labels[each.label] >= classes)
                total.masked_fill_((is_outside & (given != 0)).any(1), math.nan)
            weights[each.weight] = total
    return replace(task, statistics=tuple(statistics), labels=tuple(labels), weights=tuple(weights))


def of_chunk(steps: ModuleType, task: Any, upstream: Tensor | None, out: Tensor) -> tuple[Tensor, Tensor]:
    """As `steps.of_chunk`."""
    classes, wide = task.logits.shape[1], {place: each for place, each in enumerate(task.statistics) if each.width}
    tops = {(each.p, each.width): None for each in wide.values() if each.label is None}
    found = {key: _top_classes(task, *key) for key in tops}
    labels = {
        place: found[each.p, each.width] if each.label is None else task.labels[each.label]
        for place, each in wide.items()
    }
    inside = {place: each.clamp(0, classes - 1) for place, each in labels.items()}
    picked = {place: Scaled(_raw(task, each.p).gather(1, inside[place]), task, each.p) for place, each in wide.items()}
    trained = [place for place, each in wide.items() if each.has_gradient and upstream is not None]
    narrow = narrowed(task, classes)
    if trained:
        columns = torch.cat([inside[place] for place in trained], 1)
        at_columns = _in_columns(narrow, columns)

    stats, _ = steps.of_chunk(narrow, upstream, out)
    if trained and upstream is not None:
        # Where the two parts cancel, they must meet before they are rounded.
        factor = upstream.unsqueeze(1)
        statistics = [wide[place] for place in trained]
        own = {which: _at_labels(task, statistics, which, columns, factor) for which in {each.p for each in statistics}}
        gradient = formulas.gradient(at_columns, columns, stats.split(1, 1), factor, own)
        out.scatter_(1, columns, gradient.to(out.dtype))
    values = [
        _value(task, each, labels[place], picked[place], stats, stats[:, FIRST_VALUE_COLUMN + place, None])
        for place, each in wide.items()
    ]
    stats = torch.cat((stats, *values), 1)
    return stats, stats


def _raw(task: Readout, which: int) -> Any:
    return task.teacher if which == TEACHER else task.logits


def _top_classes(task: Readout, which: int, count: int) -> Tensor:
    """They lie in the groups with the largest maxima, which one read finds. `torch.topk` reads a row many times."""
    raw, scaling = _raw(task, which), task.scalings[which]
    (rows, classes), groups = raw.shape, raw.shape[1] // _GROUP
    candidates = torch.arange(classes if groups <= count else classes - groups * _GROUP, device=raw.device)
    candidates = (candidates + (classes - len(candidates))).expand(rows, -1)
    if groups > count:
        grouped = raw[:, : groups * _GROUP].unflatten(1, (groups, _GROUP))
        best = Scaled(grouped.amax(2), task, which).logits
        if task.row_scales[which] is not None or min(scaling.scale, scaling.cap or 1) < 0:
            best = best.maximum(Scaled(grouped.amin(2), task, which).logits)
        starts = best.topk(count, sorted=False).indices.unsqueeze(2) * _GROUP
        candidates = torch.cat(((starts + torch.arange(_GROUP, device=raw.device)).flatten(1), candidates), 1)
    logits = Scaled(raw.gather(1, candidates), task, which).logits
    return candidates.gather(1, logits.topk(count).indices)


def _in_columns(task: Readout, columns: Tensor) -> Readout:
    teacher = None if task.teacher is None else task.teacher.gather(1, columns)
    class_weights = None if task.class_weights is None else task.class_weights[columns]
    return replace(task, logits=task.logits.gather(1, columns), teacher=teacher, class_weights=class_weights)


def _at_labels(task: Readout, statistics: Sequence[Statistic], which: int, columns: Tensor, factor: Tensor) -> Tensor:
    """Returns what the statistics of these scaled logits add to their gradient, at the `columns` of all labels."""
    given = [(each.p, task.weights[each.weight].to(task.dtype)) for each in statistics if each.weight is not None]
    weights = torch.cat([each if p == which else torch.zeros_like(each) for p, each in given], 1)
    is_idle = weights == 0 if task.valid is None else (weights == 0) | ~task.valid.unsqueeze(1)
    return _summed_by_class((weights * factor).masked_fill_(is_idle, 0.0), columns)


def _summed_by_class(values: Tensor, classes: Tensor) -> Tensor:
    """Gives each of a row's equal classes the sum of their values. In fp64, its order does not show in the result."""
    first = torch.searchsorted(classes.sort(1).values, classes)
    sums = torch.zeros_like(values, dtype=torch.float64).scatter_add_(1, first, values.double())
    return sums.gather(1, first).to(values.dtype)


def _value(task: Readout, statistic: Statistic, labels: Tensor, picked: Scaled, stats: Tensor, own: Tensor) -> Tensor:
    """`own` is the value that the kernel has in the statistic's place."""
    largest, excess = stats[:, 2 * statistic.p : 2 * statistic.p + 2].split(1, 1)
    if statistic.name == "top":
        value = labels.to(task.dtype)
    elif statistic.tangent is not None:
        value = picked.before_row_scale - own if statistic.name == "log_prob" else picked.before_row_scale
    elif statistic.name == "log_prob":
        value = (picked.logits - largest) - excess.log1p().masked_fill(largest.isinf(), math.nan)
    else:
        value = picked.logits
    value = value.masked_fill((labels < 0) | (labels >= task.logits.shape[1]), math.nan)
    return value if task.valid is None else value.masked_fill_(~task.valid.unsqueeze(1), 0.0)
