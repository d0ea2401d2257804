"""The forward and the backward pass of a head.

A summed loss has its gradients up to one factor while its logits exist, so the forward pass prepares them and the
backward pass multiplies. So has a loss for each token if the head is frozen, with one factor for each row. Where the
prepared gradients are missing, the backward pass makes them itself, with the same bits.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from thunder_lossfuse import _kernels
from thunder_lossfuse._core import ownership
from thunder_lossfuse._core.query import NO_GRADS, STUDENT, Edits, Head, Query, Readout
from thunder_lossfuse._core.tensors import Shape, look_up
from thunder_lossfuse._head import driver, gemms
from thunder_lossfuse._head.backend import Kept, RowResults
from thunder_lossfuse._head.rows import ALL, ActiveRows, is_weighted, select
from thunder_lossfuse._kernels import is_captured, readable
from thunder_lossfuse._planner.hardware import FP8_ROW_STATS, HARDWARE, HEAD_ROW_STATS
from thunder_lossfuse._planner.plan import Plan, prepared_dtypes
from thunder_lossfuse._platform import torch_internals

_FP16_PEAK = 2.0**14  # of a prepared gradient of fp16 logits: small probabilities survive, and nothing overflows
_LARGEST_SCALE = 2.0**80


class Forward(NamedTuple):
    result: Tensor  # a loss, or else the row statistics, from which the query takes its values
    # The backward pass finds its receipt by this tensor. A summed query saves `grad_scale` in it, by which the prepared
    # gradients must be multiplied. Any other has room for the row statistics of the softmax inside the GEMM.
    saved: Tensor
    prepared: Head  # the gradients, or placeholders for them


def saved_shape(query: Query, rows: Shape) -> Shape:
    return () if query.is_summed else (*rows, FP8_ROW_STATS if query.precision else HEAD_ROW_STATS)


def row_stats(readout: Readout) -> Tensor:
    """Computes a query's values, and leaves nothing for a backward pass."""
    plan = driver.plan_of(readout)
    rows = select(readout, plan, readout.valid)
    return rows.scatter(driver.run(plan, readout, rows)[0].values, readout.logits.shape[:-1])


def forward(readout: Readout, keeps_grads: bool = True) -> Forward:
    """Without `keeps_grads`, the prepared gradients are the caller's to multiply."""
    query, head, plan, idle_rows = readout.query, readout.logits, driver.plan_of(readout), None
    shape, trains_weight = head.hidden.shape[:-1], query.grad_dtypes is not None and query.grad_dtypes.weight
    if plan.preparing and query.is_summed and not query.loss:
        rows = select(readout, plan, mask := is_weighted(readout))
        if rows.index is not None:  # now, or its sync would wait for the first walk
            idle_rows = select(readout, plan, ~mask if readout.valid is None else ~mask & readout.valid)
    else:
        rows = select(readout, plan, readout.valid)
    readout, divisor = _with_label_terms(readout, rows)
    receipt, saved = ownership.Receipt(valid_count=None if rows.has_ignored else rows.count), None
    receipt.grad_buffer_key = (query.split or head.weight.data_ptr()) if trains_weight and keeps_grads else None
    if plan.preparing and ownership.is_free(receipt.grad_buffer_key):
        results, grad_scale, prepared = _prepare(plan.preparing, readout, rows, divisor)
        receipt.is_prepared, receipt.is_read_only = keeps_grads, is_captured(head.hidden.get_device())
        saved = grad_scale if query.is_summed else None
    else:
        may_keep = bool(query.memory_budget and query.may_keep and receipt.grad_buffer_key) and _may_keep(receipt, head)
        results, _ = driver.run(plan.preparing or plan, readout, rows, may_keep=may_keep)
        prepared = head.empty_like(prepared_dtypes(query), _placeholder)
        if results.row_stats is not None and trains_weight and not query.is_summed:
            receipt.row_stats, receipt.kept = results.row_stats.shape[1], results.kept
            unused = saved_shape(query, shape)[-1] - receipt.row_stats
            saved = rows.scatter(F.pad(results.row_stats, (0, unused)) if unused else results.row_stats, shape)
    values = results.values
    if saved is None:  # only a caller that multiplies the gradients itself reads it
        saved = (values.new_empty if keeps_grads else values.new_ones)(saved_shape(query, shape))
    ownership.attach(receipt, saved)
    if query.loss and query.is_summed:
        result = values.mean() if type(divisor) is int else values.sum() if divisor is None else values.sum() / divisor
    else:
        result = rows.scatter(values, shape)
    if idle_rows and idle_rows.count:  # planned for no gradient, to fit the budget beside the other rows' gradients
        frozen = driver.plan_of(readout._replace(query=replace(query, grad_dtypes=None)))
        result += idle_rows.scatter(driver.run(frozen, readout, idle_rows)[0].values, shape)
    return Forward(
        result if not query.loss or result.dtype is query.loss.dtype else result.to(query.loss.dtype), saved, prepared
    )


def backward(
    readout: Readout, grad_output: Tensor | None, saved: Tensor | None = None, prepared: Head = NO_GRADS
) -> Head:
    """`grad_output` is that of a loss, or the factor of a summed query's weights. Any other query has only weights."""
    query, receipt = readout.query, ownership.Receipt() if saved is None else ownership.receipt_of(saved)
    if query.split:
        ownership.release(query.split)
    if grad_output is not None and grad_output.dtype is not query.dtype:
        grad_output = grad_output.to(query.dtype)
    if query.is_summed and receipt.is_prepared:
        assert grad_output is not None
        is_needed_again = receipt.is_read_only or (receipt.is_irreplaceable and torch_internals.keeps_graph())
        is_owned = not is_needed_again and not is_captured(grad_output.get_device()) and receipt.take()
        return _rescaled(query, prepared, grad_output, saved, is_owned)
    plan = driver.plan_of(readout)
    if plan.preparing and (query.is_summed or prepared.hidden is not None):
        if not receipt.is_prepared:
            mask = is_weighted(readout) if query.is_summed and not query.loss else readout.valid
            rows = select(readout, plan, mask, receipt.valid_count)
            with_terms, divisor = _with_label_terms(readout, rows)
            _, saved, prepared = _prepare(plan.preparing, with_terms, rows, divisor)
        if query.is_summed:
            return _rescaled(query, prepared, grad_output, saved, is_owned=True)
        return Head(_row_by_row(readout, grad_output if query.loss else readout.weights[0], prepared.hidden))
    if (narrower := _without_idle_statistics(readout, plan)) is not readout:
        readout, plan = narrower, driver.plan_of(narrower)
    known_count = receipt.valid_count if query.loss else None
    rows = select(readout, plan, None if query.loss else is_weighted(readout), known_count)
    kept, receipt.kept = receipt.kept, None
    if kept and _is_worth_using(kept, rows, readout.logits):
        rows = kept.rows if query.loss else replace(kept.rows, has_ignored=True)
    else:
        kept = None
    (readout, divisor), row_dims = _with_label_terms(readout, rows), readout.logits.hidden.ndim - 1
    factor: Tensor | float = 1.0
    if grad_output is not None and rows.count:
        factor = grad_output if query.is_summed else rows.gather(row_dims, grad_output)
        factor = factor if divisor is None else factor / divisor
    known = None
    if saved is not None and receipt.row_stats and rows.count:
        known = rows.gather(
            row_dims, saved if saved.shape[-1] == receipt.row_stats else saved[..., : receipt.row_stats]
        )
    return driver.run(plan, readout, rows, factor, known, kept)[1]


def _may_keep(receipt: ownership.Receipt, head: Head) -> bool:
    """A CUDA graph would hold the exponentials for good. Hooks that offload or checkpoint are meant to save memory."""
    is_unwanted = is_captured(head.hidden.get_device()) or torch_internals.saved_tensor_hooks() is not None
    return not is_unwanted and ownership.is_free(receipt.grad_buffer_key)


def _is_worth_using(kept: Kept, trained: ActiveRows, head: Head) -> bool:
    """With them all rows take part: the kept ones in two GEMMs, and the others in three. Else only the trained do."""
    with_kept = 3 * kept.rows.count - min(kept.walk.kept_rows, kept.rows.count)
    return with_kept < 3 * trained.count and not is_captured(head.hidden.get_device())


def _with_label_terms(readout: Readout, rows: ActiveRows) -> tuple[Readout, Tensor | int | None]:
    """Gives a cross-entropy the mask and the labels' weights that these rows need. Also returns its divisor."""
    loss, dtype, counted = readout.query.loss, readout.query.dtype, None
    if loss is None:
        return readout, None
    (labels,) = readout.labels
    if rows.has_ignored:  # ones and zeros spare the sum a cast
        counted = torch.ne(labels, loss.ignore_index, out=torch.empty_like(labels, dtype=dtype))
        readout = readout._replace(valid=counted)
    if readout.class_weights is not None:
        counted = look_up(readout.class_weights, labels, dtype).masked_fill_(labels == loss.ignore_index, 0.0)
        readout = readout._replace(weights=(counted,))
    return readout, None if loss.reduction != "mean" else rows.count if counted is None else counted.sum()


def _without_idle_statistics(readout: Readout, plan: Plan) -> Readout:
    """A compiler gives a statistic that is only logged zeros as its grad_output. Finding that out takes a host sync."""
    if plan.has_grad_in_gemm or not plan.has_epilogue or readout.query.is_summed:
        return readout
    trained = readout.query.trained
    kept = next((statistic for statistic in trained if statistic.name == "log_prob"), None)
    if kept is None or is_captured(readout.logits.hidden.get_device()):
        return readout
    if torch.stack([readout.weights[other.weight or 0] for other in trained if other is not kept]).any():
        return readout
    statistics = readout.query.statistics
    return readout.with_grad_outputs([readout.weights[own.weight or 0] if own is kept else None for own in statistics])


def _placeholder(operand: Tensor, dtype: torch.dtype) -> Tensor:
    """Takes no memory but has the real shape, which a checkpoint compares between its two forward passes."""
    return operand.new_empty((), dtype=dtype).expand(operand.shape)


def _prepare(
    plan: Plan, readout: Readout, rows: ActiveRows, divisor: Tensor | int | None
) -> tuple[RowResults, Tensor | None, Head]:
    """Returns the rows' results, and the gradients with the scale that they still lack. Only fp16 has one."""
    query, hidden = readout.query, readout.logits.hidden
    if query.loss and hidden.dtype is torch.float16:
        loss_scale = _fp16_scale(readout)
        results, grads = driver.run(plan, readout, rows, loss_scale)
        grad_scale = loss_scale.reciprocal() if divisor is None or not rows.count else loss_scale.reciprocal() / divisor
        return results, grad_scale, grads if query.is_summed else Head(grads.hidden.mul_(grad_scale))
    if not query.loss and not query.is_summed:
        readout = readout._replace(weights=(hidden.new_ones((), dtype=query.dtype).expand(hidden.shape[:-1]),))
    grad_output = divisor.reciprocal() if isinstance(divisor, Tensor) else 1 / (divisor or 1)
    results, grads = driver.run(plan, readout, rows, grad_output)
    return results, None, grads


def _fp16_scale(readout: Readout) -> Tensor:
    """Returns the power of two that takes the largest possible gradient of a logit close to `_FP16_PEAK`."""
    query, scaling = readout.query, readout.query.scalings[STUDENT]
    new = partial(readout.logits.hidden.new_full, (), dtype=query.dtype)
    edits = query.edits or Edits()
    room = _FP16_PEAK / abs(scaling.scale * (scaling.cap or 1) * (edits.tanh_scale or 1))
    if readout.class_weights is None:
        return new(2.0 ** math.floor(math.log2(min(room, _LARGEST_SCALE))))
    weights = readout.class_weights if query.loss and query.loss.smoothing else readout.weights[0]
    return new(room).div_(weights.nan_to_num().abs().amax()).clamp(max=_LARGEST_SCALE).log2().floor().exp2()


def times(grad: Tensor, factor: Tensor) -> Tensor:
    """Zeros stay zeros: a sum of no rows that is divided by their count has an infinite grad_output."""
    return grad.to(factor.dtype, copy=True).mul_(factor).masked_fill_(grad == 0, 0)


def _rescaled(query: Query, prepared: Head, grad_output: Any, grad_scale: Tensor | None, is_owned: bool) -> Head:
    """Does what `times` does with no large temporary, and in place if the gradients are owned."""
    factor = grad_output * grad_scale if query.loss and query.operand_dtype is torch.float16 else readable(grad_output)
    grads, pairs = dict[str, Tensor](), []
    for name, grad, dtype in zip(Head._fields, prepared, query.grad_dtypes or NO_GRADS, strict=True):
        if dtype:
            # `data` has its own version counter, so the caller may change the gradient and still run backward again.
            source = grad.data.contiguous()
            grads[name] = source if is_owned and source.dtype is dtype else torch.empty_like(source, dtype=dtype)
            pairs += [(source, grads[name])] if source.numel() else []
    if HARDWARE[factor.device].has_kernels or query.forces_kernels:
        _kernels.module("preparation").rescale(pairs, factor)
    else:
        for source, target in pairs:
            for part in gemms.pieces(source.numel(), 1) if source is not target or factor != 1 else ():
                target.view(-1)[part] = times(source.view(-1)[part], factor)
    return Head(**grads)


def _row_by_row(readout: Readout, grad_output: Any, prepared: Tensor) -> Tensor:
    """Multiplies each row of the hidden states' prepared gradient by its grad_output, and rounds once."""
    query, grad_output = readout.query, grad_output.reshape(-1, 1)
    if (valid := readout.labels[0] != query.loss.ignore_index if query.loss else readout.valid) is not None:
        grad_output = grad_output.where(valid.reshape(-1, 1), 0)
    grad = prepared.new_empty(prepared.shape, dtype=(query.grad_dtypes or NO_GRADS).hidden)
    source, target = (matrix.reshape(len(grad_output), prepared.shape[-1]) for matrix in (prepared, grad))
    for part in gemms.pieces(*target.shape) if target.is_cpu and target.numel() else [ALL]:
        torch.mul(source[part], grad_output[part], out=target[part])
    if not query.loss:
        target.masked_fill_(grad_output == 0, 0)
    return grad
