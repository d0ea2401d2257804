"""After logits have become whole, fusing the next step too would only add to eager's work and memory.

So eager runs the head for as long as the line that needed the values goes on reading them.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from thunder_lossfuse._core.trees import leaves
from thunder_lossfuse._platform import torch_internals

# Steps that eager runs where no line shows whether the cause is still there, and their growth if it was.
_BLIND_STEPS, _BACKOFF = 16, 8


@dataclass(eq=False)
class Setback:
    reason: str
    line: str
    is_visible: bool  # that line reads the logits only if they must be whole
    step: int  # the latest one that has been counted
    wait: int  # steps without the cause, after which the head is fused again
    quiet: int = -1  # such steps so far

    @classmethod
    def after(cls, earlier: "Setback | None", reason: str, line: str, is_visible: bool, step: int) -> "Setback":
        if earlier and earlier.quiet == earlier.wait:  # the first new attempt has failed
            return cls(reason, line, is_visible, step, earlier.wait * _BACKOFF)
        return cls(reason, line, is_visible, step, 1 if is_visible else _BLIND_STEPS)

    def holds_in(self, step: int) -> bool:
        if step != self.step:
            self.step, self.quiet = step, self.quiet + 1
        return self.quiet < self.wait


_watched = WeakIdKeyDictionary()  # each tensor's setback, and the width from which a result counts as logits too


def watch(tensor: object, setback: Setback, classes: int) -> None:
    """Changes its class, which leaves its values and its history as they are."""
    is_like_logits = type(tensor) is Tensor and tensor.is_floating_point() and 2 * max(tensor.shape or [0]) > classes
    if is_like_logits and setback.is_visible:
        _watched[tensor] = weakref.ref(setback), classes
        tensor.__class__ = WatchedLogits


class WatchedLogits(Tensor):
    """Eager's logits, or a tensor made from them. Each function sees them as ordinary tensors."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        tensors, line, waiting = leaves(cls, (*args, *(kwargs or {}).values())), torch_internals.callers_line(), []
        if not tensors:  # they lie in a container of another kind
            with torch_internals.without_subclass_functions():
                return function(*args, **kwargs or {})
        for tensor in tensors:
            tensor.__class__ = Tensor  # type: ignore[assignment]
            ref, classes = _watched.get(tensor, (lambda: None, 0))
            if (setback := ref()) and setback.quiet < setback.wait:
                setback.quiet = -1 if line == setback.line else setback.quiet
                waiting += [(tensor, setback, classes)] if setback.quiet >= 0 else []
        if function is Tensor.register_hook and waiting and len(args) == 2:
            args = args[0], _watching(args[1], *waiting[0][1:])
        try:
            result = function(*args, **kwargs or {})
        finally:
            for own in waiting:
                watch(*own)
        for own in (result if isinstance(result, (tuple, list)) else [result]) if waiting else ():
            watch(own, *waiting[0][1:])
        return result


def _watching(hook: Callable[[Any], Any], setback: Setback, classes: int) -> Callable[[Any], Any]:
    """The line that reads a gradient is inside the hook."""

    def watching(grad: Tensor | None) -> Any:
        watch(grad, setback, classes)
        try:
            result = hook(grad)
        finally:
            _as_ordinary(grad)
        return _as_ordinary(result)

    return watching


def _as_ordinary(tensor: object) -> object:
    if type(tensor) is WatchedLogits:
        tensor.__class__ = Tensor  # type: ignore[assignment]
    return tensor
