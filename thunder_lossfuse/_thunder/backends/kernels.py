"""The Triton kernels as opaque operations in a trace."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import Any

from thunder.core.proxies import TensorProxy
from thunder.core.symbol import Symbol

from thunder_lossfuse._core.tasks import CrossEntropy, Divergence, Head, Readout, Softmax, Task, can_prepare
from thunder_lossfuse._kernels.calls import backward, differentiated, empty_outputs, forward, leading_operand
from thunder_lossfuse._thunder import decomposition
from thunder_lossfuse._thunder.traces.primitives import Backward, proxy_like
from thunder_lossfuse._thunder.traces.registry import opaque

_NAMES = {CrossEntropy: "cross_entropy", Softmax: "softmax", Divergence: "kl_div", Readout: "readout"}


def register(name: str, on_task: Callable[..., Any], *functions: Callable[..., Any]) -> tuple[Symbol, Symbol]:
    """`functions` are the meta and the run of the forward, then of the backward. `on_task` gives each its task."""
    called = [partial(on_task, each) for each in functions]
    return opaque(f"lossfuse_{name}", *called[:2]), opaque(f"lossfuse_{name}_backward", *called[2:])


def _on_task(kind: type[Task]) -> Callable[..., Any]:
    """Both operations take the task's fields as keywords, beside their own."""
    names, defaults = zip(*((field.name, field.default) for field in fields(kind)), strict=True)
    return lambda function, /, **named: function(kind(*map(named.pop, names, defaults)), **named)


def _forward_meta(task: Task, prepare: bool = False) -> tuple[TensorProxy | None, ...]:
    return tuple(empty_outputs(task, partial(proxy_like, leading_operand(task)), prepare))


def _backward_meta(task: Task, **arguments: Any) -> TensorProxy:
    return TensorProxy(like=differentiated(task, **arguments))


_OPERATIONS = {
    kind: register(f"triton_{name}", _on_task(kind), _forward_meta, forward, _backward_meta, backward)
    for kind, name in _NAMES.items()
}
FORWARDS, BACKWARDS = map(frozenset, zip(*_OPERATIONS.values(), strict=True))


def keywords(task: Task | Head) -> dict[str, Any]:
    """Returns the task's fields but for defaults, which would clutter the trace and be built again at each call."""
    given = {field.name: (getattr(task, field.name), field.default) for field in fields(task)}
    return {
        name: value for name, (value, default) in given.items() if type(value) is not type(default) or value != default
    }


def trace(task: Task) -> tuple[Any, Backward]:
    run_forward, run_backward = _OPERATIONS[type(task)]
    # `passes.kernel_gradients` withdraws the request where no backward pass takes the gradient.
    request = {"prepare": True} if can_prepare(task) else {}
    result, stats, prepared, products = run_forward(**keywords(task), **request)
    if isinstance(task, Readout):
        return result, lambda weights, factor: (
            run_backward(**keywords(replace(task, weights=weights)), stats=stats, upstream=factor, prepared=prepared),
        )
    saved = replace(task, logits=result) if isinstance(task, Softmax) and stats is None else task

    def differentiate(upstream: TensorProxy, products_upstream: TensorProxy | None = None) -> tuple[TensorProxy, ...]:
        gradient = partial(run_backward, **keywords(saved), stats=stats, upstream=upstream)
        if isinstance(task, Divergence):
            return gradient(for_input=True), gradient(for_input=False)
        if isinstance(task, Softmax):
            return (gradient(),)
        for_logits = gradient(prepared=prepared, products_upstream=products_upstream)
        # Soft targets and their weights seldom need gradients, and Thunder removes these if they do not.
        return for_logits, *(() if task.soft is None else decomposition.trace(task)[1](upstream)[1:])

    return (result if products is None else (result, products)), differentiate
