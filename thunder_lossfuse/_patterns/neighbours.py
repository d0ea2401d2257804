"""Finds the work beside a loss that nvFuser would do in the loss's own kernels, and a Triton kernel would not."""

from collections.abc import Iterator

from thunder.core import dtypes, prims
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_lossfuse._patterns.dataflow import Dataflow, tensor_outputs
from thunder_lossfuse._patterns.steps import ARITHMETIC, DETACH, VIEWS, is_detached, step_before
from thunder_lossfuse._rules import kl_div, softmax
from thunder_lossfuse._rules.operators import is_operator
from thunder_lossfuse._sites import walk

_FUSIBLE = ARITHMETIC | {
    getattr(prims, name) for name in ("convert_element_type", "exp", "log", "pow", "sum", "gather", "take_along_axis")
}


def fusible_neighbours(loss: BoundSymbol, flow: Dataflow) -> list[BoundSymbol]:
    """The operations that make or also read the loss's N×V operands, and those that read an N×V result."""
    *operands, options = loss.args
    found = []
    for operand in operands[:2]:
        if not dtypes.is_float_dtype(operand.dtype):
            continue
        base = _behind_views(operand, flow)
        found += [flow.producer(base), *_readers(base, flow)]
    if loss.sym in (softmax.softmax, softmax.log_softmax) or (
        loss.sym is kl_div.kl_div and options.reduction == "none"
    ):
        found += _readers(loss.output, flow)
    return [bsym for bsym in found if bsym is not None and bsym is not loss and _is_fusible(bsym)]


def is_input(tensor: TensorProxy, flow: Dataflow) -> bool:
    """Whether it is an input of the trace, or a view of one."""
    producer = flow.producer(_behind_views(tensor, flow))
    return producer is None or producer.sym is prims.unpack_trivial


def _behind_views(tensor: TensorProxy, flow: Dataflow) -> TensorProxy:
    while (step := step_before(tensor, flow)) and step.kind in VIEWS:
        tensor = step.source
    return tensor


def _readers(tensor: TensorProxy, flow: Dataflow) -> Iterator[BoundSymbol]:
    """Looks through views, and leaves out what has no gradient to add, such as an accuracy."""
    for reader in flow.readers(tensor):
        for output in tensor_outputs(reader)[:1]:
            stops_gradient = reader.sym in DETACH or (is_detached(output) and not is_detached(tensor))
            if dtypes.is_float_dtype(output.dtype) and not stops_gradient:
                step = step_before(output, flow)
                yield from _readers(output, flow) if step and step.kind in VIEWS else (reader,)


def _is_fusible(bsym: BoundSymbol) -> bool:
    return is_operator(bsym.sym) or any(inner.sym in _FUSIBLE for inner in walk(bsym))
