"""Cross-entropy over classes that are split between ranks: from DTensors or a process group to checked shards."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from itertools import repeat
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from thunder_lossfuse._core.query import UNSCALED, Head, LabelLoss, Query, Readout, label_loss_query
from thunder_lossfuse._core.tasks import ClassOptions, from_log_probabilities, label_task
from thunder_lossfuse._core.tensors import check_labels
from thunder_lossfuse._ops import checks, from_hidden
from thunder_lossfuse._ops.definitions import Inputs, Settings
from thunder_lossfuse._ops.shard_statistics import across_shards, gathered
from thunder_lossfuse._platform import torch_internals

if dist.is_available():
    from torch.distributed import tensor as dtensor
_DTENSOR: Any = dtensor.DTensor if dist.is_available() else ()

_DIFFERENT_ROWS = (
    "The ranks that share the classes must all have the same {}. If the weight is FSDP's shard, call the loss inside "
    "the forward of the module that owns it, where it is gathered."
)
_SAMPLED = 64  # elements of the hidden states that the ranks compare
_wants_shape_only = ContextVar("wants_shape_only", default=False)


@contextmanager
def shapes_only() -> Iterator[None]:
    """Lets a loss on fake tensors exchange nothing between the ranks, for a tracer that runs the real call later."""
    token = _wants_shape_only.set(True)
    try:
        yield
    finally:
        _wants_shape_only.reset(token)


def has_dtensor(values: Iterable[object]) -> bool:
    return any(map(isinstance, values, repeat(_DTENSOR)))


def _mesh_dim(tensor: object, dim: int) -> int | None:
    """Returns the mesh dimension along which a DTensor is split, if it is split along `dim` alone."""
    if not isinstance(tensor, _DTENSOR):
        return None
    split = [at for at, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    return split[0] if len(split) == 1 and tensor.placements[split[0]] == dtensor.Shard(dim) else None


def splits_classes(logits: object, target: Any, weight: Any) -> bool:
    is_split = isinstance(logits, _DTENSOR) and _mesh_dim(logits, min(1, logits.ndim - 1)) is not None
    return is_split and target.dtype is torch.int64 and not (weight is not None and weight.requires_grad)


def splits_head(weight: Tensor) -> bool:
    return _mesh_dim(weight, 0) is not None


def _whole(tensor: object) -> Any:
    return tensor.full_tensor() if isinstance(tensor, _DTENSOR) else tensor


def _local(tensor: Any, dim: int, group: Any) -> tuple[Tensor, Any]:
    """Returns this rank's shard, and the process group."""
    if not isinstance(tensor, _DTENSOR):
        return tensor, group
    if group is not None:
        raise ValueError("A DTensor brings its own process group. Give process_group only with plain tensors")
    return tensor.to_local(), tensor.device_mesh.get_group(_mesh_dim(tensor, dim))


def _bias_beside(weight: Any, bias: Any) -> Any:
    """Returns this rank's shard of the bias."""
    if bias is not None and has_dtensor([bias]) != has_dtensor([weight]):
        raise TypeError("linear_weight and linear_bias must both be DTensors, or neither")
    return bias.redistribute(placements=weight.placements).to_local() if has_dtensor([bias]) else bias


def _like(input: Any, result: Tensor) -> Tensor:
    """Makes the result a replicated DTensor if the input is a DTensor, as torch does."""
    return dtensor.DTensor.from_local(result, input.device_mesh, run_check=False) if has_dtensor([input]) else result


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    group: object,
) -> Tensor:
    dim = min(1, input.ndim - 1)
    logits, group = _local(input, dim, group)
    if logits.dtype not in checks.FLOATS or not logits.ndim:
        raise TypeError(f"input must be floating-point logits, not {logits.dtype} of shape {tuple(logits.shape)}")
    query = label_loss_query(LabelLoss(checks.cast_dtype(logits), reduction, ignore_index, smoothing), UNSCALED)
    return _like(input, _loss(query, logits.movedim(dim, -1), _whole(target), _whole(weight), group))


def linear_cross_entropy(inputs: Inputs, settings: Settings, group: object) -> Tensor:
    if inputs.adapter_weight is not None:
        raise NotImplementedError("A head that is sharded over the classes takes no adapter")
    weight, group = _local(inputs.weight, 0, group)
    head, classes = Head(_whole(inputs.hidden), weight, _bias_beside(inputs.weight, inputs.bias)), weight.shape[:1]
    if weight.shape != (*classes, *head.hidden.shape[-1:]) or (head.bias is not None and head.bias.shape != classes):
        shapes = [tuple(operand.shape) for operand in head if operand is not None]
        raise ValueError(f"The hidden states and this rank's shard of the head do not fit: their shapes are {shapes}")
    if not checks.are_ordinary(*(options := (settings.ignore_index, settings.reduction, settings.smoothing))):
        raise ValueError(f"ignore_index, reduction and label_smoothing cannot be {options}")
    query = from_hidden.query_for(settings, None, None, False)
    return _like(inputs.hidden, _loss(query, head, _whole(inputs.labels), _whole(inputs.class_weights), group))


def _loss(query: Query, logits: Tensor | Head, target: Tensor, weight: Tensor | None, group: Any) -> Tensor:
    hidden, loss, (*rows, own) = logits.hidden if isinstance(logits, Head) else None, query.loss, logits.shape
    assert loss
    if target.dtype is not torch.int64 or target.shape != (*rows,):
        raise ValueError(
            f"target must be int64 labels of shape {(*rows,)}, not {target.dtype} of shape {(*target.shape,)}"
        )
    like: Any = logits if hidden is None else hidden
    if torch_internals.is_traced(like) and _wants_shape_only.get():
        return like.new_empty(() if query.is_summed else target.shape, dtype=loss.dtype)
    sizes = _agreed_sizes(own, target, hidden, group)
    classes, start = sum(sizes), sum(sizes[: dist.get_rank(group)])
    check_labels(target, classes, loss.ignore_index)
    if weight is not None and (weight.shape != (classes,) or weight.requires_grad or not weight.is_floating_point()):
        raise ValueError(f"weight must have a float for each of all {classes} classes, and need no gradient")
    options = ClassOptions(len(rows), **vars(loss))
    task = label_task(like.new_empty(()).expand(*rows, classes), target, weight, options)
    class_weights = None if task.class_weights is None else task.class_weights[start : start + own]
    query = replace(query, loss=None, is_summed=False, needs_row_max=True)
    readout = Readout(query, logits, labels=(target - start,), valid=task.valid, class_weights=class_weights)
    return from_log_probabilities(task, *across_shards(readout, group, sizes))


def _agreed_sizes(classes: int, target: Tensor, hidden: Tensor | None, group: object) -> list[int]:
    """Gathers all shards' sizes. Ranks with different rows would get a plausible, wrong loss, so all raise."""
    labels = target.reshape(-1)
    digest = (labels * torch.arange(1, len(labels) + 1, device=labels.device)).sum() % 2**52
    header = labels.new_zeros(3 + _SAMPLED, dtype=torch.float64)
    header[0], header[1], header[2] = classes, len(labels), digest
    if hidden is not None and hidden.numel():
        places = torch.arange(_SAMPLED, device=hidden.device) * (hidden.numel() - 1) // (_SAMPLED - 1)
        header[3:] = hidden.detach().take(places).nan_to_num(0.0, 0.0, 0.0)
    headers = gathered(header, group).cpu()
    if (headers[:, 1:3] != headers[0, 1:3]).any():
        raise ValueError(_DIFFERENT_ROWS.format("labels"))
    # Kernels that are not deterministic may round the ranks' copies differently.
    if ((headers[:, 3:] - headers[0, 3:]).norm(dim=1) > 0.1 * headers[0, 3:].norm()).any():
        raise ValueError(_DIFFERENT_ROWS.format("hidden states"))
    return headers[:, 0].long().tolist()
