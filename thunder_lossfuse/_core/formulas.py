"""A whole readout in tensor methods: its row statistics, its gradient, and the merge of a row's parts."""

import operator
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

from thunder_lossfuse._core.query import FIRST_VALUE_COLUMN, MASS_COLUMN, STUDENT, TEACHER, Query, Readout
from thunder_lossfuse._core.statistics import DEFINITIONS, RowSoftmax, Shards, SoftmaxParts
from thunder_lossfuse._core.tensors import Tensor


def _softmaxes(readout: Readout, columns: Sequence[Tensor] = ()) -> dict[int, RowSoftmax]:
    return {which: RowSoftmax(readout, which, columns[2 * which : 2 * which + 2]) for which in readout.query.softmaxes}


def row_stats(readout: Readout, positions: Tensor) -> list[Tensor]:
    """Returns the columns, in the order that `Query` gives. `positions` numbers the classes."""
    query, softmaxes, weights = readout.query, _softmaxes(readout), readout.class_weights
    zeros = softmaxes[STUDENT].shift * 0
    columns, values, overlaps = [zeros] * FIRST_VALUE_COLUMN, [], []
    for which, softmax in softmaxes.items():
        columns[2 * which : 2 * which + 2] = softmax.max, softmax.excess
    mass = positions.shape[0] if weights is None else weights.to(query.dtype).sum()
    columns[MASS_COLUMN] = zeros + mass
    for statistic in query.statistics:
        definition = DEFINITIONS[statistic.name](statistic, readout, softmaxes, positions)
        value, overlap = definition.value(mass), definition.overlap() if statistic.mixture else zeros
        if statistic.tangent is not None:
            value = _tangent(definition, softmaxes, zeros, value, mass, overlap)
        values.append(value if readout.valid is None else value.masked_fill(~readout.valid.unsqueeze(-1), 0))
        overlaps.append(overlap)
    return (columns + values + overlaps)[: query.narrow_columns]


def _tangent(definition: Any, softmaxes: Mapping[int, RowSoftmax], zeros: Tensor, *own: Tensor) -> Tensor:
    """Takes the statistic's value, the mass and the overlap."""
    definition.add_grad(zeros + 1, *own)
    which = definition.statistic.tangent
    slopes = {each: softmax.take_grad() for each, softmax in softmaxes.items()}[which]
    slopes = zeros if slopes is None else slopes
    return (slopes * softmaxes[which].before_row_scale).masked_fill(slopes == 0, 0.0).sum(-1, True)


def tangents(readout: Readout, positions: Tensor, columns: Sequence[Tensor]) -> list[Tensor]:
    """Returns these classes' terms of each tangent. In its place, the `columns` have the statistic's value."""
    softmaxes, statistics, found = _softmaxes(readout, columns), readout.query.statistics, []
    for column, statistic in enumerate(statistics, FIRST_VALUE_COLUMN):
        if statistic.tangent is not None:
            definition = DEFINITIONS[statistic.name](statistic, readout, softmaxes, positions)
            own = columns[column], columns[MASS_COLUMN], columns[column + len(statistics) * bool(statistic.mixture)]
            found.append(_tangent(definition, softmaxes, softmaxes[STUDENT].shift * 0, *own))
    return found


def grad_logits(
    readout: Readout,
    positions: Tensor,
    columns: Sequence[Tensor],
    factor: Tensor | None,
    at_labels: Mapping[int, Tensor] | None = None,
) -> Tensor:
    """Returns the gradient for the readout's weights times `factor`. It is not yet rounded.

    `at_labels` are further terms of the gradients of the scaled logits.
    """
    softmaxes, statistics = _softmaxes(readout, columns), readout.query.statistics
    is_idle: Tensor = True
    for which, terms in (at_labels or {}).items():
        softmaxes[which].large.append(terms)
    for column, statistic in enumerate(statistics, FIRST_VALUE_COLUMN):
        if statistic.has_grad:
            definition = DEFINITIONS[statistic.name](statistic, readout, softmaxes, positions)
            is_zero = (grad := definition.grad_output(columns[column])) == 0
            is_idle = is_zero & is_idle
            grad = grad if factor is None else (grad * factor).masked_fill(is_zero, 0.0)
            overlap = columns[column + len(statistics)] if statistic.mixture else None
            definition.add_grad(grad, columns[column], columns[MASS_COLUMN], overlap)
    students = [softmax for which, softmax in softmaxes.items() if which != TEACHER]
    parts = [softmax.grad_raw_logits(grad) for softmax in students if (grad := softmax.take_grad()) is not None]
    is_idle = is_idle if readout.valid is None else is_idle | ~readout.valid.unsqueeze(-1)
    total = reduce(operator.add, parts or [softmaxes[STUDENT].times(0.0)]).masked_fill(is_idle, 0.0)
    for which, terms in (at_labels or {}).items():  # an idle row has these alone, even if its softmax is NaN
        total += softmaxes[which].grad_raw_logits(terms).where(is_idle & (terms != 0), 0.0)
    return total


def merge_softmax(parts: Tensor, which: int) -> tuple[SoftmaxParts, Tensor, Tensor]:
    """Takes what `merge_row_stats` does. Also returns the whole rows' max and excess."""
    part_max, excess = parts[..., 2 * which], parts[..., 2 * which + 1]
    row_max, first = part_max.max(0, keepdim=True)
    # NaN if the max is infinite, as in eager. The first part that has it leaves out its 1.
    row_excess = ((excess + 1).scatter(0, first, excess.gather(0, first)) * (part_max - row_max).exp()).sum(0)
    return SoftmaxParts(part_max, (part_max - row_max) + (excess.log1p() - row_excess.log1p())), row_max[0], row_excess


def merge_row_stats(query: Query, parts: Tensor, labels: Sequence[Tensor], bounds: Tensor) -> Tensor:
    """Takes the row statistics of consecutive parts of the classes, stacked, and returns those of the whole rows.

    `bounds` has each part's first class, and then the end of the last.
    """
    whole, softmaxes, bounds = parts.sum(0), {}, bounds.view(-1, *[1] * (parts.ndim - 2))
    for which in query.softmaxes:
        softmaxes[which], whole[..., 2 * which], whole[..., 2 * which + 1] = merge_softmax(parts, which)
    for column, statistic in enumerate(query.statistics, FIRST_VALUE_COLUMN):
        label = None if statistic.label is None else labels[statistic.label]
        has_label = None if label is None else (bounds[:-1] <= label) & (label < bounds[1:])
        p, q = softmaxes[statistic.p], softmaxes[statistic.q or STUDENT]
        shards = Shards(p, q, parts[..., MASS_COLUMN], bounds[:-1], has_label)
        whole[..., column] = DEFINITIONS[statistic.name].merge(parts[..., column], shards)
        if statistic.mixture:
            whole[..., column + len(query.statistics)] = p.average(parts[..., column + len(query.statistics)])
    return whole
