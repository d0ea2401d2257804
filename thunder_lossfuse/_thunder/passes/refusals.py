"""Why a linear layer or a softmax stays separate from its loss, where the reason lies in the rest of the program."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence

import thunder.torch as ltorch
from thunder.core import dtypes, prims
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_lossfuse._recognition.layers import why_not_in_chunks
from thunder_lossfuse._recognition.logits import Logits
from thunder_lossfuse._recognition.records import ADJUSTMENTS, SOFTMAXES, VIEWS, Kind, Known, Step
from thunder_lossfuse._thunder import operators
from thunder_lossfuse._thunder.backends.choice import why_no_chunks
from thunder_lossfuse._thunder.operators import linear_readout
from thunder_lossfuse._thunder.traces.dataflow import tensor_inputs, tensor_outputs
from thunder_lossfuse._thunder.traces.knowledge import Knowledge
from thunder_lossfuse._thunder.traces.registry import earlier_executors, is_from_another_graph, is_operator, name_of
from thunder_lossfuse._thunder.traces.sites import own_site, site_of, walk

_WITH_WHOLE_TARGETS = (operators.soft_cross_entropy, operators.kl_div)
_OTHER_FORM = "it is fused only for static sizes, with the classes last, and with no class weights for soft targets"
HAS_DERIVED_HEADS = "lossfuse_has_derived_heads"  # a tag of the operation that makes a layer's result
SEPARATE = "linear stays separate: "
WHOLE = "its logits stay whole: "
_RETURNED = "the logits are returned. Return only the loss; or use loss_only or defer_logits"
_OUTSIDE = "the logits are made outside this graph. To fuse a linear layer, compile it too and avoid a graph break"


def notes(reason: str | None, logits: TensorProxy, flow: Knowledge) -> list[str]:
    """Words the reason for `explain`, which needs none if no linear layer comes before the logits."""
    if way_from_layer(logits, flow):
        return [f"{SEPARATE}{reason}"]
    while (producer := flow.producer(logits)) and (earlier := sources_of_logits(producer)):
        logits = earlier[0]
    return [_OUTSIDE] if is_from_another_graph(logits.name) else []


def of_shared_softmax(step: Step) -> str:
    return f"{step.kind.value} stays separate, as its result is also used elsewhere"


def of_readers(logits: TensorProxy, flow: Knowledge, ours: Collection[BoundSymbol]) -> str:
    found = [reader.sym for reader in readers_through_views(logits, flow) if all(reader is not inner for inner in ours)]
    if prims.python_return in found:
        return _RETURNED
    others = ", ".join(dict.fromkeys(map(name_of, found)))
    return f"the logits have more than one reader ({others}). Read them only through statistics of their rows"


def of_layer(logits: Known, flow: Knowledge) -> str | None:
    """Returns None if the logits are the result of a linear layer that can run in chunks."""
    if (linear := logits.linear) is None:
        return Logits(logits, ()).obstacle
    product, device = linear.product.tensor, logits.tensor.device
    if shared := next((known for known in linear.skipped if not flow.has_one_consumer(known.tensor)), None):
        return of_readers(shared.tensor, flow, [flow.producer(known.tensor) for known in (*linear.skipped, logits)])
    if reason := why_no_chunks(device):
        return reason
    layers = linear, *(adapter for adapter, _ in linear.adapters)
    operands = [known.tensor for layer in layers for known in (layer.hidden, layer.weight, layer.bias) if known]
    if any(type(operand) is not TensorProxy or operand.device != device for operand in operands):
        return "an operand is a tensor subclass, or on another device"
    claimant = next(
        (executor for executor in earlier_executors() if executor.can_execute(flow.producer(product))), None
    )
    is_taken = claimant and f"the executor '{claimant.name}' comes earlier in the list and takes it"
    return why_not_in_chunks(linear, logits) or is_taken


def readers_through_views(tensor: TensorProxy, flow: Knowledge) -> Iterator[BoundSymbol]:
    for consumer in flow.consumers(tensor):
        result = next(iter(tensor_outputs(consumer)), None)
        if result is not None and flow.known(result).before(*VIEWS, Kind.UPCAST, Kind.DOWNCAST):
            yield from readers_through_views(result, flow)
        else:
            yield consumer


def way_from_layer(tensor: TensorProxy, flow: Knowledge) -> list[Known]:
    """Lists the tensors from the nearest linear layer's result to this one, or none if another product is between."""
    ways, seen = deque([[flow.known(tensor)]]), {tensor.name}
    while ways:
        first, *_ = way = ways.popleft()
        if first.is_product:
            return way
        earlier = sources_of_logits(producer) if (producer := flow.producer(first.tensor)) else []
        ways.extend([flow.known(tensor), *way] for tensor in earlier if tensor.name not in seen)
        seen.update(tensor.name for tensor in earlier)
    return []


def sources_of_logits(bsym: BoundSymbol) -> list[TensorProxy]:
    """A product mixes its operands' last dimension away, so what comes before it holds no classes."""
    if bsym.sym is prims.unpack_trivial or any(
        prims.OpTags.MATMUL_OP in (inner.sym.tags or ()) for inner in walk(bsym)
    ):
        return []
    return [tensor for tensor in tensor_inputs(bsym) if dtypes.is_float_dtype(tensor.dtype)]


def note_whole_heads(bsyms: Sequence[BoundSymbol]) -> None:
    """Gives a reason for each linear layer before a softmax or a loss that no pass has fused or explained."""
    flow = Knowledge(bsyms)
    for bsym in bsyms:
        if bsym.sym is ltorch.checkpoint:
            note_whole_heads(bsym.subsymbols)
        site = own_site(bsym) if is_operator(bsym.sym) else None
        if site is None or bsym.sym in (operators.linear_cross_entropy, linear_readout):
            continue
        if any(note.startswith((SEPARATE, WHOLE)) for note in site.notes):
            continue
        for operand in tensor_inputs(bsym)[: 2 if bsym.sym in _WITH_WHOLE_TARGETS else 1]:
            way = way_from_layer(operand, flow)
            site.notes += notes(_reason(way, bsym, flow) if way else None, operand, flow)


def of_way(way: list[Known], operator: BoundSymbol, flow: Knowledge) -> str:
    """Returns the reason that a pass has given the operator, or else finds one."""
    given = (note for note in site_of(operator).notes if note.startswith((SEPARATE, WHOLE)))
    return next(given, "").removeprefix(SEPARATE).removeprefix(WHOLE) or _reason(way, operator, flow)


def _reason(way: list[Known], operator: BoundSymbol, flow: Knowledge) -> str:
    """Finds the first obstacle after the layer, whose result `way` starts with."""
    if unknown := next((known for known in way if not (known.linear or known.before(*ADJUSTMENTS, *SOFTMAXES))), None):
        return unknown.obstacle
    if reason := of_layer([known for known in way if known.linear][-1], flow) or _read_whole(operator, flow):
        return reason
    if shared := next((known for known in way if not flow.has_one_consumer(known.tensor)), None):
        return of_readers(shared.tensor, flow, [*(flow.producer(known.tensor) for known in way), operator])
    return next((Logits(known, ()).obstacle for known in way if known.before(Kind.DOWNCAST)), _OTHER_FORM)


def _read_whole(operator: BoundSymbol, flow: Knowledge) -> str | None:
    """Gives a reason if the operator's result or target has a value for each class."""
    name = name_of(operator.sym)
    if operators.has_a_result_for_each_class(operator):
        readers = [reader.sym for reader in readers_through_views(operator.output, flow)]
        listed = ", ".join(
            dict.fromkeys("the caller" if reader is prims.python_return else name_of(reader) for reader in readers)
        )
        return f"the result of {name} is read whole, by {listed}. Read it only through statistics of its rows"
    if operator.sym in _WITH_WHOLE_TARGETS:
        return f"an operand of {name} is no plain softmax of logits. Give the teacher's logits or hidden states"
    return None
