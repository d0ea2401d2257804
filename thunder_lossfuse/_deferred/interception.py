"""Catches the matrix product inside a head. The head's own forward runs, whatever its class."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from thunder_lossfuse import _kernels
from thunder_lossfuse._core.losses import head_of
from thunder_lossfuse._core.tasks import MOST_CLASSES_FOR_ARGMAX
from thunder_lossfuse._deferred import layers
from thunder_lossfuse._deferred.call import Call
from thunder_lossfuse._deferred.journal import Journal
from thunder_lossfuse._deferred.lazy import among, replaced
from thunder_lossfuse._deferred.operands import Operands
from thunder_lossfuse._deferred.stand_in import DeferredLogits, is_torchs
from thunder_lossfuse._ops import arguments, eligibility
from thunder_lossfuse._platform import torch_internals
from thunder_lossfuse._recognition.layers import operands_of
from thunder_lossfuse._recognition.records import Known
from thunder_lossfuse._recognition.steps import CASTS, RESHAPES
from thunder_lossfuse._recognition.table import recognize

GRAPH_BREAK = "defer_logits needs a graph break at the head. Use fullgraph=False, or restore_logits"
# What a head may do to its input before it multiplies.
_CASTS_AND_VIEWS = (*CASTS, *RESHAPES)
_PRODUCTS = ("linear", "matmul", "mm", "addmm", "einsum")


class Settings(NamedTuple):
    journal: Journal
    memory_budget: int | None
    weight_is_freed: bool  # after the forward pass
    has_gradients: bool  # autograd was on when the head was entered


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
        (marked, *_), name = among(cls, (*args, *(kwargs or {}).values())), getattr(function, "__name__", "").strip("_")
        args, kwargs = replaced(cls, lambda each: each.plain, args, kwargs or {})
        hidden, *head = _as_linear(function, name, args, kwargs)
        if hidden is marked.plain and (result := _deferred(marked.settings, hidden, *head)) is not None:
            return result
        result = function(*args, **kwargs)
        keeps_mark = name in _CASTS_AND_VIEWS and args[0] is marked.plain and type(result) is Tensor
        return cls.of(result, marked.settings) if keeps_mark else result


def _as_linear(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
    """Returns the operands with which `F.linear` gives the same, or Nones."""
    if function is F.linear and not kwargs:
        return [*args, None][:3]
    if name in _PRODUCTS and is_torchs(function, name):
        on_meta = replaced(Tensor, lambda each: torch.empty(each.shape, device="meta"), args, kwargs)
        with suppress(RuntimeError, TypeError):  # eager raises it again
            found = recognize(name, function(*on_meta[0], **on_meta[1]), *replaced(Tensor, Known, args, kwargs))
            if isinstance(found, Known) and found.linear and (not found.linear.bias or found.linear.bias.ndim == 1):
                return operands_of(found.linear)[:3]
    return None, None, None


def _deferred(settings: Settings, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """Returns None if eager must compute the logits."""
    given, journal = (hidden, weight, bias), settings.journal
    wanted = [each is not None and each.requires_grad and torch.is_grad_enabled() for each in given]
    journal.begin_call()
    if settings.has_gradients and not torch.is_grad_enabled():
        journal.note_whole("the head multiplies inside a custom autograd function, as a quantised one does", True)
        return None
    if reason := _why_not(hidden, weight, bias, trains := any(wanted)):
        journal.note_whole(reason, trains)
        return None
    try:
        dtype = arguments.operand_dtype([each for each in given if each is not None])
    except RuntimeError:  # eager says it better
        return None
    detached = [None if each is None else each.detach() for each in given]
    head = head_of(detached, dtype, settings.memory_budget, eligibility.uses_kernels(hidden)).with_gradients(wanted)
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
