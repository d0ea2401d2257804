"""Holds the package's symbols, so that rules and back ends need not import the executor."""

from collections.abc import Callable
from typing import Any

from thunder.core.symbol import Symbol
from thunder.extend import OperatorExecutor

# `lossfuse_ex` takes this name and these tables.
registry = OperatorExecutor("lossfuse")


def opaque(
    name: str, meta: Callable[..., Any], run: Callable[..., Any], grad: Callable[..., Any] | None = None
) -> Symbol:
    """Registers an operation that no executor fuses; `run` computes it on real tensors."""
    symbol = registry.register_operator(name, meta=meta, fn=run)
    registry.register_implementation(symbol, symbol, grad_transform=grad)
    return symbol
