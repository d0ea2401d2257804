"""The DTensor that a head returns if its classes are split.

Underneath it stands for the whole logits, like any stand-in. So gathering it changes its class and moves nothing.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from thunder_lossfuse._core.trees import leaves, map_arguments
from thunder_lossfuse._deferred.lazy import Lazy
from thunder_lossfuse._deferred.recipes import Memory
from thunder_lossfuse._deferred.stand_in import DeferredLogits, is_in_table
from thunder_lossfuse._ops import sharded
from thunder_lossfuse._platform import torch_internals

# These need no values, and no knowledge of the ranks.
_OF_ANY_TENSOR = {"__get__", "__set__", "__len__", "__hash__", "size", "dim", "ndimension", "numel", "nelement"}
_OF_ANY_TENSOR |= {"stride", "storage_offset", "element_size", "is_contiguous", "is_floating_point", "is_complex"}
_OF_ANY_TENSOR |= {"get_device", "is_inference", "register_hook", "retain_grad"}


class Spread(NamedTuple):
    mesh: Any
    mesh_dim: int | None  # over which the classes are split, unless they have been gathered
    classes: int


class SplitLogits(DeferredLogits, DTensor):  # type: ignore[misc]
    spread: Spread

    @classmethod
    def root(cls, spread: Spread, memory: Memory, meta: Tensor) -> "SplitLogits":
        tensor = super().of(memory, meta)
        tensor.spread = spread
        return tensor

    def of(self, memory: Memory, meta: Tensor) -> "SplitLogits":  # type: ignore[override]
        return self.root(self.spread, memory, meta)

    @property
    def device_mesh(self) -> Any:
        return self.spread.mesh

    @property
    def placements(self) -> tuple[Any, ...]:
        """Any would give the right values. The classes' dimension is that of their number, and of the least stride."""
        mesh, mesh_dim, classes = self.spread
        dims = sorted((dim for dim, size in enumerate(self.meta.shape) if size == classes), key=self.meta.stride)
        return tuple(Shard(dims[0]) if at == mesh_dim and dims else Replicate() for at in range(mesh.ndim))

    def redistribute(self, device_mesh: Any = None, placements: Any = None, **options: Any) -> Any:
        is_plain = device_mesh in (None, self.device_mesh) and not any(map(options.get, options.keys() - {"async_op"}))
        wanted = tuple(Shard(own.dim % self.ndim) if type(own) is Shard else own for own in placements or ())
        if is_plain and wanted == self.placements:
            return self
        if is_plain and wanted and _are_replicated(wanted) and isinstance(copy := self.clone(), SplitLogits):
            copy.spread = self.spread._replace(mesh_dim=None)
            return self._as_itself(copy)
        return self._real("redistribute").redistribute(device_mesh, placements, **options)

    def to_local(self, *, grad_placements: Any = None) -> Any:
        if not _are_replicated((*self.placements, *(grad_placements or ()))):
            return self._real("to_local").to_local(grad_placements=grad_placements)
        self.of = DeferredLogits.of  # type: ignore[method-assign, assignment]
        try:
            return self._as_itself(super().__torch_function__(Tensor.view, (SplitLogits,), (self, self.shape)))
        finally:
            del self.of

    def full_tensor(self, *, grad_placements: Any = None) -> Any:
        gathered = self.redistribute(placements=[Replicate()] * self.device_mesh.ndim)
        return gathered.to_local(grad_placements=grad_placements)

    def _as_itself(self, gathered: Any) -> Any:
        """The table adds a bias or an adapter only to a layer's own result."""
        known = getattr(gathered, "known", None)
        if known and self.known and known.is_detached == self.known.is_detached:
            gathered.known = self.known
        return gathered

    def _real(self, name: str) -> Any:
        """Returns an ordinary DTensor, whose gradient comes back gathered."""
        with torch_internals.without_subclass_functions():
            if self.requires_grad and not torch.is_grad_enabled():  # perhaps inside a custom autograd function
                self.register_hook(sharded.whole)
            whole = self.as_ordinary(f"{name.strip('_')} reads them")
        return DTensor.from_local(whole, self.device_mesh, run_check=False).redistribute(placements=self.placements)

    _local_tensor = property(lambda self: self._real("a compiler")._local_tensor)  # type: ignore[assignment]
    _spec = property(lambda self: self._real("a compiler")._spec)  # type: ignore[assignment]

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name in _OF_ANY_TENSOR:
            return super().__torch_function__(function, (cls,), args, kwargs)
        writes = name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        if not (is_in_table(function, name) or (writes and isinstance(args[0], cls))):
            args, kwargs = map_arguments(cls, lambda tensor: tensor._real(name), args, kwargs)
            return function(*args, **kwargs)
        first = leaves(cls, (*args, *kwargs.values()))[0]
        args, kwargs = map_arguments(
            DTensor, lambda own: own if isinstance(own, cls) else own.full_tensor(), args, kwargs
        )
        result = super().__torch_function__(function, (cls,), args, kwargs)
        return type(result)(map(first._like, result)) if isinstance(result, (tuple, list)) else first._like(result)

    def _like(self, result: Any) -> Any:
        """Each rank has all of a result that is no stand-in."""
        if isinstance(result, SplitLogits) or not isinstance(result, Tensor):
            return result
        result = result.as_ordinary("a DTensor is made of them") if isinstance(result, Lazy) else result
        return sharded.like(self, result)


def _are_replicated(placements: Sequence[Any]) -> bool:
    return all(placement.is_replicate() for placement in placements)
