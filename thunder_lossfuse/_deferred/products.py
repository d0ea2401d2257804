"""Decides whether a head's matrix product is deferred, and makes its stand-in."""

import importlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from thunder_lossfuse import _kernels
from thunder_lossfuse._core.query import MOST_CLASSES_FOR_ARGMAX, Head
from thunder_lossfuse._deferred import layers, setbacks
from thunder_lossfuse._deferred.call import HeadCall
from thunder_lossfuse._deferred.stand_in import DeferredLogits
from thunder_lossfuse._deferred.step_log import StepLog
from thunder_lossfuse._head.shielding import snapshot
from thunder_lossfuse._ops import checks, sharded
from thunder_lossfuse._planner.hardware import HARDWARE
from thunder_lossfuse._platform import torch_internals

GRAPH_BREAK = "defer_logits needs a graph break at the head. Use fullgraph=False, or restore_logits"
_SMALL = "they are so few that eager is quicker. A memory_budget below their size fuses them"
_OTHER_SPREAD = (
    "an operand of the head is a DTensor. The weight and the bias must be split over the classes alone, and each of "
    "those ranks must have the same hidden states"
)
_EAGER_BYTES = 12  # that each logit takes at the peak of a cross-entropy in fp32
_NARROW_SPEEDUP = 4  # of eager's passes over the logits, if its cross-entropy is in half precision instead
_FEW_ROWS = 1 / 32  # of the hidden size. Copying the weight would take longer than all that eager does with so few.


@dataclass
class Product:
    """One call of a linear layer that makes logits."""

    hidden: Any
    weight: Any
    bias: Any
    log: StepLog
    memory_budget: int | None
    has_gradients: bool  # when the head was called
    setback: setbacks.Setback | None = None

    def deferred(self, refusal: str | None = None) -> Tensor | None:
        """Returns None if eager must compute the logits, as it must for the caller's `refusal`."""
        hidden, weight, bias, log, has_grad = self.hidden, self.weight, self.bias, self.log, torch.is_grad_enabled()
        given = [hidden, weight] if bias is None else [hidden, weight, bias]
        wanted = [operand.requires_grad for operand in given]
        trains, split = (self.has_gradients or has_grad) and any(wanted), None
        log.begin_call(trains)
        if self._is_quicker_in_eager(trains):
            log.note_whole(_SMALL, warns=False)
            return None
        if log.setbacks and (setback := log.setback_now(trains)):
            self.setback = setback
            log.note_whole(f"they were in an earlier step, as {setback.reason}", warns=False, line=setback.line)
            return None
        if isinstance(weight, sharded.DTENSOR) or isinstance(hidden, sharded.DTENSOR):
            if split := _split_of(hidden, weight, bias):
                given = [torch_internals.local_tensor(operand) for operand in given]
                hidden, weight, bias, *_ = Head(*given)
            refusal = refusal if split else _OTHER_SPREAD
        # A shard may be empty, and all ranks must decide alike.
        like = [hidden, weight.new_empty(1, *weight.shape[1:])] if split else given
        if reason := refusal or _why_not(like, trains):
            log.note_whole(reason, warns=trains)
            return None
        try:
            dtype = checks.operand_dtype(given)
        except RuntimeError:  # eager says it better
            return None
        with torch_internals.without_subclass_functions():
            hidden, grad_dtypes = hidden.clone(), Head(*given).grad_dtypes(dtype, wanted if has_grad else ())
            operands = _owned_head(hidden, weight, bias, dtype)
            call = HeadCall(operands, grad_dtypes, self.memory_budget, log, trains, split)
            logits = layers.stand_in(DeferredLogits, call, hidden, weight, bias)
        return _as_dtensor(logits, self.weight) if split else logits

    def in_eager(self, logits: Tensor, module: nn.Module | None = None) -> Tensor:
        """After a setback, it watches for its cause, and for the end of the step."""
        if self.setback is None:
            return logits
        if logits.requires_grad:
            self.log.end_step_with(logits)
        watch = partial(setbacks.watch, setback=self.setback, classes=self.weight.shape[0])
        watch(logits)
        if module is not None and isinstance(logits, sharded.DTENSOR):  # the module may yet gather them

            def watch_output(_: object, __: object, output: object) -> None:
                handle.remove()
                watch(output)

            handle = module.register_forward_hook(watch_output)
        return logits

    def _is_quicker_in_eager(self, trains: bool) -> bool:
        """A checkpoint's second run must do what its first did, so inside one the earlier steps do not count."""
        logits = math.prod(self.hidden.shape[:-1]) * math.prod(self.weight.shape[:1])
        may_guess = trains and self.log.steps > 0 and torch_internals.saved_tensor_hooks() is None
        is_narrow = may_guess and self.log.predictor.has_only_narrow_losses
        fewest = HARDWARE[self.hidden.device].fewest_deferred_logits * (_NARROW_SPEEDUP if is_narrow else 1)
        return logits < fewest and _EAGER_BYTES * logits <= (self.memory_budget or math.inf)


def _split_of(hidden: Any, weight: Any, bias: Any) -> Any:
    split = sharded.split_of(weight, 0)
    fits = split and type(hidden) is sharded.DTENSOR and all(own.is_replicate() for own in hidden.placements)
    return split if split and fits and (bias is None or split.is_like(sharded.split_of(bias, 0))) else None


def _as_dtensor(logits: Tensor, weight: Any) -> Any:
    split_logits = importlib.import_module("thunder_lossfuse._deferred.split_logits")  # it needs torch.distributed
    mesh_dim = [placement.is_replicate() for placement in weight.placements].index(False)
    return split_logits.wrapped(split_logits.Spread(weight.device_mesh, mesh_dim, len(weight), []), logits)


def _why_not(operands: Sequence[Tensor], trains: bool) -> str | None:
    hidden, weight, bias, *_ = Head(*operands)
    if not checks.are_plain(*operands) or torch_internals.derivatives_are_transformed():
        return "an operand of the head is empty, of a subclass or on another device, or torch.func is at work"
    if hidden.is_cuda and (reason := _kernels.why_unavailable(hidden.device)):
        return reason
    if not (hidden.is_cuda or hidden.is_cpu) or _kernels.is_captured(hidden.get_device()):
        return "the head runs on neither a GPU nor the CPU, or a CUDA graph is being captured"
    classes, shape = weight.shape[:1], hidden.shape
    fits = weight.shape == (*classes, shape[-1]) and (bias is None or bias.shape == classes)
    if not fits or len(shape) < 2 or classes[0] > MOST_CLASSES_FOR_ARGMAX:
        return "the head's operands have unusual shapes"
    if not trains and ((len(shape) == 3 and shape[1] == 1) or math.prod(shape[:-1]) <= _FEW_ROWS * shape[-1]):
        return "eager is quicker for one position of each sequence or a few rows, as in generation"
    return None


def _owned_head(hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Head:
    """Copies the operands in `dtype`, so that no later write changes the logits. `hidden` is a copy already."""
    cast_weight = weight
    if weight.dtype is not dtype or (bias is not None and bias.dtype is not dtype):
        # Autocast keeps a parameter's cast until its block ends. A product of no rows shows which tensors it has.
        no_rows = weight.new_empty(0, weight.shape[1], dtype=dtype)
        with _LastProduct() as seen:
            torch_internals.linear(no_rows, weight, bias)
        cast_weight, bias = seen.weight, seen.bias
    return Head(
        hidden.detach().to(dtype), snapshot(weight, cast_weight), None if bias is None else bias.detach().clone()
    )


class _LastProduct(torch_internals.DispatchMode):
    """Sees a linear layer's operands after autocast."""

    weight: Tensor
    bias: Tensor | None

    def __torch_dispatch__(self, operation: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if operation is torch.ops.aten.linear.default:  # inference mode does not decompose it
            self.weight, self.bias = args[1], args[2] if len(args) == 3 else None
        elif operation in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            self.weight, self.bias = args[-1].t(), args[0] if len(args) == 3 else None
        return operation(*args, **kwargs or {})
