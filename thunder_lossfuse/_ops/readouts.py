"""A readout of a linear layer as an operation with one result: a sum, or all values of each token side by side."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse._chunked import passes
from thunder_lossfuse._core.tasks import Readout, Statistic
from thunder_lossfuse._ops.factory import Tensors
from thunder_lossfuse._ops.from_hidden import HEAD_PARAMETERS, InChunks

# `earlier` is None in the call, and the call's result in the backward pass.
READOUT_PARAMETERS = f"{HEAD_PARAMETERS}, Tensor? row_scale, Tensor? earlier"
_ROW_SCALE, _EARLIER = 5, 6


class HeadReadout(InChunks):
    """The statistics with a gradient come first, and any tangents last. Only a readout that does not sum has those."""

    def task_for(self, wanted: Sequence[bool], args: Sequence[Any]) -> Any:
        task: Any = super().task_for(wanted, args)
        if args[_EARLIER] is None:
            return task
        # The saved values ride among the constants, where no statistic reads them.
        return replace(task, constants=(*task.constants, args[_EARLIER]))

    def forward(self, task: Any, wanted: Sequence[bool], in_operator: bool = True) -> Tensors:
        found = super().forward(task, wanted, in_operator)
        return found[:2] if wanted[_ROW_SCALE] and in_operator else found

    def result_of(self, task: Readout, found: Sequence[Tensor]) -> Tensor:
        if task.sums:
            return torch.stack([value * weight for value, weight in zip(found, task.weights, strict=True)]).sum()
        return packed(found, task.logits.shape[:-1], task.dtype)

    def saved_args(self, args: Sequence[Any], result: Tensor) -> Sequence[Any]:
        return (*args[:_EARLIER], result, *args[_EARLIER + 1 :]) if result.ndim else args

    def backward(self, task: Any, wanted: Sequence[bool], upstream: Tensor, stats: Tensor, *prepared: Any) -> Tensors:
        if task.sums:
            return passes.backward(task, upstream, stats, prepared)
        *constants, earlier = task.constants
        values, upstreams = (unpacked(each, task.statistics) for each in (earlier, upstream))
        weights = [each for each, statistic in zip(upstreams, task.statistics, strict=True) if statistic.has_gradient]
        classes = [
            value.long() if each.name == "top" else None for each, value in zip(task.statistics, values, strict=True)
        ]
        gradients: list[Any] = [None] * _ROW_SCALE
        if any(task.logits.gradient_dtypes):
            backward = replace(task, constants=tuple(constants)).with_upstreams(
                [*map(Tensor.contiguous, weights)], classes
            )
            gradients[: len(task.logits.operands)] = passes.backward(backward, None, stats, prepared)
        return *gradients, _for_row_scale(task, values, weights) if wanted[_ROW_SCALE] else None

    def from_prepared(self, args: Sequence[Any], upstream: Tensor, stats: Tensor, prepared: Tensor) -> Tensor:
        if not stats.ndim:
            return super().from_prepared(args, upstream, stats, prepared)
        return passes.multiplied(prepared, upstream[..., :1]).masked_fill_(upstream[..., :1] == 0, 0)

    def empty_outputs(self, task: Any, wanted: Sequence[bool]) -> Tensors:
        result, link, *prepared = super().empty_outputs(task, wanted)
        if not task.sums:
            result = result.new_empty(*result.shape, sum(each.width or 1 for each in task.statistics))
        return result, link, *(() if wanted[_ROW_SCALE] else prepared)

    def empty_gradients(self, task: Any, wanted: Sequence[bool], *_: Tensor) -> Tensors:
        for_row_scale = (
            [task.logits.hidden.new_empty(task.logits.shape[:-1], dtype=task.dtype)] if wanted[_ROW_SCALE] else []
        )
        return *super().empty_gradients(task, wanted), *for_row_scale

    def gradients_in_torch(self, args: Sequence[Any], wanted: Sequence[bool], upstream: Tensor) -> Tensors:
        """Torch's operations give no tangents, so they pad their result to the shape of `earlier`."""
        return super().gradients_in_torch((*args[:_EARLIER], upstream, *args[_EARLIER + 1 :]), wanted, upstream)


def with_tangents(statistics: Sequence[Statistic]) -> tuple[Statistic, ...]:
    """Adds the derivatives of those with a gradient by the row scale, which all their logits share."""
    return *statistics, *(tangent for each in statistics for tangent in _tangents(each))


def _tangents(statistic: Statistic) -> list[Statistic]:
    sides = dict.fromkeys((statistic.p, statistic.q)) if statistic.has_gradient else ()
    plain = replace(statistic, weight=None, trains_p=True, trains_q=True, trains_mixture=True)
    return [replace(plain, tangent=each) for each in sides if each is not None]


def _for_row_scale(task: Readout, values: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    tangents = iter(value for each, value in zip(task.statistics, values, strict=True) if each.tangent is not None)
    terms = [
        (next(tangents) * weights[each.weight]).masked_fill_(weights[each.weight] == 0, 0.0)
        for each in task.statistics
        if each.weight is not None
        for _ in _tangents(each)
    ]
    return packed(terms, task.logits.shape[:-1], task.dtype).sum(-1)


def packed(values: Sequence[Tensor], rows: Sequence[int], dtype: torch.dtype, like: Tensor | None = None) -> Tensor:
    """Zeros fill it up to the width of `like`."""
    result = torch.cat([(each if each.ndim > len(rows) else each.unsqueeze(-1)).to(dtype) for each in values], -1)
    return result if like is None else torch.nn.functional.pad(result, (0, like.shape[-1] - result.shape[-1]))


def unpacked(values: Tensor, statistics: Sequence[Statistic]) -> list[Tensor]:
    parts = values.split([each.width or 1 for each in statistics], -1)
    return [part if each.width else part.squeeze(-1) for part, each in zip(parts, statistics, strict=True)]
