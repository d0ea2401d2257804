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

from thunder_lossfuse._chunked import in_torch
from thunder_lossfuse._chunked.plan import naming_the_budget
from thunder_lossfuse._chunked.rows import gradient_rows, valid_rows, with_vectors
from thunder_lossfuse._chunked.sweeps import Sweeps
from thunder_lossfuse._core import tasks
from thunder_lossfuse._core.losses import head_of
from thunder_lossfuse._core.tasks import CrossEntropy, Head, Readout, Statistic, class_loss_statistics
from thunder_lossfuse._kernels import calls


@dataclass(frozen=True)
class Shard:
    group: Any
    operand_dtype: torch.dtype | None  # of the GEMM, if there is one
    budget: int | None
    uses_kernels: bool


def gathered(tensor: Tensor, group: Any) -> Tensor:
    """Stacks the tensor of each rank."""
    parts = tensor.new_empty(dist.get_world_size(group), *tensor.shape)
    dist.all_gather(list(parts), tensor, group)
    return parts


def log_probabilities(task: CrossEntropy, shard: Shard, operands: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
    """Returns log p at each label and, for smoothing, Σ class_weights·log p. Labels count from the shard's start."""
    at_label, *summed = _Statistics.apply(task, shard, task.valid, task.class_weights, *operands)
    return at_label, next(iter(summed), None)


def _logits(shard: Shard, operands: Sequence[Any]) -> Any:
    if shard.operand_dtype is None:
        return operands[0]
    return head_of(operands, shard.operand_dtype, shard.budget, shard.uses_kernels)


def _flat(task: Readout) -> Readout:
    logits = task.logits.reshape(-1, task.logits.shape[-1])
    return replace(with_vectors(task, lambda values: values.reshape(-1)), logits=logits)


@naming_the_budget
def _own_statistics(task: Readout, uses_kernels: bool, like: Tensor) -> Tensor:
    rows = task.logits.shape[:-1]
    if not math.prod(task.logits.shape):
        stats = like.new_zeros((*rows, task.columns), dtype=task.dtype)
        stats[..., 0] = -math.inf
        return stats
    if isinstance(task.logits, Head):
        valid = valid_rows(task)
        return valid.spread(Sweeps(task, valid).losses(), rows)
    if uses_kernels:
        return calls.forward(task).stats
    return in_torch.of_chunk(_flat(task), None, task.logits)[1].view(*rows, -1)


def merged(parts: Tensor) -> Tensor:
    """Makes the statistics of whole rows from each shard's max, excess, mass, logit at the label and log_prob_sum."""
    largest, excess, mass, logit, *summed = parts.unbind(-1)
    whole_largest, first = largest.max(0, keepdim=True)
    shift, whole_largest = largest - whole_largest, whole_largest[0]
    # NaN if the max is infinite, as in eager. The first shard that has it leaves out its 1.
    whole_excess = ((excess + 1).scatter(0, first, excess.gather(0, first)) * shift.exp()).sum(0)
    values = [(logit.sum(0) - whole_largest) - whole_excess.log1p()]
    for own in summed:
        moved = own + mass * (shift + excess.log1p() - whole_excess.log1p())
        values.append(moved.where(largest != -math.inf, (mass * -math.inf).where(mass != 0, 0.0)).sum(0))
    stats = parts.new_zeros((*whole_excess.shape, tasks.FIRST_VALUE_COLUMN + len(values)))
    stats[..., 0], stats[..., 1], stats[..., tasks.MASS_COLUMN] = whole_largest, whole_excess, mass.sum(0)
    stats[..., tasks.FIRST_VALUE_COLUMN :] = torch.stack(values, -1)
    return stats


@naming_the_budget
def _gradients(task: Readout, stats: Tensor, uses_kernels: bool) -> tuple[Any, ...]:
    logits = task.logits
    if isinstance(logits, Head):
        if not math.prod(logits.shape):
            return logits.gradients(lambda operand, dtype: operand.new_zeros(operand.shape, dtype=dtype))
        # The logits must be the forward pass's, and the number of rows decides how a bias is rounded into them.
        rows, flat = (gradient_rows if logits.bias is None else valid_rows)(task), stats.view(-1, stats.shape[-1])
        sweeps = Sweeps(task, rows, rows.among(flat))
        return sweeps.gradients(flat.new_ones(rows.count))[1]
    if not logits.numel():
        return (torch.zeros_like(logits),)
    if uses_kernels:
        return (calls.backward(task, stats=stats),)
    in_rows, gradient = _flat(task), logits.new_empty(logits.shape)
    upstream = stats.new_ones(len(in_rows.logits))
    in_torch.of_block(in_rows, stats.view(-1, stats.shape[-1]), upstream, gradient.view_as(in_rows.logits))
    return (gradient,)


class _Statistics(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, loss: CrossEntropy, shard: Shard, valid: Tensor, class_weights: Tensor | None, *operands: Any
    ) -> tuple[Tensor, ...]:
        logits, labels, statistics = _logits(shard, operands), loss.label, class_loss_statistics(loss)
        assert labels is not None
        is_here = (labels >= 0) & (labels < logits.shape[-1])
        task = Readout(logits, (Statistic("logit", label=0), *statistics[1:]), loss.dtype, loss.scaling, valid=valid)
        task.labels, task.class_weights = (labels.where(is_here, 0),), class_weights
        stats = _own_statistics(task, shard.uses_kernels, operands[0])
        logit = stats[..., tasks.FIRST_VALUE_COLUMN].where(is_here, 0.0)
        columns = stats.unbind(-1)
        sent = (*columns[:2], columns[tasks.MASS_COLUMN], logit, *columns[tasks.FIRST_VALUE_COLUMN + 1 :])
        stats = merged(gathered(torch.stack(sent, -1), shard.group))

        ctx.shard, ctx.task = shard, Readout(None, statistics, loss.dtype, loss.scaling)
        ctx.save_for_backward(stats, labels, valid, class_weights, *operands)
        return ctx.task.results(stats)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        stats, labels, valid, class_weights, *operands = ctx.saved_tensors
        logits = _logits(ctx.shard, operands)
        if isinstance(logits, Head):
            # The ranks' parts of the hidden states' gradient are rounded only after they are summed.
            widened = replace(logits, gradient_dtypes=(ctx.task.dtype, *logits.gradient_dtypes[1:]))
            logits = widened.with_gradients(ctx.needs_input_grad[4:])
        task = replace(
            ctx.task, logits=logits, labels=(labels,), valid=valid, class_weights=class_weights, weights=upstreams
        )
        first, *others = _gradients(task, stats, ctx.shard.uses_kernels)
        if isinstance(logits, Head) and first is not None:
            dist.all_reduce(first, group=ctx.shard.group)
            first = first.to(operands[0].dtype)
        return None, None, None, None, first, *others
