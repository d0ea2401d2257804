"""Holds the package's symbols, so that operators and back ends need not import the executor."""

from collections.abc import Callable
from typing import Any

from thunder.core import prims
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import Symbol
from thunder.extend import OperatorExecutor

# `lossfuse_ex` takes this name and these tables.
registry = OperatorExecutor("lossfuse")
OPERATORS: dict[str, Symbol] = {}  # the losses, by their names without a prefix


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

    def differentiate(tensor: TensorProxy, *args: Any) -> TensorProxy:
        result = symbol(tensor, *args)
        prims.put_grad(tensor, prims.get_grad(result))
        return result

    symbol = opaque(name, lambda tensor, *args: TensorProxy(like=tensor), run, differentiate)
    return symbol
