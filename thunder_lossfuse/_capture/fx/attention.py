"""Runs attention that Thunder refuses in eager. Inductor would store its upstream gradient in another order."""

from collections.abc import Callable
from typing import Any

import torch
import torch.fx
import torch.nn.functional as F

from thunder_lossfuse import _internals
from thunder_lossfuse._capture.fx.nodes import callee_of, example_of
from thunder_lossfuse._repairs.attention import with_gradient_in

_NAMES = ("transpose", "permute", "movedim", "moveaxis", "swapaxes", "swapdims")
_PERMUTATIONS = [getattr(owner, name) for owner in (torch, torch.Tensor) for name in _NAMES]
_ORDER = "lossfuse_order"


def with_attention_in_eager(stock_split: Callable[..., Any]) -> Callable[..., Any]:
    def split(graph_module: torch.fx.GraphModule, jit: Any, options: dict[str, Any], **rest: Any) -> Any:
        # The split parts a call from its reader, but copies its `meta`.
        for node in _trained_attention(graph_module.graph):
            node.meta[_ORDER] = _order_of_reading(node)
        parts, info = stock_split(graph_module, jit, options, **rest)
        for part in _internals.parts_for_inductor(parts):
            if _trained_attention(part.graph):
                _add_hooks(part.graph_module)
                _internals.leave_uncompiled(part)
        return parts, info

    return split


def _trained_attention(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    calls = graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
    return [node for node in calls if example_of(node).requires_grad]


def _order_of_reading(node: torch.fx.Node) -> tuple[int, ...] | None:
    reader = next(iter(node.users)) if len(node.users) == 1 else None
    if reader is None or callee_of(reader) not in _PERMUTATIONS or reader.all_input_nodes != [node]:
        return None
    numbered = torch.empty(tuple(range(example_of(node).ndim)))  # each size is its dimension's number
    args, kwargs = torch.fx.map_arg((reader.args, reader.kwargs), lambda _: numbered)
    return tuple(callee_of(reader)(*args, **kwargs).shape)


def _add_hooks(part: torch.fx.GraphModule) -> None:
    for node in _trained_attention(part.graph):
        with part.graph.inserting_after(node):
            part.graph.call_function(with_gradient_in, (node.meta[_ORDER], node))
    part.recompile()
