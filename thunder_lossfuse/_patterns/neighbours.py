"""Finds the work beside a loss that nvFuser would do in the loss's own kernels, and a Triton kernel would not."""

from collections.abc import Iterator
from dataclasses import replace

from thunder.core import dtypes, prims
from thunder.core.langctxs import Languages, langctx
from thunder.core.proxies import TensorProxy, variableify
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, from_trace, tracectx

from thunder_lossfuse._backends.padding import PAD
from thunder_lossfuse._patterns.dataflow import Dataflow, tensor_outputs
from thunder_lossfuse._patterns.edits import grad_enabled, in_place_of
from thunder_lossfuse._patterns.products import WeightedSum, find_weighted_sum
from thunder_lossfuse._patterns.steps import ARITHMETIC, DETACH, VIEWS, is_detached, step_before
from thunder_lossfuse._rules import kl_div, softmax
from thunder_lossfuse._rules.cross_entropy import cross_entropy, takes_kernels
from thunder_lossfuse._rules.operators import is_operator
from thunder_lossfuse._sites import own_site, walk

_FUSIBLE = ARITHMETIC | {
    getattr(prims, name) for name in ("convert_element_type", "exp", "log", "pow", "sum", "gather", "take_along_axis")
}


def with_neighbours_considered(trace: TraceCtx) -> list[BoundSymbol]:
    """Marks the operators that nvFuser has nothing to fuse with, or merges a neighbour into their kernels."""
    flow = Dataflow(trace.bound_symbols)
    for position, bsym in enumerate(trace.bound_symbols):
        if not is_operator(bsym.sym):
            continue
        neighbours = _fusible_neighbours(bsym, flow)
        *operands, options = bsym.args
        options = replace(options, stands_alone=not neighbours)
        if bsym.sym is cross_entropy:
            options = replace(options, labels_stand_alone=_is_outside_regions(operands[1], flow))
        marked = bsym.from_bsym(args=(*operands, options))
        flow.replace(position, [marked])
        if match := find_weighted_sum(marked, flow):
            _merge(match, all(neighbour is match.product for neighbour in neighbours), flow, from_trace(trace))
    return flow.operations()


def _merge(match: WeightedSum, stands_alone: bool, flow: Dataflow, scratch: TraceCtx) -> None:
    """Only where the kernels would take the merged operation."""
    scores, *_, options = match.loss.args
    if not takes_kernels(scores, replace(options, stands_alone=stands_alone)):
        return
    originals = match.loss.output, match.total.output
    with tracectx(scratch), grad_enabled(), langctx(Languages.CLANG):
        results = match.trace()
    for original in (*originals, match.product.output):
        flow.replace(flow.position(original), [])
    renamed = {variableify(result): original for result, original in zip(results, originals, strict=True)}
    flow.replace(match.position, in_place_of(match.loss, scratch.bound_symbols, renamed))
    if site := own_site(match.loss):
        site.fused.append("weighted sum")


def _fusible_neighbours(loss: BoundSymbol, flow: Dataflow) -> list[BoundSymbol]:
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


def _is_outside_regions(tensor: TensorProxy, flow: Dataflow) -> bool:
    """Whether it is an input of the trace, padded labels, or a view of either."""
    producer = flow.producer(_behind_views(tensor, flow))
    return producer is None or producer.sym in (prims.unpack_trivial, PAD)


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
