"""Names our operations in the final traces."""

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, TraceTag

from thunder_lossfuse._sites import sites_within


def with_comments(trace: TraceCtx) -> list[BoundSymbol]:
    direction = " backward" if TraceTag.BACKWARD in trace.tags else ""
    named, bsyms = set(), []
    for bsym in trace.bound_symbols:
        sites = [site for site in sites_within(bsym) if not site.fallback]
        lines = [f"lossfuse: {s.loss}{direction}, {s.source}" for s in sites if bsym.sym.is_fusion or s not in named]
        named.update(sites)
        bsyms.append(bsym.from_bsym(header=lines) if lines else bsym)
    return bsyms
