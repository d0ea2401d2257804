"""What the nodes of a graph from Dynamo call, hold and lead to."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.fx

from thunder_lossfuse._ops.sharded import has_dtensor
from thunder_lossfuse._recognition.signatures import Function
from thunder_lossfuse._thunder.capture.functions import CAUGHT

Nodes = set[torch.fx.Node]


def example_of(node: torch.fx.Node) -> Any:
    return node.meta.get("example_value")


def callee_of(node: torch.fx.Node) -> Any:
    if node.op == "call_method":
        return getattr(torch.Tensor, str(node.target), None)
    return node.target if callable(node.target) else None


def caught_function(node: torch.fx.Node) -> Function | None:
    return CAUGHT.get(callee_of(node))


def reachable(nodes: Iterable[torch.fx.Node], ahead: Callable[[torch.fx.Node], Iterable[torch.fx.Node]]) -> Nodes:
    pending, seen = list(nodes), set(nodes)
    while pending:
        found = set(ahead(pending.pop())) - seen
        pending += found
        seen |= found
    return seen


def trains_dtensors(graph: torch.fx.Graph) -> bool:
    examples = [example_of(node) for node in graph.nodes]
    return any(has_dtensor([each]) and each.requires_grad for each in examples)
