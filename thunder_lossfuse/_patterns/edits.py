"""Tracing new operations, and putting them into a trace."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from thunder.core import prims
from thunder.core.compile_data import get_compile_data
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, TraceProvenance, from_trace, tracectx

from thunder_lossfuse._rules.operators import is_operator
from thunder_lossfuse._sites import walk


@contextmanager
def grad_enabled() -> Iterator[None]:
    """Thunder marks new tensors as detached if the traced function ended with gradients off."""
    compile_data = get_compile_data()
    before, compile_data.is_grad_enabled = compile_data.is_grad_enabled, True
    try:
        yield
    finally:
        compile_data.is_grad_enabled = before


@contextmanager
def recorded(trace: TraceCtx, like: BoundSymbol | None = None) -> Iterator[list[BoundSymbol]]:
    """The operations that are traced meanwhile, which are not added to the trace. They get the source of `like`."""
    bsyms: list[BoundSymbol] = []
    trace.push_scope(bsyms)
    with tracectx(trace), grad_enabled():
        yield bsyms
    trace.pop_scope()
    if like is not None:
        bsyms[:] = in_place_of(like, bsyms, {})


def with_operations(trace: TraceCtx, bsyms: Sequence[BoundSymbol], provenance: str) -> TraceCtx:
    result = from_trace(trace)
    result.bound_symbols = list(bsyms)
    result.set_provenance(TraceProvenance(provenance))
    return result


def in_place_of(bsym: BoundSymbol, traced: Sequence[BoundSymbol], renamed: dict[Any, TensorProxy]) -> list[BoundSymbol]:
    """What was traced, with the operator's source and tags."""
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
        while ready := next((each for each in waiting if is_ready(each) or each.sym is prims.unpack_trivial), None):
            waiting = [each for each in waiting if each is not ready]
            ordered.append(ready)
            missing -= _made_by(ready)
        if waiting and waiting[-1] is bsym and id(bsym) in fixed:
            return None
    return None if waiting else ordered


def _made_by(bsym: BoundSymbol) -> set[str]:
    return {value.name for value in bsym.flat_proxy_outs} - {value.name for value in bsym.flat_proxy_args}
