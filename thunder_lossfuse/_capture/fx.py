"""Keeps losses inside Thunder under `thunderfx`.

Its splitter judges each node by Thunder's own symbols, without asking any executor, and sends `kl_div` and every
signature that they refuse to Inductor. The wrapper below changes its answer only when `lossfuse_ex` is in use,
and for `thunder_lossfuse.functional`.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.fx
import torch.nn.functional as F
from thunder.core.trace import get_tracectx

from thunder_lossfuse import _internals, _kernels
from thunder_lossfuse._capture import source
from thunder_lossfuse._capture.dispatch import capture
from thunder_lossfuse._capture.signatures import FUNCTIONS, TWINS, Function
from thunder_lossfuse._environment import NVFUSER, backend_among
from thunder_lossfuse._registry import registry

_Check = Callable[[torch.fx.Node, dict[str, Any]], tuple[bool, Any]]
_CASTS = (torch.Tensor.half, torch.Tensor.bfloat16, torch.Tensor.double)
_PRODUCTS = (torch.mm, torch.addmm, torch.Tensor.mm, torch.Tensor.addmm)


def install() -> None:
    _internals.wrap_splitter_check(_aware_of_losses)
    _internals.torch_to_thunder[_call_in_checkpoint] = _call_in_checkpoint


def _callee(node: torch.fx.Node) -> Any:
    if node.op == "call_method":
        return getattr(torch.Tensor, str(node.target), None)
    return node.target if callable(node.target) else None


def caught_function(node: torch.fx.Node) -> Function | None:
    callee = _callee(node)
    return FUNCTIONS.get(TWINS.get(callee, callee))


def _aware_of_losses(stock_check: _Check, top_level: bool) -> _Check:
    def check(node: torch.fx.Node, thunder_options: dict[str, Any]) -> tuple[bool, Any]:
        executors = thunder_options.get("executors") or ()
        names = [getattr(executor, "name", executor) for executor in executors]

        def is_caught(node: torch.fx.Node) -> bool:
            return node.target in TWINS or (registry.name in names and caught_function(node) is not None)

        def suits_us(device: torch.device) -> bool:
            """Without either back end, Inductor is the better place for a loss on the GPU."""
            if device.type != "cuda" or NVFUSER in names:
                return device.type in ("cpu", "cuda")
            return backend_among(executors) != "nvfuser" and not _kernels.why_unavailable(device)

        if is_caught(node) and _is_ordinary_loss(node, suits_us):
            return True, None
        if registry.name in names and (_detaches_for_kl_div(node, suits_us) or _makes_logits(node, suits_us)):
            return True, None
        supported, reason = stock_check(node, thunder_options)
        if supported and top_level and node.target is torch.ops.higher_order.tag_activation_checkpoint:
            _redirect_losses(node, is_caught)
        return supported, reason

    return check


def _is_ordinary_loss(node: torch.fx.Node, suits_us: Callable[[torch.device], bool]) -> bool:
    """Whether the call is one that the checkers accept. The others are left to the splitter."""
    if caught_function(node) is None or node.kwargs.get("out") is not None:
        return False
    values = [operand.meta.get("example_value") for operand in node.all_input_nodes]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    return (
        len(tensors) == len(values)
        and all(_internals.stands_for_plain_tensor(tensor) for tensor in tensors)
        and len({tensor.device for tensor in tensors}) == 1
        and suits_us(tensors[0].device)
        and any(tensor.is_floating_point() for tensor in tensors)
    )


def _detaches_for_kl_div(node: torch.fx.Node, suits_us: Callable[[torch.device], bool]) -> bool:
    """A teacher's `detach` would go to Inductor, and cut the graph between the student's softmax and the loss."""
    if _callee(node) not in (torch.detach, torch.Tensor.detach):
        return False
    if not _internals.stands_for_plain_tensor(node.meta.get("example_value")):
        return False
    pending, seen = list(node.users), set(node.users)
    while pending:
        user = pending.pop()
        if (function := caught_function(user)) and function.loss == "kl_div" and _is_ordinary_loss(user, suits_us):
            return True
        pending += [later for later in user.users if later not in seen]
        seen.update(user.users)
    return False


def _makes_logits(node: torch.fx.Node, suits_us: Callable[[torch.device], bool]) -> bool:
    """Whether it is a part of a head that the splitter would refuse, cutting the linear layer off from its loss."""
    values: list[Any] = [each.meta.get("example_value") for each in (node, *node.all_input_nodes)]
    if node.kwargs or not all(_internals.stands_for_plain_tensor(each) and each.is_floating_point() for each in values):
        return False
    device, dtypes = values[0].device.type, [each.dtype for each in values]
    if node.target is F.linear:  # the splitter tries it without autocast, which fails for operands of two dtypes
        is_part = torch.is_autocast_enabled(device) and dtypes[0] is torch.get_autocast_dtype(device)
    else:  # Thunder runs these without knowing them, and so without autocast
        is_part = _callee(node) in _CASTS or (_callee(node) in _PRODUCTS and len(set(dtypes)) == 1)
    while is_part and len(node.users) == 1:
        (node,) = node.users
        if function := caught_function(node):
            return function.loss in ("cross_entropy", "log_softmax") and _is_ordinary_loss(node, suits_us)
        is_part = node.target is not F.linear
    return False


def _redirect_losses(checkpoint: torch.fx.Node, is_caught: Callable[[torch.fx.Node], bool]) -> None:
    """Thunder calls a checkpointed graph without its interpreter, so no lookaside would see these calls."""
    body = getattr(checkpoint.graph.owning_module, str(checkpoint.all_input_nodes[0].target))
    for node in body.graph.nodes:
        if is_caught(node):
            node.args = ([*FUNCTIONS, *TWINS].index(_callee(node)), source.of_node(node), *node.args)
            node.op, node.target = "call_function", _call_in_checkpoint
    body.recompile()


def _call_in_checkpoint(callee_index: int, called_at: str, /, *args: Any, **kwargs: Any) -> Any:
    callee = [*FUNCTIONS, *TWINS][callee_index]
    # The splitter also keeps a copy of the graph, which its reports run on real tensors.
    return capture(callee, called_at, args, kwargs) if get_tracectx() else callee(*args, **kwargs)
