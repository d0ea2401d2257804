"""A tensor that is computed when its values are first needed.

It works below autograd, so its history, views and writes are torch's own. It knows nothing of losses.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from thunder_lossfuse._core.trees import leaves, map_arguments
from thunder_lossfuse._deferred.recipes import Layout, Memory, Operand, meta_result, run, run_in_place
from thunder_lossfuse._platform import torch_internals

_Lazy = TypeVar("_Lazy", bound="Lazy")
_META = torch.device("meta")
_LONGEST_RECIPE, _DEEPEST_RECIPE = 256, 64  # operations, which bound the time and the recursion of computing one
# These read the memory without an operation, or refuse a subclass.
_RAW_METHODS = (
    *("data_ptr", "const_data_ptr", "untyped_storage", "storage", "share_memory_", "is_shared", "as_subclass"),
    *("numpy", "tolist", "apply_", "map_", "map2_", "__dlpack__"),
    *("__repr__", "__format__", "__reduce_ex__", "__deepcopy__"),
    *("__float__", "__int__", "__complex__", "__bool__"),  # `torch.tensor` calls these with subclasses switched off
)
# What torch raises for a bad call. A checkpoint ends its second run with an exception of another kind.
_BAD_CALL = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class Needed(Exception):
    """An operation cannot do without the values. Its argument, if any, is the reason."""


class _State(threading.local):
    is_recording = False
    reason: str | None = None  # set while nothing stays lazy


_state = _State()


class Lazy(Tensor):
    """Its views are lazy too, as are the results and writes of operations during `recorded`. All else computes it."""

    meta: Tensor  # has its shape, strides and dtype
    memory: Memory
    has_data = False
    origin = ""  # the operation that made it
    __torch_function__ = torch_internals.no_subclass_function

    @classmethod
    def of(cls: type[_Lazy], memory: Memory, meta: Tensor) -> _Lazy:
        _follow_data_assignments()
        tensor = torch_internals.without_data(cls, meta, memory.device)
        tensor.meta, tensor.memory = meta, memory
        return tensor

    def fill(self, reason: str) -> None:
        """Gives it its values. From then on it is an ordinary tensor in all but its class."""
        if self.has_data:
            return
        value, meta = self.memory.compute(reason), self.meta
        with _as_inferred_as(self), torch_internals.without_subclass_dispatch():
            data = torch.empty(0, dtype=value.dtype, device=value.device)
            self.data = data.set_(value.untyped_storage(), meta.storage_offset(), meta.shape, meta.stride())
        self.has_data = True

    def copied(self) -> "Lazy":
        """Returns a contiguous copy without a history. It must not have its values yet."""
        operand, meta = _as_operand(self), torch.empty(self.meta.shape, dtype=self.meta.dtype, device=_META)
        compute = partial(run, torch.ops.aten.clone.default, ([operand], {}), meta)
        return Lazy.of(Memory(compute, meta, self.memory.device), meta)

    def as_ordinary(self, reason: str) -> Tensor:
        """Returns a view of it that is of no subclass."""
        with computing(reason):
            self.fill(reason)
            return torch.ops.aten.alias.default(self)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, traits = kwargs or {}, _traits(operation)
        with torch_internals.without_subclass_functions():
            if _state.reason is None and (traits.is_view or _state.is_recording):
                if traits.is_composite:
                    return operation.decompose(*args, **kwargs)
                if traits.is_view and (view := _view(operation, args, kwargs)) is not None:
                    return view
                if _state.is_recording:
                    return _recorded(operation, args, kwargs)
            for stand_in in leaves(Lazy, (*args, *kwargs.values())) if traits.reads else ():
                stand_in.fill(_state.reason or f"{traits.name} reads them")
                stand_in.memory.may_change |= traits.exposes
            with torch_internals.without_subclass_dispatch():
                if len(types) == 1:
                    return operation(*args, **kwargs)
                args, kwargs = map_arguments(Lazy, torch.ops.aten.alias.default, args, kwargs)
            return operation(*args, **kwargs)


def _on_an_ordinary_view(name: str) -> Callable[..., Any]:
    def method(self: Lazy, *args: object, **kwargs: object) -> Any:
        return getattr(self.as_ordinary(f"{name.strip('_')} reads them"), name)(*args, **kwargs)

    return torch.compiler.disable(method)


for _name in filter(partial(hasattr, Tensor), _RAW_METHODS):
    setattr(Lazy, _name, _on_an_ordinary_view(_name))


@cache
def _follow_data_assignments() -> None:
    """`other.data = lazy` takes its memory, and `lazy.data = other` replaces it. Neither is an operation."""

    def expose(*tensors: Tensor) -> None:
        with torch_internals.without_subclass_functions():
            for stand_in in leaves(Lazy, tensors):
                stand_in.fill("an assignment to data reads them")
                stand_in.memory.may_change = True

    torch_internals.before_data_assignments(torch.compiler.disable(expose))


@contextmanager
def computing(reason: str) -> Iterator[None]:
    """Inside, each operation is torch's own and gives ordinary tensors."""
    earlier, _state.reason = _state.reason, reason
    try:
        with torch_internals.without_subclass_functions():
            yield
    finally:
        _state.reason = earlier


def recorded(function: Callable[..., Any], args: Sequence[object], kwargs: dict[str, Any]) -> Any:
    """Calls it so that it computes nothing from lazy tensors."""
    _state.is_recording = True
    try:
        return function(*args, **kwargs)
    except _BAD_CALL as error:  # if the call is at fault, it raises eager's own error when it runs
        raise Needed from error
    finally:
        _state.is_recording = False


class _Traits(NamedTuple):
    name: str
    is_view: bool
    is_composite: bool
    reads: bool
    writes: bool
    exposes: bool  # it may write, or return a view


@cache
def _traits(operation: Any) -> _Traits:
    name = operation.overloadpacket.__name__.strip("_")
    is_factory = name.startswith("new_") or name.endswith("_like")
    is_composite, writes = torch_internals.is_composite(operation), torch_internals.writes(operation)
    is_atens = operation.namespace == "aten"  # the others, such as the collectives, need not declare their writes
    exposes = operation.is_view or writes or is_composite or not is_atens
    return _Traits(name, operation.is_view, is_composite, not (is_factory and is_atens), writes, exposes)


def _view(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Returns None if it must be an ordinary one."""
    source = args[0]
    if not isinstance(source, Lazy) or source.memory.recipe is None:
        return None
    made = operation(source.meta, *args[1:], **kwargs)
    metas = made if isinstance(made, (list, tuple)) else [made]
    if any(meta.dtype is not source.meta.dtype or meta.is_neg() for meta in metas):
        return None
    with _as_inferred_as(source):
        views = [source.of(source.memory, meta) for meta in metas]
    for view in views:
        view.origin = _traits(operation).name
    return views if metas is made else views[0]


def _recorded(operation: object, args: Sequence[object], kwargs: dict[str, Any]) -> Lazy:
    tensors = leaves(Tensor, (*args, *kwargs.values()))
    lazy, traits = leaves(Lazy, tensors), _traits(operation)
    device = lazy[0].device
    recipes = [tensor.memory.recipe for tensor in lazy if tensor.memory.recipe]
    if traits.is_view or len(recipes) < len(lazy) or {device, *[own.device for own in tensors if own.ndim]} != {device}:
        raise Needed
    if kwargs.get("device") not in (None, device):
        # The program may wait for a copy before it reads it, which is before the copy starts.
        device, kwargs = torch.empty(0, device=kwargs["device"]).device, kwargs | {"non_blocking": False}
    length, depth = 1 + sum([recipe.length for recipe in recipes]), 1 + max([recipe.depth for recipe in recipes])
    if length > _LONGEST_RECIPE or depth > _DEEPEST_RECIPE:
        raise Needed
    on_meta = kwargs | {"device": _META} if "device" in kwargs else kwargs
    meta = meta_result(operation, *map_arguments(Tensor, Layout.of, args, on_meta))
    if meta is None:
        raise Needed
    operands = map_arguments(Tensor, _as_operand, args, kwargs)
    if not traits.writes:
        return lazy[0].of(Memory(partial(run, operation, operands, meta), meta, device, length, depth), meta)
    if (target := lazy[0]) is not args[0] or (earlier := target.memory.recipe) is None:
        raise Needed
    target.memory.recipe = earlier._replace(
        compute=partial(run_in_place, operation, operands), length=length, depth=depth
    )
    target.memory.may_change = True
    return target


def _as_operand(tensor: Tensor) -> Operand | Tensor:
    """An ordinary tensor is read later, so the caller of `recorded` must give a copy."""
    if not isinstance(tensor, Lazy):
        return tensor
    assert tensor.memory.recipe
    return Operand(tensor.memory.recipe, tensor.meta)


def _as_inferred_as(tensor: Tensor) -> AbstractContextManager[Any]:
    """Tensors that share memory must agree on whether inference mode made them."""
    is_inference = tensor.is_inference()
    return nullcontext() if is_inference == torch.is_inference_mode_enabled() else torch.inference_mode(is_inference)
