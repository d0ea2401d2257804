"""From DTensors or a process group to this rank's shard of the classes, and the split that it is part of."""

import weakref
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from thunder_lossfuse._core.split import Split
from thunder_lossfuse._head import ranks
from thunder_lossfuse._ops.definitions import Inputs

if dist.is_available():
    from torch.distributed import tensor as dtensor
DTENSOR: Any = dtensor.DTensor if dist.is_available() else ()

# By the memory of a plain shard, so that only a weight's first call waits for the sizes of the others.
_splits: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[object, Split]] = weakref.WeakKeyDictionary()


def has_dtensor(values: Iterable[object]) -> bool:
    return any(map(isinstance, values, repeat(DTENSOR)))


def split_of(tensor: Any, dim: int) -> Split | None:
    """Returns None unless it is a DTensor that is split along `dim` alone, over one dimension of its mesh."""
    if type(tensor) is not DTENSOR:
        return None
    spread = [at for at, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    if len(spread) != 1 or tensor.placements[spread[0]] != dtensor.Shard(dim):
        return None
    group, classes = tensor.device_mesh.get_group(spread[0]), int(tensor.shape[dim])
    size = -(-classes // group.size())  # as `torch.chunk` cuts
    sizes = [min(size, max(classes - rank * size, 0)) for rank in range(group.size())]
    return Split(group.group_name, group.rank(), tuple(sizes))


def split_over(group: Any, shard: Tensor, dim: int) -> Split:
    known, key = _splits.setdefault(shard.untyped_storage(), {}), (group.group_name, shard.shape)
    if key not in known:
        sizes = ranks.from_all_ranks(group.group_name, shard.new_full((), shard.shape[dim], dtype=torch.int64))
        known[key] = Split(group.group_name, group.rank(), tuple(sizes.tolist()))
    return known[key]


def local(tensor: Any, dim: int, group: Any) -> tuple[Tensor, Split | None]:
    """Returns this rank's shard. Without a split, the tensor stays as it is."""
    if group is not None and isinstance(tensor, DTENSOR):
        raise ValueError("A DTensor brings its own process group. Give process_group only with plain tensors")
    if group is not None:
        if not isinstance(tensor, Tensor) or tensor.ndim <= dim:
            raise TypeError("With a process_group, the logits or the weight must be a tensor with a class dimension")
        return tensor, split_over(group, tensor, dim)
    split = split_of(tensor, dim)
    return tensor.to_local() if split else tensor, split


def whole(tensor: object) -> Any:
    return tensor.full_tensor() if isinstance(tensor, DTENSOR) else tensor


def like(input: Any, result: Tensor) -> Tensor:
    """Makes the result a replicated DTensor if the input is a DTensor, as torch does."""
    is_wanted = isinstance(input, DTENSOR) and not isinstance(result, DTENSOR)
    return dtensor.DTensor.from_local(result, input.device_mesh, run_check=False) if is_wanted else result


def localized(inputs: Inputs, group: Any) -> tuple[Inputs, Split | None]:
    """Returns plain tensors if the head is split: its shards, and all rows."""
    weight, (shard, split) = inputs.weight, local(inputs.weight, 0, group)
    if split is None:
        return inputs, None
    found = {"weight": shard}
    for name, operand in inputs._asdict().items():
        if name in ("bias", "adapter_weight") and operand is not None and has_dtensor([operand]) != (group is None):
            raise TypeError("linear_weight and its bias or its adapter's weight must all be DTensors, or neither")
        if name in ("bias", "adapter_weight", "teacher_weight", "teacher_bias"):
            found[name] = _shard_beside(weight, operand, split, name.startswith("teacher"))
        elif name != "weight":
            found[name] = whole(operand)
    return Inputs(**found), split


def _shard_beside(weight: Any, operand: Any, split: Split, is_teachers: bool) -> Any:
    if split.is_like(split_of(operand, 0)):
        return operand.to_local()
    if isinstance(operand, DTENSOR) and not is_teachers:
        return operand.redistribute(placements=weight.placements).to_local()
    operand = whole(operand)
    is_whole = is_teachers and isinstance(operand, Tensor) and operand.shape[:1] == (split.classes,)
    return operand[split.own] if is_whole else operand


def check_class_weights(weights: Tensor | None, split: Split) -> None:
    if weights is None or (
        weights.shape == (split.classes,) and weights.is_floating_point() and not weights.requires_grad
    ):
        return
    raise ValueError(f"weight must have a float for each of all {split.classes} classes, and need no gradient")


def check_labels_of(rows: Sequence[int], target: Tensor) -> None:
    if target.dtype is not torch.int64 or target.shape != (*rows,):
        raise ValueError(f"target must be int64 labels of shape {(*rows,)}, not {target.dtype} of {(*target.shape,)}")
