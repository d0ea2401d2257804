"""Log-probabilities of whole rows, from one shard of their classes on each rank.

The forward pass gathers a few statistics for each row. The backward pass sums the hidden states' gradient.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from thunder_lossfuse import _kernels
from thunder_lossfuse._core.heads import projection
from thunder_lossfuse._library.chunked import with_gradients
from thunder_lossfuse._linear import in_torch
from thunder_lossfuse._linear.out_of_memory import naming_the_budget
from thunder_lossfuse._linear.rows import gradient_rows, live_rows, with_vectors
from thunder_lossfuse._linear.sweeps import Sweeps
from thunder_lossfuse._tasks import (
    FIRST_VALUE_COLUMN,
    MASS_COLUMN,
    CrossEntropy,
    Projection,
    Reader,
    Readout,
    class_loss_readers,
)


@dataclass(frozen=True)
class Shard:
    group: Any
    operand_dtype: torch.dtype | None  # of the GEMM, if there is one
    budget: int | None
    uses_kernels: bool


def gathered(tensor: Tensor, group: Any) -> Tensor:
    """One from each rank."""
    parts = tensor.new_empty(dist.get_world_size(group), *tensor.shape)
    dist.all_gather(list(parts), tensor, group)
    return parts


def log_probabilities(task: CrossEntropy, shard: Shard, operands: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
    """At the labels, which count from the shard's first class, and their weighted sum if there is smoothing."""
    at_label, *summed = _Statistics.apply(task, shard, task.live, task.class_weights, *operands)
    return at_label, next(iter(summed), None)


def _scores(shard: Shard, operands: Sequence[Any]) -> Any:
    if shard.operand_dtype is None:
        return operands[0]
    return projection(operands, shard.operand_dtype, shard.budget, shard.uses_kernels)


def _flat(task: Readout) -> Readout:
    scores = task.scores.reshape(-1, task.scores.shape[-1])
    return replace(with_vectors(task, lambda values: values.reshape(-1)), scores=scores)


@naming_the_budget
def _own_statistics(task: Readout, uses_kernels: bool, like: Tensor) -> Tensor:
    rows = task.scores.shape[:-1]
    if not math.prod(task.scores.shape):
        stats = like.new_zeros((*rows, FIRST_VALUE_COLUMN + len(task.readers)), dtype=task.dtype)
        stats[..., 0] = -math.inf
        return stats
    if isinstance(task.scores, Projection):
        live = live_rows(task)
        return live.spread(Sweeps(task, live).losses(), rows)
    if uses_kernels:
        return _kernels.for_task(Readout).forward(task).stats
    return in_torch.of_chunk(_flat(task), None)[1].view(*rows, -1)


def merged(parts: Tensor) -> Tensor:
    """A readout's statistics of whole rows, from each shard's max, sum, mass, logit at the label and log_prob_sum."""
    largest, total, mass, logit, *summed = parts.unbind(-1)
    whole_largest = largest.amax(0)
    shift = largest - whole_largest
    whole_total = (total * shift.exp()).sum(0)  # NaN if the max is infinite, as in eager
    values = [(logit.sum(0) - whole_largest) - whole_total.log()]
    for own in summed:
        moved = own + mass * (shift + total.log() - whole_total.log())
        values.append(moved.where(largest != -math.inf, (mass * -math.inf).where(mass != 0, 0.0)).sum(0))
    stats = parts.new_zeros((*whole_total.shape, FIRST_VALUE_COLUMN + len(values)))
    stats[..., 0], stats[..., 1], stats[..., MASS_COLUMN] = whole_largest, whole_total, mass.sum(0)
    stats[..., FIRST_VALUE_COLUMN:] = torch.stack(values, -1)
    return stats


@naming_the_budget
def _gradients(task: Readout, stats: Tensor, uses_kernels: bool) -> tuple[Any, ...]:
    scores = task.scores
    if isinstance(scores, Projection):
        if not math.prod(scores.shape):
            return scores.gradients(lambda operand, dtype: operand.new_zeros(operand.shape, dtype=dtype))
        # The logits must be the forward pass's, and the number of rows decides how a bias is rounded into them.
        rows, flat = (gradient_rows if scores.bias is None else live_rows)(task), stats.view(-1, stats.shape[-1])
        sweeps = Sweeps(task, rows, flat if rows.index is None else flat[rows.index])
        return sweeps.gradients(flat.new_ones(rows.count))[1]
    if not scores.numel():
        return (torch.zeros_like(scores),)
    if uses_kernels:
        return (_kernels.for_task(Readout).backward(task, stats),)
    copy = _flat(replace(task, scores=scores.clone(memory_format=torch.contiguous_format)))
    in_torch.of_block(copy, stats.view(-1, stats.shape[-1]), stats.new_ones(len(copy.scores)))
    return (copy.scores.view(scores.shape),)


class _Statistics(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, loss: CrossEntropy, shard: Shard, live: Tensor, class_weights: Tensor | None, *operands: Any
    ) -> tuple[Tensor, ...]:
        scores, labels, readers = _scores(shard, operands), loss.label, class_loss_readers(loss)
        assert labels is not None
        is_here = (labels >= 0) & (labels < scores.shape[-1])
        task = Readout(scores, (Reader("logit", label=0), *readers[1:]), loss.dtype, loss.scaling, live=live)
        task.labels, task.class_weights = (labels.where(is_here, 0),), class_weights
        stats = _own_statistics(task, shard.uses_kernels, operands[0])
        logit = stats[..., FIRST_VALUE_COLUMN].where(is_here, 0.0)
        columns = (
            stats[..., 0],
            stats[..., 1],
            stats[..., MASS_COLUMN],
            logit,
            *stats.unbind(-1)[FIRST_VALUE_COLUMN + 1 :],
        )
        stats = merged(gathered(torch.stack(columns, -1), shard.group))

        ctx.shard, ctx.task = shard, Readout(None, readers, loss.dtype, loss.scaling)
        ctx.save_for_backward(stats, labels, live, class_weights, *operands)
        return ctx.task.results(stats)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        stats, labels, live, class_weights, *operands = ctx.saved_tensors
        scores = _scores(ctx.shard, operands)
        if isinstance(scores, Projection):
            # The ranks' parts of the hidden states' gradient are rounded only after they are summed.
            widened = replace(scores, gradient_dtypes=(ctx.task.dtype, *scores.gradient_dtypes[1:]))
            scores = with_gradients(widened, ctx.needs_input_grad[4:])
        task = replace(
            ctx.task, scores=scores, labels=(labels,), live=live, class_weights=class_weights, weights=upstreams
        )
        first, *others = _gradients(task, stats, ctx.shard.uses_kernels)
        if isinstance(scores, Projection) and first is not None:
            dist.all_reduce(first, group=ctx.shard.group)
            first = first.to(operands[0].dtype)
        return None, None, None, None, first, *others
