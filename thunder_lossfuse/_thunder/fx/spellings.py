"""Respells what a newer Dynamo records as operators that Thunder lacks, which would cut a head off its loss."""

import operator
from typing import Any

import torch
import torch.fx
import torch.nn.functional as F

from thunder_lossfuse._platform import torch_internals
from thunder_lossfuse._thunder.fx.nodes import example_of


def respell(graph: torch.fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.target is torch.ops.aten.mT:
            node.target, node.args = torch.transpose, (node.args[0], -2, -1)
        elif node.target is torch.ops.aten.numpy_T:
            node.target, node.args = torch.permute, (node.args[0], tuple(reversed(range(example_of(node).ndim))))
        elif node.target is torch.rsub and len(node.args) == 2 and not node.kwargs:  # `1 - x` under a function mode
            node.target, node.args = operator.sub, node.args[::-1]
        elif node.target is torch.sym_sum:  # the length of a slice whose size is symbolic
            terms = node.args[0] if isinstance(node.args[0], (tuple, list)) else node.args
            if len(terms) == 2:
                node.target, node.args = operator.add, tuple(terms)
        elif named := torch_internals.chunked_loss_arguments(node.target, node.args):
            _as_linear_and_loss(node, named)


def _as_linear_and_loss(node: torch.fx.Node, named: dict[str, Any]) -> None:
    """`F.linear_cross_entropy` with options. Its operator ignores autocast, and may also return gradients."""
    operands = named["input"], named["linear_weight"], named["linear_bias"]
    losses = [node] if isinstance(example_of(node), torch.Tensor) else list(node.users)
    is_loss_alone = all(each is node or (each.target is operator.getitem and each.args[1] == 0) for each in losses)
    if not is_loss_alone or torch.is_autocast_enabled(example_of(operands[0]).device.type):
        return
    with node.graph.inserting_before(node):
        logits = node.graph.call_function(F.linear, operands)
    logits.meta = node.meta | {"example_value": F.linear(*[each and example_of(each) for each in operands])}
    options = {
        name: named[name] for name in ("weight", "ignore_index", "reduction", "label_smoothing") if name in named
    }
    for each in losses:
        each.target, each.args, each.kwargs = (
            F.cross_entropy,
            (logits, named["target"]),
            {"reduction": "none"} | options,
        )
    if node not in losses:
        node.graph.erase_node(node)
