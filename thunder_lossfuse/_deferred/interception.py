"""Catches the matrix product inside a head. The head's own forward runs, whatever its class."""

import math
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from thunder_lossfuse import _kernels
from thunder_lossfuse._core.query import MOST_CLASSES_FOR_ARGMAX, Head
from thunder_lossfuse._core.trees import map_arguments
from thunder_lossfuse._deferred import layers
from thunder_lossfuse._deferred.call import HeadCall
from thunder_lossfuse._deferred.stand_in import DeferredLogits, is_torchs
from thunder_lossfuse._deferred.step_log import StepLog
from thunder_lossfuse._head.shielding import snapshot
from thunder_lossfuse._ops import checks
from thunder_lossfuse._planner.hardware import HARDWARE
from thunder_lossfuse._platform import torch_internals
from thunder_lossfuse._recognition.layers import operands_of
from thunder_lossfuse._recognition.records import Known
from thunder_lossfuse._recognition.table import recognize

GRAPH_BREAK = "defer_logits needs a graph break at the head. Use fullgraph=False, or restore_logits"
_PRODUCTS = ("linear", "matmul", "mm", "addmm", "einsum")
_SMALL = "they are so few that eager is quicker. A memory_budget below their size fuses them"
_EAGER_BYTES = 12  # that each logit takes at the peak of a cross-entropy in fp32
_NARROW_SPEEDUP = 4  # of eager's passes over the logits, if its cross-entropy is in half precision instead
_FEW_ROWS = 1 / 32  # of the hidden size. Copying the weight would take longer than all that eager does with so few.


class Interception(TorchFunctionMode):
    """It is active during one call of a head, and defers each product of a tensor as large as the head's input.

    The input itself is not marked, so hooks and custom autograd functions on its way see what they do in eager.
    """

    def __init__(
        self, module: nn.Module, input: Tensor, classes: int | None, log: StepLog, memory_budget: int | None
    ) -> None:
        """With `classes`, it takes only a product that has so many."""
        super().__init__()
        self.module, self.log = module, log
        self.has_product = False
        self.is_delegated = False  # to a layer inside the module, which has hooks of its own
        self._input, self._input_size = weakref.ref(input), input.numel()
        self._classes, self._budget = classes, memory_budget
        self._has_gradients, self._saved_tensor_hooks = torch.is_grad_enabled(), torch_internals.saved_tensor_hooks()

    @torch.compiler.disable(reason=GRAPH_BREAK)
    def __torch_function__(self, function: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "").strip("_")
        if name in _PRODUCTS and not self.is_delegated and kwargs.get("out") is None:
            with torch_internals.unseen_by_checkpoints():
                operands = _as_linear(function, name, args, kwargs)
                if operands and self._is_heads(*operands) and (result := self._deferred(*operands)) is not None:
                    return result
        return function(*args, **kwargs)

    def _is_heads(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        fits = hidden.numel() == self._input_size and (self._classes is None or weight.shape[:1] == (self._classes,))
        # After a KeyboardInterrupt torch runs no hook, so the mode stays until the head's next call.
        return fits and (hidden is self._input() or torch_internals.is_being_called(self.module))

    def _deferred(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        """Returns None if eager must compute the logits."""
        given, has_grad = [hidden, weight] if bias is None else [hidden, weight, bias], torch.is_grad_enabled()
        wanted = [operand.requires_grad for operand in given]
        trains, self.has_product = (self._has_gradients or has_grad) and any(wanted), True
        self.log.begin_call()
        is_small = self._is_quicker_in_eager(hidden, weight, trains)
        if reason := _SMALL if is_small else self._why_not_here() or _why_not(given, trains):
            self.log.note_whole(reason, warns=trains and not is_small)
            return None
        try:
            dtype = checks.operand_dtype(given)
        except RuntimeError:  # eager says it better
            return None
        with torch_internals.without_subclass_functions():
            hidden, grad_dtypes = hidden.clone(), Head(*given).grad_dtypes(dtype, wanted if has_grad else ())
            call = HeadCall(owned_head(hidden, weight, bias, dtype), grad_dtypes, self._budget, self.log, trains)
            return layers.stand_in(DeferredLogits, call, hidden, weight, bias)

    def _is_quicker_in_eager(self, hidden: Tensor, weight: Tensor, trains: bool) -> bool:
        """A checkpoint's second run must do what its first did, so inside one the earlier steps do not count."""
        logits = math.prod(hidden.shape[:-1]) * math.prod(weight.shape[:1])
        may_guess = trains and self.log.steps > 0 and self._saved_tensor_hooks is None
        is_narrow = may_guess and self.log.predictor.has_only_narrow_losses
        fewest = HARDWARE[hidden.device].fewest_deferred_logits * (_NARROW_SPEEDUP if is_narrow else 1)
        return logits < fewest and _EAGER_BYTES * logits <= (self._budget or math.inf)

    def _why_not_here(self) -> str | None:
        if self._has_gradients and not torch.is_grad_enabled():
            return "the head multiplies inside a custom autograd function, as a quantised one does"
        if torch_internals.saved_tensor_hooks() != self._saved_tensor_hooks:
            return "a checkpoint begins inside the head, and its second run would pass the hooks by. Put it outside"
        if self._has_gradients and torch_internals.has_backward_hooks(self.module):
            return "a backward hook of the head asks for their gradient"
        return None


def _as_linear(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any] | None:
    """Returns the operands with which `F.linear` gives the same."""
    if function is F.linear and not kwargs:
        return [*args, None][:3]
    if is_torchs(function, name):
        on_meta = map_arguments(Tensor, lambda tensor: torch.empty(tensor.shape, device="meta"), args, kwargs)
        with suppress(RuntimeError, TypeError):  # eager raises it again
            found = recognize(name, function(*on_meta[0], **on_meta[1]), *map_arguments(Tensor, Known, args, kwargs))
            if isinstance(found, Known) and found.linear and (not found.linear.bias or found.linear.bias.ndim == 1):
                head = operands_of(found.linear)
                return head.hidden, head.weight, head.bias
    return None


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


def owned_head(hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Head:
    """Copies the operands in `dtype`, so that no later write changes the logits. `hidden` is a copy already."""
    cast_weight = weight
    if weight.dtype is not dtype or (bias is not None and bias.dtype is not dtype):
        # Autocast keeps a parameter's cast until its block ends. A product of no rows shows which tensors it has.
        no_rows = weight.new_empty(0, weight.shape[1], dtype=dtype)
        with _LastProduct() as seen:
            F.linear(no_rows, weight, bias)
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
