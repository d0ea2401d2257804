"""For `explain`: what became of each loss in a compiled function."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import thunder
import thunder.torch as ltorch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx
from thunder.dynamo import ThunderCompiler
from thunder.extend import Executor

from thunder_lossfuse._core.report import Row, WalkLog, table
from thunder_lossfuse._ops.sharded import has_dtensor
from thunder_lossfuse._planner.costs import heads_table
from thunder_lossfuse._thunder import internals
from thunder_lossfuse._thunder.backends import chunks, eager_call
from thunder_lossfuse._thunder.backends.kernels import FORWARDS
from thunder_lossfuse._thunder.capture import source
from thunder_lossfuse._thunder.capture.functions import TORCH_FUNCTIONS
from thunder_lossfuse._thunder.fx.check import caught_function, example_of, trains_dtensors
from thunder_lossfuse._thunder.fx.split import reasons_for_eager
from thunder_lossfuse._thunder.nvfuser import NVFUSER
from thunder_lossfuse._thunder.passes.order import rewritten_trace
from thunder_lossfuse._thunder.traces.registry import is_operator, name_of
from thunder_lossfuse._thunder.traces.sites import Site, own_site, sites_within, walk

COMPILED_ATTRIBUTE = "_lossfuse_compiled"  # of a module that wraps a compiled function
_ON_DTENSORS = "an operand is a DTensor, and it is no reduced cross-entropy over sharded classes"


def explain_compiled(fn: Any) -> str | None:
    """Returns None if Thunder did not compile `fn`."""
    fn = getattr(fn, COMPILED_ATTRIBUTE, fn)
    backend = fn if isinstance(fn, ThunderCompiler) else internals.thunderfx_backend(fn)
    if backend is None and thunder.compile_data(fn) is None:
        return None
    if not (backend.subgraph_infos if backend else thunder.compile_stats(fn).last_traces):
        raise RuntimeError(
            "Call the compiled function before explain: Thunder compiles on the first call that has work for it"
        )
    rows = Counter(_rows_of_graphs(backend) if backend else _rows_of_jit(fn))
    parts = [part for info in backend.subgraph_infos for _, part in internals.jitted_parts(info)] if backend else [fn]
    heads = heads_table(log for part in parts if part is not None for log in _walk_logs(part))
    return table(rows, "No loss, softmax or logsumexp was found in the compiled function.", heads)


def _walk_logs(fn: Callable[..., Any]) -> list[WalkLog]:
    """Under a checkpoint, a head's two forward passes share one."""
    finals = (thunder.compile_stats(fn).last_traces or [])[-1:]
    operations = (inner for trace in finals for bsym in trace.bound_symbols for inner in walk(bsym))
    return list(dict.fromkeys(own.kwargs["query"].query.log for own in operations if own.sym is chunks.FORWARD))


def _rows_of_graphs(backend: ThunderCompiler) -> Iterator[Row]:
    for info in backend.subgraph_infos:
        refused = reasons_for_eager(info)
        for graph_module, jitted in internals.jitted_parts(info):
            if jitted is not None and graph_module not in refused:
                yield from _rows_of_jit(jitted)
                continue
            runs_on, note = "Inductor", "thunderfx sent this part of the graph to Inductor"
            if graph_module in refused:
                runs_on, note = "torch", f"this part of the graph runs uncompiled, as {refused[graph_module]}"
            elif trains_dtensors(graph_module.graph):
                runs_on, note = "torch", "this part of the graph runs uncompiled"
            for module in graph_module.modules():
                for node in module.graph.nodes if hasattr(module, "graph") else ():
                    if function := caught_function(node):
                        is_spread = has_dtensor([example_of(source) for source in node.all_input_nodes])
                        reason = f"{_ON_DTENSORS}; {note}" if is_spread else note
                        yield _row(Site(function.loss, source.of_node(node), fallback=reason), runs_on)


def _rows_of_jit(fn: Callable[..., Any]) -> Iterator[Row]:
    traces = thunder.compile_stats(fn).last_traces
    if not traces:
        return
    for bsym in rewritten_trace(traces).bound_symbols:
        for site in _sites(bsym, thunder.compile_data(fn)):
            yield _row(site, _backend(site, traces[-1]))


def _sites(bsym: BoundSymbol, compile_data: object) -> Iterator[Site]:
    if site := own_site(bsym) or _missed(bsym, compile_data):
        yield site
    elif bsym.sym is not ltorch.scaled_dot_product_attention:  # its softmax never runs by itself
        for inner in bsym.subsymbols:
            yield from _sites(inner, compile_data)


def _missed(bsym: BoundSymbol, compile_data: Any) -> Site | None:
    """Makes a site for a loss that has none."""
    if is_operator(bsym.sym):  # Thunder traced it again, without its tag
        return Site(name_of(bsym.sym), source.UNKNOWN, notes=["in a custom autograd function"])
    for callee, function in TORCH_FUNCTIONS.items():
        if bsym.sym is compile_data.executor_lookasides.get(callee):
            reason = f"the executor '{bsym.sym.executor.name}' replaces this function"
        elif bsym.sym is not internals.torch_to_thunder.get(callee):
            continue
        elif callee in compile_data.executor_lookasides:
            reason = "it is called inside another of Thunder's operations"
        else:
            reason = "lossfuse_ex is not in the executor list"
        return Site(function.loss, source.of_operation(bsym), fallback=reason)
    return None


def _backend(site: Site, final: TraceCtx) -> str:
    if site.fallback:
        return "other executors"
    ours = [bsym for bsym in final.bound_symbols if site in sites_within(bsym)]
    for operation in (inner for bsym in ours for inner in walk(bsym) if own_site(inner) is site):
        if operation.sym in FORWARDS or (operation.sym is chunks.FORWARD and chunks.uses_kernels(operation)):
            return "Triton"
        if operation.sym is eager_call.FORWARD and operation.kwargs["call"].uses_kernels:
            return "Triton"
    # A transform may wrap an executor's regions in its own, as for CUDA graphs.
    regions = [inner for bsym in ours for inner in walk(bsym) if inner.sym.is_fusion and site in sites_within(inner)]
    names = {region.sym.executor.name for region in regions if isinstance(region.sym.executor, Executor)}
    fusers = {"nvFuser" if name == NVFUSER else name for name in names}
    return ", ".join(sorted(fusers)) or ("torch" if ours else "unknown")


def _row(site: Site, backend: str) -> Row:
    note = f"fallback: {site.fallback}" if site.fallback else "; ".join(dict.fromkeys(site.notes))
    row = Row(site.loss, os.path.basename(site.source), ", ".join(site.fused) or "-", backend, note)
    return site.precision.added_to(row) if site.precision else row
