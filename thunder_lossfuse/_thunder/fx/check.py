"""Answers for the splitter of `thunderfx`.

It judges each node by Thunder's own symbols, without asking any executor, and sends `kl_div` and every signature that
they refuse to Inductor. The answer changes only when `lossfuse_ex` is in use, and for `thunder_lossfuse.functional`.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.fx
import torch.nn.functional as F
from thunder.core.trace import get_tracectx

from thunder_lossfuse import _kernels
from thunder_lossfuse._ops.sharded import has_dtensor
from thunder_lossfuse._platform import torch_internals
from thunder_lossfuse._recognition.signatures import Function
from thunder_lossfuse._thunder.capture import dtensors, source
from thunder_lossfuse._thunder.capture.dispatch import capture
from thunder_lossfuse._thunder.capture.functions import CAUGHT, OWN_FUNCTIONS
from thunder_lossfuse._thunder.nvfuser import NVFUSER
from thunder_lossfuse._thunder.traces.registry import names_among, registry, requested_backend

Nodes = set[torch.fx.Node]
_Check = Callable[[torch.fx.Node, dict[str, Any]], tuple[bool, Any]]
_LOSSES = ("cross_entropy", "log_softmax", "logsumexp", "kl_div")  # a softmax alone is mostly attention
_CASTS = (torch.Tensor.half, torch.Tensor.bfloat16, torch.Tensor.double)
_OF_ONE_DTYPE = [getattr(owner, name) for owner in (torch, torch.Tensor) for name in ("mm", "addmm", "logaddexp")]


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
    return any(has_dtensor([example]) and example.requires_grad for example in examples)


def is_for_thunder(stock_check: _Check, is_top_level: bool, node: torch.fx.Node, options: Any) -> tuple[bool, Any]:
    executors = options.get("executors") or ()
    names = names_among(executors)

    def is_caught(node: torch.fx.Node) -> bool:
        return node.target in OWN_FUNCTIONS or (registry.name in names and caught_function(node) is not None)

    def suits_us(device: torch.device) -> bool:
        """Without either back end, Inductor is the better place for a loss on the GPU."""
        if device.type != "cuda" or NVFUSER in names:
            return device.type in ("cpu", "cuda")
        return requested_backend(executors) != "nvfuser" and not _kernels.why_unavailable(device)

    if is_caught(node) and (_is_ordinary_loss(node, suits_us) or _is_sharded_loss(node)):
        return True, None
    if registry.name in names and _spreads_beyond_thunder(node):
        return False, None
    if registry.name in names and (_detaches_near_a_loss(node, suits_us) or _makes_logits(node, suits_us)):
        return True, None
    if registry.name in names and is_top_level and _hides_a_diagonal(node, suits_us):
        return True, None
    supported, reason = stock_check(node, options)
    if supported and is_top_level and node.target is torch.ops.higher_order.tag_activation_checkpoint:
        _redirect_losses(node, is_caught)
    return supported, reason


def _is_ordinary_loss(node: torch.fx.Node, suits_us: Callable[[torch.device], bool]) -> bool:
    """Whether the call is one that the checkers accept. The others are left to the splitter."""
    if caught_function(node) is None or node.kwargs.get("out") is not None:
        return False
    values = [example_of(operand) for operand in node.all_input_nodes]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    return (
        len(tensors) == len(values)
        and all(torch_internals.stands_for_plain_tensor(tensor) for tensor in tensors)
        and len({tensor.device for tensor in tensors}) == 1
        and suits_us(tensors[0].device)
        and any(tensor.is_floating_point() for tensor in tensors)
    )


def _is_sharded_loss(node: torch.fx.Node) -> bool:
    """It must be reduced: Thunder refuses a DTensor as grad_output unless it has the result's strides."""
    examples: Any = torch.fx.map_arg((node.args, node.kwargs), example_of)
    named = dtensors.sharded_call(callee_of(node), *examples)
    return named is not None and named.get("reduction", "none") != "none"


def _spreads_beyond_thunder(node: torch.fx.Node) -> bool:
    """Whether it trains through a DTensor or prepares one for a loss. The splitter accepts casts that then raise."""
    examples = [example_of(source) for source in node.all_input_nodes]
    spread = [example for example in examples if has_dtensor([example])]
    if any(example.requires_grad for example in spread):
        return True
    return bool(spread) and any(map(caught_function, reachable([node], _users_before_a_layer)))


def _users_before_a_layer(node: torch.fx.Node) -> list[torch.fx.Node]:
    return [user for user in node.users if user.target is not F.linear]


def _has_a_loss(nodes: Nodes, suits_us: Callable[[torch.device], bool]) -> bool:
    caught = (node for node in nodes if (function := caught_function(node)) and function.loss in _LOSSES)
    return any(_is_ordinary_loss(node, suits_us) for node in caught)


def _detaches_near_a_loss(node: torch.fx.Node, suits_us: Callable[[torch.device], bool]) -> bool:
    """Such a `detach` would go to Inductor, and cut a teacher or a logged statistic off from the loss."""
    if callee_of(node) not in (torch.detach, torch.Tensor.detach):
        return False
    if not torch_internals.stands_for_plain_tensor(example_of(node)):
        return False
    later = reachable([node], lambda source: source.users)
    sources = reachable([node], lambda source: () if source.target is F.linear else source.all_input_nodes)
    return _has_a_loss(later | reachable(sources, _users_before_a_layer), suits_us)


def _makes_logits(node: torch.fx.Node, suits_us: Callable[[torch.device], bool]) -> bool:
    """Whether it is a part of a head that the splitter would refuse, cutting the linear layer off from its loss."""
    values = [example_of(source) for source in (node, *node.all_input_nodes)]
    if node.kwargs or not all(
        torch_internals.stands_for_plain_tensor(value) and value.is_floating_point() for value in values
    ):
        return False
    device, dtypes = values[0].device.type, [value.dtype for value in values]
    if node.target is F.linear:  # the splitter tries it without autocast, which fails for operands of two dtypes
        is_part = torch.is_autocast_enabled(device) and dtypes[0] is torch.get_autocast_dtype(device)
    else:  # Thunder runs these without knowing them, and so without autocast
        is_part = callee_of(node) in _CASTS or (callee_of(node) in _OF_ONE_DTYPE and len(set(dtypes)) == 1)
    return is_part and _has_a_loss(reachable([node], _users_before_a_layer), suits_us)


def _hides_a_diagonal(node: torch.fx.Node, suits_us: Callable[[torch.device], bool]) -> bool:
    """Thunder knows these two only through our lookasides, in their plainest forms."""
    is_eye = node.target is torch.eye and node.kwargs.keys() <= {"dtype", "device"} and not node.all_input_nodes
    is_fill = callee_of(node) is torch.Tensor.fill_diagonal_ and len(node.args) == 2 and not node.kwargs
    if not (is_eye or is_fill) or not torch_internals.stands_for_plain_tensor(example := example_of(node)):
        return False
    written = node.all_input_nodes[:1]  # later operations may read that in its place
    return example.ndim == 2 and _has_a_loss(reachable([node, *written], _users_before_a_layer), suits_us)


def _redirect_losses(checkpoint: torch.fx.Node, is_caught: Callable[[torch.fx.Node], bool]) -> None:
    """Thunder calls a checkpointed graph without its interpreter, and so without any lookaside."""
    body = getattr(checkpoint.graph.owning_module, str(checkpoint.all_input_nodes[0].target))
    for node in body.graph.nodes:
        if is_caught(node):
            node.args = ([*CAUGHT].index(callee_of(node)), source.of_node(node), *node.args)
            node.op, node.target = "call_function", call_in_checkpoint
    body.recompile()


def call_in_checkpoint(callee_index: int, called_at: str, /, *args: object, **kwargs: object) -> Any:
    callee = [*CAUGHT][callee_index]
    # The splitter also keeps a copy of the graph, which its reports run on real tensors.
    return capture(callee, called_at, args, kwargs) if get_tracectx() else callee(*args, **kwargs)
