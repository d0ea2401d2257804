"""A call of an eager function as one opaque operation, which torch's autograd differentiates.

It serves DTensors, for which Thunder has no loss and few gradients, and the attention of Hugging Face models.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from thunder.core import devices, dtypes, prims
from thunder.core.proxies import TensorProxy
from torch import Tensor

from thunder_lossfuse._kernels import is_captured
from thunder_lossfuse._thunder import internals
from thunder_lossfuse._thunder.traces.registry import opaque

# By the storage of a token, which Thunder saves for the backward pass, and then frees.
_graphs: weakref.WeakKeyDictionary[torch.UntypedStorage, Any] = weakref.WeakKeyDictionary()


class EagerCall:
    """It is no dataclass, because Thunder would write the fields of one into the trace's source."""

    def __init__(
        self,
        function: Callable[..., Any],  # returns a tensor, or a tuple of them
        autocast: torch.dtype | None,
        uses_kernels: bool = False,
        is_random: bool = False,
        like: TensorProxy | None = None,  # the result, if that is known without a run on fake tensors
    ) -> None:
        self.function, self.autocast, self.like = function, autocast, like
        self.uses_kernels, self.is_random = uses_kernels, is_random

    def __call__(self, *tensors: Tensor) -> Any:
        device = tensors[0].device.type
        is_as_wanted = self.autocast is None and not torch.is_autocast_enabled(device)
        with nullcontext() if is_as_wanted else torch.autocast(device, self.autocast, self.autocast is not None):
            return self.function(*tensors)


def _each(change: Callable[[Any], Any], result: Any) -> Any:
    return tuple(map(change, result)) if isinstance(result, tuple) else change(result)


def _recorded(call: EagerCall, tensors: Sequence[Tensor], trained: Sequence[bool]) -> tuple[Tensor, list[Tensor]]:
    leaves = [tensor.detach().requires_grad_(bool(flag)) for tensor, flag in zip(tensors, trained, strict=True)]
    with torch.enable_grad():
        return call(*leaves), leaves


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def _new_token(call: EagerCall, device: torch.device) -> Tensor:
    """A random call's token is the generator's state before it, which cannot be read while a CUDA graph is captured."""
    if call.is_random and not (device.type == "cuda" and is_captured(device.index)):
        return _generator(device).get_state()
    return torch.zeros(1, dtype=torch.uint8, device="cpu")


def _recorded_again(call: EagerCall, tensors: Sequence[Tensor], trained: Sequence[bool], token: Tensor) -> Any:
    """Repeats the call with the random numbers of the first time."""
    if not call.is_random:
        return _recorded(call, tensors, trained)
    generator = _generator(tensors[0].device)
    current = generator.get_state()
    try:
        generator.set_state(token)
        return _recorded(call, tensors, trained)
    finally:
        generator.set_state(current)


def _forward(*tensors: Tensor, call: EagerCall, trained: tuple[bool, ...]) -> tuple[Tensor, Tensor]:
    token = _new_token(call, tensors[0].device)
    result, _ = _graphs[token.untyped_storage()] = _recorded(call, tensors, trained)
    return _each(Tensor.detach, result), token


def _backward(grad_output: Any, *tensors: Tensor, saved: Tensor, call: EagerCall, trained: tuple[bool, ...]) -> Any:
    """A second backward pass records the call again, and so does one whose token a saved-tensor hook has copied."""
    result, leaves = _graphs.pop(saved.untyped_storage(), None) or _recorded_again(call, tensors, trained, saved)
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    if isinstance(result, tuple):
        pairs = [pair for pair in zip(result, grad_output, strict=True) if pair[0].requires_grad]
        result, grad_output = [own for own, _ in pairs], [grad for _, grad in pairs]
    found = iter(torch.autograd.grad(result, wanted, grad_output, materialize_grads=True))
    return tuple(_placed_like(leaf, next(found)) if leaf.requires_grad else None for leaf in leaves)


def _placed_like(operand: object, gradient: Any) -> Tensor:
    """Gives a DTensor's gradient the placements of its operand, as the trace expects."""
    placements = getattr(operand, "placements", None)
    if placements is None or any(placement.is_partial() for placement in placements):
        return gradient
    return gradient.redistribute(placements=placements)


def _forward_meta(*tensors: TensorProxy, call: EagerCall, trained: tuple[bool, ...]) -> tuple[TensorProxy, TensorProxy]:
    if call.like is None:
        result = _each(internals.proxy_of, internals.on_fake_tensors(call, *tensors))
    else:
        result = TensorProxy(like=call.like)
    token = _new_token(call, devices.to_torch_device(tensors[0].device))
    return result, TensorProxy(shape=token.shape, device=devices.cpu, dtype=dtypes.uint8)


def _backward_meta(grad_output: TensorProxy, *tensors: TensorProxy, trained: tuple[bool, ...], **_: object) -> Any:
    like = internals.on_fake_tensors(lambda *fakes: fakes, *tensors)
    return tuple(internals.proxy_of(tensor) if flag else None for tensor, flag in zip(like, trained, strict=True))


def _differentiate(*tensors: TensorProxy, call: EagerCall, trained: tuple[bool, ...]) -> tuple[TensorProxy, ...]:
    """Asks for every gradient. `passes.kernel_gradients` withdraws those that nothing reads."""
    trained = tuple(dtypes.is_float_dtype(tensor.dtype) for tensor in tensors)
    result, token = FORWARD(*tensors, call=call, trained=trained)
    grad_output = _each(lambda own: prims.get_grad(own) if dtypes.is_float_dtype(own.dtype) else None, result)
    gradients = BACKWARD(grad_output, *tensors, saved=token, call=call, trained=trained)
    for tensor, gradient in zip(tensors, gradients, strict=True):
        if gradient is not None:
            prims.put_grad(tensor, gradient)
    return result, token


FORWARD = opaque("lossfuse_eager_call", _forward_meta, _forward, _differentiate)
BACKWARD = opaque("lossfuse_eager_call_backward", _backward_meta, _backward)


def trace(call: EagerCall, tensors: Sequence[TensorProxy]) -> Any:
    return FORWARD(*tensors, call=call, trained=(False,) * len(tensors))[0]
