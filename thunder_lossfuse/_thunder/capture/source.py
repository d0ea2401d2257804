"""Finds the line of the user's program that called a loss, or wrote in place."""

import linecache
import re

import torch.fx
from thunder.core.compile_data import get_compile_data
from thunder.core.symbol import BoundSymbol

from thunder_lossfuse._thunder import internals

UNKNOWN = "unknown"
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_ASSIGNED = re.compile(r"(?:^|;) *(\w+) = ")
_LIBRARY_FILE = re.compile(r"[/\\](torch[/\\](nn|utils|amp|_dynamo)[/\\]|thunder_lossfuse[/\\]functional\.py)")


def of_node(node: torch.fx.Node) -> str:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return next((f"{file}:{line}" for file, line in reversed(frames) if not _LIBRARY_FILE.search(file)), UNKNOWN)


def of_traced_call() -> str:
    for module, file, line in internals.traced_frames():
        if file.startswith("<eval_with_key>"):
            return _of_generated_line(linecache.getline(file, line))
        if module.partition(".")[0] not in ("torch", "thunder") and not _LIBRARY_FILE.search(file):
            return f"{file}:{line}"
    return UNKNOWN


def _of_generated_line(code: str) -> str:
    """Under thunderfx Thunder traces code generated from a graph: a line for each node, which assigns its name.

    A write comes before that assignment, as in `x += y;  iadd = x`.
    """
    name = next(iter(_ASSIGNED.findall(code)), None)
    graph = getattr(getattr(get_compile_data(), "fn", None), "graph", None)
    return next((of_node(node) for node in getattr(graph, "nodes", ()) if node.name == name), UNKNOWN)


def of_operation(bsym: BoundSymbol) -> str:
    file, line = bsym.source_filename, getattr(bsym.source_positions, "lineno", bsym.source_positions)
    if not file or not line:
        return UNKNOWN
    return _of_generated_line(linecache.getline(file, line)) if file.startswith("<eval_with_key>") else f"{file}:{line}"
