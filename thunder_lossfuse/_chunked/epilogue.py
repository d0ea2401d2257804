"""A readout's values, from what the softmax inside the GEMM keeps of each row."""

from collections.abc import Sequence

import torch
from torch import Tensor

from thunder_lossfuse._core.tasks import Readout
from thunder_lossfuse._kernels.head import LOGIT, SHIFT, TILE_CLASSES, TOTAL, Extras

_ASKED_BY = Extras("cross_entropy", "log_prob_sum", "argmax")
_COLUMN_BITS = 16  # of a key of `best`


def extras_for(task: Readout) -> Extras:
    return Extras(*[any(each.name == name for each in task.statistics) for name in _ASKED_BY])


def of_whole_rows(tiles: Extras) -> Extras:
    """Its `best` is each row's first likeliest class."""
    moments, logit_sums = (None if each is None else each.sum(0) for each in tiles[:2])
    if tiles.best is None:
        return Extras(moments, logit_sums)
    from_last = tiles.best.to(torch.uint8)
    tile = tiles.best.bitwise_right_shift_(_COLUMN_BITS).argmax(0, keepdim=True)
    return Extras(moments, logit_sums, (tile * TILE_CLASSES + (TILE_CLASSES - 1) - from_last.gather(0, tile))[0])


def columns(task: Readout, losses: Tensor, statistics: Tensor, parts: Sequence[Extras]) -> Tensor:
    """The columns before the values are for the walks that read logits, and stay 0."""
    extras = Extras(*[None if each[0] is None else torch.cat(each) for each in zip(*parts, strict=True)])
    found = losses.new_zeros(len(losses), task.columns)
    shift, total = statistics[:, SHIFT], statistics[:, TOTAL]
    for column, each in zip(task.values(found), task.statistics, strict=True):
        if each.name == "logsumexp":
            torch.where(shift == torch.inf, shift, shift + total.log(), out=column)
        elif each.name == "logit":
            column.copy_(statistics[:, LOGIT])
        elif each.name == "log_prob":
            column.sub_(losses)
        elif each.name == "argmax":
            column.copy_(extras.best)
        elif each.name == "log_prob_sum":
            torch.sub(extras.logit_sums, shift + total.log(), alpha=task.logits.shape[-1], out=column)
        else:
            at_label = statistics[:, LOGIT] - shift
            torch.sub(total.log(), (extras.moments + at_label * at_label.exp()) / total, out=column)
    return found
