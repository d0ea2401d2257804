"""Catches the losses in a checkpointed graph, which Thunder calls without its interpreter or any lookaside."""

from collections.abc import Callable
from typing import Any

import torch.fx
from thunder.core.trace import get_tracectx

from thunder_lossfuse._capture import source
from thunder_lossfuse._capture.dispatch import capture
from thunder_lossfuse._capture.fx.nodes import callee_of
from thunder_lossfuse._capture.signatures import FUNCTIONS, TWINS


def redirect_losses(checkpoint: torch.fx.Node, is_caught: Callable[[torch.fx.Node], bool]) -> None:
    body = getattr(checkpoint.graph.owning_module, str(checkpoint.all_input_nodes[0].target))
    for node in body.graph.nodes:
        if is_caught(node):
            node.args = ([*FUNCTIONS, *TWINS].index(callee_of(node)), source.of_node(node), *node.args)
            node.op, node.target = "call_function", call_in_checkpoint
    body.recompile()


def call_in_checkpoint(callee_index: int, called_at: str, /, *args: Any, **kwargs: Any) -> Any:
    callee = [*FUNCTIONS, *TWINS][callee_index]
    # The splitter also keeps a copy of the graph, which its reports run on real tensors.
    return capture(callee, called_at, args, kwargs) if get_tracectx() else callee(*args, **kwargs)
