"""The forward and the backward pass.

A summed loss has its gradients up to one factor while its logits exist, so the forward pass prepares them and the
backward pass multiplies. Where they are missing, the backward pass prepares them itself, with the same bits.
"""

import enum
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse._kernels import is_captured
from thunder_lossfuse._linear import plan
from thunder_lossfuse._linear.out_of_memory import naming_the_budget
from thunder_lossfuse._linear.rescale import rescaled
from thunder_lossfuse._linear.rows import Rows, gradient_rows, live_rows, unweighted_rows
from thunder_lossfuse._linear.sweeps import Gradients, Sweeps
from thunder_lossfuse._tasks import ChunkedTask, CrossEntropy, Projection, Readout, Shape, compute_dtype

_FP16_PEAK = 2.0**14  # of a prepared gradient of fp16 logits: small probabilities survive, and nothing overflows


class _Prepared(enum.Enum):
    ABSENT = enum.auto()  # or handed to the caller by an earlier backward pass
    OWNED = enum.auto()
    READ_ONLY = enum.auto()  # a CUDA graph writes them again at each replay


@dataclass
class _Record:
    """Holds no tensor, which torch.compile's CUDA graphs would take for a leak."""

    live_count: int | None
    prepared: _Prepared


# By the storage of a forward pass's `unit`. A saved-tensor hook may copy that, and then all is computed again.
_records: weakref.WeakKeyDictionary[torch.UntypedStorage, _Record] = weakref.WeakKeyDictionary()
# One prepared gradient for each weight bounds the memory when many losses share a head.
_waiting: weakref.WeakValueDictionary[int, _Record] = weakref.WeakValueDictionary()


def as_prepared(task: ChunkedTask, operand_dtype: torch.dtype) -> Projection:
    """With the dtypes of the prepared gradients."""
    wanted = task.scores.gradient_dtypes if task.sums else (None, None, None)
    wide = tuple(dtype and compute_dtype(dtype) for dtype in wanted)
    # fp16 lacks the range for a gradient whose loss scale is still unknown. The bias's is small, so it is rounded once.
    return replace(task.scores, gradient_dtypes=wide if operand_dtype is torch.float16 else (*wanted[:2], wide[2]))


def for_preparing(task: ChunkedTask) -> ChunkedTask | None:
    """The task that gives the prepared gradients, or None if the gradients wait for the upstream values."""
    scores: Projection = task.scores
    prepared = as_prepared(task, scores.hidden.dtype)
    if not any(prepared.gradient_dtypes):
        return None
    if scores.hidden.dtype is not torch.float16:
        return replace(task, scores=prepared)
    if isinstance(task, Readout):  # its gradient has no bound from which to take a loss scale
        return None
    # The fp32 form of a gradient that ends up narrower is scratch memory.
    for_hidden, *for_head = scores.gradients(lambda operand, dtype: 4 * operand.numel() if dtype.itemsize < 4 else 0)
    if scores.budget is None:
        return replace(task, scores=prepared) if (for_hidden or 0) <= plan.default_chunk_bytes(scores) else None
    left = scores.budget - sum(filter(None, (for_hidden, *for_head)))
    return replace(task, scores=replace(prepared, budget=left)) if 2 * left >= scores.budget else None


def empty_result(task: ChunkedTask, empty: Callable[[Shape, torch.dtype], Any]) -> Any:
    """What `forward` returns first, with each tensor made by `empty`."""
    rows = task.scores.shape[:-1]
    if isinstance(task, Readout):
        return tuple(empty(rows, dtype) for dtype in task.result_dtypes)
    return empty(() if task.sums else rows, task.dtype)


@naming_the_budget
def forward(task: ChunkedTask, always_prepares: bool = False) -> tuple[Any, ...]:
    """The result; the `unit`, which times the upstream value is the factor; the prepared gradients or placeholders."""
    scores: Projection = task.scores
    preparing = for_preparing(task)
    rows = gradient_rows(task) if preparing else live_rows(task)
    # Before the first sweep is enqueued, or its sync would wait for that.
    unweighted = unweighted_rows(task, rows) if preparing and isinstance(task, Readout) else None
    record, head = _Record(None if rows.has_ignored else rows.count, _Prepared.ABSENT), scores.weight.data_ptr()
    takes_turns = scores.gradient_dtypes[1] and not always_prepares
    other = _waiting.get(head) if takes_turns else None
    if preparing and not (other and other.prepared is not _Prepared.ABSENT):
        losses, unit, prepared = _prepare(preparing, rows)
        record.prepared = _Prepared.READ_ONLY if is_captured(unit.get_device()) else _Prepared.OWNED
        if takes_turns:
            _waiting[head] = record
    else:
        losses = Sweeps(preparing or task, rows).losses()
        unit = losses.new_ones(())
        prepared = as_prepared(task, scores.hidden.dtype).gradients(_placeholder)
    _records[unit.untyped_storage()] = record
    if isinstance(task, Readout):
        stats = rows.spread(losses, scores.shape[:-1])
        if unweighted:
            stats += unweighted.spread(_values_beside(task, unweighted), scores.shape[:-1])
        return task.results(stats), unit, *prepared
    result = losses.sum() if task.sums else rows.spread(losses, scores.shape[:-1])
    return _divided(result, task).to(task.dtype), unit, *prepared


def _values_beside(task: Readout, rows: Rows) -> Tensor:
    """For rows without a gradient, while the other rows' gradients are held."""
    return Sweeps(replace(task, scores=replace(task.scores, gradient_dtypes=(None, None, None))), rows).losses()


@naming_the_budget
def backward(task: ChunkedTask, upstream: Tensor | None, unit: Tensor, prepared: Gradients) -> Gradients:
    """A readout that does not sum has its upstream gradients as its weights, and no `upstream`."""
    record = _records.get(unit.untyped_storage()) or _Record(None, _Prepared.ABSENT)
    upstream = unit if upstream is None else upstream.to(compute_dtype(task.dtype))
    preparing = for_preparing(task)
    if preparing is None and isinstance(task, Readout):
        rows = gradient_rows(task)
        return Sweeps(task, rows).gradients(_each_row(upstream, rows))[1]
    if preparing is None:
        rows = live_rows(task, record.live_count)
        scale = _divided(upstream, task)
        return Sweeps(task, rows).gradients(_each_row(scale, rows) if task.sums else rows.of(scale))[1]

    owned = record.prepared is _Prepared.OWNED and not is_captured(upstream.get_device())
    if record.prepared is _Prepared.ABSENT:
        (_, unit, prepared), owned = _prepare(preparing, gradient_rows(task, record.live_count)), True
    elif owned:
        record.prepared = _Prepared.ABSENT
    factor = upstream * unit
    pairs = zip(prepared, task.scores.gradient_dtypes, strict=True)
    return tuple(dtype and rescaled(each, factor, dtype, owned, task.scores.uses_kernels) for each, dtype in pairs)


def _divided(values: Tensor, task: ChunkedTask) -> Tensor:
    return values if isinstance(task, Readout) or task.divisor is None else values / task.divisor


def _placeholder(operand: Tensor, dtype: torch.dtype) -> Tensor:
    """Of the real shape, which a checkpoint compares between its two forward passes."""
    return operand.new_empty((), dtype=dtype).expand(operand.shape)


def _each_row(value: Tensor, rows: Rows) -> Tensor:
    return value.expand(rows.count).contiguous()


def _prepare(task: ChunkedTask, rows: Rows) -> tuple[Tensor, Tensor, Gradients]:
    unit = task.scores.hidden.new_ones((), dtype=compute_dtype(task.dtype))
    scale = _divided(unit, task)
    if isinstance(task, CrossEntropy) and task.scores.hidden.dtype is torch.float16 and rows.count:
        own_scale = (_FP16_PEAK / _largest_gradient(task, unit)).clamp(max=2.0**80).log2().floor().exp2()
        scale, unit = own_scale, scale / own_scale
    losses, gradients = Sweeps(task, rows).gradients(_each_row(scale, rows))
    return losses, unit, gradients


def _largest_gradient(task: CrossEntropy, one: Tensor) -> Tensor:
    """A bound for the scores' gradient, when each row's upstream value is 1."""
    weight = one if task.label_weight is None else task.label_weight.nan_to_num().abs().amax()
    if task.class_weights is not None:
        weight = task.class_weights.abs().amax().to(one.dtype)
    return weight * abs(task.scaling.scale * (task.scaling.cap or 1))
