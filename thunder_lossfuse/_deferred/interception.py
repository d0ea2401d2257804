"""Catches the matrix product inside a head. The head's own forward runs, whatever its class."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from thunder_lossfuse import _kernels
from thunder_lossfuse._core.losses import head_of
from thunder_lossfuse._deferred import layers
from thunder_lossfuse._deferred.call import Call
from thunder_lossfuse._deferred.journal import Journal
from thunder_lossfuse._deferred.lazy import replaced
from thunder_lossfuse._deferred.operands import Operands
from thunder_lossfuse._deferred.stand_in import DeferredLogits
from thunder_lossfuse._ops import arguments, eligibility
from thunder_lossfuse._platform import torch_internals
from thunder_lossfuse._recognition.readers import MOST_CLASSES_FOR_ARGMAX

GRAPH_BREAK = "defer_logits needs a graph break at the head. Use fullgraph=False, or restore_logits"
# What a head may do to its input before it multiplies.
_CASTS_AND_VIEWS = ("to", "type", "type_as", "float", "double", "bfloat16", "half", "contiguous", "view", "reshape")
_PRODUCTS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)


class Settings(NamedTuple):
    journal: Journal
    memory_budget: int | None
    weight_is_freed: bool  # after the forward pass


class HiddenStates(Tensor):
    """A view of a head's input, which sees the linear layer that it goes to."""

    plain: Tensor
    settings: Settings

    @classmethod
    def of(cls, plain: Tensor, settings: Settings) -> "HiddenStates":
        marked = plain.as_subclass(cls)
        marked.plain, marked.settings = plain, settings
        return marked

    @classmethod
    @torch.compiler.disable(reason=GRAPH_BREAK)
    def __torch_function__(cls, function: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        first = args[0] if args else None
        args, kwargs = replaced(cls, lambda each: each.plain, args, kwargs or {})
        if not isinstance(first, cls):
            return function(*args, **kwargs)
        operands = _as_linear(function, args, kwargs)
        if operands and (result := _deferred(first.settings, *operands)) is not None:
            return result
        result = function(*args, **kwargs)
        keeps_mark = getattr(function, "__name__", "") in _CASTS_AND_VIEWS and type(result) is Tensor
        return cls.of(result, first.settings) if keeps_mark else result


def _as_linear(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any, Any] | None:
    """Returns the operands of `F.linear` that give the same, if any do."""
    if function is F.linear and kwargs.keys() <= {"weight", "bias"}:
        named = dict(zip(("weight", "bias"), args[1:], strict=False)) | kwargs
        return args[0], named["weight"], named.get("bias")
    return (args[0], args[1].t(), None) if function in _PRODUCTS and not kwargs and args[1].ndim == 2 else None


def _deferred(settings: Settings, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """Returns None if eager must compute the logits."""
    given, journal = (hidden, weight, bias), settings.journal
    wanted = [each is not None and each.requires_grad and torch.is_grad_enabled() for each in given]
    journal.begin_call()
    if reason := _why_not(hidden, weight, bias, trains := any(wanted)):
        journal.note_whole(reason, trains)
        return None
    try:
        dtype = arguments.operand_dtype([each for each in given if each is not None])
    except RuntimeError:  # eager says it better
        return None
    detached = [None if each is None else each.detach() for each in given]
    head = head_of(detached, dtype, settings.memory_budget, hidden.is_cuda).with_gradients(wanted)
    with torch_internals.without_subclass_functions():
        call = Call(Operands(head, given, settings.weight_is_freed), journal, trains)
        return layers.stand_in(DeferredLogits, call, *given)


def _why_not(hidden: Tensor, weight: Tensor, bias: Tensor | None, trains: bool) -> str | None:
    if not eligibility.are_plain(hidden, weight, *(() if bias is None else (bias,))):
        return "an operand of the head is empty, of a subclass or on another device, or torch.func is at work"
    if hidden.is_cuda and (reason := _kernels.why_unavailable(hidden.device)):
        return reason
    if not (hidden.is_cuda or hidden.is_cpu) or _kernels.is_captured(hidden.get_device()):
        return "the head runs on neither a GPU nor the CPU, or a CUDA graph is being captured"
    classes, shape = weight.shape[:1], hidden.shape
    fits = weight.shape == (*classes, shape[-1]) and (bias is None or bias.shape == classes)
    if not fits or len(shape) < 2 or classes[0] > MOST_CLASSES_FOR_ARGMAX:
        return "the head's operands have unusual shapes"
    if not trains and len(shape) == 3 and shape[1] == 1:
        return "eager is quicker for one position of each sequence, as in generation"
    return None
