"""Computes symbolic sizes apart from the tensors that have them, so that a size keeps no logits alive."""

from collections.abc import Iterator

from thunder.core import prims
from thunder.core.proxies import NumberProxy, TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_lossfuse._core.tensors import are_dense, are_static
from thunder_lossfuse._thunder.traces.sites import walk


def with_sizes_hoisted(trace: TraceCtx) -> Iterator[BoundSymbol]:
    """Thunder works out a view's sizes inside it. Dead-code elimination then drops all but a size's first maker."""
    known: set[str] = set()
    for bsym in trace.bound_symbols:
        for maker in (op for inner in walk(bsym) for op in _makers_of_sizes(inner) if op is not bsym):
            is_new = not any(result.name in known for result in maker.flat_proxy_outs)
            if is_new and all(arg.name in known for arg in maker.flat_proxy_args):
                known.update(result.name for result in maker.flat_proxy_outs)
                yield maker
        yield bsym
        known.update(result.name for result in bsym.flat_proxy_outs)
        tensor = bsym.output
        if bsym.sym is prims.unpack_trivial and isinstance(tensor, TensorProxy) and not are_static(*tensor.shape):
            known.update(size.name for size in tensor.shape if isinstance(size, NumberProxy))
            yield prims.shape.bind(tensor, output=tuple(tensor.shape))


def _makers_of_sizes(bsym: BoundSymbol) -> list[BoundSymbol]:
    """A slice and a reshape name their results' sizes anew, with no operation for that."""
    if bsym.sym is prims.slice_prim and all(map(are_dense, bsym.args[3:])):
        starts, ends = bsym.args[1:3]
    elif bsym.sym is prims.reshape:
        starts, ends = [0] * bsym.output.ndim, bsym.args[1]
    else:
        values = *bsym.flat_proxy_args, *bsym.flat_proxy_outs
        is_arithmetic = (
            bsym.sym.is_prim and bsym.flat_proxy_outs and all(isinstance(value, NumberProxy) for value in values)
        )
        return [bsym] if is_arithmetic else []
    dims = zip(ends, starts, bsym.output.shape, strict=True)
    return [prims.sub.bind(end, start, output=size) for end, start, size in dims if isinstance(size, NumberProxy)]
