"""Turns a rule into a Thunder operator with an execution transform and a gradient transform."""

from collections.abc import Callable
from typing import Any

import thunder.torch as ltorch
from thunder.core import prims
from thunder.core.langctxs import Languages, langctx
from thunder.core.proxies import TensorProxy
from thunder.core.pytree import tree_map
from thunder.core.symbol import Symbol
from thunder.core.trace import get_tracectx
from thunder.core.utils import sequencify

from thunder_lossfuse._thunder.traces.environment import nvfuser_runs_on
from thunder_lossfuse._thunder.traces.primitives import Backward
from thunder_lossfuse._thunder.traces.registry import OPERATORS, registry

Rule = Callable[..., tuple[Any, Backward]]


def operator(rule: Rule, name: str = "") -> Symbol:
    """Registers `rule(*tensors, options) -> (result, backward)` as `lossfuse_<name>`, by default the rule's own.

    The symbol is a prim, so no other executor looks inside and Thunder never differentiates the forward formula.
    """
    in_prims = langctx(Languages.CLANG)  # makes `a * b` emit a prim

    def meta(*args: Any) -> Any:
        trace = get_tracectx()
        trace.push_scope([])  # inside a prim, Thunder lets only prims be called
        try:
            return in_prims(rule)(*args)[0]
        finally:
            trace.pop_scope()

    def execute(*args: Any) -> Any:
        return tree_map(_with_eager_layout, in_prims(rule)(*args)[0])

    def differentiate(*args: Any) -> Any:
        result, backward = in_prims(rule)(*args)
        result = tree_map(_with_eager_layout, result)
        gradients = in_prims(backward)(*map(prims.get_grad, sequencify(result)))
        for given, found in zip(args, gradients, strict=False):
            for operand, gradient in zip(given, found, strict=True) if type(found) is tuple else [(given, found)]:
                if gradient is not None:
                    prims.put_grad(operand, gradient)
        return result

    symbol = registry.register_operator(f"lossfuse_{name or rule.__name__}", meta=meta, fn=execute)
    registry.register_implementation(symbol, execution_transform=execute, grad_transform=differentiate)
    OPERATORS[name or rule.__name__] = symbol
    return symbol


def _with_eager_layout(result: TensorProxy) -> TensorProxy:
    # torch's pointwise ops keep a transposed input's strides, and a later `view` would fail on them.
    if result.ndim < 2 or nvfuser_runs_on(result.device):
        return result
    return ltorch.contiguous(result)
