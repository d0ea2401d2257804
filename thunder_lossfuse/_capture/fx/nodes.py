"""What the nodes of a graph from Dynamo call, hold and lead to."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.fx

from thunder_lossfuse._capture.signatures import FUNCTIONS, TWINS, Function

Nodes = set[torch.fx.Node]


def example_of(node: torch.fx.Node) -> Any:
    return node.meta.get("example_value")


def callee_of(node: torch.fx.Node) -> Any:
    if node.op == "call_method":
        return getattr(torch.Tensor, str(node.target), None)
    return node.target if callable(node.target) else None


def caught_function(node: torch.fx.Node) -> Function | None:
    callee = callee_of(node)
    return FUNCTIONS.get(TWINS.get(callee, callee))


def reachable(nodes: Iterable[torch.fx.Node], ahead: Callable[[torch.fx.Node], Iterable[torch.fx.Node]]) -> Nodes:
    pending, seen = list(nodes), set(nodes)
    while pending:
        found = set(ahead(pending.pop())) - seen
        pending += found
        seen |= found
    return seen
