"""The private names of the engines that wrap a head in autograd functions. tests/stacks fails when one moves."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from thunder_lossfuse._platform import torch_internals

# Functions that are `F.linear` with another way to store the weight or its gradient, by their modules.
unpatched = {
    "deepspeed.runtime.zero.linear": "LinearFunctionForZeroStage3",
    "torchtitan.models.common.linear.linear": "_LinearFunction",
}
linears: set[Callable[..., Any]] = {torch_internals.linear}
# The nodes of functions that pass a tensor and its gradient on as they are.
_PASSING = {
    ("torch.nn.parallel.distributed", "_DDPSink"),
    ("deepspeed.runtime.zero.parameter_offload", "PreBackwardFunctionForModule"),
    ("deepspeed.runtime.zero.parameter_offload", "PostBackwardFunctionModule"),
}


def show_linears_to(mode: type[TorchFunctionMode]) -> None:
    """A function mode sees no autograd function's `apply`, and inside one it is too late for a history of our own."""
    for name in unpatched.keys() & sys.modules.keys():
        if function := getattr(sys.modules[name], unpatched.pop(name, ""), None):
            function.apply = staticmethod(_overridable(function.apply, mode))


def _overridable(apply: Callable[..., Any], mode: type[TorchFunctionMode]) -> Callable[..., Any]:
    def linear(*operands: Tensor | None) -> Any:
        is_inside = any(isinstance(active, mode) for active in torch_internals.function_modes())
        is_seen = is_inside and has_torch_function(operands)
        return handle_torch_function(linear, operands, *operands) if is_seen else apply(*operands)

    linears.add(linear)
    return linear


def passes_on(node: Any) -> bool:
    """If so, it also passes on a gradient of None from now on, for which autograd would make zeros."""
    function = torch_internals.function_of(node)
    is_passing = function is not None and (function.__module__, function.__name__) in _PASSING
    if is_passing:
        node.set_materialize_grads(False)
    return is_passing


def takes_local_weight(module: nn.Module) -> bool:
    """Without gradients, transformers gives a split layer its shard as a plain tensor. It accepts a DTensor back."""
    return getattr(module.forward, "__module__", None) == "transformers.distributed.tensor_parallel"


def has_ligers_head(module: nn.Module) -> bool:
    return str(getattr(module.forward, "__module__", "")).startswith("liger_kernel.transformers.model.")
