"""The DTensor that a head returns if its classes are split.

It wraps an ordinary stand-in for the whole logits, and hands each call on to that. So gathering it moves nothing. Once
the logits are whole, a call gets an ordinary DTensor instead.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from thunder_lossfuse._core.trees import leaves, map_arguments
from thunder_lossfuse._deferred.lazy import Lazy
from thunder_lossfuse._deferred.nodes import Deferred
from thunder_lossfuse._deferred.own_shards import OrdinaryDTensor, Spread, are_replicated
from thunder_lossfuse._deferred.stand_in import DeferredLogits, is_in_table
from thunder_lossfuse._ops import sharded
from thunder_lossfuse._platform import torch_internals

# These need no values, and no knowledge of the ranks.
_OF_ANY_TENSOR = {"__get__", "__len__", "__hash__", "size", "dim", "ndimension", "numel", "nelement", "stride"}
_OF_ANY_TENSOR |= {"storage_offset", "element_size", "is_contiguous", "is_floating_point", "is_complex"}
_OF_ANY_TENSOR |= {"get_device", "is_inference", "retain_grad", "__set__", "requires_grad_", "detach_"}
_ASSIGNMENTS = {"__setitem__", *(f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow", "mod"))}


def wrapped(spread: Spread, whole: Any) -> Any:
    """For the logits, a tensor that is made from them, or their gradient. Any other value stays as it is."""
    if not isinstance(whole, Tensor):
        return whole
    with torch_internals.without_subclass_functions():
        tensor = torch_internals.without_data(SplitLogits, whole, whole.device)
    tensor.whole, tensor.spread = whole, spread
    spread.wrappers.append(weakref.ref(tensor))
    tensor.link()
    return tensor


class _Link(torch.autograd.Function):
    """Gives a wrapper the history of the stand-in in it. Only a custom autograd function uses that."""

    @staticmethod
    def forward(ctx: Any, wrapper: Tensor, whole: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(wrapper)
        return wrapper

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, Tensor | None]:
        return None, sharded.whole(grads[0])


class SplitLogits(DTensor):
    whole: Any
    spread: Spread
    node: Any = None  # leads to its `grad_fn`, unless a custom autograd function has returned it since
    linked_at: object = None  # the version of `whole` whose history that node has
    _gradient: Any = None

    def link(self) -> None:
        with torch_internals.without_subclass_functions():
            version, is_ours = torch_internals.versions([self.whole]), self.grad_fn is (self.node and self.node())
            if is_ours and version != self.linked_at and torch.is_grad_enabled() and self.whole.requires_grad:
                self.node, self.linked_at = weakref.ref(_Link.apply(self, self.whole).grad_fn), version

    @property
    def is_deferred(self) -> bool:
        whole = self.unwrapped()
        return isinstance(whole, Lazy) and whole.memory.recipe is not None

    @property
    def device_mesh(self) -> Any:
        return self.spread.mesh

    @property
    def placements(self) -> tuple[Any, ...]:
        return self.spread.placements(self.whole.meta if isinstance(self.whole, Lazy) else self.whole)

    @property
    def grad(self) -> Any:
        """Moves what autograd has added to the whole logits' gradient into this rank's shard."""
        if (added := self.unwrapped().grad) is not None:
            added, self.whole.grad = self.split_alike(added), None
            self._gradient = added if self._gradient is None else self._gradient.add_(added)
        return self._gradient

    @grad.setter
    def grad(self, gradient: Any) -> None:
        self._gradient, self.unwrapped().grad = gradient, None

    def split_alike(self, gradient: Tensor) -> DTensor:
        return DTensor.from_local(gradient, self.device_mesh, run_check=False).redistribute(placements=self.placements)

    def redistribute(self, device_mesh: Any = None, placements: Any = None, **options: Any) -> Any:
        is_plain = device_mesh in (None, self.device_mesh) and not any(map(options.get, options.keys() - {"async_op"}))
        wanted = tuple(Shard(own.dim % self.ndim) if type(own) is Shard else own for own in placements or ())
        if is_plain and wanted == self.placements:
            return self
        if not (is_plain and wanted and are_replicated(wanted) and self.is_deferred):
            return self.ordinary("redistribute").tensor.redistribute(device_mesh, placements, **options)
        copy, known = self.whole.clone(), getattr(self.whole, "known", None)
        if known and isinstance(copy, DeferredLogits) and copy.known and copy.known.is_detached == known.is_detached:
            copy.known = known  # the table adds a bias or an adapter only to a layer's own result
        return wrapped(self.spread._replace(mesh_dim=None), copy)

    def to_local(self, *, grad_placements: Any = None) -> Any:
        if are_replicated((*self.placements, *(grad_placements or ()))):
            return self.unwrapped()
        return self.ordinary("to_local").tensor.to_local(grad_placements=grad_placements)

    def full_tensor(self, *, grad_placements: Any = None) -> Any:
        gathered = self.redistribute(placements=[Replicate()] * self.device_mesh.ndim)
        return gathered.to_local(grad_placements=grad_placements)

    def unwrapped(self) -> Any:
        """First takes over the history that a custom autograd function may have given the wrapper."""
        with torch_internals.without_subclass_functions():
            if self.grad_fn is not (self.node and self.node()):
                values = self._filled("a custom autograd function has made a DTensor of them").detach()
                with torch.enable_grad():
                    self.whole = Deferred.apply(values.detach, partial(_replicated_gradient, self.device_mesh), self)
                self.node, self.linked_at = weakref.ref(self.grad_fn), torch_internals.versions([self.whole])
        return self.whole

    def _filled(self, reason: str) -> Tensor:
        return self.whole.as_ordinary(reason) if isinstance(self.whole, Lazy) else self.whole

    def ordinary(self, name: str) -> OrdinaryDTensor:
        self.unwrapped()
        return OrdinaryDTensor(self._filled(f"{name.strip('_')} reads them"), self.spread)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.ordinary("repr").tensor)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        wrappers = leaves(cls, (*args, *kwargs.values()))
        if function is Tensor.register_hook:
            return _register_hook(*args, **kwargs)
        if function in (torch.autograd.grad, torch.autograd.backward):
            return _backward_pass(function, args, kwargs)
        if name in _OF_ANY_TENSOR:
            return _on_whole(function, name, args, kwargs)
        if is_in_table(function, name) and kwargs.get("out") is None and all(each.is_deferred for each in wrappers):
            result = _on_whole(function, name, args, kwargs)
            are_deferred = all(each.is_deferred for each in wrappers)
            if result is wrappers[0] or (are_deferred and not _regroups_classes(wrappers[0], result)):
                return result
            del result  # eager's may have other placements
        return _on_shards(function, name, args, kwargs)


# For what passes `__torch_function__` by.
torch_internals.take_dtensor_fields_from(SplitLogits, lambda tensor: tensor.ordinary("a compiler").tensor)


def _on_whole(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def wrap(result: Any) -> Any:
        """Each rank has all of a loss or a statistic."""
        if result is first.whole:
            return first
        is_like_logits = isinstance(result, Lazy) or not first.is_deferred
        if is_like_logits or not isinstance(result, Tensor):
            return wrapped(spread, result)
        return DTensor.from_local(result, first.device_mesh, run_check=False)

    first = leaves(SplitLogits, (*args, *kwargs.values()))[0]
    args, kwargs = map_arguments(DTensor, _unwrapped, args, kwargs)
    # Autograd counts a write through `data` apart.
    spread = first.spread._replace(wrappers=[]) if function == Tensor.data.__get__ else first.spread  # type: ignore[attr-defined]
    history = _history_of(first.whole)
    result = function(*args, **kwargs)
    if _history_of(first.whole) != history:
        _link_again(spread)
    if isinstance(result, (tuple, list)) and name not in ("__get__", "size", "stride"):
        return type(result)(map(wrap, result))
    return wrap(result)


def _history_of(whole: Tensor) -> tuple[object, bool]:
    with torch_internals.without_subclass_functions():
        return torch_internals.versions([whole]), whole.requires_grad


def _link_again(spread: Spread) -> None:
    """After a write. If torch now forbids the use of a view, it says so when that is used."""
    spread.wrappers[:] = [ref for ref in spread.wrappers if ref() is not None]
    for wrapper in [ref() for ref in spread.wrappers]:
        with suppress(RuntimeError):
            wrapper.link()


def _on_shards(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A view or a change of shape is repeated on the whole logits, so that their history has the later writes."""
    wrappers = {id(each): each for each in leaves(SplitLogits, (*args, *kwargs.values()))}
    is_write = kwargs.get("inplace") or name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
    for target in leaves(SplitLogits, args[:1]) if is_write else ():
        torch.autograd.graph.increment_version(target.unwrapped())  # a view's hooks see no gradient of a later write
    given = {key: each.ordinary(name) for key, each in wrappers.items()}
    own_args, own_kwargs = map_arguments(SplitLogits, lambda each: given[id(each)].tensor, args, kwargs)
    result, first = function(*own_args, **own_kwargs), next(iter(given.values()))
    if first.is_reshaped:
        return _on_whole(function, name, args, kwargs)
    for key, ordinary in given.items():
        if ordinary.record_writes():
            _link_again(wrappers[key].spread)
    of_given = {id(ordinary.tensor): wrappers[key] for key, ordinary in given.items()}
    ((result,), _) = map_arguments(DTensor, lambda each: of_given.get(id(each), each), [result], {})
    if (views := leaves(DTensor, [result])) and all(map(first.shares_memory_with, views)):
        again = _on_whole(function, name, args, kwargs)
        pairs = list(zip(leaves(SplitLogits, [again]), views, strict=True))
        for wrapper, view in pairs:
            wrapper.spread = wrapper.spread.as_in(view)
        if all(wrapper.placements == view.placements for wrapper, view in pairs):
            return again
    return result


def _regroups_classes(source: SplitLogits, result: object) -> bool:
    """Whether it has all of the logits, with the classes in no dimension of their own."""
    if not isinstance(result, SplitLogits) or are_replicated(source.placements):
        return False
    return are_replicated(result.placements) and result.numel() == source.numel()


def _register_hook(logits: SplitLogits, hook: Callable[[Any], Any]) -> Any:
    def on_whole(gradient: Tensor | None) -> Tensor | None:
        given = wrapped(spread, gradient)
        result = given if (returned := hook(given)) is None else returned
        return result.whole if isinstance(result, SplitLogits) and result.is_deferred else sharded.whole(result)

    spread = logits.spread  # the hook must not keep the logits alive
    return logits.unwrapped().register_hook(on_whole)


def _backward_pass(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Every reader's gradient passes through the whole logits, so those are the inputs that it asks for."""
    outputs = [each.ordinary("backward").tensor if isinstance(each, SplitLogits) else each for each in args[0]]
    inputs = args[1] if args[1:] else kwargs.get("inputs") or ()
    wholes = tuple(each.unwrapped() if isinstance(each, SplitLogits) else each for each in inputs)
    if function is torch.autograd.backward:
        kwargs = kwargs | {"inputs": wholes or None}
        return function(outputs, **kwargs)
    pairs = zip(inputs, function(outputs, wholes, **kwargs), strict=True)
    return tuple(
        each.split_alike(found) if isinstance(each, SplitLogits) and found is not None else found
        for each, found in pairs
    )


def _replicated_gradient(mesh: Any, gradient: Tensor | None) -> list[Tensor | None]:
    return [None if gradient is None else DTensor.from_local(gradient, mesh, run_check=False)]


def _unwrapped(tensor: DTensor) -> Tensor:
    return tensor.unwrapped() if isinstance(tensor, SplitLogits) else tensor.full_tensor()
