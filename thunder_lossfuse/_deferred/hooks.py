"""The hooks that make a module's linear layer return a stand-in. The module's own forward runs, whatever it is."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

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

ATTRIBUTE = "_lossfuse_deferral"
# What a head may do to its input before it multiplies.
_CASTS_AND_VIEWS = ("to", "type", "type_as", "float", "double", "bfloat16", "half", "contiguous", "view", "reshape")
_PRODUCTS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)
_NO_PRODUCT = "the head does not give its first argument to a linear layer. Name a module that does, with head="
_BREAK = "defer_logits needs a graph break at the head. Use fullgraph=False, or restore_logits"


class Deferral:
    """A module's settings and hooks. A pickled model names this class and its two hooks, so they must not move."""

    def __init__(self, module: nn.Module, memory_budget: int | None) -> None:
        self.memory_budget, self.journal = memory_budget, Journal()
        self._handles = module.register_forward_pre_hook(before), module.register_forward_hook(after)
        setattr(module, ATTRIBUTE, self)

    def __getstate__(self) -> tuple[Any, ...]:
        return self.memory_budget, self._handles

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        (self.memory_budget, self._handles), self.journal = state, Journal()

    def remove_from(self, module: nn.Module) -> None:
        for handle in self._handles:
            handle.remove()
        delattr(module, ATTRIBUTE)


def before(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    return None if torch_internals.is_exporting() else _marked(module, args)


def after(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    if not torch_internals.is_exporting():
        _check(module, args, output)


@torch.compiler.disable(reason=_BREAK)
def _marked(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    deferral: Deferral = vars(module)[ATTRIBUTE]
    deferral.journal.is_unexplained = True
    if not args or type(args[0]) not in (Tensor, nn.Parameter) or torch.jit.is_tracing():
        return None
    return _HiddenStates.of(args[0], module), *args[1:]


@torch.compiler.disable(reason=_BREAK)
def _check(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    journal = vars(module)[ATTRIBUTE].journal
    if journal.is_unexplained:
        trains = bool(getattr(output, "requires_grad", False))
        journal.begin_call(trains)
        journal.note_whole(_NO_PRODUCT, trains)


class _HiddenStates(Tensor):
    """A view of a head's input, which sees the linear layer that it goes to."""

    plain: Tensor
    module: nn.Module

    @classmethod
    def of(cls, plain: Tensor, module: nn.Module) -> "_HiddenStates":
        marked = plain.as_subclass(cls)
        marked.plain, marked.module = plain, module
        return marked

    @classmethod
    @torch.compiler.disable(reason=_BREAK)
    def __torch_function__(cls, function: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        first, name = args[0] if args else None, getattr(function, "__name__", "")
        args, kwargs = replaced(cls, lambda each: each.plain, args, kwargs or {})
        if not isinstance(first, cls):
            return function(*args, **kwargs)
        if (operands := _as_linear(function, *args, **kwargs)) and (
            result := _deferred(first.module, *operands)
        ) is not None:
            return result
        result = function(*args, **kwargs)
        return cls.of(result, first.module) if name in _CASTS_AND_VIEWS and type(result) is Tensor else result


def _as_linear(function: Any, hidden: Tensor, weight: Any = None, bias: Any = None, *_: Any, **others: Any) -> Any:
    """Returns the operands of `F.linear` that give the same, if any do."""
    if others or not isinstance(weight, Tensor) or weight.ndim != 2:
        return None
    if function is F.linear:
        return hidden, weight, bias
    return (hidden, weight.t(), None) if function in _PRODUCTS else None


def _deferred(module: nn.Module, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """Returns None if eager must compute the logits."""
    deferral: Deferral | None = vars(module).get(ATTRIBUTE)
    if deferral is None:
        return None
    given, journal = (hidden, weight, bias), deferral.journal
    wanted = [each is not None and each.requires_grad and torch.is_grad_enabled() for each in given]
    journal.begin_call(trains := any(wanted))
    if reason := _why_not(hidden, weight, bias, trains):
        journal.note_whole(reason, trains)
        return None
    try:
        dtype = arguments.operand_dtype([each for each in given if each is not None])
    except RuntimeError:
        return None
    detached = [None if each is None else each.detach() for each in given]
    head = head_of(detached, dtype, deferral.memory_budget, hidden.is_cuda).with_gradients(wanted)
    operands = Operands(head, given, torch_internals.is_managed_by_fsdp(module))
    with torch_internals.without_subclass_functions():
        return layers.stand_in(DeferredLogits, Call(operands, journal, trains), *given)


def _why_not(hidden: Tensor, weight: Tensor, bias: Tensor | None, trains: bool) -> str | None:
    if not eligibility.are_plain(hidden, weight, *(() if bias is None else (bias,))):
        return "an operand of the head is empty, of a subclass or on another device, or torch.func is at work"
    if hidden.is_cuda and (reason := _kernels.why_unavailable(hidden.device)):
        return reason
    if not (hidden.is_cuda or hidden.is_cpu) or _kernels.is_captured(hidden.get_device()):
        return "the head runs on neither a GPU nor the CPU, or a CUDA graph is being captured"
    fits = hidden.shape[-1] == weight.shape[1] and (bias is None or bias.shape == weight.shape[:1])
    if not fits or hidden.ndim < 2 or len(weight) > MOST_CLASSES_FOR_ARGMAX:
        return "the head's operands have unusual shapes"
    if not trains and hidden.ndim == 3 and hidden.shape[1] == 1:
        return "one position of each sequence, as in generation, is quicker so"
    return None
