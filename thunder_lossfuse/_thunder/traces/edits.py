"""Tracing new operations, and putting them into a trace."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from thunder.core import prims
from thunder.core.compile_data import get_compile_data
from thunder.core.langctxs import Languages, langctx
from thunder.core.proxies import ProxyTag, TensorProxy, variableify
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, TraceProvenance, from_trace, tracectx
from thunder.core.transform_common import Transform

from thunder_lossfuse._thunder.traces.dataflow import tensor_outputs
from thunder_lossfuse._thunder.traces.registry import is_operator
from thunder_lossfuse._thunder.traces.sites import walk

_Pass = Callable[[TraceCtx], TraceCtx]


@contextmanager
def recorded(trace: TraceCtx, like: BoundSymbol | None = None, in_prims: bool = False) -> Iterator[list[BoundSymbol]]:
    """Collects the operations that are traced meanwhile, apart from the trace. They get the source line of `like`."""
    bsyms: list[BoundSymbol] = []
    compile_data = get_compile_data()
    # Thunder would mark the new tensors as detached if the traced function ended with gradients off.
    was_enabled, compile_data.is_grad_enabled = compile_data.is_grad_enabled, True
    trace.push_scope(bsyms)
    try:
        with tracectx(trace), langctx(Languages.CLANG) if in_prims else nullcontext():
            yield bsyms
    finally:
        compile_data.is_grad_enabled = was_enabled
    trace.pop_scope()
    if like is not None:
        bsyms[:] = in_place_of(like, bsyms)


class PassTransform(Transform):
    """Changes the computation before Thunder differentiates it, and each final trace."""

    def __init__(self, before_autodiff: _Pass, at_the_end: _Pass = lambda trace: trace) -> None:
        self._before_autodiff, self._at_the_end = before_autodiff, at_the_end

    def transform_traces_pre_prologue(
        self, prologue: TraceCtx, trace: TraceCtx, epilogue: TraceCtx, **_: object
    ) -> Any:
        return prologue, self._before_autodiff(trace), epilogue

    def transform_trace_post_optimization(self, trace: TraceCtx, **_: object) -> TraceCtx:
        return self._at_the_end(trace)


def with_operations(trace: TraceCtx, bsyms: Sequence[BoundSymbol], provenance: str) -> TraceCtx:
    result = from_trace(trace)
    result.bound_symbols = list(bsyms)
    result.set_provenance(TraceProvenance(provenance))
    return result


def in_place_of(bsym: BoundSymbol, traced: Sequence[BoundSymbol], results: Iterable[Any] = ()) -> list[BoundSymbol]:
    """Gives what was traced the operator's source and tags. `results` pair new tensors with those that they replace."""
    renamed = {variableify(new): old for new, old in results}
    bsyms = [new.from_bsym_swap_proxies(renamed) for new in traced]
    for new in bsyms:
        new.source_filename, new.source_positions = bsym.source_filename, bsym.source_positions
        if is_operator(new.sym):
            new.tags |= bsym.tags
    return bsyms


def in_order(bsyms: Sequence[BoundSymbol], given: Sequence[BoundSymbol]) -> list[BoundSymbol] | None:
    """Delays each operation until its inputs exist. None for a cycle, or if a random one of the `given` moves."""
    fixed = {id(bsym) for bsym in given if any(prims.OpTags.RANDOM_OP in (b.sym.tags or ()) for b in walk(bsym))}
    missing = {name for bsym in bsyms for name in _made_by(bsym)}
    ordered: list[BoundSymbol] = []
    waiting: list[BoundSymbol] = []

    def is_ready(bsym: BoundSymbol) -> bool:
        return not any(value.name in missing for value in bsym.flat_proxy_args)

    for bsym in bsyms:
        waiting.append(bsym)
        while ready := next((inner for inner in waiting if is_ready(inner) or inner.sym is prims.unpack_trivial), None):
            waiting = [inner for inner in waiting if inner is not ready]
            ordered.append(ready)
            missing -= _made_by(ready)
        if waiting and waiting[-1] is bsym and id(bsym) in fixed:
            return None
    return None if waiting else ordered


def without_repeats(bsyms: Sequence[BoundSymbol], given: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    """Computes once what new prims repeat.

    Thunder copies repeats into several nvFuser regions in any order, and then fails on a cycle when it merges them.
    """
    old = {name for bsym in given for name in _made_by(bsym)}
    first: dict[Any, TensorProxy] = {}
    renamed, kept = dict[Any, TensorProxy](), []
    for bsym in bsyms:
        if any(variableify(arg) in renamed for arg in bsym.flat_proxy_args):
            bsym = bsym.from_bsym_swap_proxies(renamed)
        made = bsym.output
        if bsym.sym.is_prim and isinstance(made, TensorProxy) and _made_by(bsym) - old:
            earlier = first.setdefault((bsym.rhs, made.dtype, frozenset(made.tags)), made)
            if earlier is not made:
                renamed[variableify(made)] = earlier
                continue
        kept.append(bsym)
    return kept


def _made_by(bsym: BoundSymbol) -> set[str]:
    return {value.name for value in bsym.flat_proxy_outs} - {value.name for value in bsym.flat_proxy_args}


def opened(checkpoint: BoundSymbol) -> Sequence[BoundSymbol]:
    """Returns the checkpoint's operations, marked so that the backward pass computes their results again."""
    kept = {value.name for value in (*checkpoint.flat_proxy_args, *checkpoint.flat_proxy_outs)}
    for inner in checkpoint.subsymbols:
        for output in tensor_outputs(inner):
            if output.name not in kept:
                output.tags.add(ProxyTag.RECOMPUTE_IN_BACKWARD)
    return checkpoint.subsymbols
