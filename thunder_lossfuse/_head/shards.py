"""A rank's shard of the classes is one more tile: its statistics are merged with those of the other ranks.

The labels count over all classes, up to the call of a kernel.
"""

from collections.abc import Callable
from dataclasses import replace
from operator import itemgetter

import torch
from torch import Tensor

from thunder_lossfuse._core import formulas
from thunder_lossfuse._core.query import FIRST_VALUE_COLUMN, STUDENT, Head, Readout, Statistic
from thunder_lossfuse._core.split import Split
from thunder_lossfuse._head import gemms, ranks
from thunder_lossfuse._head.rows import pieces_of


def of_this_rank(split: Split, readout: Readout) -> Readout:
    """Cuts what has all classes to the shard, and lays each head out as the plan that all ranks share expects.

    A rank without classes computes one of zeros, which the collectives leave out.
    """

    def own(operand: Tensor, dim: int = 0) -> Tensor:
        if operand.shape[dim] != split.size:
            operand = operand.narrow(dim, split.start, split.size)
        return operand if split.size else operand.new_zeros(*operand.shape[:dim], 1, *operand.shape[dim:][1:])

    head, teacher, class_weights = readout.logits, readout.teacher, readout.class_weights
    if teacher is not None:
        teacher = teacher.map_classes(own) if isinstance(teacher, Head) else own(teacher, -1)
    head = head.map_classes(own).map_classes(_aligned).map_rows(_aligned)
    class_weights = None if class_weights is None else own(class_weights)
    return readout._replace(logits=head, teacher=teacher, class_weights=class_weights)


def _aligned(operand: Tensor) -> Tensor:
    is_aligned = operand.is_contiguous() and operand.data_ptr() % 16 == 0 and not operand.is_neg()
    return operand if is_aligned else operand.clone(memory_format=torch.contiguous_format)


def with_labels_from(start: int, readout: Readout) -> Readout:
    return readout._replace(labels=tuple(labels - start for labels in readout.labels)) if start else readout


def whole_row_stats(split: Split, tile: Readout, row_stats_of: Callable[[Readout], Tensor]) -> Tensor:
    """Takes the shard's logits in flat rows, and a function for the statistics of those alone."""
    query, local = tile.query, with_labels_from(split.start, tile)
    plain = local._replace(query=replace(query, statistics=tuple(replace(s, tangent=None) for s in query.statistics)))
    if any(statistic.mixture for statistic in query.statistics):
        plain = _with_shares_in_mixtures(split, plain, row_stats_of)
    parts = ranks.gathered(split, row_stats_of(plain))
    row_stats = formulas.merge_row_stats(query, parts, tile.labels, ranks.bounds(split, parts.device))
    columns = [at for at, own in enumerate(query.statistics, FIRST_VALUE_COLUMN) if own.tangent is not None]
    if columns:  # each is a sum over the classes, whose terms need the whole row's statistics
        terms = [
            torch.cat(formulas.tangents(piece, positions, row_stats[part].split(1, 1)), 1)
            for part, piece, positions in pieces_of(local)
        ]
        for column, total in zip(columns, ranks.gathered(split, torch.cat(terms)).sum(0).unbind(1), strict=True):
            row_stats[:, column] = total
    if tile.valid is not None:
        row_stats[:, FIRST_VALUE_COLUMN:].masked_fill_(~tile.valid.unsqueeze(1), 0.0)
    return row_stats


def _with_shares_in_mixtures(split: Split, tile: Readout, row_stats_of: Callable[[Readout], Tensor]) -> Readout:
    """Within a shard, a·p + b·q mixes the shard's own softmaxes, with a and b times its shares of p and q."""
    query, used = tile.query, tile.query.softmaxes
    totals = replace(query, statistics=tuple(Statistic("logsumexp", which) for which in used))
    parts = ranks.gathered(split, row_stats_of(tile._replace(query=totals)))
    own = itemgetter(min(sum(map(bool, split.sizes[: split.rank])), len(parts) - 1))
    log_shares = {which: own(formulas.merge_softmax(parts, which)[0].log_shares) for which in used}
    constants, statistics = list(tile.constants), list(query.statistics)
    for place, statistic in enumerate(statistics):
        if statistic.mixture:
            statistics[place] = replace(statistic, mixture=(len(constants), len(constants) + 1))
            sides = zip(statistic.mixture, (statistic.p, statistic.q or STUDENT), strict=True)
            constants += [constants[at] + log_shares[which] for at, which in sides]
    return tile._replace(query=replace(query, statistics=tuple(statistics)), constants=tuple(constants))


def logits_at(split: Split, head: Head, labels: Tensor, budget: int | None) -> Tensor:
    """Computes only each row's logit at its label, on the rank that has that class."""
    if split.size:
        own = gemms.logits_at(head, (labels - split.start).clamp_(0, split.size - 1), budget)
    else:
        own = head.hidden.new_zeros(len(labels))
    return ranks.from_owners(split, ranks.gathered(split, own), labels)


def top_classes(split: Split, logits: Tensor, classes: Tensor, count: int) -> Tensor:
    """Takes the shard's likeliest classes, and their scaled logits. It may have fewer than `count`."""
    own = torch.stack((logits, (classes + split.start).to(logits.dtype)))
    parts = ranks.gathered(split, torch.nn.functional.pad(own, (0, count - own.shape[-1])))
    filled = [part[..., :size] for part, size in zip(parts, filter(None, split.sizes), strict=True)]
    logits, classes = torch.cat(filled, -1)
    return classes.gather(1, logits.topk(count).indices).long()
