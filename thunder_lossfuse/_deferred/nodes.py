"""The autograd node of a fused reader, and what it does if the program wants the logits' own gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse._core.trees import map_arguments
from thunder_lossfuse._deferred import lazy
from thunder_lossfuse._deferred.lazy import Lazy
from thunder_lossfuse._deferred.step_log import Refused
from thunder_lossfuse._platform import torch_internals

Differentiate = Callable[..., Sequence[Tensor | None]]  # from the results' gradients, or None, to the inputs'
_ASKED_FOR = Refused("the program asks for their gradient, or for a second derivative")


class Deferred(torch.autograd.Function):
    """`apply(make, differentiate, *inputs)`. It saves no tensor, so a checkpoint cannot tell what was fused."""

    @staticmethod
    def forward(ctx: Any, make: Callable[[], Any], differentiate: Differentiate, *inputs: Tensor | None) -> Any:
        ctx.set_materialize_grads(False)
        ctx.differentiate = differentiate
        return make()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        if (differentiate := ctx.differentiate) is None:
            raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True")
        if not torch_internals.keeps_graph():
            ctx.differentiate = None
        with torch_internals.without_subclass_functions():
            return None, None, *differentiate(*grad_outputs)


def with_history_of(source: Tensor, make: Callable[[], Tensor]) -> Tensor:
    """Returns what `make` does, as a tensor whose gradient goes to `source` as that is now."""
    return Deferred.apply(make, _passed_on, source)


def _passed_on(gradient: Tensor | None) -> list[Tensor | None]:
    return [gradient]


class Replay:
    """Runs a fused reader again in eager, for a backward pass that needs the gradient of the logits themselves."""

    def __init__(
        self, function: Callable[..., Any], arguments: tuple[Any, Any], autocast: Any, operands: Sequence[Lazy]
    ) -> None:
        """Keeps lazy copies of the `operands`, which the program may write to before the backward pass.

        Among the `arguments`, each one's meta tensor stands for it.
        """
        self._copies = {id(operand.meta): with_history_of(operand, operand.copied) for operand in operands}
        self._function, self._arguments, self._autocast = function, arguments, autocast

    def gradients(self, grad_output: Tensor, reason: str | None) -> list[Tensor | None]:
        """Returns one for each operand."""
        again, operands = torch.is_grad_enabled(), self._copies.values()
        args, kwargs = map_arguments(Tensor, lambda tensor: self._copies.get(id(tensor), tensor), *self._arguments)
        with lazy.computing(reason or _ASKED_FOR), torch.enable_grad():
            with torch.autocast(*self._autocast):
                result = self._function(*args, **kwargs)
                result = (result[0] if isinstance(result, tuple) else result).view_as(grad_output)
            trained = [operand for operand in operands if operand.requires_grad]
            found = iter(torch.autograd.grad(result, trained, grad_output, create_graph=again, allow_unused=True))
        return [next(found) if operand.requires_grad else None for operand in operands]
