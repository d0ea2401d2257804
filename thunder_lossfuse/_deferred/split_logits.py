"""The DTensor that a head returns if its classes are split.

It wraps an ordinary stand-in for the whole logits, and hands each call on to that. So gathering it moves nothing.
"""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from thunder_lossfuse._core.trees import leaves, map_arguments
from thunder_lossfuse._deferred.nodes import with_history_of
from thunder_lossfuse._deferred.stand_in import DeferredLogits, is_in_table
from thunder_lossfuse._ops import sharded
from thunder_lossfuse._platform import torch_internals

# These need no values, and no knowledge of the ranks.
_OF_ANY_TENSOR = {"__get__", "__len__", "__hash__", "size", "dim", "ndimension", "numel", "nelement", "stride"}
_OF_ANY_TENSOR |= {"storage_offset", "element_size", "is_contiguous", "is_floating_point", "is_complex"}
_OF_ANY_TENSOR |= {"get_device", "is_inference", "register_hook", "retain_grad"}


class Spread(NamedTuple):
    mesh: Any
    mesh_dim: int | None  # over which the classes are split, unless they have been gathered
    classes: int

    def wrapped(self, whole: Any) -> Any:
        """Each rank has all of a result that is no stand-in."""
        if not isinstance(whole, DeferredLogits):
            return DTensor.from_local(whole, self.mesh, run_check=False) if isinstance(whole, Tensor) else whole
        with torch_internals.without_subclass_functions():
            tensor = torch_internals.without_data(SplitLogits, whole.meta, whole.memory.device)
        tensor.whole, tensor.spread = whole, self
        return tensor.linked()


class _Link(torch.autograd.Function):
    """Gives a wrapper the history of the stand-in in it. Only a custom autograd function uses that."""

    @staticmethod
    def forward(ctx: Any, wrapper: Tensor, whole: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(wrapper)
        ctx.whole, ctx.version = weakref.ref(whole), torch_internals.versions([whole])
        return wrapper

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, Tensor | None]:
        if (
            grads[0] is not None
            and (whole := ctx.whole()) is not None
            and torch_internals.versions([whole]) != ctx.version
        ):
            raise RuntimeError("Split logits that a custom autograd function reads were modified through a view")
        return None, sharded.whole(grads[0])


class SplitLogits(DTensor):
    whole: DeferredLogits
    spread: Spread
    node: Any = None  # leads to its `grad_fn`, unless a custom autograd function has returned it since

    def linked(self) -> "SplitLogits":
        with torch_internals.without_subclass_functions():
            if torch.is_grad_enabled() and self.whole.requires_grad:
                self.node = weakref.ref(_Link.apply(self, self.whole).grad_fn)
        return self

    @property
    def device_mesh(self) -> Any:
        return self.spread.mesh

    @property
    def placements(self) -> tuple[Any, ...]:
        """Any would give the right values. The classes' dimension is that of their number, and of the least stride."""
        (mesh, mesh_dim, classes), meta = self.spread, self.whole.meta
        dims = sorted((dim for dim, size in enumerate(meta.shape) if size == classes), key=meta.stride)
        return tuple(Shard(dims[0]) if at == mesh_dim and dims else Replicate() for at in range(mesh.ndim))

    def redistribute(self, device_mesh: Any = None, placements: Any = None, **options: Any) -> Any:
        is_plain = device_mesh in (None, self.device_mesh) and not any(map(options.get, options.keys() - {"async_op"}))
        wanted = tuple(Shard(own.dim % self.ndim) if type(own) is Shard else own for own in placements or ())
        if is_plain and wanted == self.placements:
            return self
        if not (is_plain and wanted and _are_replicated(wanted)):
            return self.as_dtensor("redistribute").redistribute(device_mesh, placements, **options)
        copy = (whole := self.unwrapped()).clone()
        known = getattr(whole, "known", None)
        if known and isinstance(copy, DeferredLogits) and copy.known and copy.known.is_detached == known.is_detached:
            copy.known = known  # the table adds a bias or an adapter only to a layer's own result
        return self.spread._replace(mesh_dim=None).wrapped(copy)

    def to_local(self, *, grad_placements: Any = None) -> Any:
        if _are_replicated((*self.placements, *(grad_placements or ()))):
            return self.unwrapped()
        return self.as_dtensor("to_local").to_local(grad_placements=grad_placements)

    def full_tensor(self, *, grad_placements: Any = None) -> Any:
        gathered = self.redistribute(placements=[Replicate()] * self.device_mesh.ndim)
        return gathered.to_local(grad_placements=grad_placements)

    def unwrapped(self) -> Any:
        with torch_internals.without_subclass_functions():
            if self.grad_fn is (self.node and self.node()):
                return self.whole
            values = self.whole.as_ordinary("a custom autograd function has made a DTensor of them").detach()
            return sharded.whole(with_history_of(self, partial(DTensor.from_local, values, self.device_mesh)))

    def as_dtensor(self, name: str) -> Any:
        """Returns an ordinary DTensor, whose gradient comes back gathered."""
        whole = self.unwrapped()
        whole = whole.as_ordinary(f"{name.strip('_')} reads them") if isinstance(whole, DeferredLogits) else whole
        return DTensor.from_local(whole, self.device_mesh, run_check=False).redistribute(placements=self.placements)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_dtensor("repr"))

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        is_write = name.startswith(("__set", "__i")) or (name.endswith("_") and not name.endswith("__"))
        if not (name in _OF_ANY_TENSOR or is_in_table(function, name) or (is_write and isinstance(args[0], cls))):
            args, kwargs = map_arguments(cls, lambda tensor: tensor.as_dtensor(name), args, kwargs)
            return function(*args, **kwargs)
        first = leaves(cls, (*args, *kwargs.values()))[0]
        args, kwargs = map_arguments(DTensor, _unwrapped, args, kwargs)
        result = function(*args, **kwargs)
        if isinstance(result, (tuple, list)) and name not in ("__get__", "size", "stride"):
            return type(result)(map(first.spread.wrapped, result))
        if is_write and args[0] is first.whole:
            first.linked()
        return first if result is first.whole else first.spread.wrapped(result)


# For what passes `__torch_function__` by.
torch_internals.take_dtensor_fields_from(SplitLogits, lambda tensor: tensor.as_dtensor("a compiler"))


def _unwrapped(tensor: DTensor) -> Tensor:
    return tensor.unwrapped() if isinstance(tensor, SplitLogits) else tensor.full_tensor()


def _are_replicated(placements: Sequence[Any]) -> bool:
    return all(placement.is_replicate() for placement in placements)
