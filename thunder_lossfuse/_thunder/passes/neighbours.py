"""Finds the work beside a loss that nvFuser would do in the loss's own kernels, and a Triton kernel would not."""

from collections.abc import Iterator
from dataclasses import replace

from thunder.core import dtypes, prims
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_lossfuse._core.tensors import is_detached
from thunder_lossfuse._recognition.records import VIEWS
from thunder_lossfuse._thunder.operators import cross_entropy, has_a_result_for_each_class
from thunder_lossfuse._thunder.passes.absorb import ARITHMETIC, operands_read_by
from thunder_lossfuse._thunder.traces.dataflow import DETACH, tensor_outputs
from thunder_lossfuse._thunder.traces.knowledge import Knowledge
from thunder_lossfuse._thunder.traces.primitives import PAD
from thunder_lossfuse._thunder.traces.registry import is_operator
from thunder_lossfuse._thunder.traces.sites import walk

_FUSIBLE = ARITHMETIC | {
    getattr(prims, name) for name in ("convert_element_type", "exp", "log", "pow", "sum", "gather", "take_along_axis")
}


def with_neighbours_considered(trace: TraceCtx) -> Iterator[BoundSymbol]:
    """Marks the operators that nvFuser has nothing to fuse with."""
    flow = Knowledge(trace.bound_symbols)
    for bsym in trace.bound_symbols:
        if is_operator(bsym.sym):
            *operands, options = bsym.args
            options = replace(options, stands_alone=not _fusible_neighbours(bsym, flow))
            if bsym.sym is cross_entropy:
                options = replace(options, labels_stand_alone=_is_outside_regions(operands[1], flow))
            bsym = bsym.from_bsym(args=(*operands, options))
        yield bsym


def _fusible_neighbours(loss: BoundSymbol, flow: Knowledge) -> list[BoundSymbol]:
    """The operations that make or also read the loss's N×V operands, and those that read an N×V result."""
    found = []
    for operand in operands_read_by(loss, flow):
        base = _behind_views(operand.root.tensor, flow)
        found += [flow.producer(base), *_consumers(base, flow)]
    if has_a_result_for_each_class(loss):
        found += _consumers(loss.output, flow)
    return [bsym for bsym in found if bsym is not None and bsym is not loss and _is_fusible(bsym)]


def _is_outside_regions(tensor: TensorProxy, flow: Knowledge) -> bool:
    """Whether it is an input of the trace, padded labels, or a view of either."""
    producer = flow.producer(_behind_views(tensor, flow))
    return producer is None or producer.sym in (prims.unpack_trivial, PAD)


def _behind_views(tensor: TensorProxy, flow: Knowledge) -> TensorProxy:
    while earlier := flow.known(tensor).before(*VIEWS):
        tensor = earlier.tensor
    return tensor


def _consumers(tensor: TensorProxy, flow: Knowledge) -> Iterator[BoundSymbol]:
    """Looks through views, and leaves out what has no gradient to add, such as an accuracy."""
    for consumer in flow.consumers(tensor):
        for output in tensor_outputs(consumer)[:1]:
            stops_gradient = consumer.sym in DETACH or (is_detached(output) and not is_detached(tensor))
            if dtypes.is_float_dtype(output.dtype) and not stops_gradient:
                yield from _consumers(output, flow) if flow.known(output).before(*VIEWS) else (consumer,)


def _is_fusible(bsym: BoundSymbol) -> bool:
    return is_operator(bsym.sym) or any(inner.sym in _FUSIBLE for inner in walk(bsym))
