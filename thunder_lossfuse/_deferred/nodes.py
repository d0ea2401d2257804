"""An autograd node whose two passes are closures."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse._platform import torch_internals

Differentiate = Callable[..., Sequence[Tensor | None]]  # from the results' gradients, or None, to the inputs'


class Deferred(torch.autograd.Function):
    """`apply(make, differentiate, *inputs)`. It saves no tensor, so a checkpoint cannot tell what was fused."""

    @staticmethod
    def forward(ctx: Any, make: Callable[[], Any], differentiate: Differentiate, *inputs: Tensor | None) -> Any:
        ctx.set_materialize_grads(False)
        ctx.differentiate = differentiate
        return make()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *upstreams: Tensor | None) -> tuple[Tensor | None, ...]:
        if (differentiate := ctx.differentiate) is None:
            raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True")
        if not torch_internals.keeps_graph():
            ctx.differentiate = None
        with torch_internals.without_subclass_functions():
            return None, None, *differentiate(*upstreams)


def with_history_of(source: Tensor, make: Callable[[], Tensor]) -> Tensor:
    """Returns what `make` does, as a tensor whose gradient goes to `source` as that is now."""
    return Deferred.apply(make, _passed_on, source)


def _passed_on(gradient: Tensor | None) -> list[Tensor | None]:
    return [gradient]
