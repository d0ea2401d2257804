"""A query of whole rows, from one shard of their classes on each rank.

The forward pass gathers each row's statistics, and merges them. The backward pass sums the hidden states' gradient.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from thunder_lossfuse._core import formulas
from thunder_lossfuse._core.query import Head, Readout
from thunder_lossfuse._head import driver, passes
from thunder_lossfuse._head.after_gemm import ForBlocks, grad_in_torch, row_stats_in_torch
from thunder_lossfuse._head.rows import ActiveRows, is_weighted, select
from thunder_lossfuse._kernels import calls
from thunder_lossfuse._ops import checks
from thunder_lossfuse._ops.factory import restore, save


def gathered(tensor: Tensor, group: Any) -> Tensor:
    """Stacks the tensor of each rank."""
    parts = tensor.new_empty(dist.get_world_size(group), *tensor.shape)
    dist.all_gather(list(parts), tensor, group)
    return parts


def across_shards(readout: Readout, group: object, sizes: Sequence[int]) -> tuple[Tensor, ...]:
    """The shards have `sizes` classes. The readout's labels count from the start of this rank's."""
    operands = readout.logits if isinstance(readout.logits, Head) else [readout.logits]
    return _AcrossShards.apply((readout, group, sizes), *operands)


def _flat(readout: Readout) -> Readout:
    return readout.map_vectors(Tensor.flatten, logits=readout.logits.reshape(-1, readout.logits.shape[-1]))


def _row_stats(readout: Readout) -> Tensor:
    *rows, classes = readout.logits.shape
    if not math.prod(rows) * classes:
        row_stats = readout.valid.new_zeros((*rows, readout.query.columns), dtype=readout.query.dtype)
        row_stats[..., 0] = -math.inf  # the max
        return row_stats
    if isinstance(readout.logits, Head):
        return passes.row_stats(readout)
    if checks.have_kernels(readout.logits.device):
        return calls.forward(readout).stats
    return row_stats_in_torch(_flat(readout)).view(*rows, -1)


def _grad_logits(readout: Readout, row_stats: Tensor) -> Tensor:
    if readout.logits.numel() and checks.have_kernels(readout.logits.device):
        return calls.backward(readout, stats=row_stats, grad_output=None)
    grad = readout.logits.new_zeros(readout.logits.shape)
    if grad.numel():
        flat = _flat(readout)
        grad_in_torch(flat, row_stats.view(len(flat.logits), -1), row_stats.new_ones(()), grad.view_as(flat.logits))
    return grad


def _head_grads(readout: Readout, row_stats: Tensor) -> Head:
    head, plan = readout.logits, driver.plan_of(readout)
    # The logits must be the forward pass's, and the number of rows decides how a bias is rounded into them.
    mask = is_weighted(readout) if head.bias is None else readout.valid
    rows = select(readout, plan, mask) if math.prod(head.shape) else ActiveRows(0)
    known = ForBlocks(rows.gather(head.hidden.ndim - 1, row_stats)) if rows.count else None
    return driver.run(plan, readout, rows, 1.0, known)[1]


class _AcrossShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Readout, Any, Sequence[int]], *operands: Tensor | None) -> tuple[Tensor, ...]:
        readout, ctx.group, sizes = call
        labels = [labels + sum(sizes[: dist.get_rank(ctx.group)]) for labels in readout.labels]
        parts = gathered(_row_stats(readout.with_heads_cast() if operands[1:] else readout), ctx.group)
        row_stats = formulas.merge_row_stats(readout.query, parts, labels, sizes)
        save(ctx, readout, row_stats)
        return readout.query.results(row_stats)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        readout, row_stats = restore(ctx)
        readout, query, head = readout._replace(weights=grad_outputs), readout.query, readout.logits
        if not isinstance(head, Head):
            return None, _grad_logits(readout, row_stats)
        dtypes = head.grad_dtypes(query.operand_dtype, ctx.needs_input_grad[1:])
        # The ranks' parts of the hidden states' gradient are rounded only after they are summed.
        query = replace(query, grad_dtypes=dtypes._replace(hidden=dtypes.hidden and query.dtype))
        grads = _head_grads(readout._replace(query=query).with_heads_cast(), row_stats)
        if grads.hidden is not None:
            dist.all_reduce(grads.hidden, group=ctx.group)
        return None, *grads
