"""Runs a part of a split graph in eager PyTorch if its compiler cannot take it."""

import warnings
from collections.abc import Callable
from typing import Any

import torch.fx

from thunder_lossfuse import _internals, _torch_internals
from thunder_lossfuse._repairs.memory import UnsupportedWriteError

_READS_VALUES = "it reads the values of a tensor on the host, which Inductor cannot compile"


class _CompiledOrEager(torch.nn.Module):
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
            except _torch_internals.DataDependentOutputError:
                self.refusal = _READS_VALUES
            warnings.warn(f"thunder_lossfuse: a part of the graph runs in eager, as {self.refusal}", stacklevel=1)
        return self.original(*args)


def with_eager_in_reserve(stock_split: Callable[..., Any]) -> Callable[..., Any]:
    def split(graph_module: torch.fx.GraphModule, jit: Any, options: dict[str, Any], **rest: Any) -> Any:
        whole, info = stock_split(graph_module, jit, options, **rest)
        originals = _internals.original_parts(info)
        for name, part in list(whole.named_children()):
            if part in originals:
                setattr(whole, name, _CompiledOrEager(part, originals[part]))
        return whole, info

    return split


def refusals(subgraph_info: Any) -> dict[torch.fx.GraphModule, str]:
    """Why each part that runs in eager does so."""
    parts = (each for each in subgraph_info.split_graph_module.children() if isinstance(each, _CompiledOrEager))
    return {part.original: part.refusal for part in parts if part.refusal}
