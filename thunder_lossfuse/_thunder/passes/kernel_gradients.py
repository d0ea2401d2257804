"""Arranges the gradients once the whole backward pass is known: which are wanted, prepared, or added in a kernel."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from thunder.core import prims
from thunder.core.proxies import TensorProxy, variableify
from thunder.core.symbol import BoundSymbol, BoundSymbolTag
from thunder.core.utils import same_shape

from thunder_lossfuse._core.query import Head
from thunder_lossfuse._thunder.backends import chunks, eager_call
from thunder_lossfuse._thunder.backends.kernels import BACKWARDS, FORWARDS, Constant
from thunder_lossfuse._thunder.traces.dataflow import Dataflow, tensor_inputs, tensor_outputs
from thunder_lossfuse._thunder.traces.sites import own_site, walk

# Executors have claimed the operations by now, so they are known by name.
_RESHAPES = ("reshape", "torch_prims_reshape_impl")


def without_unread_gradients(bsyms: Sequence[BoundSymbol]) -> Iterator[BoundSymbol]:
    """Drops those of a head or of an eager call. Their forward operations' second result leads to their backward."""
    flow, wanted = Dataflow(bsyms), dict[str, list[bool]]()
    for bsym in bsyms:
        if bsym.sym in (chunks.BACKWARD, eager_call.BACKWARD):
            wanted[bsym.kwargs["saved"].name] = [
                grad is not None and bool(flow.consumers(grad)) for grad in bsym.output
            ]
    for bsym in bsyms:
        if bsym.sym in (chunks.BACKWARD, eager_call.BACKWARD):
            bsym = _with_only(wanted[bsym.kwargs["saved"].name], bsym, first_gradient=0)
        elif bsym.sym in (chunks.FORWARD, eager_call.FORWARD):
            # Under a checkpoint, the backward pass belongs to a second forward pass, and the first prepares nothing.
            bsym = _with_only(wanted.get(getattr(bsym.output[1], "name", ""), []), bsym, first_gradient=3)
        yield bsym


def _with_only(wanted: Sequence[bool], bsym: BoundSymbol, first_gradient: int) -> BoundSymbol:
    def kept(values: Sequence[object]) -> tuple[object, ...]:
        return tuple(value if wanted and wanted[place] else None for place, value in enumerate(values))

    kwargs = {name: kept(value) if name in ("prepared", "trained") else value for name, value in bsym.kwargs.items()}
    if constant := bsym.kwargs.get("query"):
        kwargs["query"] = Constant(replace(constant.query, grad_dtypes=Head(*kept(constant.query.grad_dtypes))))
    return bsym.from_bsym(kwargs=kwargs, output=(*bsym.output[:first_gradient], *kept(bsym.output[first_gradient:])))


def with_kernel_gradients_planned(bsyms: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    """Takes a joint forward and backward trace, or the trace of an inference."""
    forward_logits = {bsym.output[2].name: bsym.kwargs["logits"].name for bsym in bsyms if _prepares(bsym)}
    bsyms = [_unprepared(bsym) if _recomputes_logits(bsym, forward_logits) else bsym for bsym in bsyms]
    flow = Dataflow(bsyms)
    for position, bsym in enumerate(bsyms):
        if _is_plain_addition(bsym):
            _add_inside_kernel(bsym, position, flow)
    for position, bsym in enumerate(bsyms):
        if _prepares(bsym):
            result, stats, prepared = bsym.output
            if not flow.consumers(prepared):
                kwargs = {**bsym.kwargs, "prepare": False}
                flow.replace(position, [bsym.from_bsym(kwargs=kwargs, output=(result, stats, None))])
    return flow.operations()


def _prepares(bsym: BoundSymbol) -> bool:
    return bsym.sym in FORWARDS and bsym.kwargs.get("prepare", False)


def _recomputes_logits(bsym: BoundSymbol, forward_logits: dict[str, str]) -> bool:
    """Under a checkpoint, a prepared gradient would take the memory that not saving the logits has freed."""
    prepared = bsym.kwargs.get("prepared") if bsym.sym in BACKWARDS else None
    return prepared is not None and forward_logits[prepared.name] != bsym.kwargs["logits"].name


def _unprepared(kernel: BoundSymbol, **more: TensorProxy) -> BoundSymbol:
    return kernel.from_bsym(kwargs={name: value for name, value in kernel.kwargs.items() if name != "prepared"} | more)


def _is_plain_addition(bsym: BoundSymbol) -> bool:
    """Whether it adds two tensors that are like its result, without an `alpha`."""
    inputs, outputs = tensor_inputs(bsym), tensor_outputs(bsym)
    if bsym.sym.name != "add" or len(inputs) != 2 or len(outputs) != 1:
        return False
    alike = all(arg.dtype == outputs[0].dtype and same_shape(arg.shape, outputs[0].shape) for arg in inputs)
    work = [inner.sym for inner in walk(bsym) if inner.sym.is_prim]
    return alike and [sym for sym in work if sym not in (prims.shape, prims.convert_element_type)] == [prims.add]


def _chain_from_kernel(gradient: TensorProxy, flow: Dataflow) -> list[BoundSymbol]:
    """Returns the gradient kernel and the reshapes that make this tensor and nothing else, or an empty list."""
    producer = flow.producer(gradient)
    if producer is None or not flow.has_one_consumer(gradient):
        return []
    if producer.sym in BACKWARDS:
        return [] if "addend" in producer.kwargs else [producer]
    earlier = producer.sym.name in _RESHAPES and _chain_from_kernel(tensor_inputs(producer)[0], flow)
    return [*earlier, producer] if earlier else []


def _add_inside_kernel(addition: BoundSymbol, position: int, flow: Dataflow) -> None:
    first, second = tensor_inputs(addition)
    choices = [
        (chain, other) for one, other in ((first, second), (second, first)) if (chain := _chain_from_kernel(one, flow))
    ]
    if not choices:
        return
    # An addend costs a kernel its prepared gradient, so one without is the better place.
    chain, addend = min(choices, key=lambda choice: choice[0][0].kwargs.get("prepared") is not None)
    for bsym in chain:
        flow.replace(flow.position(bsym.output), [])
    moved = [_unprepared(chain[0], addend=addend), *chain[1:]]
    renamed = {variableify(chain[-1].output): addition.output}
    flow.replace(position, [bsym.from_bsym_swap_proxies(renamed) for bsym in moved])


def sink_to_gradient_sums(bsyms: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    """Moves a loss's backward next to the addition of its gradient to another, so that one kernel can do both.

    Thunder emits it first. If the logits' other consumer is a matmul, that one's backward would come between them.
    """
    consumers = defaultdict(set)
    for position, bsym in enumerate(bsyms):
        for value in bsym.flat_proxy_args:
            consumers[value.name].add(position)
    backward_of = defaultdict(list)
    for position, bsym in enumerate(bsyms):
        site = own_site(bsym)
        if site and not site.fallback and BoundSymbolTag.BACKWARD in bsym.tags and bsym.sym is not prims.get_grad:
            backward_of[site].append(position)

    def readers_of(position: int) -> set[int]:
        return set().union(*(consumers[value.name] for value in bsyms[position].flat_proxy_outs))

    def outside_readers(group: list[int]) -> set[int]:
        return set().union(*map(readers_of, group)).difference(group)

    destination: dict[int, int] = {}
    for group in backward_of.values():
        while len(following := outside_readers(group)) == 1 and _is_step_backward(bsyms[min(following)]):
            group.append(min(following))
        first = min(following, default=0)
        if first < max(group) or not _has_an_addition(bsyms[first]) or destination.keys() & {*group, first}:
            continue
        destination.update(dict.fromkeys(group, first))

    order = sorted(range(len(bsyms)), key=lambda position: (destination.get(position, position), position))
    return [bsyms[position] for position in order]


def _is_step_backward(bsym: BoundSymbol) -> bool:
    """Whether it may be the backward of a cast, view, slice or scaling between the logits and the loss."""
    return own_site(bsym) is None and len(tensor_inputs(bsym)) == 1 and len(tensor_outputs(bsym)) == 1


def _has_an_addition(bsym: BoundSymbol) -> bool:
    return any(inner.sym is prims.add for inner in walk(bsym)) and own_site(bsym) is None
