"""The Triton kernels and the fused head, each as two opaque operations in a trace."""

from collections.abc import Callable
from functools import partial
from typing import Any

from thunder.core.proxies import TensorProxy
from thunder.core.symbol import Symbol

from thunder_lossfuse._core.query import Head, Query, Readout
from thunder_lossfuse._core.tasks import CrossEntropy, Divergence, Softmax, Task, can_prepare
from thunder_lossfuse._kernels import calls
from thunder_lossfuse._thunder import decomposition
from thunder_lossfuse._thunder.traces.primitives import Backward, proxy_like
from thunder_lossfuse._thunder.traces.registry import opaque

_NAMES = {CrossEntropy: "cross_entropy", Softmax: "softmax", Divergence: "kl_div", Readout: "readout"}


class Constant:
    """Hides a query from Thunder, which would write its fields into the trace's source and build it at each call."""

    def __init__(self, query: Query) -> None:
        self.query = query


def keywords(task: Task) -> dict[str, Any]:
    """Returns the task's fields as a trace can hold them. It leaves out defaults, which would clutter the trace."""
    named = {}
    for name, value in task._asdict().items():
        default = task._field_defaults.get(name, NotImplemented)
        if type(value) is not type(default) or value != default:
            named[name] = Constant(value) if name == "query" else tuple(value) if isinstance(value, Head) else value
    return named


def readout_of(query: Query, logits: Any, teacher: Any = None, *vectors: Any, **named: Any) -> Readout:
    """In a trace, a head is a plain tuple."""
    logits, teacher = (Head(*value) if type(value) is tuple else value for value in (logits, teacher))
    return Readout(query, logits, teacher, *vectors, **named)


def _on_task(kind: type[Task], function: Callable[..., Any], /, **named: Any) -> Any:
    own = {name: named.pop(name) for name in kind._fields if name in named}
    return function(readout_of(own.pop("query").query, **own) if kind is Readout else kind(**own), **named)


def register(name: str, kind: type[Task], *functions: Callable[..., Any]) -> tuple[Symbol, Symbol]:
    """`functions` are the meta and the run of the forward, then of the backward. Each takes a task, then keywords."""
    called = [partial(_on_task, kind, function) for function in functions]
    return opaque(f"lossfuse_{name}", *called[:2]), opaque(f"lossfuse_{name}_backward", *called[2:])


def _forward_meta(task: Task, prepare: bool = False) -> tuple[TensorProxy | None, ...]:
    return tuple(calls.empty_outputs(task, partial(proxy_like, calls.differentiated(task)), prepare))


def _backward_meta(task: Task, **arguments: Any) -> TensorProxy:
    return TensorProxy(like=calls.differentiated(task, **arguments))


_OPERATIONS = {
    kind: register(f"triton_{name}", kind, _forward_meta, calls.forward, _backward_meta, calls.backward)
    for kind, name in _NAMES.items()
}
FORWARDS, BACKWARDS = map(frozenset, zip(*_OPERATIONS.values(), strict=True))


def trace(task: Task) -> tuple[Any, Backward]:
    run_forward, run_backward = _OPERATIONS[type(task)]
    # `passes.kernel_gradients` withdraws the request where no backward pass takes the gradient.
    result, stats, prepared = run_forward(**keywords(task), **({"prepare": True} if can_prepare(task) else {}))
    if isinstance(task, Readout):
        backward = partial(run_backward, stats=stats, prepared=prepared)
        return result, lambda weights, factor: (
            backward(**keywords(task._replace(weights=weights)), grad_output=factor),
        )
    saved = task._replace(logits=result) if isinstance(task, Softmax) and stats is None else task

    def differentiate(grad_output: TensorProxy) -> tuple[TensorProxy | None, ...]:
        gradient = partial(run_backward, **keywords(saved), stats=stats, grad_output=grad_output)
        if isinstance(task, Divergence):
            return gradient(wrt_input=True), gradient(wrt_input=False)
        if isinstance(task, Softmax):
            return (gradient(),)
        # Soft targets and their weights seldom need gradients, and Thunder removes these if they do not.
        return gradient(prepared=prepared), *(
            () if task.soft is None else decomposition.trace(task)[1](grad_output)[1:]
        )

    return result, differentiate
