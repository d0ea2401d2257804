"""Drops the gradients of a chunked loss or an eager call that nothing reads, once the whole backward pass is known."""

from collections.abc import Sequence
from typing import Any

from thunder.core.symbol import BoundSymbol

from thunder_lossfuse._thunder.backends import chunks, eager_call
from thunder_lossfuse._thunder.traces.dataflow import Dataflow

# A forward operation returns its result, and then a tensor that links it to its backward. A chunked one goes on with
# the operands that its backward takes, and the prepared gradients.
_FORWARDS, _BACKWARDS = {*chunks.FORWARDS, eager_call.FORWARD}, {*chunks.BACKWARDS, eager_call.BACKWARD}
_ONE_FOR_EACH_OPERAND = {"gradient_dtypes", "prepared", "trained"}  # among the keywords


def without_unread_gradients(bsyms: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    flow = Dataflow(bsyms)
    # Under a checkpoint, the backward pass belongs to a second forward pass, and the first prepares nothing.
    wanted = {
        _link(bsym): {place for place, each in enumerate(bsym.output) if each is not None and flow.consumers(each)}
        for bsym in bsyms
        if bsym.sym in _BACKWARDS
    }
    ours = _FORWARDS | _BACKWARDS
    return [_with_only(wanted.get(_link(bsym), set()), bsym) if bsym.sym in ours else bsym for bsym in bsyms]


def _link(bsym: BoundSymbol) -> str:
    link = bsym.args[1] if bsym.sym is eager_call.BACKWARD else bsym.kwargs.get("link", bsym.output[1])
    return getattr(link, "name", "")


def _with_only(wanted: set[int], bsym: BoundSymbol) -> BoundSymbol:
    def kept(values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(value if place in wanted else None for place, value in enumerate(values))

    kwargs = {name: kept(value) if name in _ONE_FOR_EACH_OPERAND else value for name, value in bsym.kwargs.items()}
    first = 3 if bsym.sym in _FORWARDS else 0
    return bsym.from_bsym(kwargs=kwargs, output=(*bsym.output[:first], *kept(bsym.output[first:])))
