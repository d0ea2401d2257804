"""The wide statistics, which read several classes of each row. They are picked from a chunk around its kernel.

To the kernel each is a logsumexp, which has the part of their gradient that reaches all classes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from thunder_lossfuse._core import formulas
from thunder_lossfuse._core.query import FIRST_VALUE_COLUMN, TEACHER, Readout, Statistic
from thunder_lossfuse._core.statistics import ScaledLogits
from thunder_lossfuse._head import ranks, shards
from thunder_lossfuse._head.rows import pieces_of

_GROUP = 128  # classes


def narrowed(readout: Readout) -> Readout:
    """Returns the kernel's readout. Its rows are flat."""
    weights, statistics, classes = list(readout.weights), list(readout.query.statistics), readout.classes
    labels = [vector if vector.ndim == 1 else vector[:, 0] for vector in readout.labels]
    for place, statistic in enumerate(readout.query.statistics):
        if not statistic.width:
            continue
        tangent = statistic.tangent if statistic.name == "log_prob" else None
        statistics[place] = Statistic("logsumexp", statistic.p, weight=statistic.weight, tangent=tangent)
        if statistic.weight is not None and weights:
            given = readout.weights[statistic.weight].to(readout.query.dtype)
            total = -given.sum(1) if statistic.name == "log_prob" else given.new_zeros(len(given))
            if statistic.label is not None:
                is_outside = (readout.labels[statistic.label] < 0) | (readout.labels[statistic.label] >= classes)
                total.masked_fill_((is_outside & (given != 0)).any(1), math.nan)
            weights[statistic.weight] = total
    query = replace(readout.query, statistics=tuple(statistics))
    return readout._replace(query=query, labels=tuple(labels), weights=tuple(weights))


def forward(
    forward_tile: Callable[..., tuple[Tensor, Tensor]], readout: Readout, grad_output: Tensor | None, out: Tensor
) -> tuple[Tensor, Tensor]:
    """Does what a back end's `forward_tile` does."""
    split, all_statistics = readout.query.split, readout.query.statistics
    first = split.start if split else 0
    wide = {place: statistic for place, statistic in enumerate(all_statistics) if statistic.width}
    top_classes, labels, inside, picked = cache(partial(_top_classes, readout)), {}, {}, {}
    for place, statistic in wide.items():
        is_at_top = statistic.label is None
        labels[place] = top_classes(statistic.p, statistic.width) if is_at_top else readout.labels[statistic.label or 0]
        inside[place] = (labels[place] - first).clamp_(0, readout.logits.shape[1] - 1)
        raw = _raw(readout, statistic.p).gather(1, inside[place])
        raw = ranks.from_owners(split, ranks.gathered(split, raw), labels[place]) if split else raw
        picked[place] = ScaledLogits(raw, readout, statistic.p)
    counts = {place: _rank(readout, own.p, picked[place].logits) for place, own in wide.items() if own.name == "rank"}
    trained = [place for place, statistic in wide.items() if statistic.has_grad and grad_output is not None]
    narrow = narrowed(readout)
    if trained:
        columns = torch.cat([inside[place] for place in trained], 1)
        at_columns = _in_columns(narrow, columns)

    row_stats, _ = forward_tile(narrow, grad_output, out)
    if trained and grad_output is not None:
        # Where the two parts cancel, they must meet before they are rounded.
        factor = grad_output.reshape(-1, 1)
        statistics = [wide[place] for place in trained]
        positions = columns + first
        is_here = torch.cat([labels[place] for place in trained], 1) == positions
        own = {
            which: _at_labels(readout, statistics, which, columns, factor.where(is_here, 0.0))
            for which in {statistic.p for statistic in statistics}
        }
        grad = formulas.grad_logits(at_columns, positions, row_stats.split(1, 1), factor, own)
        out.scatter_(1, columns, grad.to(out.dtype))
    values = []
    for place, statistic in wide.items():
        narrow_value = counts.get(place, row_stats[:, FIRST_VALUE_COLUMN + place, None])
        values.append(_value(readout, statistic, labels[place], picked[place], row_stats, narrow_value))
    row_stats = torch.cat((row_stats, *values), 1)
    return row_stats, row_stats


def _raw(readout: Readout, which: int) -> Tensor:
    return readout.teacher if which == TEACHER else readout.logits


def _top_classes(readout: Readout, which: int, count: int) -> Tensor:
    """They lie in the groups with the largest maxima, which one read finds. `torch.topk` reads a row many times."""
    raw, scaling = _raw(readout, which), readout.query.scalings[which]
    (rows, classes), groups = raw.shape, raw.shape[1] // _GROUP
    candidates = torch.arange(classes if groups <= count else classes - groups * _GROUP, device=raw.device)
    candidates = (candidates + (classes - len(candidates))).expand(rows, -1)
    if groups > count:
        grouped = raw[:, : groups * _GROUP].unflatten(1, (groups, _GROUP))
        best = ScaledLogits(grouped.amax(2), readout, which).logits
        if readout.query.row_scales[which] is not None or min(scaling.scale, scaling.cap or 1) < 0:
            best = best.maximum(ScaledLogits(grouped.amin(2), readout, which).logits)
        starts = best.topk(count, sorted=False).indices.unsqueeze(2) * _GROUP
        candidates = torch.cat(((starts + torch.arange(_GROUP, device=raw.device)).flatten(1), candidates), 1)
    logits = ScaledLogits(raw.gather(1, candidates), readout, which).logits
    logits, places = logits.topk(min(count, classes))
    top, split = candidates.gather(1, places), readout.query.split
    return shards.top_classes(split, logits, top, count) if split else top


def _rank(readout: Readout, which: int, at_label: Tensor) -> Tensor:
    """The label's logit comes from the same tile, so it cannot count itself."""
    counts = torch.empty_like(at_label)
    for part, piece, _ in pieces_of(readout):
        is_above = ScaledLogits(_raw(piece, which), piece, which).logits > at_label[part]
        torch.sum(is_above, 1, keepdim=True, dtype=counts.dtype, out=counts[part])
    return ranks.summed(readout.query.split, counts) if readout.query.split else counts


def _in_columns(readout: Readout, columns: Tensor) -> Readout:
    teacher = None if readout.teacher is None else readout.teacher.gather(1, columns)
    class_weights = None if readout.class_weights is None else readout.class_weights[columns]
    return readout._replace(logits=readout.logits.gather(1, columns), teacher=teacher, class_weights=class_weights)


def _at_labels(
    readout: Readout, statistics: Sequence[Statistic], which: int, columns: Tensor, factor: Tensor
) -> Tensor:
    """Returns what the statistics of these scaled logits add to their gradient, at the `columns` of all labels."""
    given = [
        (statistic.p, readout.weights[statistic.weight].to(readout.query.dtype))
        for statistic in statistics
        if statistic.weight is not None
    ]
    weights = torch.cat([tensor if p == which else torch.zeros_like(tensor) for p, tensor in given], 1)
    is_idle = weights == 0 if readout.valid is None else (weights == 0) | ~readout.valid.unsqueeze(1)
    return _summed_by_class((weights * factor).masked_fill_(is_idle, 0.0), columns)


def _summed_by_class(values: Tensor, classes: Tensor) -> Tensor:
    """Gives each of a row's equal classes the sum of their values. In fp64, its order does not show in the result."""
    first = torch.searchsorted(classes.sort(1).values, classes)
    sums = torch.zeros_like(values, dtype=torch.float64).scatter_add_(1, first, values.double())
    return sums.gather(1, first).to(values.dtype)


def _value(
    readout: Readout, statistic: Statistic, labels: Tensor, picked: ScaledLogits, row_stats: Tensor, own: Tensor
) -> Tensor:
    """`own` is a rank, or else the value that the kernel has in the statistic's place."""
    row_max, excess = row_stats[:, 2 * statistic.p : 2 * statistic.p + 2].split(1, 1)
    if statistic.name == "top":
        value = labels.to(readout.query.dtype)
    elif statistic.name == "rank":
        value = own
    elif statistic.tangent is not None:
        value = picked.before_row_scale - own if statistic.name == "log_prob" else picked.before_row_scale
    elif statistic.name == "log_prob":
        value = (picked.logits - row_max) - excess.log1p().masked_fill(row_max.isinf(), math.nan)
    else:
        value = picked.logits
    value = value.masked_fill((labels < 0) | (labels >= readout.classes), math.nan)
    return value if readout.valid is None else value.masked_fill_(~readout.valid.unsqueeze(1), 0.0)
