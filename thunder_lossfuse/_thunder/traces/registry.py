"""The package's symbols, which operators need without the executor; and the executors of the compilation."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from thunder.core import dtypes, prims
from thunder.core.compile_data import get_compile_data
from thunder.core.devices import Device, DeviceType
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import Symbol
from thunder.extend import Executor, OperatorExecutor

from thunder_lossfuse._core.query import Head
from thunder_lossfuse._core.report import PrecisionLog
from thunder_lossfuse._recognition.derived import joined_shape
from thunder_lossfuse._recognition.records import Derivation
from thunder_lossfuse._thunder.nvfuser import NVFUSER
from thunder_lossfuse._thunder.traces.sites import Site

# `lossfuse_ex` takes this name and these tables.
registry = OperatorExecutor("lossfuse")
OPERATORS: dict[str, Symbol] = {}  # the losses, by their names without a prefix


def _logits_of_heads(heads: Sequence[Sequence[TensorProxy | None]], derivation: Derivation) -> TensorProxy:
    shape = joined_shape([Head(*head) for head in heads], derivation.dim)
    return TensorProxy(like=heads[0][0], shape=shape, dtype=dtypes.to_dtype(derivation.dtype))


# Nothing runs it: a trace keeps it only until it is merged into the losses that read it.
DERIVED = registry.register_operator("lossfuse_derived", meta=_logits_of_heads)


def is_operator(symbol: Symbol) -> bool:
    return OPERATORS.get(name_of(symbol)) is symbol


def name_of(symbol: Symbol) -> str:
    return symbol.name.removeprefix("lossfuse_")


def opaque(
    name: str, meta: Callable[..., Any], run: Callable[..., Any], grad: Callable[..., Any] | None = None
) -> Symbol:
    """Registers an operation that no executor fuses; `run` computes it on real tensors."""
    symbol = registry.register_operator(name, meta=meta, fn=run)
    registry.register_implementation(symbol, symbol, grad_transform=grad)
    return symbol


def pass_through(name: str, run: Callable[..., Any]) -> Symbol:
    """Registers an opaque operator whose result equals its first argument; `run` computes it on real tensors."""

    def differentiate(tensor: TensorProxy, *args: object) -> TensorProxy:
        result = symbol(tensor, *args)
        prims.put_grad(tensor, prims.get_grad(result))
        return result

    symbol = opaque(name, lambda tensor, *args: TensorProxy(like=tensor), run, differentiate)
    return symbol


def active_executors() -> tuple[Executor, ...]:
    compile_data = get_compile_data()
    return () if compile_data is None else tuple(compile_data.executors_list)


def names_among(executors: Iterable[Executor | str]) -> list[str]:
    return [getattr(executor, "name", executor) for executor in executors]


def requested_backend(executors: Iterable[Executor | str] | None = None) -> str:
    """Returns the `backend` that the user gave the executor, in this list or else in the compilation's."""
    listed = active_executors() if executors is None else executors
    return next((getattr(executor, "backend", "auto") for executor in listed if executor == registry), "auto")


def requested(option: Literal["memory_budget", "grad_precision"]) -> Any:
    """Returns what the user gave the executor of this compilation."""
    return next((getattr(executor, option, None) for executor in active_executors() if executor == registry), None)


def head_options(sites: Sequence[Site]) -> dict[str, Any]:
    """Returns the fields of a head's query that its calls give, or else the executor. The sites get its log."""
    budget = next(filter(None, (site.memory_budget for site in sites)), requested("memory_budget"))
    permits_fp8 = requested("grad_precision") or any(site.grad_precision for site in sites)
    precision = PrecisionLog() if permits_fp8 else None
    for site in sites:
        site.precision = precision
    return {"memory_budget": budget, "precision": precision}


def earlier_executors() -> tuple[Executor, ...]:
    executors = active_executors()
    return executors[: executors.index(registry)]


def is_from_another_graph(name: str) -> bool:
    """Under thunderfx, whether the trace's input of this name is the result of differentiable work."""
    nodes = getattr(getattr(get_compile_data().fn, "graph", None), "nodes", ())
    examples = [node.meta.get("example_value") for node in nodes if node.op == "placeholder" and node.name == name]
    return not all(getattr(example, "is_leaf", True) for example in examples)


def is_gpu(device: Device) -> bool:
    return device.devicetype is DeviceType.CUDA


def nvfuser_runs_on(device: Device) -> bool:
    return is_gpu(device) and any(executor.name == NVFUSER for executor in active_executors())
