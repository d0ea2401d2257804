"""The forward and the backward pass.

A summed loss has its gradients up to one factor while its logits exist, so the forward pass prepares them and the
backward pass multiplies. So has a loss for each token if the head is frozen, with one factor for each row. Where they
are missing, the backward pass prepares them itself, with the same bits.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse import _kernels
from thunder_lossfuse._chunked import plan
from thunder_lossfuse._chunked.choice import sweeps_for, without_idle_statistics
from thunder_lossfuse._chunked.plan import naming_the_budget
from thunder_lossfuse._chunked.products import pieces
from thunder_lossfuse._chunked.rows import Rows, counted, gradient_rows, unweighted_rows, valid_mask, valid_rows
from thunder_lossfuse._chunked.sweeps import Gradients, Sweeps
from thunder_lossfuse._core import ownership
from thunder_lossfuse._core.tasks import ChunkedTask, CrossEntropy, Head, Readout, Shape, compute_dtype, with_head
from thunder_lossfuse._core.tensors import cast
from thunder_lossfuse._kernels import is_captured, readable
from thunder_lossfuse._kernels.head import STATISTICS
from thunder_lossfuse._platform import torch_internals

_FP16_PEAK = 2.0**14  # of a prepared gradient of fp16 logits: small probabilities survive, and nothing overflows
_LARGEST_SCALE = 2.0**80


def as_prepared(task: ChunkedTask, operand_dtype: torch.dtype) -> Head:
    """Returns the head with the dtypes in which its gradients are prepared."""
    wanted = task.logits.gradient_dtypes
    wide = tuple([dtype and compute_dtype(dtype) for dtype in wanted])
    if not task.sums:
        return task.logits.with_dtypes((wide[0] if _has_one_upstream(task) else None, *[None] * len(wide[1:])))
    # fp16 lacks the range for a gradient whose loss scale is still unknown. The small ones are rounded once.
    return task.logits.with_dtypes(wide if operand_dtype is torch.float16 else (*wanted[:2], *wide[2:]))


def _has_one_upstream(task: ChunkedTask) -> bool:
    """Whether each row's gradient is a multiple of one number."""
    if isinstance(task, CrossEntropy):
        return True
    return [(each.weight, each.slope, each.width) for each in task.statistics if each.has_gradient] == [(0, None, None)]


def for_preparing(task: ChunkedTask) -> ChunkedTask | None:
    """Returns the task that prepares the gradients, or None if they must wait for the upstream gradient."""
    head: Head = task.logits
    if not task.sums and any(head.gradient_dtypes[1:]):
        return None
    prepared, is_fp16 = as_prepared(task, head.hidden.dtype), head.hidden.dtype is torch.float16
    # A readout's gradient has no bound from which to take a loss scale.
    if not any(prepared.gradient_dtypes) or (is_fp16 and isinstance(task, Readout)):
        return None
    if task.sums and not is_fp16:
        return with_head(task, prepared)

    def scratch(operand: Tensor, dtype: torch.dtype) -> int:
        """A prepared gradient is scratch memory unless it becomes the final one in place."""
        return 0 if task.sums and dtype.itemsize >= 4 else compute_dtype(dtype).itemsize * operand.numel()

    for_hidden, *for_head = head.gradients(scratch)
    if head.budget is None:
        return with_head(task, prepared) if (for_hidden or 0) <= plan.default_chunk_bytes(head) else None
    left = head.budget - sum(filter(None, (for_hidden, *for_head)))
    return replace(task, logits=replace(prepared, budget=left)) if 2 * left >= head.budget else None


def link_shape(task: ChunkedTask) -> Shape:
    return () if task.sums else (*task.logits.shape[:-1], STATISTICS)


@naming_the_budget
def forward(task: ChunkedTask, keeps_gradients: bool = True) -> tuple[Any, ...]:
    """Returns the result, a link to the backward pass, and the prepared gradients or placeholders for them.

    A sum's link is a scale: the backward pass multiplies the gradients by it and by the upstream gradient. Any other
    has room for each row's statistics. Without `keeps_gradients` the gradients are the caller's to multiply.
    """
    head: Head = task.logits
    if isinstance(task, Readout) and task.sums and for_preparing(task):
        rows = gradient_rows(task)
        unweighted = unweighted_rows(task, rows)  # before the first sweep is enqueued, or its sync would wait for that
    else:
        rows, unweighted = valid_rows(task), None
    task = counted(task, rows)
    preparing = for_preparing(task)
    receipt = ownership.Receipt(valid_count=None if rows.has_ignored else rows.count)
    receipt.turn = head.weight.data_ptr() if head.gradient_dtypes[1] and keeps_gradients else None
    link = None
    if preparing and ownership.is_free(receipt.turn):
        losses, gradient_scale, prepared = _prepare(preparing, rows)
        receipt.is_prepared, receipt.is_read_only = keeps_gradients, is_captured(gradient_scale.get_device())
        link = gradient_scale if task.sums else None
    else:
        sweeps = sweeps_for(preparing or task, rows, waits=not (preparing or task.sums))
        losses, prepared = sweeps.losses(), as_prepared(task, head.hidden.dtype).gradients(_placeholder)
        if sweeps.statistics is not None and head.gradient_dtypes[1] and not task.sums:
            link, receipt.has_statistics = rows.spread(sweeps.statistics, head.shape[:-1]), True
    link = losses.new_ones(link_shape(task)) if link is None else link
    ownership.attach(receipt, link)
    if isinstance(task, Readout):
        stats = rows.spread(losses, head.shape[:-1])
        if unweighted:
            stats += unweighted.spread(_without_gradient(task, unweighted), head.shape[:-1])
        return task.results(stats), link, *prepared
    if task.averages and not rows.has_ignored:
        result = losses.mean()
    else:
        result = _divided(losses.sum() if task.sums else rows.spread(losses, head.shape[:-1]), task)
    return cast(result, task.dtype), link, *prepared


@naming_the_budget
def statistics(task: Any) -> Tensor:
    """Returns all the columns of a readout's statistics, and leaves nothing for a backward pass.

    Beside an argmax, the first columns have the maxima and the excesses.
    """
    rows, task = valid_rows(task), with_head(task, task.logits.frozen())
    has_argmax = any(each.name == "argmax" for each in task.statistics)
    return rows.spread((Sweeps if has_argmax else sweeps_for)(task, rows).losses(), task.logits.shape[:-1])


def _without_gradient(task: Readout, rows: Rows) -> Tensor:
    """Plans for no gradient, so that it fits the budget while other rows' gradients are held."""
    return sweeps_for(replace(task, logits=task.logits.frozen()), rows).losses()


@naming_the_budget
def backward(task: ChunkedTask, upstream: Tensor | None, link: Tensor, prepared: Gradients) -> Gradients:
    """A readout that does not sum has its upstream gradients as its weights, and no `upstream`."""
    upstream = link.new_ones(()) if upstream is None else cast(upstream, compute_dtype(task.dtype))
    receipt = ownership.receipt_of(link)
    if task.sums and receipt.is_prepared:
        is_needed_again = receipt.is_read_only or (receipt.is_irreplaceable and torch_internals.keeps_graph())
        owned = not is_needed_again and not is_captured(upstream.get_device()) and receipt.take()
        return _times_one_factor(task.logits, upstream, link, prepared, owned)
    preparing = for_preparing(task)
    if preparing and task.sums:
        rows = gradient_rows(task, receipt.valid_count)
        return _times_one_factor(task.logits, upstream, *_prepare(counted(preparing, rows), rows)[1:], owned=True)
    if preparing and prepared:
        if not receipt.is_prepared:
            rows = valid_rows(task, receipt.valid_count)
            prepared = _prepare(counted(preparing, rows), rows)[2]
        for_hidden = _row_by_row(task, task.weights[0] if isinstance(task, Readout) else upstream, prepared[0])
        return for_hidden, *[None] * len(prepared[1:])
    task = without_idle_statistics(task)
    rows = gradient_rows(task, None if isinstance(task, Readout) else receipt.valid_count)
    task = counted(task, rows)
    upstream = _divided(upstream, task)
    sweeps = sweeps_for(task, rows, link if receipt.has_statistics else None)
    return sweeps.gradients(rows.of(upstream) if upstream.ndim else upstream)[1]


def _times_one_factor(head: Head, upstream: Tensor, scale: Tensor, prepared: Gradients, owned: bool) -> Gradients:
    factor = upstream * scale if head.hidden.dtype is torch.float16 else readable(upstream)
    pairs = zip(prepared, head.gradient_dtypes, strict=True)
    return tuple(dtype and rescaled(each, factor, dtype, owned, head.uses_kernels) for each, dtype in pairs)


def _row_by_row(task: ChunkedTask, upstream: Tensor, prepared: Tensor) -> Tensor:
    """Multiplies each row of the hidden states' prepared gradient by its upstream gradient, and rounds once."""
    upstream = upstream.reshape(-1, 1)
    if (valid := valid_mask(task)) is not None:
        upstream = upstream.where(cast(valid, torch.bool).reshape(-1, 1), 0)
    gradient = prepared.new_empty(prepared.shape, dtype=task.logits.gradient_dtypes[0])
    source, target = (each.reshape(len(upstream), prepared.shape[-1]) for each in (prepared, gradient))
    for part in pieces(*target.shape) if target.is_cpu and target.numel() else [slice(None)]:
        torch.mul(source[part], upstream[part], out=target[part])
    if isinstance(task, Readout):
        target.masked_fill_(upstream == 0, 0)
    return gradient


def _divided(values: Tensor, task: ChunkedTask) -> Tensor:
    return values if isinstance(task, Readout) or task.divisor is None else values / task.divisor


def _placeholder(operand: Tensor, dtype: torch.dtype) -> Tensor:
    """Takes no memory but has the real shape, which a checkpoint compares between its two forward passes."""
    return operand.new_empty((), dtype=dtype).expand(operand.shape)


def _prepare(task: ChunkedTask, rows: Rows) -> tuple[Tensor, Tensor, Gradients]:
    """Returns each row's loss, and the gradients with the scale that they still lack, which is 1 but for fp16."""
    new = partial(task.logits.hidden.new_full, (), dtype=compute_dtype(task.dtype))
    if isinstance(task, CrossEntropy) and task.logits.hidden.dtype is torch.float16 and rows.count:
        own_scale = _fp16_scale(task, new)
        losses, gradients = sweeps_for(task, rows).gradients(own_scale)
        gradient_scale = _divided(own_scale.reciprocal(), task)
        if not task.sums:
            gradients[0].mul_(gradient_scale)
        return losses, gradient_scale, gradients
    if isinstance(task, Readout) and not task.sums:
        task = replace(task, weights=(new(1).expand(task.logits.shape[:-1]),))
    divisor = None if isinstance(task, Readout) else task.divisor
    upstream = divisor.reciprocal() if isinstance(divisor, Tensor) else 1 / (divisor or 1)
    losses, gradients = sweeps_for(task, rows).gradients(upstream)
    return losses, new(1), gradients


def _fp16_scale(task: CrossEntropy, new: Callable[[float], Tensor]) -> Tensor:
    """Returns the power of two that takes the largest possible gradient of a logit close to `_FP16_PEAK`."""
    room = _FP16_PEAK / abs(task.scaling.scale * (task.scaling.cap or 1))
    weights = task.label_weight if task.class_weights is None else task.class_weights
    if weights is None:
        return new(2.0 ** math.floor(math.log2(min(room, _LARGEST_SCALE))))
    return new(room).div_(weights.nan_to_num().abs().amax()).clamp(max=_LARGEST_SCALE).log2().floor().exp2()


def multiplied(gradient: Tensor, factor: Tensor) -> Tensor:
    """Zeros stay zeros: a sum of no rows that is divided by their count has an infinite upstream gradient."""
    return gradient.to(factor.dtype, copy=True).mul_(factor).masked_fill_(gradient == 0, 0)


def rescaled(prepared: Tensor, factor: Tensor, dtype: torch.dtype, owned: bool, uses_kernels: bool) -> Tensor:
    """Does what `multiplied` does with no large temporary, and in place if the gradient is `owned`."""
    # `data` has a version counter of its own, so the caller may change the gradient and still run backward again.
    source = prepared.data.contiguous()
    target = source if owned and source.dtype is dtype else torch.empty_like(source, dtype=dtype)
    if uses_kernels and source.numel():
        _kernels.module("preparation").rescale(source, factor, target)
    elif source is not target or (source.numel() and factor != 1):
        for part in pieces(source.numel(), 1):
            target.view(-1)[part] = multiplied(source.view(-1)[part], factor)
    return target
