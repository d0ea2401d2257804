"""The tensor that a deferred head returns."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from types import BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from thunder_lossfuse._core.trees import leaves, map_arguments
from thunder_lossfuse._deferred import lazy
from thunder_lossfuse._deferred.gradients import Hook
from thunder_lossfuse._deferred.lazy import Needed
from thunder_lossfuse._deferred.operations import Operation
from thunder_lossfuse._deferred.passing import PASSING, UNSEEN_BY_OFFLOADING, passed_along
from thunder_lossfuse._deferred.setbacks import WatchedLogits
from thunder_lossfuse._deferred.step_log import Asked, Refused
from thunder_lossfuse._deferred.tracked import Tracked
from thunder_lossfuse._platform import torch_internals
from thunder_lossfuse._recognition.joins import JOINS
from thunder_lossfuse._recognition.records import RULES
from thunder_lossfuse._recognition.signatures import FUNCTIONS
from thunder_lossfuse._recognition.steps import CASTS

_BUILT_IN = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)
_BACKWARD_PASSES = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
# Each with the name of the operation that would make a new tensor.
_IN_PLACE = {
    **{f"{name}_": name for name in ("add", "sub", "mul", "div", "true_divide", "tanh", "sigmoid")},
    **{f"{name}_": name for name in ("masked_fill", "index_fill", "fill_diagonal", "scatter", "scatter_add")},
    **{f"__i{name}__": name for name in ("add", "sub", "mul", "div")},
    "__setitem__": "setitem",
}
_OTHERS = PASSING.union(_IN_PLACE)
_AS_IT_IS = nullcontext()


class DeferredLogits(Tracked):
    """Stands for logits, or for a tensor made from them. A loss reads their head; anything else computes them."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if WatchedLogits in types:
            return WatchedLogits.__torch_function__(function, types, args, kwargs)
        if len(types) > 1 and not all(map(partial(issubclass, cls), types)):
            args, kwargs = map_arguments(
                cls, lambda tensor: tensor.as_ordinary("another subclass reads them"), args, kwargs
            )
            return function(*args, **kwargs)
        if name == "max" and (pair := _max_by_argmax(*args, **kwargs)):
            return pair
        if name == "__get__" and function.__self__ in (Tensor.T, Tensor.mT) and args[0].ndim > 1:
            is_last_two = function.__self__ is Tensor.mT or args[0].ndim == 2
            return args[0].transpose(-2, -1) if is_last_two else args[0].permute(*range(args[0].ndim)[::-1])
        if function in _BACKWARD_PASSES:
            return _backward_pass(function, args, kwargs)
        with torch_internals.without_subclass_functions(), torch_internals.unseen_by_checkpoints():
            if kwargs.get("out") is not None or not is_in_table(function, name):
                return _with_watchers(function, name, args, kwargs)
            try:
                is_offloading = torch_internals.saved_tensor_hooks() and not torch_internals.is_in_checkpoint()
                with UNSEEN_BY_OFFLOADING if is_offloading else _AS_IT_IS:
                    run = _joined if name in JOINS else _copied if name in PASSING else _by_table
                    return run(function, name, args, kwargs)
            except Needed as needed:
                reason = needed.args[0] if needed.args else f"{name.strip('_')} reads them"
            with lazy.computing(reason if isinstance(reason, Asked) else Refused(reason)):
                return function(*args, **kwargs)


def is_in_table(function: object, name: str) -> bool:
    is_known = name in RULES or name in _OTHERS
    return function in FUNCTIONS or (is_known and (isinstance(function, _BUILT_IN) or is_torchs(function, name)))


def _joined(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    try:
        return _by_table(function, name, args, kwargs).carry(leaves(Tracked, (*args, *kwargs.values())))
    except Needed as needed:
        if (result := passed_along(function, name, args, kwargs)) is None:
            raise
        result.refusal = needed.args[0] if needed.args else None
        return result


def _copied(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    source = args[0] if args and isinstance(args[0], Tracked) else None
    may_pass = name not in CASTS or name == "to" or (source is not None and source.is_only_passed_along)
    result = passed_along(function, name, args, kwargs) if may_pass else None
    result = _by_table(function, name, args, kwargs) if result is None else result
    if source is not None and result.memory is not source.memory:
        for head in source.heads.values():
            if head.split and head.call.must_compute(result, is_cast=result.dtype is not source.dtype):
                raise Needed("a split head's logits are moved away, or a piece of them is copied")
    return result


def _by_table(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    operation = Operation(function, args, kwargs)
    if name in _IN_PLACE:
        return operation.in_place(_IN_PLACE[name])
    if loss := FUNCTIONS.get(function):
        return operation.as_loss(loss)
    return operation.top_k() if name == "topk" else operation.by_name(name)


def is_torchs(function: object, name: str) -> bool:
    """Another library's function or operator may have the same name."""
    own = getattr(Tensor, name, None), getattr(Tensor, f"__{name}__", None), getattr(torch, name, None)
    return isinstance(function, _BUILT_IN) or function in own


def _max_by_argmax(
    input: object = None, dim: object = None, keepdim: bool = False, *others: object, **named: object
) -> Any:
    """Returns None for any other form of `max`, or if it is not fused."""
    if others or named or type(dim) is not int or not isinstance(input, Tracked) or input.has_data or input.ndim < 2:
        return None
    indices = input.argmax(dim, keepdim=True)
    if input.has_data:  # a real `gather` would save them, and so forbid a later write
        return None
    values = input.gather(dim, indices)
    return torch.return_types.max((values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim)))


def _with_watchers(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs a function that the table does not know, and notes if it gives the program a way to see a gradient."""
    if function is Tensor.register_hook:
        return _register_hook(*args, **kwargs)
    result, attribute = function(*args, **kwargs), function.__self__ if name == "__get__" else None
    if function is Tensor.retain_grad or attribute is Tensor.output_nr:  # the last is for a `GradientEdge`
        _watch(args[:1])
    elif attribute is Tensor.grad_fn:
        for watchers in args[0].watchers():
            watchers.add_node(result)
    return result


def _register_hook(stand_in: Tracked, hook: Callable[[Any], Any]) -> RemovableHandle:
    try:
        stand_in.facts()
    except Needed:
        handle = stand_in.register_hook(hook)
        _watch([stand_in])
        return handle
    for watchers in stand_in.watchers():
        watchers.has_hooks = True
    return stand_in.register_hook(Hook(hook, stand_in.lineage, stand_in.meta, stand_in.device))


def _watch(tensors: Sequence[object]) -> None:
    for watchers in (watchers for stand_in in leaves(Tracked, tensors) for watchers in stand_in.watchers()):
        if watchers.reason is None:
            watchers.reason = reason = Asked("the program asks for their gradient")
            reason.line = torch_internals.callers_line()


def _backward_pass(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Leaves subclass functions on, since a checkpoint runs the head again. The arguments alone lose theirs."""
    _watch(args[-1:] if function is torch.autograd.grad else ())
    stand_ins = leaves(DeferredLogits, (*args, *kwargs.values()))
    for stand_in in stand_ins:
        stand_in.__class__ = Tracked  # type: ignore[assignment]
    try:
        return function(*args, **kwargs)
    finally:
        for tensor in stand_ins:
            tensor.__class__ = DeferredLogits
