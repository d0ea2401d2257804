"""Calls on DTensors. A loss over sharded classes runs as in `functional`, and all else as in torch."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch.nn.functional as F
from thunder.core.proxies import TensorProxy
from thunder.core.trace import get_tracectx
from torch import Tensor

from thunder_lossfuse import _kernels, functional
from thunder_lossfuse._core.trees import leaves, map_arguments
from thunder_lossfuse._ops import from_hidden, sharded
from thunder_lossfuse._ops.sharded_logits import splits_classes
from thunder_lossfuse._recognition.logits import Logits
from thunder_lossfuse._recognition.records import Kind
from thunder_lossfuse._thunder import internals
from thunder_lossfuse._thunder.backends import eager_call
from thunder_lossfuse._thunder.capture.functions import CAUGHT, OWN_FUNCTIONS
from thunder_lossfuse._thunder.internals import pinned
from thunder_lossfuse._thunder.traces.knowledge import Knowledge
from thunder_lossfuse._thunder.traces.registry import is_gpu, requested
from thunder_lossfuse._thunder.traces.sites import Site

_FALLBACK = "an operand is a DTensor, and it is no cross-entropy over sharded classes, nor functional's loss of them"
_OPTIONS = ("weight", "ignore_index", "reduction", "label_smoothing")


def sharded_call(callee: Callable[..., Any], args: Sequence[object], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the arguments by name if this is a loss of fake or real tensors that runs over sharded classes."""
    if callee is not F.cross_entropy and callee not in OWN_FUNCTIONS:
        return None
    bound = inspect.signature(callee).bind(*args, **kwargs)
    bound.apply_defaults()
    named = bound.arguments
    if "linear_weight" in named:
        return named if sharded.split_of(named["linear_weight"], 0) else None
    is_plain = callee.__name__ == "cross_entropy" and named["size_average"] is None and named["reduce"] is None
    return named if is_plain and splits_classes(named["input"], named["target"], named["weight"]) else None


def trace(callee: Callable[..., Any], site: Site, args: Sequence[object], kwargs: dict[str, Any]) -> Any:
    args, kwargs = pinned(args), {name: pinned(value) for name, value in kwargs.items()}
    function = callee if callee in OWN_FUNCTIONS else CAUGHT[callee].eager
    device = next(arg.device for arg in (*args, *kwargs.values()) if internals.is_dtensor_proxy(arg))
    autocast = internals.autocast_dtype(device.type)
    if not internals.on_fake_tensors(lambda *fakes, **named: sharded_call(function, fakes, named), *args, **kwargs):
        site.fallback = _FALLBACK
    else:
        if function.__name__ == "cross_entropy":
            args, kwargs = (), inspect.signature(function).bind(*args, **kwargs).arguments
            function = functional.cross_entropy
            if not autocast and (head := _head_of(kwargs["input"])):
                options = {name: kwargs[name] for name in _OPTIONS if name in kwargs}
                function, args, kwargs = _from_head, (*head, kwargs["target"]), options
        if function is not functional.cross_entropy:
            site.fused.append("linear")
            kwargs |= {name: kwargs.get(name) or requested(name) for name in ("memory_budget", "grad_precision")}
            site.precision = from_hidden.PRECISION if kwargs["grad_precision"] else None
        site.fused.append("sharded classes")
    tensors, places = leaves(TensorProxy, (*args, *kwargs.values())), map(_Place, count())
    of_tensors = partial(_call, function, map_arguments(TensorProxy, lambda _: next(places), args, kwargs))
    uses_kernels = is_gpu(device) and not _kernels.why_no_triton()
    return eager_call.trace(eager_call.EagerCall(of_tensors, autocast, uses_kernels), tensors)


class _Place(int):
    """Stands for the tensor at this place."""


def _call(function: Callable[..., Any], arguments: tuple[Any, Any], *tensors: Tensor) -> Any:
    args, kwargs = map_arguments(_Place, tensors.__getitem__, *arguments)
    return function(*args, **kwargs)


def _head_of(logits: TensorProxy) -> tuple[Any, ...] | None:
    """Finds the operands of the sharded linear layer behind the logits. Thunder writes to no DTensor in place."""
    operand = Logits(Knowledge([*get_tracectx().peek_scope()]).known(logits), dims=(1,))
    found = operand.unwound(lambda step, _: step.kind is Kind.RESHAPE)
    if (
        logits.ndim != 2
        or found.is_detached
        or found.root.is_detached
        or not (layer := found.root.linear)
        or layer.adapters
    ):
        return None
    operands = tuple(known and known.tensor for known in (layer.hidden, layer.weight, layer.bias))
    return (
        operands if internals.on_fake_tensors(lambda weight: bool(sharded.split_of(weight, 0)), operands[1]) else None
    )


def _from_head(hidden: Tensor, linear_weight: Tensor, bias: Tensor | None, target: Tensor, **options: Any) -> Tensor:
    rows = hidden.reshape(-1, hidden.shape[-1])
    loss = functional.linear_cross_entropy(rows, linear_weight, target, linear_bias=bias, **options)
    return loss.to(hidden.dtype)
