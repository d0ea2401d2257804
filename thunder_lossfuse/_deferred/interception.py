"""Catches the matrix product inside a head. The head's own forward runs, whatever its class."""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from thunder_lossfuse._core.trees import map_arguments
from thunder_lossfuse._deferred import engines
from thunder_lossfuse._deferred.products import GRAPH_BREAK, Product
from thunder_lossfuse._deferred.stand_in import is_torchs
from thunder_lossfuse._deferred.step_log import StepLog
from thunder_lossfuse._ops import sharded
from thunder_lossfuse._platform import torch_internals
from thunder_lossfuse._recognition.layers import heads_of
from thunder_lossfuse._recognition.records import Known
from thunder_lossfuse._recognition.table import recognize

_PRODUCTS = ("linear", "matmul", "mm", "addmm", "einsum")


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
        is_local = not self._has_gradients and engines.takes_local_weight(module)
        self._split_layer: Any = (
            (module.weight, module.bias) if is_local and sharded.split_of(module.weight, 0) else None
        )

    @torch.compiler.disable(reason=GRAPH_BREAK)
    def __torch_function__(self, function: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "").strip("_")
        if name not in _PRODUCTS or self.is_delegated or kwargs.get("out") is not None:
            return function(*args, **kwargs)
        with torch_internals.unseen_by_checkpoints():
            operands = (
                [*args, None][:3]
                if function in engines.linears and not kwargs
                else _as_linear(function, name, args, kwargs)
            )
            if product := operands and self._of_head(*operands):
                self.has_product = True
                if (result := product.deferred(self._why_not_here())) is not None:
                    return result
        return product.in_eager(function(*args, **kwargs), self.module) if product else function(*args, **kwargs)

    def _of_head(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Product | None:
        # Under sequence parallelism, the head's input is gathered after its call has begun.
        fits = hidden.numel() == self._input_size or sharded.split_of(weight, 0) is not None
        fits = fits and (self._classes is None or weight.shape[:1] == (self._classes,))
        # After a KeyboardInterrupt torch runs no hook, so the mode stays until the head's next call.
        if not (fits and (hidden is self._input() or torch_internals.is_being_called(self.module))):
            return None
        if (layer := self._split_layer) and not isinstance(weight, sharded.DTENSOR):
            hidden, (weight, bias) = sharded.like(layer[0], hidden), layer
        return Product(hidden, weight, bias, self.log, self._budget, self._has_gradients)

    def _why_not_here(self) -> str | None:
        if self._has_gradients and not torch.is_grad_enabled():
            return "the head multiplies inside a custom autograd function, as a quantised one does. See deferred_linear"
        if torch_internals.saved_tensor_hooks() != self._saved_tensor_hooks and torch_internals.is_in_checkpoint():
            return "a checkpoint begins inside the head, and its second run would pass the hooks by. Put it outside"
        if self._has_gradients and torch_internals.has_backward_hooks(self.module):
            return "a backward hook of the head asks for their gradient"
        return None


def _as_linear(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any] | None:
    """Returns the operands with which `F.linear` gives the same."""
    if is_torchs(function, name):
        on_meta = map_arguments(Tensor, lambda tensor: torch.empty(tensor.shape, device="meta"), args, kwargs)
        with suppress(RuntimeError, TypeError):  # eager raises it again
            found = recognize(name, function(*on_meta[0], **on_meta[1]), *map_arguments(Tensor, Known, args, kwargs))
            if isinstance(found, Known) and found.linear and (not found.linear.bias or found.linear.bias.ndim == 1):
                (head,) = heads_of(found.linear)
                return head.hidden, head.weight, head.bias
    return None
