"""Lets `thunderfx` train through DTensors, by leaving to torch what Thunder cannot differentiate."""

from collections.abc import Callable
from typing import Any

import torch.fx

from thunder_lossfuse import _internals
from thunder_lossfuse._capture.fx.nodes import example_of
from thunder_lossfuse._library.sharded import has_dtensor

_CONVERSIONS = ("from_local", "to_local", "redistribute")


def aware_of_dtensors(stock_split: Callable[..., Any]) -> Callable[..., Any]:
    def split(graph_module: torch.fx.GraphModule, jit: Any, options: dict[str, Any], **rest: Any) -> Any:
        if not trains_dtensors(graph_module.graph):
            return stock_split(graph_module, jit, options, **rest)
        # The splitter would give these to Thunder by their names, and Thunder has no gradient for them.
        for node in graph_module.graph.nodes:
            if node.op == "call_function" and any(
                each in getattr(node.target, "__name__", "") for each in _CONVERSIONS
            ):
                node.target = _renamed(node.target)
        parts, info = stock_split(graph_module, jit, options, **rest)
        # Inductor would get symbolic sizes, at which it cannot differentiate a DTensor's view.
        for part in _internals.parts_for_inductor(parts):
            if trains_dtensors(part.graph):
                _internals.leave_uncompiled(part)
        return parts, info

    return split


def trains_dtensors(graph: torch.fx.Graph) -> bool:
    examples = [example_of(node) for node in graph.nodes]
    return any(has_dtensor([each]) and each.requires_grad for each in examples)


def _renamed(conversion: Callable[..., Any]) -> Callable[..., Any]:
    def convert(*args: Any, **kwargs: Any) -> Any:
        return conversion(*args, **kwargs)

    return convert
