"""Settles, once the whole backward pass is known, which gradients a chunked loss computes."""

from collections.abc import Sequence
from typing import Any

from thunder.core.symbol import BoundSymbol

from thunder_lossfuse._backends.linear import BACKWARDS, FORWARDS
from thunder_lossfuse._patterns.dataflow import Dataflow


def settle_chunked_gradients(bsyms: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    """Takes a joint forward and backward trace, or the trace of an inference."""
    if not any(bsym.sym in FORWARDS for bsym in bsyms):
        return list(bsyms)
    flow = Dataflow(bsyms)
    # Under a checkpoint, the backward pass belongs to a second forward pass, and the first prepares nothing.
    wanted = {
        bsym.kwargs["unit"].name: [output is not None and bool(flow.readers(output)) for output in bsym.output]
        for bsym in bsyms
        if bsym.sym in BACKWARDS
    }
    return [_settled(bsym, wanted) if bsym.sym in FORWARDS | BACKWARDS else bsym for bsym in bsyms]


def _settled(bsym: BoundSymbol, wanted: dict[str, list[bool]]) -> BoundSymbol:
    unit = bsym.output[1] if bsym.sym in FORWARDS else bsym.kwargs["unit"]
    mask = wanted.get(getattr(unit, "name", ""), [False] * 3)

    def kept(values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(value if is_wanted else None for value, is_wanted in zip(values, mask, strict=True))

    kwargs = bsym.kwargs | {
        name: kept(bsym.kwargs[name]) for name in bsym.kwargs.keys() & {"gradient_dtypes", "prepared"}
    }
    return bsym.from_bsym(kwargs=kwargs, output=(*bsym.output[:-3], *kept(bsym.output[-3:])))
