"""Settles, once the whole backward pass is known, which gradients a chunked loss or an eager call computes."""

from collections.abc import Sequence
from typing import Any

from thunder.core.symbol import BoundSymbol

from thunder_lossfuse._backends import eager_call
from thunder_lossfuse._backends.linear import BACKWARDS, FORWARDS
from thunder_lossfuse._patterns.dataflow import Dataflow


def settle_chunked_gradients(bsyms: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    """Takes a joint forward and backward trace, or the trace of an inference."""
    if not any(bsym.sym in FORWARDS for bsym in bsyms):
        return list(bsyms)
    flow = Dataflow(bsyms)
    # Under a checkpoint, the backward pass belongs to a second forward pass, and the first prepares nothing.
    wanted = {bsym.kwargs["unit"].name: _are_read(bsym, flow) for bsym in bsyms if bsym.sym in BACKWARDS}
    return [_settled(bsym, wanted) if bsym.sym in FORWARDS | BACKWARDS else bsym for bsym in bsyms]


def settle_eager_calls(bsyms: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    if not any(bsym.sym is eager_call.FORWARD for bsym in bsyms):
        return list(bsyms)
    flow = Dataflow(bsyms)
    wanted = {bsym.args[1].name: _are_read(bsym, flow) for bsym in bsyms if bsym.sym is eager_call.BACKWARD}

    def settled(bsym: BoundSymbol) -> BoundSymbol:
        token = bsym.output[1] if bsym.sym is eager_call.FORWARD else bsym.args[1]
        trained = wanted.get(getattr(token, "name", ""), [False] * len(bsym.kwargs["trained"]))
        return bsym.from_bsym(kwargs=bsym.kwargs | {"trained": tuple(trained)})

    return [settled(bsym) if bsym.sym in (eager_call.FORWARD, eager_call.BACKWARD) else bsym for bsym in bsyms]


def _are_read(bsym: BoundSymbol, flow: Dataflow) -> list[bool]:
    return [output is not None and bool(flow.readers(output)) for output in bsym.output]


def _settled(bsym: BoundSymbol, wanted: dict[str, list[bool]]) -> BoundSymbol:
    unit = bsym.output[1] if bsym.sym in FORWARDS else bsym.kwargs["unit"]
    mask = wanted.get(getattr(unit, "name", ""), [False] * 3)

    def kept(values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(value if is_wanted else None for value, is_wanted in zip(values, mask, strict=True))

    kwargs = bsym.kwargs | {
        name: kept(bsym.kwargs[name]) for name in bsym.kwargs.keys() & {"gradient_dtypes", "prepared"}
    }
    return bsym.from_bsym(kwargs=kwargs, output=(*bsym.output[:-3], *kept(bsym.output[-3:])))
