"""Split logits that have become whole, as the ordinary DTensors that eager has.

A rank may write to its shard alone. So from then on each rank's own classes have the values, in memory of their own,
and the whole logits have only the history.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from thunder_lossfuse._deferred.nodes import Deferred
from thunder_lossfuse._ops import sharded
from thunder_lossfuse._platform import torch_internals


class Spread(NamedTuple):
    mesh: Any
    mesh_dim: int | None  # over which the classes are split, unless they have been gathered
    classes: int
    wrappers: list[Any]  # weak references to all that are made from one call of the head

    def as_in(self, view: DTensor) -> "Spread":
        """A view may have the classes in groups, which are then what the ranks share."""
        sizes = [view.shape[placement.dim] for placement in view.placements if type(placement) is Shard]
        return self._replace(classes=sizes[0]) if sizes else self

    def class_dim(self, tensor: Tensor) -> int | None:
        """Of the dimensions that could be the classes', it takes that of the least stride."""
        dims = [dim for dim, size in enumerate(tensor.shape) if size == self.classes and _is_an_axis(tensor, dim)]
        return min(dims, key=tensor.stride) if dims and self.mesh_dim is not None else None

    def placements(self, tensor: Tensor) -> tuple[Any, ...]:
        dim = self.class_dim(tensor)
        return tuple(
            Shard(dim) if at == self.mesh_dim and dim is not None else Replicate() for at in range(self.mesh.ndim)
        )


def _is_an_axis(tensor: Tensor, dim: int) -> bool:
    """Whether its memory has the shape [outer, dim, inner], and no other dimension moves along the middle one."""
    inner, size = tensor.stride(dim), tensor.untyped_storage().nbytes() // tensor.element_size()
    steps = [tensor.stride(other) for other in range(tensor.ndim) if other != dim and tensor.shape[other] > 1]
    block = inner * tensor.shape[dim]
    return block > 0 and size % block == 0 and all(step % block < inner for step in (*steps, tensor.storage_offset()))


@dataclass
class _OwnShard:
    values: Tensor  # [outer, this rank's classes times inner]
    # Of its DTensors, whose writes autograd counts apart. Each comes with its spread's wrappers.
    aliases: list[tuple[Tensor, object]] = field(default_factory=list)


# By the memory of the whole logits, and the number of elements that all classes of a row span.
_shards: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[int, _OwnShard]] = weakref.WeakKeyDictionary()


def _shard_of(whole: Tensor, spread: Spread, inner: int) -> _OwnShard:
    known, block = _shards.setdefault(whole.untyped_storage(), {}), spread.classes * inner
    if block not in known:
        size = -(-spread.classes // spread.mesh.size(spread.mesh_dim)) * inner  # as `torch.chunk` cuts
        start = spread.mesh.get_local_rank(spread.mesh_dim) * size
        with torch.inference_mode(False):
            rows = torch.empty(0, dtype=whole.dtype, device=whole.device).set_(whole.untyped_storage()).view(-1, block)
            known[block] = _OwnShard(rows[:, start : start + size].clone(memory_format=torch.contiguous_format))
    return known[block]


class OrdinaryDTensor:
    """The DTensor that one call gets for whole logits, or for a view of them."""

    def __init__(self, whole: Tensor, spread: Spread) -> None:
        local, self._aliases = whole.detach(), list[tuple[Tensor, object]]()
        if (dim := spread.class_dim(whole)) is not None:
            shard = _shard_of(whole, spread, whole.stride(dim))
            local, self._aliases = _viewed_like(whole, dim, shard.values), shard.aliases
        layout: dict[str, Any] = {"run_check": False, "shape": whole.shape, "stride": whole.stride()}
        self.tensor = Deferred.apply(
            lambda: DTensor.from_local(local, spread.mesh, spread.placements(whole), **layout),
            lambda gradient: [sharded.whole(gradient)],
            whole,
        )
        self._whole, self._wrappers, self._node = whole, spread.wrappers, self.tensor.grad_fn
        self._alias = self.tensor.detach()
        self._aliases.append((self._alias, spread.wrappers))
        self._version = torch_internals.versions([self.tensor])

    def shares_memory_with(self, other: object) -> bool:
        return type(other) is DTensor and torch_internals.shard_memory(other) is torch_internals.shard_memory(
            self.tensor
        )

    @property
    def is_reshaped(self) -> bool:
        return (self.tensor.shape, self.tensor.stride()) != (self._whole.shape, self._whole.stride())

    def record_writes(self) -> bool:
        """Tells autograd of what the call has written. Returns whether the whole logits have a new history."""
        if torch_internals.versions([self.tensor]) != self._version:
            others = [alias for alias, own in self._aliases if own is self._wrappers and alias is not self._alias]
            torch.autograd.graph.increment_version(others)
        if has_new_history := self.tensor.grad_fn is not self._node:
            self._whole.copy_(self.tensor.full_tensor())
        return has_new_history


def _viewed_like(whole: Tensor, dim: int, values: Tensor) -> Tensor:
    block, own_block = whole.stride(dim) * whole.shape[dim], values.shape[1]
    *strides, offset = (
        step // block * own_block + step % block for step in (*whole.stride(), int(whole.storage_offset()))
    )
    shape = [own_block // whole.stride(dim) if at == dim else size for at, size in enumerate(whole.shape)]
    return values.as_strided(shape, strides, offset)


def are_replicated(placements: Sequence[Any]) -> bool:
    return all(placement.is_replicate() for placement in placements)
