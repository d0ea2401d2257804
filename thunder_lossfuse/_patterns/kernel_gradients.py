"""Settles, once the whole backward pass is known, what the gradient kernels do."""

from collections.abc import Sequence

from thunder.core import prims
from thunder.core.proxies import TensorProxy, variableify
from thunder.core.symbol import BoundSymbol
from thunder.core.utils import same_shape

from thunder_lossfuse._backends.kernels import BACKWARDS, FORWARDS
from thunder_lossfuse._patterns.dataflow import Dataflow, tensor_inputs, tensor_outputs
from thunder_lossfuse._sites import walk

# Executors have claimed the operations by now, so they are known by name.
_RESHAPES = ("reshape", "torch_prims_reshape_impl")


def settle_kernel_gradients(bsyms: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    """Takes a joint forward and backward trace, or the trace of an inference."""
    if not any(bsym.sym in FORWARDS for bsym in bsyms):
        return list(bsyms)
    forward_scores = {bsym.output[2].name: bsym.kwargs["scores"].name for bsym in bsyms if _prepares(bsym)}
    bsyms = [_unprepared(bsym) if _recomputes_scores(bsym, forward_scores) else bsym for bsym in bsyms]
    flow = Dataflow(bsyms)
    for position, bsym in enumerate(bsyms):
        if _is_plain_addition(bsym):
            _add_inside_kernel(bsym, position, flow)
    for position, bsym in enumerate(bsyms):
        if _prepares(bsym):
            result, stats, prepared, products = bsym.output
            if not flow.readers(prepared):
                kwargs = {**bsym.kwargs, "prepare": False}
                flow.replace(position, [bsym.from_bsym(kwargs=kwargs, output=(result, stats, None, products))])
    return flow.operations()


def _prepares(bsym: BoundSymbol) -> bool:
    return bsym.sym in FORWARDS and bsym.kwargs.get("prepare", False)


def _recomputes_scores(bsym: BoundSymbol, forward_scores: dict[str, str]) -> bool:
    """Under a checkpoint, a prepared gradient would take the memory that not saving the scores has freed."""
    prepared = bsym.kwargs.get("prepared") if bsym.sym in BACKWARDS else None
    return prepared is not None and forward_scores[prepared.name] != bsym.kwargs["scores"].name


def _unprepared(kernel: BoundSymbol, **more: TensorProxy) -> BoundSymbol:
    return kernel.from_bsym(kwargs={name: value for name, value in kernel.kwargs.items() if name != "prepared"} | more)


def _is_plain_addition(bsym: BoundSymbol) -> bool:
    """Of two tensors like its result, without an `alpha`."""
    inputs, outputs = tensor_inputs(bsym), tensor_outputs(bsym)
    if bsym.sym.name != "add" or len(inputs) != 2 or len(outputs) != 1:
        return False
    alike = all(each.dtype == outputs[0].dtype and same_shape(each.shape, outputs[0].shape) for each in inputs)
    work = [inner.sym for inner in walk(bsym) if inner.sym.is_prim]
    return alike and [sym for sym in work if sym not in (prims.shape, prims.convert_element_type)] == [prims.add]


def _chain_from_kernel(gradient: TensorProxy, flow: Dataflow) -> list[BoundSymbol]:
    """The gradient kernel and the reshapes that make this tensor and nothing else, or an empty list."""
    producer = flow.producer(gradient)
    if producer is None or not flow.has_one_reader(gradient):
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
