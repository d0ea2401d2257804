"""What is done to a graph before, while and after `thunderfx` splits it."""

import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.fx
import torch.nn.functional as F

from thunder_lossfuse._platform import torch_internals
from thunder_lossfuse._recognition.records import Known
from thunder_lossfuse._recognition.steps import PERMUTATIONS
from thunder_lossfuse._recognition.table import recognize
from thunder_lossfuse._thunder import internals, patches
from thunder_lossfuse._thunder.fx.check import (
    call_in_checkpoint,
    callee_of,
    example_of,
    is_for_thunder,
    trains_dtensors,
)
from thunder_lossfuse._thunder.repairs.attention import attention, order_of
from thunder_lossfuse._thunder.repairs.writes import UnsupportedWriteError
from thunder_lossfuse._thunder.traces.registry import names_among, registry

_READS_VALUES = "it reads the values of a tensor on the host, which Inductor cannot compile"
_ORDER = "lossfuse_order"
_CONVERSIONS = ("from_local", "to_local", "redistribute")


def install() -> None:
    patches.around_splitter(_split)
    internals.torch_to_thunder[call_in_checkpoint] = call_in_checkpoint


def _split(stock: Callable[..., Any], module: torch.fx.GraphModule, jit: object, options: Any, **rest: object) -> Any:
    is_listed = registry.name in names_among(options.get("executors") or ())
    if is_listed:
        respell(module.graph)
        _note_attention_orders(module)
        _hide_conversions(module.graph)
    with patches.splitter_check(is_for_thunder):
        whole, info = stock(module, jit, options, **rest)
    if is_listed:
        for part in internals.parts_for_inductor(whole):
            # Inductor would get symbolic sizes, at which it cannot differentiate a DTensor's view.
            if _repair_attention(part.graph_module) or trains_dtensors(part.graph):
                internals.leave_uncompiled(part)
        _keep_eager_in_reserve(whole, info)
    return whole, info


def _hide_conversions(graph: torch.fx.Graph) -> None:
    """The splitter would give these to Thunder by their names, and Thunder has no gradient for them."""
    for node in graph.nodes if trains_dtensors(graph) else ():
        if node.op == "call_function" and any(name in getattr(node.target, "__name__", "") for name in _CONVERSIONS):
            node.target = _renamed(node.target)


def _renamed(conversion: Callable[..., Any]) -> Callable[..., Any]:
    def convert(*args: object, **kwargs: object) -> Any:
        return conversion(*args, **kwargs)

    return convert


def _note_attention_orders(module: torch.fx.GraphModule) -> None:
    """The split parts a call from the operation that reads its result, but copies its `meta`."""
    for node in (node for graph in _graphs_in(module) for node in _trained_attention(graph.graph)):
        user, *others = [*node.users] or [node]
        name = getattr(callee_of(user), "__name__", "")
        if name in PERMUTATIONS and user.args[:1] == (node,) and not others:
            args = Known(example_of(node)), *user.args[1:]
            node.meta[_ORDER] = order_of(recognize(name, example_of(user), args, user.kwargs))


def _repair_attention(part: torch.fx.GraphModule) -> bool:
    """Says whether the part must run in eager, as Inductor would store a grad_output in another order.

    Inside a checkpoint it keeps eager's order, if the checkpoint also permutes the result.
    """
    needs_eager = bool(_trained_attention(part.graph))
    for module in _graphs_in(part):
        for node in _trained_attention(module.graph):
            if module is part or node.meta.get(_ORDER) is None:
                node.target, node.args = attention, (node.meta.get(_ORDER), *node.args)
                module.recompile()
    return needs_eager


def _graphs_in(module: torch.fx.GraphModule) -> list[torch.fx.GraphModule]:
    """Its own, and those of its checkpoints."""
    return [layer for layer in module.modules() if isinstance(layer, torch.fx.GraphModule)]


def _trained_attention(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    calls = (node for node in graph.nodes if node.target is F.scaled_dot_product_attention)
    return [node for node in calls if example_of(node).requires_grad]


class _CompiledOrEager(torch.nn.Module):
    """Runs a part of the graph in eager PyTorch if its compiler cannot take it."""

    def __init__(self, compiled: torch.nn.Module, original: torch.fx.GraphModule) -> None:
        super().__init__()
        self.compiled, self.original, self.graph = compiled, original, original.graph
        self.refusal: str | None = None

    def forward(self, *args: Any) -> Any:
        if self.refusal is None:
            # Both errors come from the compilation, so nothing has run yet.
            try:
                return self.compiled(*args)
            except UnsupportedWriteError as error:
                self.refusal = str(error)
            except torch_internals.DataDependentOutputError:
                self.refusal = _READS_VALUES
            warnings.warn(f"thunder_lossfuse: a part of the graph runs in eager, as {self.refusal}", stacklevel=1)
        return self.original(*args)


def _keep_eager_in_reserve(whole: torch.nn.Module, subgraph_info: object) -> None:
    originals = internals.original_parts(subgraph_info)
    for name, part in list(whole.named_children()):
        if part in originals:
            setattr(whole, name, _CompiledOrEager(part, originals[part]))


def reasons_for_eager(subgraph_info: Any) -> dict[torch.fx.GraphModule, str]:
    parts = (child for child in subgraph_info.split_graph_module.children() if isinstance(child, _CompiledOrEager))
    return {part.original: part.refusal for part in parts if part.refusal}


def respell(graph: torch.fx.Graph) -> None:
    """A newer Dynamo records operators that Thunder lacks, which would cut a head off its loss."""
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
    is_loss_alone = all(loss is node or (loss.target is operator.getitem and loss.args[1] == 0) for loss in losses)
    if not is_loss_alone or torch.is_autocast_enabled(example_of(operands[0]).device.type):
        return
    with node.graph.inserting_before(node):
        logits = node.graph.call_function(F.linear, operands)
    logits.meta = node.meta | {"example_value": F.linear(*[operand and example_of(operand) for operand in operands])}
    options = {
        name: named[name] for name in ("weight", "ignore_index", "reduction", "label_smoothing") if name in named
    }
    for result in losses:
        result.target, result.args = F.cross_entropy, (logits, named["target"])
        result.kwargs = {"reduction": "none"} | options
    if node not in losses:
        node.graph.erase_node(node)
